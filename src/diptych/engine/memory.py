"""The memory plan: which precision fits, and how many pages the KV pool gets."""

import dataclasses
import logging
import os
from collections.abc import Callable

import torch

from diptych.engine.hardware import has_fp8
from diptych.errors import InputError, OutOfMemoryError
from diptych.layers.backend import Backend
from diptych.options import Options
from diptych.parallel.world import World
from diptych.runtime.model import Model, blueprint, page_shape

log = logging.getLogger("diptych")

GIB = 2**30
_LARGEST_DEFAULT_POOL = 12 * GIB


def available_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def weight_bytes(model: Model) -> int:
    return sum(tensor.nbytes for tensor in model.networks.state_dict().values())


def _needs(model: Model, backend: Backend, options: Options) -> tuple[int, int, int]:
    """The bytes of weights and activations, of a page, and of the smallest pool."""
    page = page_shape(model, backend.dtype).bytes
    least_pool = page and (options.kv_cache_memory_bytes or page * model.max_length)
    return weight_bytes(model) + model.activation_bytes, page, least_pool


def least_bytes(model: Model, backend: Backend, options: Options) -> int:
    fixed, _, least_pool = _needs(model, backend, options)
    return fixed + least_pool


def plan_memory(
    build: Callable[[Backend], Model], asked: Backend, options: Options, device: torch.device, world: World
) -> tuple[Model, Backend, int, int]:
    """Build the model, without storage, in the best precision that fits.

    Also return the pool's pages, and the bytes that are left for requests to hold. All ranks plan for the
    one with the least room and the one with the largest share, so that their schedulers agree.
    """
    available = available_bytes(device)
    if options.gpu_memory_utilization and device.type == "cuda":
        available = min(available, int(options.gpu_memory_utilization * torch.cuda.mem_get_info(device)[1]))
    (available,) = world.least([available // world.sharers])
    candidates = [asked]
    if not asked.fp8 and has_fp8(device):
        candidates.append(dataclasses.replace(asked, fp8=True))
    needs = []
    for backend in candidates:
        model = blueprint(build, backend)
        fixed, page, least_pool = (-need for need in world.least([-need for need in _needs(model, backend, options)]))
        needs.append(f"{(fixed + least_pool) / GIB:.1f} GiB {'in FP8' if backend.fp8 else 'unquantised'}")
        summary = f"The model needs {' or '.join(needs)}, and {device} has {available / GIB:.1f} GiB available"
        if fixed + least_pool > available:
            continue
        if backend is not asked:
            if options.quantization == "none":
                raise OutOfMemoryError(f"{summary}. Use quantization='fp8', or leave it out.")
            log.warning("%s: using FP8. Pass quantization='fp8' to choose it yourself.", summary)
        if not page:
            if options.kv_cache_memory_bytes:
                log.warning("kv_cache_memory_bytes has no effect: this model keeps no keys and values.")
            return model, backend, 0, available - fixed
        if least_pool < page:
            raise InputError(f"kv_cache_memory_bytes is {least_pool}, but one token takes {page} bytes.")
        useful = max(options.max_num_seqs * model.usual_pages, model.max_length) * page
        pool = options.kv_cache_memory_bytes or min(available - fixed, useful, _LARGEST_DEFAULT_POOL)
        return model, backend, pool // page, available - fixed - pool
    raise OutOfMemoryError(
        f"{summary}. That counts weights, activations and the KV pool. Use a device with more free memory; "
        "FP8 (quantization='fp8') about halves bfloat16 weights, and tensor_parallel_size splits them among GPUs."
    )
