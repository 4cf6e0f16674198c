"""Writes weights as other tools store them, with the library that owns each format wherever it can write.

Each function returns the tensors of one layer, and the weight that the library itself decodes from them.
"""

import json
import re

import numpy as np
import torch
from safetensors.torch import load_file, save_file

COMFY_LAYOUTS = {
    "float8_e4m3fn": ("TensorCoreFP8Layout", {}, {}),
    "int8": ("TensorWiseINT8Layout", {}, {"format": "int8_tensorwise"}),
    "int8 convrot": (
        "TensorWiseINT8Layout",
        {"per_channel": True, "convrot": True, "convrot_groupsize": 16},
        {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 16},
    ),
    "asym_w4a8_int8": ("AsymW4A8Int8Layout", {"convrot_groupsize": 16}, {"params": {"convrot_groupsize": 16}}),
    "w4a8 without a codebook": (
        "AsymW4A8Int8Layout",
        {"convrot_groupsize": 16, "codebook": False, "group_size": 32},
        {"format": "asym_w4a8_int8", "convrot_groupsize": 16, "group_size": 32},
    ),
    "w6a8_int8": ("AsymW4A8Int8Layout", {"convrot_groupsize": 16, "bits": 6}, {"convrot_groupsize": 16}),
    "convrot_w4a4": ("TensorCoreConvRotW4A4Layout", {"convrot_groupsize": 64}, {"convrot_groupsize": 64}),
    "nvfp4": ("TensorCoreNVFP4Layout", {}, {}),
    "mxfp8": ("TensorCoreMXFP8Layout", {}, {}),
}


def as_bytes(value):
    return torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8)


def save(tensors, path, metadata=None):
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, path, metadata)
    return path


def comfy_dit(published):
    """Return Z-Image's DiT under ComfyUI's names, with its fused projections."""
    tensors = {}
    for name, tensor in published.items():
        if name.endswith("to_q.weight"):
            thirds = [published[name.replace("to_q", f"to_{letter}")] for letter in "qkv"]
            tensors[name.replace("to_q", "qkv")] = torch.cat(thirds)
        elif not name.endswith(("to_k.weight", "to_v.weight")):
            name = re.sub(r"norm_([qk])", r"\1_norm", name.replace("to_out.0", "out"))
            tensors[re.sub(r"all_(\w+)\.2-1", r"\1", name)] = tensor
    return tensors


def load_folder(folder):
    return {name: tensor.clone() for shard in folder.glob("*.safetensors") for name, tensor in load_file(shard).items()}


def comfy(format, **changes):
    from comfy_kitchen.tensor import QuantizedTensor

    layout, arguments, marker = COMFY_LAYOUTS[format]

    def write(weight):
        quantized = QuantizedTensor.from_float(weight.float(), layout, **arguments | changes)
        tensors = quantized.state_dict("weight") | {"comfy_quant": as_bytes({"format": format} | marker)}
        return tensors, quantized.dequantize().float()

    return write


def bitsandbytes_4bit(nested=True, kind="nf4"):
    def write(weight):
        import bitsandbytes.functional as bnb

        packed, state = bnb.quantize_4bit(weight.float(), blocksize=64, compress_statistics=nested, quant_type=kind)
        tensors = {f"weight.{name}": tensor for name, tensor in state.as_dict(packed=True).items()}
        return {"weight": packed} | tensors, bnb.dequantize_4bit(packed, state)

    return write


def bitsandbytes_int8(weight):
    import bitsandbytes as bnb

    layer = bnb.nn.Linear8bitLt(*reversed(weight.shape), bias=False, has_fp16_weights=False)
    layer.load_state_dict({"weight": weight})
    tensors = dict(layer.to("cpu").state_dict())
    return tensors, bnb.functional.int8_vectorwise_dequant(tensors["weight"], tensors["SCB"])


def modelopt_fp8(weight):
    """Written from the format's description, for any matrix. `modelopt_exports` has ModelOpt's own files."""
    scale = weight.float().abs().max() / 448
    values = (weight / scale).to(torch.float8_e4m3fn)
    return {"weight": values, "weight_scale": scale, "input_scale": torch.tensor(0.5)}, values.float() * scale


def modelopt_nvfp4(weight):
    """comfy-kitchen's NVFP4, with the nibbles swapped and the scales untiled by its own function."""
    from comfy_kitchen.float_utils import from_blocked

    tensors, decoded = comfy("nvfp4")(weight)
    packed, scale = tensors["weight"], from_blocked(tensors["weight_scale"], len(weight), weight.shape[1] // 16)
    stored = {"weight": packed << 4 | packed >> 4, "weight_scale": scale, "weight_scale_2": tensors["weight_scale_2"]}
    return stored, decoded


def auto_round(weight, group=16):
    """Written from the format's description, since AutoRound needs the datasets library even to be imported."""
    scales = (weight.float().unflatten(1, (-1, group)).abs().amax(2) / 7).half()
    each = scales.float().repeat_interleave(group, 1)
    codes = (weight / each).round().clamp(-8, 7) + 8

    def pack(nibbles):
        words = (nibbles.numpy().astype(np.uint32).reshape(len(nibbles), -1, 8) << np.arange(0, 32, 4)).sum(2)
        return torch.from_numpy(words.astype(np.uint32).view(np.int32))

    zeros = torch.full(scales.T.shape, 7)
    return {"qweight": pack(codes).T, "qzeros": pack(zeros), "scales": scales.T}, (codes - 8) * each


def quantize_layers(tensors, pattern, write):
    """Return `tensors` with the matching matrices written by `write`, and with what they decode to instead."""
    stored, decoded = dict(tensors), dict(tensors)
    for name, weight in tensors.items():
        if weight.ndim == 2 and name.endswith(".weight") and re.search(pattern, name):
            del stored[name]
            parts, decoded[name] = write(weight)
            stored |= {name.removesuffix("weight") + suffix: part for suffix, part in parts.items()}
    assert stored.keys() != tensors.keys()
    return stored, decoded


def write_gguf(path, tensors, architecture="lumina2", kind="Q8_0", **metadata):
    """Return what the library decodes from the file. Whatever fills whole blocks is quantized, norms too."""
    import gguf

    writer, decoded, kind = gguf.GGUFWriter(path, architecture), {}, gguf.GGMLQuantizationType[kind]
    for name, tensor in tensors.items():
        own = kind if tensor.shape[-1] % 32 == 0 else gguf.GGMLQuantizationType.F32
        data = gguf.quants.quantize(tensor.float().numpy(), own)
        writer.add_tensor(name, data, raw_dtype=own)
        decoded[name] = torch.from_numpy(gguf.quants.dequantize(data, own).copy())
    for name, value in metadata.items():
        writer.add_float32(name, value)
    close_gguf(writer)
    return decoded


def close_gguf(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
