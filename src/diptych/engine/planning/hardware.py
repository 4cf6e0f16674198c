"""Finds the device, and chooses the fastest kernels that it can run. A slower path is always announced."""

import contextlib
import functools
import logging
import os
import re
import shutil
import subprocess
import warnings
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from diptych.config.options import Options
from diptych.config.step_cache import parse_cache_config
from diptych.config.torchrun import Launch
from diptych.engine.planning.cards import Card
from diptych.errors import InputError
from diptych.kernels import Kernels
from diptych.kernels.attention_backends import AttentionBackend, FP8Attention
from diptych.layers.build_config import BuildConfig
from diptych.parallel.world import World
from diptych.quant import Capability, select_config, slow_path_warning

log = logging.getLogger("diptych")


def choose_device(options: Options) -> torch.device:
    """Return the device that the options name, or else the GPU if there is one."""
    has_gpu = options.device != "cpu" and has_usable_gpu()
    device = torch.device(options.device or ("cuda" if has_gpu else "cpu"))
    if device.type == "cpu":
        return device
    count = torch.cuda.device_count()
    if (device.index or 0) >= count:
        choices = ", ".join(["cpu", *(f"cuda:{index}" for index in range(count))])
        raise InputError(f"PyTorch {torch.__version__} sees no device {device}; the choices are {choices}.")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def has_usable_gpu() -> bool:
    """Return whether torch can use a GPU. Raise an error if NVIDIA's driver is what keeps it from one."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return True
    if _gpus_are_hidden():
        return False
    complaint = str(caught[0].message) if caught else _initialization_error()
    driver = driver_version() if torch.version.cuda else None
    if driver or "driver on your system is too old" in complaint:
        name = f"The NVIDIA driver {driver}" if driver else "The NVIDIA driver"
        cause = complaint.split(". ")[0].rstrip(".") or "it finds no GPU"
        raise InputError(
            f"{name} does not work with PyTorch {torch.__version__}, which is built for CUDA {torch.version.cuda} "
            f"({cause}). Update the driver, or install a build of torch for the CUDA version that `nvidia-smi` shows. "
            "To run on the CPU, which is far slower, pass device='cpu'."
        )
    return False


def driver_version() -> str | None:
    """Return the version of NVIDIA's driver, or None if it reports no GPU that this process may use."""
    if _gpus_are_hidden() or not (program := shutil.which("nvidia-smi")):
        return None
    try:
        command = [program, "--query-gpu=driver_version", "--format=csv,noheader"]
        output = subprocess.run(command, capture_output=True, check=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    version = re.search(rb"\d+(\.\d+)+", output)
    return version[0].decode() if version else None


def _gpus_are_hidden() -> bool:
    """Return whether CUDA_VISIBLE_DEVICES names no GPU, as when it is empty or -1."""
    return not re.match(r"\s*(\d|GPU-|MIG-)", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))


def _initialization_error() -> str:
    """Return why CUDA does not start. Torch warns of it only once in a process, but raises it every time."""
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:  # the second is from a build without CUDA
        return str(error)
    return ""


def on_device(options: Options, number: int) -> Options:
    """Return the options for the rank that is given GPU `number`. A CPU or a named GPU in the options is kept."""
    device = choose_device(options)
    name = str(device) if device.type == "cpu" or options.names_a_gpu else f"cuda:{number}"
    return options.model_copy(update={"device": name})


def capability_of(device: torch.device) -> Capability | None:
    """Return a GPU's compute capability, or None for a CPU."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else None


def host_bytes() -> int:
    """Return the host's memory, or a container's limit if that is lower."""
    limits = [psutil.virtual_memory().total]
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


class Machine(NamedTuple):
    """The hardware that a plan is made for, which need not be this machine's."""

    device: torch.device
    bytes: int  # of one device
    host_bytes: int
    capability: Capability | None  # None for a CPU
    gpus: int
    launch: Launch | None = None  # set if a launcher such as torchrun has started this engine's processes
    assumed_cards: tuple[Card, ...] = ()  # in place of the real GPUs, by their numbers; one stands for any number

    @classmethod
    def find(cls, options: Options, launch: Launch | None = None) -> "Machine":
        """Describe this machine."""
        if (device := choose_device(options)).type == "cpu":
            return cls(device, host_bytes(), host_bytes(), None, 0, launch)
        total = torch.cuda.get_device_properties(device).total_memory
        return cls(device, total, host_bytes(), capability_of(device), torch.cuda.device_count(), launch)

    def agreed(self, world: World) -> "Machine":
        """Return the machine that all ranks plan for: the least memory and the oldest kind of GPU among theirs."""
        major, minor = self.capability or (0, 0)
        least = world.all_reduce_min([self.bytes, self.host_bytes, 10 * major + minor, -major])
        device_bytes, host, oldest, negated_newest = least
        if negated_newest and not oldest:
            raise InputError("Some ranks have a GPU and others have none. Run `diptych doctor` on each host.")
        capability = divmod(oldest, 10) if oldest else None
        return self._replace(bytes=device_bytes, host_bytes=host, capability=capability)

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def memory_name(self) -> str:
        """What messages call the device's memory."""
        return "GPU memory" if self.on_gpu else "memory"


def requested_build_config(options: Options, machine: Machine, world: World | None = None) -> BuildConfig:
    """Return the `BuildConfig` that the options ask for. The memory plan may still quantize, or offload."""
    dtype = getattr(torch, options.dtype or ("bfloat16" if machine.on_gpu else "float32"))
    layout, ar_layout = (world or World()).layouts()
    return BuildConfig(
        dtype,
        layout=layout,
        ar_layout=ar_layout,
        quant=select_config(options.quantization, machine.capability),
        kernels=_reference_kernels(options.diffusion_kv_cache_dtype == "fp8"),
        vae_dtype=torch.float16 if machine.on_gpu and dtype == torch.bfloat16 else torch.float32,  # as the publishers'
        vae_tiling=options.vae_use_tiling,
        step_cache=parse_cache_config(options.cache_backend, options.cache_config, lambda warning: None),
        decode_rows=options.decode_rows,
    )


def choose_build_config(options: Options, device: torch.device, world: World | None = None) -> BuildConfig:
    """Return this rank's `BuildConfig`: the precision that was asked for, its layouts, kernels and CUDA graphs."""
    world = world or World()
    machine = Machine.find(options).agreed(world)
    build_config = requested_build_config(options, machine, world)
    if warning := slow_path_warning(options.quantization, machine.capability):
        log.warning("%s", warning)
    if device.type == "cpu":
        if options.device is None and driver_version():
            log.warning("Running on the CPU beside an NVIDIA GPU: PyTorch %s is built without CUDA.", torch.__version__)
        return replace(build_config, kernels=_plain_kernels(options, "the model runs on a CPU"))
    kernels = _choose_kernels(options, build_config.dtype, device)
    if not world.all_agree(kernels.tuned) and kernels.tuned:
        log.warning("Running plain PyTorch, which is many times slower: another rank cannot run the optimized kernels.")
        kernels = _plain_kernels(options, "another rank cannot run the optimized kernels")
    graphs = kernels.tuned and not options.enforce_eager
    if graphs and torch.cuda.get_allocator_backend() == "cudaMallocAsync":  # it aborts on freeing a graph's output
        log.warning(
            "Running without CUDA graphs, which slows decoding and small images: they need torch's own allocator. "
            "Take backend:cudaMallocAsync out of PYTORCH_CUDA_ALLOC_CONF, or start ComfyUI with --disable-cuda-malloc."
        )
        graphs = False
    communicator = build_config.ar_layout.tensor.communicator
    needs_all_reduce = kernels.tuned and communicator.size > 1
    allowed = not options.disable_custom_all_reduce
    if needs_all_reduce and (reason := world.enable_fast_all_reduce(communicator, device, allowed)):
        level = logging.WARNING if allowed else logging.INFO
        log.log(level, "Decoding's all-reduce runs on NCCL, which is slower than symmetric memory: %s.", reason)
    return replace(build_config, kernels=kernels, cuda_graphs=graphs)


def _choose_kernels(options: Options, dtype: torch.dtype, device: torch.device) -> Kernels:
    if dtype != torch.bfloat16:
        reason = "the optimized kernels need dtype='bfloat16'"
    elif torch.cuda.get_device_capability(device) < (8, 0):
        reason = "the optimized kernels need an Ampere GPU or later"
    else:
        try:
            from diptych.kernels.tuned import TunedKernels
        except ImportError as error:
            reason = f"the optimized kernels need Triton ({error})"
        else:
            return TunedKernels(_choose_attention_backend(options, device))
    log.warning("Running plain PyTorch, which is many times slower: %s.", reason)
    return _plain_kernels(options, reason)


def _plain_kernels(options: Options, reason: str) -> Kernels:
    """Return the plain PyTorch kernels, which run for this `reason`."""
    if options.attention_backend == "prefer_cudnn":
        log.warning("Attention runs on plain PyTorch, not on cuDNN: %s.", reason)
    elif options.attention_backend not in ("auto", AttentionBackend.name):
        raise InputError(f"attention_backend={options.attention_backend!r} cannot be used: {reason}. Leave it out.")
    return _reference_kernels(options.diffusion_kv_cache_dtype == "fp8")


@functools.cache  # kernels compare by identity, and equal configs must compare as equal to share a build
def _reference_kernels(has_fp8_attention: bool) -> Kernels:
    return Kernels(FP8Attention() if has_fp8_attention else None)


def _choose_attention_backend(options: Options, device: torch.device) -> AttentionBackend:
    """Return the backend that the options name, or else the fastest one that runs on this GPU."""
    from diptych.kernels.flash_attention import CudnnAttention, FlashAttention3

    backends = {each.name: each for each in (FlashAttention3(), CudnnAttention(), AttentionBackend())}
    backend = backends.get(options.attention_backend, backends["fa3"])
    if options.attention_backend == "prefer_cudnn":
        if options.diffusion_kv_cache_dtype != "fp8":
            return backends["cudnn"]
        log.warning("Attention runs on FlashAttention 3, not on cuDNN, which has no FP8 kernel.")
    if options.diffusion_kv_cache_dtype == "fp8":
        in_fp8 = backend.in_fp8()
        reason = in_fp8.why_unavailable(device) if in_fp8 else f"{backend.label} has no FP8 kernel"
        if reason or in_fp8 is None:
            raise InputError(f"diffusion_kv_cache_dtype='fp8' cannot be used: {reason}. Leave it out.")
        return in_fp8
    if reason := backend.why_unavailable(device):
        if options.attention_backend != "auto":
            raise InputError(f"attention_backend={backend.name!r} cannot be used: {reason}. Leave it out for cuDNN.")
        log.warning("Attention runs on cuDNN: %s.", reason)
        return backends["cudnn"]
    return backend
