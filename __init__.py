"""Makes a clone of this repository a package of custom nodes for ComfyUI, which imports this file at its start."""

import importlib
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "src"))

if __name__ == "diptych":  # Python was started beside a clone of that name, and means the package within it
    del sys.modules[__name__]
    importlib.import_module(__name__)
elif "folder_paths" in sys.modules:  # only ComfyUI has that, and pytest imports this file too
    from diptych.comfyui.nodes import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS

    __all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"]
