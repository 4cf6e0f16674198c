"""The device, and the fastest kernels that it can run. A slower path is always announced."""

import contextlib
import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from diptych.cache_settings import read_cache_settings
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


def host_bytes() -> int:
    """The host's memory, or a container's share of it."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


class Machine(NamedTuple):
    """What a plan is made for. It need not be this one."""

    device: torch.device
    bytes: int  # of one device
    host_bytes: int
    has_fp8: bool
    gpus: int

    @classmethod
    def find(cls, options: Options) -> "Machine":
        if (device := choose_device(options)).type == "cpu":
            return cls(device, host_bytes(), host_bytes(), False, 0)
        total = torch.cuda.get_device_properties(device).total_memory
        return cls(device, total, host_bytes(), has_fp8(device), torch.cuda.device_count())

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"


def asked_backend(options: Options, machine: Machine) -> Backend:
    """The precision alone. The memory plan may still turn to FP8."""
    dtype = getattr(torch, options.dtype or ("bfloat16" if machine.on_gpu else "float32"))
    return Backend(
        dtype,
        fp8=options.quantization in ("fp8", "fp8_weights"),
        widens=options.quantization == "fp8_weights" or (machine.on_gpu and not machine.has_fp8),
        fp8_attention=options.diffusion_kv_cache_dtype == "fp8",
        vae_dtype=torch.float16 if machine.on_gpu and dtype == torch.bfloat16 else torch.float32,  # as the publishers'
        vae_tiling=options.vae_use_tiling,
        cache=read_cache_settings(options.cache_backend, options.cache_config, lambda warning: None),
    )


def choose_backend(options: Options, device: torch.device, world: World | None = None) -> Backend:
    layout, ar_layout = (world or World()).layouts()
    backend = replace(asked_backend(options, Machine.find(options)), layout=layout, ar_layout=ar_layout)
    if backend.widens and options.quantization == "fp8":
        log.warning("This GPU has no FP8 arithmetic: weights are stored in FP8, and widened for each product.")
    if device.type == "cpu":
        if backend.fp8:
            log.warning("FP8 is emulated on a CPU: it saves memory, but is slower than no quantization.")
        return backend
    kernels = _choose_kernels(backend.dtype, device)
    if backend.fp8_attention and (reason := kernels.why_no_fp8_attention()):
        raise InputError(f"diffusion_kv_cache_dtype='fp8' cannot be used: {reason}. Leave it out.")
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
