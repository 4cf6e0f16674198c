"""Checks of the software, the host and the GPUs. Each imports its own libraries, any of which may be broken."""

import functools
import importlib.metadata
import itertools
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import psutil

from diptych.config.options import Options
from diptych.doctor.checks import DEVICE, Check, Outcome, Target
from diptych.errors import InputError

_GIB = 2**30
_PACKAGES = ("diptych", "torch", "triton", "fa3-fwd", "tokenizers", "huggingface_hub", "safetensors")
# Only these variables are shown, since the output is for a public bug report. None of them holds a secret.
_VARIABLE_PREFIXES = ("CUDA_VISIBLE_", "CUDA_LAUNCH_", "NCCL_", "GLOO_", "PYTORCH_", "TORCH_NCCL_", "TRITON_CACHE_")
_VARIABLES = ("HF_HUB_OFFLINE", "OMP_NUM_THREADS", "TRITON_INTERPRET")
_INSTALL_TORCH = "Install a build of torch for your driver's version of CUDA; pytorch.org lists them."
_WRITABLE = "Set {} to a folder that can be written."


def checks(target: Target) -> Iterator[Check]:
    yield Check("platform", lambda: f"{platform.platform()}, Python {platform.python_version()}")
    yield Check("packages", lambda: ", ".join(f"{name} {_version(name)}" for name in _PACKAGES))
    yield Check("environment", _environment)
    yield Check("driver", _driver, "Install NVIDIA's driver again, or restart the machine after its update.")
    yield Check("torch", _torch, _INSTALL_TORCH, essential=True)
    yield Check("host", _host)
    yield Check("/dev/shm", _shared_memory, "Several GPUs need 1 GiB of it; in Docker, pass --shm-size 1g or more.")
    yield Check("model cache", _model_cache, _WRITABLE.format("HF_HOME"))
    yield Check(DEVICE, functools.partial(_device, target), "Change --device or --gpus.", essential=True)
    import torch

    if target.device == "cpu" or not torch.cuda.is_available():
        return
    yield Check("libraries", _cuda_libraries, "Take other copies of cuDNN and NCCL out of LD_LIBRARY_PATH.")
    for index in range(torch.cuda.device_count()):
        yield Check(f"GPU {index}", functools.partial(_gpu, index), "See what `nvidia-smi` says of this GPU.")
    yield Check("peer access", _peer_access)
    yield Check("C compiler", _compiler, "Install gcc and Python's headers: apt install gcc python3-dev.")
    yield Check("kernel cache", _kernel_cache, _WRITABLE.format("TRITON_CACHE_DIR"))
    yield Check("kernels", functools.partial(_kernels, target), "The note says why, and what would be faster.")


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def _environment() -> str:
    names = [name for name in sorted(os.environ) if name in _VARIABLES or name.startswith(_VARIABLE_PREFIXES)]
    return " ".join(f"{name}={os.environ[name]}" for name in names) or "no variable of CUDA, NCCL or torch is set"


def _driver() -> str | Outcome:
    if not (program := shutil.which("nvidia-smi")):
        return Outcome("skipped", "there is no nvidia-smi")
    run = subprocess.run([program, "--query-gpu=driver_version", "--format=csv,noheader"], capture_output=True)
    output = " ".join(dict.fromkeys((run.stdout + run.stderr).decode(errors="replace").splitlines()))
    return Outcome("warning", f"nvidia-smi says: {output}") if run.returncode else f"NVIDIA {output}"


def _torch() -> str | Outcome:
    import torch

    cuda = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    build = f"{torch.__version__}, built for {cuda}"
    if not torch.cuda.is_available():
        unused_gpu = shutil.which("nvidia-smi") and os.environ.get("CUDA_VISIBLE_DEVICES") != ""
        return Outcome("warning" if unused_gpu else "ok", f"{build}; it sees no GPU")
    return build


def _cuda_libraries() -> str:
    import torch
    from torch.cuda import nccl

    has_nccl = torch.distributed.is_available() and torch.distributed.is_nccl_available()
    nccl_version = ".".join(map(str, nccl.version())) if has_nccl else "none"
    return f"cuDNN {torch.backends.cudnn.version()}, NCCL {nccl_version}"


def _host() -> str:
    from diptych.engine.planning.hardware import host_bytes

    free = min(psutil.virtual_memory().available, total := host_bytes())
    return f"{os.cpu_count()} cores, {free / _GIB:.1f} of {total / _GIB:.1f} GiB of memory free"


def _shared_memory() -> Outcome:
    if not sys.platform.startswith("linux"):
        return Outcome("skipped", "only worker processes use it, and they need Linux")
    free = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0
    return Outcome("ok" if free >= 0.9 * _GIB else "warning", f"{free / _GIB:.2f} GiB free")


def _folder(path: Path) -> Outcome:
    existing = next(each for each in (path, *path.parents) if os.path.exists(each))
    if not os.access(existing, os.W_OK):
        return Outcome("warning", f"{path} cannot be written")
    return Outcome("ok", f"{path}, {shutil.disk_usage(existing).free / _GIB:.0f} GiB free")


def _model_cache() -> Outcome:
    from huggingface_hub import constants

    return _folder(Path(constants.HF_HUB_CACHE).expanduser().absolute())


def _kernel_cache() -> Outcome:
    default = Path(os.environ.get("TRITON_HOME", "~"), ".triton", "cache")
    return _folder(Path(os.environ.get("TRITON_CACHE_DIR", default)).expanduser().absolute())


def _device(target: Target) -> str | Outcome:
    import torch

    from diptych.engine.planning.hardware import choose_device, has_usable_gpu

    if target.device != "cpu":
        try:
            has_usable_gpu()
        except InputError as error:
            return Outcome("failed", str(error), _INSTALL_TORCH)
    options = Options(device=target.device)
    device, count = choose_device(options), torch.cuda.device_count()
    if device.type == "cuda" and not options.names_a_gpu and (target.gpus or 0) > count:
        advice = f"Pass --gpus {count}, or --device cuda:0 to put all ranks on one GPU."
        return Outcome("failed", f"--gpus is {target.gpus}, but torch sees {count}", advice)
    return str(device)


def _gpu(index: int) -> Outcome:
    import torch

    gpu, (free, total) = torch.cuda.get_device_properties(index), torch.cuda.mem_get_info(index)
    detail = f"{gpu.name}, compute capability {gpu.major}.{gpu.minor}, {free / _GIB:.1f} of {total / _GIB:.1f} GiB free"
    if torch.ones(2, device=f"cuda:{index}").sum().item() != 2:
        return Outcome("failed", f"{detail}; it cannot add")
    if total - free > max(total / 4, 2 * _GIB):
        return Outcome("warning", detail, "Other processes hold much of its memory; `nvidia-smi` lists them.")
    return Outcome("ok", detail)


def _peer_access() -> str | Outcome:
    import torch

    from diptych.parallel.peers import peer_access

    pairs = list(itertools.combinations(range(torch.cuda.device_count()), 2))
    if not pairs:
        return Outcome("skipped", "there is one GPU")
    kinds: dict[str, list[str]] = {}
    for first, second in pairs:
        memory, atomics = map(all, zip(peer_access(first, second), peer_access(second, first), strict=True))
        kind = "none"
        if memory:
            kind = "memory and atomics" if atomics else "memory only"
        kinds.setdefault(kind, []).append(f"{first}-{second}")
    if len(kinds) == 1:
        return f"{kind} (all pairs)"
    return "; ".join(f"{kind} ({' '.join(own)})" for kind, own in kinds.items())


def _compiler() -> str | Outcome:
    """Triton builds a small C module when it first runs."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not compiler:
        return Outcome("warning", "Triton needs one, and there is none")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return Outcome("warning", f"{compiler}, but Triton also needs Python.h")
    return compiler


def _kernels(target: Target) -> Outcome:
    from diptych.doctor.kernels import select_kernels

    kernels, _ = select_kernels(target)
    return Outcome("ok" if kernels.tuned else "warning", str(kernels))
