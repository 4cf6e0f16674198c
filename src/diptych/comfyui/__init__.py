"""Custom nodes for ComfyUI. The modules here import ComfyUI's, so they work only inside it.

`nodes.py` declares the nodes, and docs/comfyui.md describes them.
"""
