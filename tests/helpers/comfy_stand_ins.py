"""Small stand-ins for the modules of ComfyUI that the nodes use, and a reader of saved workflows.

Tests that need the real ComfyUI find it by the variable COMFYUI_DIR.
"""

import json
import sys
import types
from pathlib import Path

import torch

WORKFLOWS = Path(__file__).parents[2] / "example_workflows"
KINDS = (
    "diffusion_models",
    "checkpoints",
    "text_encoders",
    "vae",
    "clip_vision",
    "loras",
    "model_patches",
    "diffusers",
)


class Interrupted(BaseException):
    """What ComfyUI raises after Cancel."""


class Comfy:
    """ComfyUI as the nodes see it. It records what they show, and has a pretended amount of free memory."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.monkeypatch = folder, monkeypatch
        for kind in KINDS:
            (folder / "models" / kind).mkdir(parents=True)
        self.reset()
        self.memory = self._module(
            "comfy.model_management",
            get_torch_device=lambda: torch.device("cpu"),
            get_free_memory=lambda device: self.free_bytes,
            free_memory=self._free_memory,
            unload_all_models=lambda: self.memory.free_memory(1e30, torch.device("cpu")),
            soft_empty_cache=lambda: None,
            processing_interrupted=lambda: self.is_cancelled,
            throw_exception_if_processing_interrupted=self._raise_if_cancelled,
        )
        utils = self._module("comfy.utils", ProgressBar=lambda total: self)
        self._module("comfy", model_management=self.memory, utils=utils)
        self._module("server", PromptServer=types.SimpleNamespace(instance=self))
        self._module(
            "folder_paths",
            __file__=str(folder / "folder_paths.py"),
            folder_names_and_paths=dict.fromkeys(KINDS),
            get_folder_paths=lambda kind: [str(folder / "models" / kind)],
        )

    def reset(self):
        self.free_bytes, self.own_model_bytes, self.is_cancelled = 2**40, 0, False
        self.updates, self.previews, self.texts = [], [], []

    def update_absolute(self, value, total, preview=None):
        self._raise_if_cancelled()
        self.updates.append((value, total))
        if preview is not None:
            self.previews.append(preview)

    def send_progress_text(self, text, node_id):
        self.texts.append(text)

    def _free_memory(self, memory_required, device):
        if self.free_bytes < memory_required:
            self.free_bytes, self.own_model_bytes = self.free_bytes + self.own_model_bytes, 0

    def _raise_if_cancelled(self):
        if self.is_cancelled:
            self.is_cancelled = False
            raise Interrupted

    def _module(self, name, **members):
        module = types.ModuleType(name)
        vars(module).update(members)
        self.monkeypatch.setitem(sys.modules, name, module)
        return module


def read_workflow(name):
    """Return a saved workflow as ComfyUI's page would queue it: by each node's id, its class and its inputs."""
    workflow = json.loads((WORKFLOWS / f"{name}.json").read_text())
    sources = {link[0]: [str(link[1]), link[2]] for link in workflow["links"]}
    prompt = {}
    for node in workflow["nodes"]:
        if node["type"] == "Note":
            continue
        inputs, values = {}, iter(node["widgets_values"])
        for socket in node["inputs"]:
            if "widget" in socket:
                inputs[socket["name"]] = next(values)
            if socket["name"] == "seed":
                next(values)  # how the page changes it after a run
            if socket["link"] is not None:
                inputs[socket["name"]] = sources[socket["link"]]
        prompt[str(node["id"])] = {"class_type": node["type"], "inputs": inputs}
    return prompt
