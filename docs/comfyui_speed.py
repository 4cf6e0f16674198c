"""Times a whole Z-Image-Turbo workflow with ComfyUI's nodes and with Diptych's, in one process and from the same files.

    python docs/comfyui_speed.py COMFYUI_FOLDER MODELS_FOLDER

It first writes random weights at the published dimensions into MODELS_FOLDER, which takes 33 GB. A workflow encodes a
new prompt, takes 8 steps of res_multistep at 1024 x 1024 with cfg 1, and decodes the image.
"""

import itertools
import os
import re
import statistics
import sys
import time
from pathlib import Path

os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync")  # as ComfyUI's main.py does
sys.path.append(str(Path(__file__).parents[1] / "tests/helpers"))

import torch
from safetensors.torch import save_file

from diptych.config.options import Options
from diptych.models.registry import open_family
from diptych.runtime.model import build_on_meta
from weight_files import as_bytes, comfy_dit

MODEL = "Tongyi-MAI/Z-Image-Turbo"
FORMATS = {
    "bf16": None,
    "int8": {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 256},
    "fp8": {"format": "float8_e4m3fn"},
}
SAMPLING = {"steps": 8, "cfg": 1.0, "sampler_name": "res_multistep", "scheduler": "simple", "denoise": 1.0}
PROMPT = "A red fox crosses a snowy field at dawn, with long blue shadows and frost on the birches, photograph number"
_numbers = itertools.count(10)


def random_weights(part, device="cuda", **overrides):
    """Return the weights of one part of the model, on the CPU."""
    _, build = open_family(MODEL, Options(load_format="dummy", hf_overrides=overrides))
    model, tensors = build_on_meta(build), {}
    for name, loader in model.weight_loaders().items():
        if name.startswith(f"{part}."):
            noise = torch.randn(loader.shape, device=device, dtype=torch.bfloat16)
            tensors[name.removeprefix(f"{part}.")] = model.random_weight(name, noise).cpu()
    return tensors


def write_encoders(folder, device="cuda", **overrides):
    _save(random_weights("vae", device, **overrides), folder / "vae/ae.safetensors")
    qwen = random_weights("text_encoder", device, **overrides)
    _save({f"model.{name}": values for name, values in qwen.items()}, folder / "text_encoders/qwen.safetensors")


def write_dits(folder, device="cuda", **overrides):
    dit = comfy_dit(random_weights("transformer", device, **overrides))
    for name, marker in FORMATS.items():
        _save(_quantized(dit, marker, device) if marker else dit, folder / f"diffusion_models/{name}.safetensors")


def _save(tensors, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, partial := path.with_suffix(".partial"))
    partial.rename(path)


def _quantized(dit, marker, device):
    """Round the blocks' matrices to 8 bits. Random weights need no rotation, since they look the same after one."""
    tensors = dict(dit)
    for name, values in dit.items():
        if values.ndim == 2 and re.search(r"\.(attention|feed_forward)\.", name):
            layer, values = name.removesuffix(".weight"), values.to(device).float()
            if marker["format"] == "float8_e4m3fn":
                scale = values.abs().max() / 448
                codes = (values / scale).to(torch.float8_e4m3fn)
                tensors[f"{layer}.input_scale"] = torch.tensor(1.0)
            else:
                scale = values.abs().amax(1, keepdim=True) / 127
                codes = (values / scale).round().to(torch.int8)
            tensors[name], tensors[f"{layer}.weight_scale"] = codes.cpu(), scale.cpu()
            tensors[f"{layer}.comfy_quant"] = as_bytes(marker)
    return tensors


def use_models(folder):
    import folder_paths

    for kind in ("diffusion_models", "text_encoders", "vae"):
        folder_paths.add_model_folder_path(kind, str(folder / kind))


def comfy_workflow(format, shared):
    """Return a function that runs ComfyUI's template. `shared` keeps the text encoder and the VAE between formats."""
    import nodes
    from comfy_extras.nodes_model_advanced import ModelSamplingAuraFlow

    (model,) = nodes.UNETLoader().load_unet(f"{format}.safetensors", "default")
    (model,) = ModelSamplingAuraFlow().patch_aura(model, 3.0)
    if not shared:
        shared += nodes.CLIPLoader().load_clip("qwen.safetensors", "lumina2")
        shared += nodes.VAELoader().load_vae("ae.safetensors")
    clip, vae = shared

    def run():
        seed = next(_numbers)
        (positive,) = nodes.CLIPTextEncode().encode(clip, f"{PROMPT} {seed}")
        (negative,) = nodes.ConditioningZeroOut().zero_out(positive)
        inputs = {"positive": positive, "negative": negative, "latent_image": {"samples": torch.zeros(1, 16, 128, 128)}}
        (latent,) = nodes.KSampler().sample(model, seed, **SAMPLING, **inputs)
        return nodes.VAEDecode().decode(vae, latent)[0]

    return run


def diptych_workflow(format):
    """Return a function that runs Diptych's nodes, by default without previews, as ComfyUI's are."""
    from diptych.comfyui.nodes import Generate, Loader

    files = {"diffusion_model": format, "text_encoder": "qwen", "vae": "ae"}
    (model,) = Loader().load(MODEL, **{kind: f"{name}.safetensors" for kind, name in files.items()})

    def run(previews=0):
        seed = next(_numbers)
        settings = SAMPLING | {"width": 1024, "height": 1024, "previews": previews}
        return Generate().generate(model, f"{PROMPT} {seed}", seed=seed, **settings)[0]

    return run


def seconds(run, repeats):
    """Return the time of each run. A workflow ends with its image on the CPU, so nothing is left to wait for."""
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        assert run().shape == (1, 1024, 1024, 3)
        times.append(time.perf_counter() - began)
    return times


def main(comfyui, models):
    sys.path.insert(0, comfyui)
    write_encoders(Path(models))
    write_dits(Path(models))
    use_models(Path(models))
    shared = []
    with torch.inference_mode():
        for format in FORMATS:
            workflows = comfy_workflow(format, shared), diptych_workflow(format)
            theirs, ours = (statistics.median(seconds(run, 5)[2:]) for run in workflows)
            print(f"{format}: ComfyUI {theirs:.3f} s, Diptych {ours:.3f} s, {theirs / ours:.2f} times as fast")


if __name__ == "__main__":
    main(*sys.argv[1:])
