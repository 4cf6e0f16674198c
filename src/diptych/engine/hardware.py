"""The device, and the fastest kernels that it can run. A slower path is always announced."""

import logging
from dataclasses import replace

import torch

from diptych.errors import InputError
from diptych.kernels import Kernels
from diptych.layers.backend import Backend
from diptych.options import Options
from diptych.parallel.world import World

log = logging.getLogger("diptych")


def choose_device(options: Options) -> torch.device:
    device = torch.device(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cpu":
        return device
    count = torch.cuda.device_count()
    if (device.index or 0) >= count:
        choices = ", ".join(["cpu", *(f"cuda:{index}" for index in range(count))])
        raise InputError(f"PyTorch {torch.__version__} sees no device {device}; the choices are {choices}.")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def on_device(options: Options, number: int) -> Options:
    """For the rank that is given GPU `number`, unless the options name a CPU or another GPU."""
    device = choose_device(options)
    name = str(device) if device.type == "cpu" or options.names_a_gpu else f"cuda:{number}"
    return options.model_copy(update={"device": name})


def has_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def asked_backend(options: Options, device: torch.device) -> Backend:
    """The precision alone. The memory plan may still turn to FP8."""
    on_gpu, fp8 = device.type == "cuda", options.quantization == "fp8"
    dtype = getattr(torch, options.dtype or ("bfloat16" if on_gpu else "float32"))
    if fp8 and on_gpu and not has_fp8(device):
        raise InputError(
            f"{torch.cuda.get_device_name(device)} has no FP8 arithmetic, which needs Ada, Hopper or later. "
            "Use quantization='none'."
        )
    vae_dtype = torch.float16 if on_gpu and dtype == torch.bfloat16 else torch.float32  # as the publishers run theirs
    return Backend(dtype, fp8, vae_dtype=vae_dtype, vae_tiling=options.vae_use_tiling)


def choose_backend(options: Options, device: torch.device, world: World | None = None) -> Backend:
    layout, ar_layout = (world or World()).layouts()
    backend = replace(asked_backend(options, device), layout=layout, ar_layout=ar_layout)
    if device.type == "cpu":
        if backend.fp8:
            log.warning("FP8 is emulated on a CPU: it saves memory, but is slower than no quantization.")
        return backend
    kernels = _choose_kernels(backend.dtype, device)
    graphs, link = kernels.tuned and not options.enforce_eager, ar_layout.tensor.link
    if world and kernels.tuned and link.size > 1 and (reason := world.speed_up_sums(link, device)):
        graphs &= link.captures_small_sums
        way = "NCCL" if link.captures_small_sums else "gloo, without CUDA graphs"
        log.warning("Decoding sums over %s, which is slower than symmetric memory: %s.", way, reason)
    return replace(backend, kernels=kernels, graphs=graphs)


def _choose_kernels(dtype: torch.dtype, device: torch.device) -> Kernels:
    if dtype != torch.bfloat16:
        reason = "the tuned kernels need dtype='bfloat16'"
    elif torch.cuda.get_device_capability(device) < (8, 0):
        reason = "the tuned kernels need an Ampere GPU or later"
    else:
        try:
            from diptych.kernels.flash import why_no_fa3
            from diptych.kernels.tuned import TunedKernels
        except ImportError as error:
            reason = f"the tuned kernels need Triton ({error})"
        else:
            if missing := why_no_fa3():
                log.warning("Attention runs on cuDNN: %s.", missing)
            return TunedKernels()
    log.warning("Running plain PyTorch, which is many times slower: %s.", reason)
    return Kernels()
