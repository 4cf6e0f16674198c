"""The keyword arguments of diffusers' pipelines. Each becomes ours, or is refused with what to write instead."""

import reprlib
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from diptych.errors import InputError


class _Refused(NamedTuple):
    advice: str
    neutral: Any = None  # a value that asks for what happens anyway


_CALL: Mapping[str, str | _Refused] = {
    "image": "images",
    "mask_image": "mask",
    "num_images_per_prompt": "n",
    "controlnet_conditioning_scale": "control_scale",
    "output_type": _Refused(
        "result.images are PIL images, which numpy.asarray converts; for latents write return_latents=True", "pil"
    ),
    "return_dict": _Refused("leave it out, and read result.images", True),
    "timesteps": _Refused("write sigmas, which fall from 1 toward 0"),
    "padding_mask_crop": _Refused("crop the image and its mask yourself, and paste the result back"),
    **dict.fromkeys(
        ("callback", "callback_on_step_end", "callback_on_step_end_tensor_inputs"),
        _Refused("iterate over engine.stream(...), which yields Progress, and with partial_images previews"),
    ),
    **dict.fromkeys(
        ("attention_kwargs", "joint_attention_kwargs", "cross_attention_kwargs"),
        _Refused("for a LoRA's scale write lora_scale"),
    ),
    **dict.fromkeys(
        ("prompt_embeds_mask", "negative_prompt_embeds_mask"), _Refused("give the embeddings without their padding")
    ),
}
_FROM_PRETRAINED: Mapping[str, str | _Refused] = {
    "torch_dtype": "dtype",
    "device_map": _Refused("write device='cuda:0' for one GPU, or gpus=N for several", "cuda"),
    "cache_dir": _Refused("set the environment variable HF_HUB_CACHE"),
    "token": _Refused("set the environment variable HF_TOKEN, or run `hf auth login`"),
    "local_files_only": _Refused("set the environment variable HF_HUB_OFFLINE=1", False),
    "use_safetensors": _Refused("pickled weights are never read; leave it out", True),
    "low_cpu_mem_usage": _Refused("weights always go straight to their device; leave it out", True),
    "variant": _Refused("write dtype for the precision, or weights=[...] for other files"),
    **dict.fromkeys(("transformer", "text_encoder", "vae"), _Refused("name that part's file in weights=[...]")),
    "scheduler": _Refused("give each request a sampler, a flow_shift or sigmas"),
}


def request_fields_of(given: Mapping[str, Any], own_fields: Collection[str]) -> dict[str, Any]:
    """Return a pipeline call's arguments as request fields. The names in `own_fields` keep their meaning."""
    fields = _translate(given, {name: rule for name, rule in _CALL.items() if name not in own_fields})
    if (generator := fields.pop("generator", None)) is not None:
        if fields.get("seed") is not None:
            raise InputError("Give either seed or generator.")
        if isinstance(generator, list | tuple) and len(generator) == 1:
            (generator,) = generator
        if not hasattr(generator, "initial_seed"):
            raise InputError(
                f"generator is {reprlib.repr(generator)}, but it should be one torch.Generator. Or write seed=7: "
                "image i of a request then uses the seed 7 + i."
            )
        fields["seed"] = _take_seed(generator)
        fields["generator_device"] = fields.get("generator_device") or generator.device.type
    return fields


def engine_options_of(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of `from_pretrained` as engine options."""
    options = _translate(given, _FROM_PRETRAINED)
    return {"device": "cuda"} | options if given.get("device_map") else options


def _translate(given: Mapping[str, Any], rules: Mapping[str, str | _Refused]) -> dict[str, Any]:
    translated = {name: value for name, value in given.items() if name not in rules}
    for name, rule in rules.items():
        if (value := given.get(name)) is None:
            continue
        if isinstance(rule, _Refused):
            if type(value) is not type(rule.neutral) or value != rule.neutral:
                raise InputError(f"{name} is an argument of diffusers that cannot be used here: {rule.advice}.")
        elif translated.get(rule) is not None:
            raise InputError(f"{name} is diffusers' name for {rule}; give only one of them.")
        else:
            translated[rule] = value
    return translated


def _take_seed(generator: Any) -> int:
    """Return a freshly seeded generator's own seed, and from a used one a seed that is drawn from it.

    Either way the generator advances. So, as in diffusers, a loop that shares one gets different images.
    """
    seed: int = generator.initial_seed()
    is_fresh = generator.get_state().equal(type(generator)(generator.device).manual_seed(seed).get_state())
    one_number = generator.get_state().new_empty(()).long().to(generator.device)  # this module cannot import torch
    drawn = int(one_number.random_(2**32, generator=generator))
    return seed if is_fresh else drawn
