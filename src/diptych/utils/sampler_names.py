"""The names of the samplers, and other tools' spellings of them."""

import re
from typing import Literal, get_args

SamplerName = Literal["euler", "dpmpp_2m", "unipc", "res_multistep", "euler_ancestral", "sde", "cps"]

# How ComfyUI, Automatic1111, InvokeAI, stable-diffusion.cpp and diffusers spell the samplers.
_OTHER_SAMPLER_NAMES = {
    "euler": ("k_euler", "FlowMatchEulerDiscreteScheduler"),
    "dpmpp_2m": ("k_dpmpp_2m", "dpmsolver++", "DPMSolverMultistepScheduler"),
    "unipc": ("uni_pc_bh2", "UniPCMultistepScheduler"),
    "euler_ancestral": ("euler_a", "k_euler_a", "k_euler_ancestral", "EulerAncestralDiscreteScheduler"),
}


def _without_punctuation(name: str) -> str:
    """Return what "DPM++ 2M" and "dpmpp_2m" have in common."""
    return re.sub(r"[ _-]", "", name.lower()).replace("++", "pp")


_SAMPLER_SPELLINGS = {
    _without_punctuation(spelling): name
    for name in get_args(SamplerName)
    for spelling in (name, *_OTHER_SAMPLER_NAMES.get(name, ()))
}


def sampler_named(spelling: str) -> str | None:
    """Return our name of the sampler that `spelling` means, or None if it means none."""
    return _SAMPLER_SPELLINGS.get(_without_punctuation(spelling))
