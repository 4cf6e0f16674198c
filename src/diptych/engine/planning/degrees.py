"""Chooses the parallel degrees. A layout that the model cannot take is refused before anything is loaded."""

import itertools
import logging
import math
from collections.abc import Callable, Iterator

from diptych.config.options import DENOISE_DEGREES, Options
from diptych.engine.planning.hardware import Machine, requested_build_config
from diptych.engine.planning.memory import CONTEXT_BYTES, least_bytes
from diptych.errors import InputError
from diptych.layers.build_config import BuildConfig
from diptych.layers.moe import MoE
from diptych.parallel import Degrees
from diptych.parallel.world import World, estimated_nccl_bytes
from diptych.runtime.model import Model, build_on_meta

log = logging.getLogger("diptych")

_MAX_AR_TP = 8  # the GPUs of one board; across more, the all-reduces would cost decoding more than it gains
_USABLE = 0.95  # the most of a GPU's memory that a layout counts on


def choose_degrees(build: Callable[[BuildConfig], Model], options: Options, machine: Machine | None = None) -> Degrees:
    """Return the degrees that the options give, with the open ones filled in.

    Spare GPUs go to CFG parallelism first, and then to Ulysses. Tensor parallelism is used only as far as memory
    demands.
    """
    machine = machine or Machine.find(options)
    build_config = requested_build_config(options, machine)
    model = build_on_meta(build, build_config)
    given = {name: degree for name in DENOISE_DEGREES if (degree := getattr(options, name))}
    if given.pop("pipeline_parallel_size", 1) > 1:
        raise InputError("Layers are not split among devices; use tensor_parallel_size.")
    others = {name: getattr(options, name) for name in ("ar_tensor_parallel_size", "vae_patch_parallel_size")}
    implied = math.prod(given.values()) if given else max(degree or 1 for degree in others.values())
    ranks = options.gpus or implied
    for name, degree in others.items():
        if degree and ranks % degree:
            raise InputError(
                f"{name} is {degree}, but it must divide the {ranks} ranks that denoise: use one of "
                f"{_divisors(ranks)}, or add ranks with gpus={math.lcm(ranks, degree)}."
            )

    def build_rank_zero(degrees: Degrees) -> Model | InputError:
        """Return rank 0's model on the meta device, or the error that says why it cannot be split so."""
        try:
            return build_on_meta(build, requested_build_config(options, machine, World(degrees)))
        except InputError as error:
            return error

    max_ar_tp = min(machine.launch.local_ranks if machine.launch else ranks, _MAX_AR_TP)
    candidates = list(_candidates(options, ranks, given, model, max_ar_tp))
    if not candidates:
        named = " x ".join(f"{name}={degree}" for name, degree in given.items())
        raise InputError(f"gpus is {ranks}, which {named} cannot fill: the degrees of denoising must multiply to it.")
    chosen = None
    for degrees in candidates:
        if chosen and chosen.tensor_parallel_size == degrees.tensor_parallel_size:
            continue  # it would need as much memory
        if not isinstance(built := build_rank_zero(degrees), InputError):
            chosen = degrees
            if least_bytes(built, build_config, options) <= _bytes_per_rank(machine, options, degrees):
                break
    else:
        if chosen and options.tensor_parallel_size is None and chosen.tensor_parallel_size < ranks:
            log.warning(
                "The weights may not fit: with %d ranks and these degrees tensor_parallel_size is only %d. "
                "A power of two for gpus splits them furthest.", ranks, chosen.tensor_parallel_size,
            )  # fmt: skip
    if chosen is None:
        last = candidates[-1] if given else candidates[0]
        raise InputError(
            f"{model.family.name} cannot run as {describe(last, model)}: {build_rank_zero(last)}. "
            f"{_advice(last, build_rank_zero)}"
        )
    if chosen.ring_degree > 1 and options.diffusion_kv_cache_dtype == "fp8":
        raise InputError("diffusion_kv_cache_dtype='fp8' does not work in a ring; use ulysses_degree, or leave it out.")

    if options.enable_expert_parallel and not chosen.enable_expert_parallel:
        log.warning("enable_expert_parallel has no effect: it needs a tensor_parallel_size above 1.")
    return chosen


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _candidates(options: Options, ranks: int, given: dict[str, int], model: Model, max_ar_tp: int) -> Iterator[Degrees]:
    """Yield every layout of so many ranks that agrees with the `given` degrees, the fastest first."""
    has_experts = any(isinstance(module, MoE) for module in model.networks.modules())
    experts = options.enable_expert_parallel and has_experts
    tensor_degrees = [*_divisors(ranks)[1:], 1] if experts else _divisors(ranks)  # one rank cannot split the experts
    cfg_degrees = (2, 1) if model.uses_cfg() else (1, 2)
    vae_degree = options.vae_patch_parallel_size or ranks
    for tensor, cfg, ring in itertools.product(tensor_degrees, cfg_degrees, _divisors(ranks)):
        ulysses, rest = divmod(ranks, tensor * cfg * ring)
        degrees = dict(zip(DENOISE_DEGREES, (tensor, ulysses, ring, cfg, 1), strict=True))
        if rest or not given.items() <= degrees.items():
            continue
        if not model.family.has_ar_phase:
            ar_degrees = [1]
        elif options.ar_tensor_parallel_size or (given and not options.gpus):
            ar_degrees = [options.ar_tensor_parallel_size or tensor]
        else:
            ar_degrees = [degree for degree in reversed(_divisors(ranks)) if degree <= max(max_ar_tp, tensor)]
        for ar in ar_degrees:
            yield Degrees(tensor, ulysses, ring, cfg, ar, vae_degree, enable_expert_parallel=experts and tensor > 1)


def describe(degrees: Degrees, model: Model) -> str:
    """Return a layout in words, for messages."""
    ar, phases = degrees.ar_tensor_parallel_size, f"{degrees} for denoising"
    if model.family.has_ar_phase:
        phases += f", TP{ar} for decoding" if ar > 1 else ", one device for decoding"
    return f"{phases}, the VAE in {degrees.vae_patch_parallel_size}"


def _advice(refused: Degrees, build_rank_zero: Callable[[Degrees], Model | InputError]) -> str:
    """Return a sentence that lists the degrees that would work in place of the `refused` ones."""

    def works(tensor: int, ar: int, ulysses: int = 1, ring: int = 1) -> bool:
        experts = refused.enable_expert_parallel
        degrees = Degrees(tensor, ulysses, ring, ar_tensor_parallel_size=ar, enable_expert_parallel=experts)
        return not isinstance(build_rank_zero(degrees), InputError)

    tensor = refused.tensor_parallel_size
    tensors = [degree for degree in range(1, 9) if works(degree, ar=degree)]
    if tensor not in tensors:
        return f"Up to 8, these values of tensor_parallel_size work: {tensors}. ring_degree may be any number."
    ulysses = [degree for degree in range(1, 9) if works(tensor, ar=tensor, ulysses=degree)]
    ar_degrees = [ar for ar in _divisors(refused.ranks) if works(tensor, ar, ring=refused.ranks // tensor)]
    return (
        f"With tensor_parallel_size={tensor}, ulysses_degree may be {ulysses}, ar_tensor_parallel_size "
        f"{ar_degrees}, and ring_degree any number."
    )


def _bytes_per_rank(machine: Machine, options: Options, degrees: Degrees) -> float:
    """Estimate the memory of one rank. The ranks measure what is really free once they have started.

    An estimate that is too high would have the ranks quantize, where more tensor parallelism would have fitted.
    """
    if not machine.on_gpu:
        return machine.bytes / degrees.ranks
    allowed = (options.gpu_memory_utilization or 1) * machine.bytes
    if options.names_a_gpu and machine.launch is None:
        return min(allowed, _USABLE * machine.bytes) / degrees.ranks - CONTEXT_BYTES
    overhead = CONTEXT_BYTES + estimated_nccl_bytes(World(degrees).layouts())
    return min(allowed - overhead, _USABLE * machine.bytes)
