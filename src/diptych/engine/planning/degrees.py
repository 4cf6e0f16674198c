"""Chooses the parallel degrees. A layout that the model cannot take is refused before anything is loaded."""

import itertools
import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from diptych.config.options import DENOISE_DEGREES, Options
from diptych.engine.planning.dry_run import DryRun, building_to_measure
from diptych.engine.planning.hardware import Machine
from diptych.engine.planning.search import LayoutSearch
from diptych.engine.planning.topology import find_topology
from diptych.errors import InputError
from diptych.layers.block_stack import BlockStack
from diptych.layers.build_config import BuildConfig
from diptych.layers.moe import MoE
from diptych.parallel import Degrees
from diptych.runtime.model import Model, build_on_meta

log = logging.getLogger("diptych")


def count_ranks_of(options: Options) -> int:
    """Return the number of ranks that some options ask for."""
    if _names_degrees(options):
        return options.gpus or math.prod(_given_degrees(options).values())
    return options.gpus or max(options.ar_tensor_parallel_size or 1, options.vae_patch_parallel_size or 1)


def choose_degrees(build: Callable[[BuildConfig], Model], options: Options) -> Degrees:
    """Return the degrees that the options give, with the open ones chosen for this machine's first devices."""
    machine = Machine.find(options)
    topology = find_topology(machine, options, [range(count_ranks_of(options))])
    return best_degrees(LayoutSearch(DryRun(building_to_measure(build), options, machine, topology)))


def best_degrees(search: LayoutSearch) -> Degrees:
    """Return the quickest layout that agrees with the options, and is as exact as the memory allows."""
    options, model = search.dry_run.options, search.model
    _check_sizes(options, model)
    layouts = candidates(search)
    if not layouts:
        named = " x ".join(f"{name}={degree}" for name, degree in _given_degrees(options).items())
        raise InputError(
            f"gpus is {options.gpus}, which {named} cannot fill: the degrees of denoising must multiply to it."
        )

    def obstacle(degrees: Degrees) -> InputError | None:
        """Return the error that says why the model cannot be split so, if it cannot."""
        try:
            build_on_meta(search.dry_run.build, search.dry_run.build_config(degrees))
        except InputError as error:
            return error
        return None

    best = next(search.ranked(layouts), None) if len(layouts) > 1 else None
    chosen = best.degrees if best else next((degrees for degrees in layouts if not obstacle(degrees)), None)
    if chosen is None:
        refused = layouts[0]
        advice = _advice(refused, lambda degrees: not obstacle(degrees))
        reason = str(obstacle(refused)).removesuffix(".")
        raise InputError(f"{model.family.name} cannot run as {describe(refused, model)}: {reason}. {advice}")
    if chosen.ring_degree > 1 and options.diffusion_kv_cache_dtype == "fp8":
        raise InputError("diffusion_kv_cache_dtype='fp8' does not work in a ring; use ulysses_degree, or leave it out.")
    if options.enable_expert_parallel and not chosen.enable_expert_parallel:
        log.warning("enable_expert_parallel has no effect: it needs a tensor_parallel_size above 1.")
    return chosen


def candidates(search: LayoutSearch) -> list[Degrees]:
    """Return every layout that agrees with the options. Those that split the weights less come first."""
    layouts = _degrees_that_agree(search.dry_run.options, search.model)
    return [each for degrees in layouts for each in search.with_partitions(degrees)]


def _degrees_that_agree(options: Options, model: Model) -> Iterator[Degrees]:
    ranks, given = count_ranks_of(options), _given_degrees(options)
    has_experts = any(isinstance(module, MoE) for module in model.networks.modules())
    pipelines = _divisors(ranks) if _has_block_stack(model) else [1]
    unsupported = {name: 1 for name in DENOISE_DEGREES if name not in model.family.options}
    has_fp8_attention = options.diffusion_kv_cache_dtype == "fp8"  # which does not work in a ring
    rings = [options.ring_degree or 1] if has_fp8_attention else _divisors(ranks)
    for pipeline, tensor, ring, cfg in itertools.product(pipelines, _divisors(ranks), rings, (1, 2)):
        ulysses, rest = divmod(ranks, pipeline * tensor * ring * cfg)
        degrees = dict(zip(DENOISE_DEGREES, (tensor, ulysses, ring, cfg, pipeline), strict=True))
        if rest or not (unsupported | given).items() <= degrees.items():
            continue
        if not model.family.has_ar_phase:
            ar_degrees = [1]
        elif options.ar_tensor_parallel_size or (_names_degrees(options) and not options.gpus):
            ar_degrees = [options.ar_tensor_parallel_size or tensor]
        else:
            ar_degrees = _divisors(ranks // pipeline)[::-1]
        for ar in ar_degrees:
            if ranks // pipeline % ar == 0:
                yield Degrees(
                    **degrees,
                    ar_tensor_parallel_size=ar,
                    vae_patch_parallel_size=options.vae_patch_parallel_size or ranks,
                    enable_expert_parallel=options.enable_expert_parallel and has_experts and tensor > 1,
                    pipeline_layer_partition=options.pipeline_layer_partition or (),
                )


def describe(degrees: Degrees, model: Model) -> str:
    """Return a layout in words, for messages."""
    phases = f"{degrees} for denoising"
    if model.family.has_ar_phase:
        phases += f", {for_decoding(degrees)} for decoding"
    if degrees.pipeline_layer_partition:
        phases += f", the layers as {':'.join(map(str, degrees.pipeline_layer_partition))}"
    return f"{phases}, the VAE in {degrees.vae_patch_parallel_size}"


def for_decoding(degrees: Degrees) -> Degrees:
    """Return the degrees that split the AR phase."""
    return Degrees(degrees.ar_tensor_parallel_size, pipeline_parallel_size=degrees.pipeline_parallel_size)


def _given_degrees(options: Options) -> dict[str, int]:
    given = {name: degree for name in DENOISE_DEGREES if (degree := getattr(options, name))}
    if options.pipeline_layer_partition:
        given.setdefault("pipeline_parallel_size", len(options.pipeline_layer_partition))
    return given


def _names_degrees(options: Options) -> bool:
    """Return whether a degree of denoising is given. `pipeline_parallel_size=1` only rules out a pipeline."""
    return _given_degrees(options) not in ({}, {"pipeline_parallel_size": 1})


def _has_block_stack(model: Model) -> bool:
    return any(isinstance(module, BlockStack) for module in model.networks.modules())


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _check_sizes(options: Options, model: Model) -> None:
    """Refuse sizes that contradict each other, or that no layout of this model has."""
    ranks, pipeline = count_ranks_of(options), _given_degrees(options).get("pipeline_parallel_size", 1)
    if (partition := options.pipeline_layer_partition) and len(partition) != pipeline:
        raise InputError(
            f"pipeline_layer_partition has {len(partition)} entries, but pipeline_parallel_size is {pipeline}. "
            "Give one for each pipeline rank, or leave it out."
        )
    if pipeline > 1 and not _has_block_stack(model):
        raise InputError(
            f"{model.family.name} has no pipeline parallelism, since its blocks are not in a BlockStack. "
            "Use tensor_parallel_size to split its weights."
        )
    decoding = "denoise" if pipeline == 1 else "hold the same layers"
    groups = {"ar_tensor_parallel_size": (pipeline, decoding), "vae_patch_parallel_size": (1, "denoise")}
    for name, (count, which) in groups.items():
        size = ranks // count
        if (degree := getattr(options, name)) and size % degree:
            raise InputError(
                f"{name} is {degree}, but it must divide the {size} ranks that {which}: use one of "
                f"{_divisors(size)}, or add ranks with gpus={count * math.lcm(size, degree)}."
            )


def _advice(refused: Degrees, can_run: Callable[[Degrees], bool]) -> str:
    """Return a sentence that lists the degrees that would work in place of the `refused` ones."""

    def works(tensor: int, ar: int, ulysses: int = 1, ring: int = 1) -> bool:
        experts = refused.enable_expert_parallel
        degrees = Degrees(tensor, ulysses, ring, ar_tensor_parallel_size=ar, enable_expert_parallel=experts)
        return can_run(degrees)

    tensor, ranks = refused.tensor_parallel_size, refused.ranks_per_layer
    tensors = [degree for degree in range(1, 9) if works(degree, ar=degree)]
    if tensor not in tensors:
        return f"Up to 8, these values of tensor_parallel_size work: {tensors}. ring_degree may be any number."
    if can_run(replace(refused, pipeline_parallel_size=1, pipeline_layer_partition=(), vae_patch_parallel_size=1)):
        return "The other degrees work."
    ulysses = [degree for degree in range(1, 9) if works(tensor, ar=tensor, ulysses=degree)]
    ar_degrees = [ar for ar in _divisors(ranks) if works(tensor, ar, ring=ranks // tensor)]
    return (
        f"With tensor_parallel_size={tensor}, ulysses_degree may be {ulysses}, ar_tensor_parallel_size "
        f"{ar_degrees}, and ring_degree any number."
    )
