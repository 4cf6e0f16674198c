"""Decides whether the AR phase and denoising can run as one stage, and merges their options if so."""

import math

from diptych.config.documents import WarningLog
from diptych.config.layer import ConfigEntries
from diptych.config.options import DEFAULTS, DENOISE_DEGREES, Options, Topic, options_about
from diptych.config.precedence import AR_TP_SIZE, DENOISE_ONLY, DISAGGREGATION_OPTIONS, PP_SIZE, TP_SIZE

_WEIGHT_OPTIONS = options_about(Topic.MODEL)
# The two phases of one stage may have different values of these.
_MAY_DIFFER = (TP_SIZE, "devices", "gpu_memory_utilization", "attention_backend")


def names_degrees(entries: ConfigEntries) -> bool:
    """Return whether a degree of denoising is given. `pipeline_parallel_size=1` only rules out a pipeline."""
    return any(name in entries and (name, entries[name].value) != (PP_SIZE, 1) for name in DENOISE_DEGREES)


def min_ranks(entries: ConfigEntries) -> int | None:
    """Return the fewest ranks that one replica needs for its parallel degrees, or None if no degree is given."""
    if names_degrees(entries):
        return math.prod(entries[name].value for name in DENOISE_DEGREES if name in entries)
    sizes = [entries[name].value for name in (AR_TP_SIZE, "vae_patch_parallel_size") if name in entries]
    return max(sizes, default=None)


def replicas(entries: ConfigEntries) -> int:
    return entries["data_parallel_size"].value if "data_parallel_size" in entries else 1


def same_devices(ar: ConfigEntries, denoise: ConfigEntries) -> bool:
    """Return whether both phases list the same devices, or neither lists any."""
    one, other = (sorted(entries["devices"].value) if "devices" in entries else None for entries in (ar, denoise))
    return one == other


def conflict(ar: ConfigEntries, denoise: ConfigEntries) -> str | None:
    """Describe what keeps two phases on the same devices from sharing their weights. Return None if nothing does."""
    for name in Options.model_fields:
        one, other = ar.get(name), denoise.get(name)
        if name in _WEIGHT_OPTIONS:
            default = getattr(DEFAULTS, name)
            values = [default if entry is None or entry.value == "none" else entry.value for entry in (one, other)]
            if values[0] != values[1]:
                unset = f"no {name}"
                return f"{one or unset} for the AR phase and {other or unset} for denoising"
        elif name not in _MAY_DIFFER and one and other and one.value != other.value:
            return f"{one} for the AR phase and {other} for denoising"
    pipeline = denoise[PP_SIZE].value if PP_SIZE in denoise else 1
    if PP_SIZE in ar and ar[PP_SIZE].value != pipeline and min_ranks(denoise):
        return f"{ar[PP_SIZE]} for the AR phase and other degrees for denoising"
    ar_tp, denoise_tp = ar.get(TP_SIZE), denoise.get(TP_SIZE)
    if not ar_tp or ar_tp is denoise_tp or ar_tp.key == AR_TP_SIZE:
        return None
    ranks = min_ranks(denoise) or ar_tp.value
    if (gpus := denoise.get("gpus")) and gpus.priority <= ar_tp.priority:
        per_replica = max(gpus.value // replicas(denoise), 1)
        if gpus.priority == ar_tp.priority or per_replica % ranks == 0:
            ranks = per_replica
    ranks = max(ranks // pipeline, 1)  # that hold the same layers
    if ranks % ar_tp.value or (denoise_tp and ar_tp.value % denoise_tp.value):
        return (
            f"{ar_tp} for the AR phase, which should divide denoising's {ranks} ranks and be a multiple of its TP size"
        )
    return None


def join(ar: ConfigEntries, denoise: ConfigEntries, log: WarningLog) -> ConfigEntries:
    """Return the options of a single stage that runs both phases."""
    joined = {name: entry for name, entry in ar.items() if name != TP_SIZE} | denoise
    if TP_SIZE in ar and ar[TP_SIZE] is not denoise.get(TP_SIZE):
        joined[AR_TP_SIZE] = ar[TP_SIZE]
    for name in ar.keys() ^ denoise.keys():
        if name in (TP_SIZE, *DENOISE_ONLY, "enable_expert_parallel", "vae_use_tiling", "devices", "gpus"):
            continue
        if joined[name].value != getattr(DEFAULTS, name) and (name, joined[name].value) != (PP_SIZE, 1):
            log.warn(f"{joined[name]} applies to both phases, because they share one copy of the weights.")
    one, other = ar.get("attention_backend"), denoise.get("attention_backend")
    if one and other and one.value != other.value:
        log.warn(f"{one} has no effect: the phases share one copy of the weights, and both use {other}.")
    one, other = ar.get("gpu_memory_utilization"), denoise.get("gpu_memory_utilization")
    if one and other and one is not other:
        total = min(round(one.value + other.value, 6), max(one.value, other.value, 0.95))
        joined["gpu_memory_utilization"] = other._replace(value=total)
        log.warn(f"{one} and {other} become {total:g} together, because the phases share one copy of the weights.")
    return without_disaggregation(joined, log)


def ar_stage_only(ar: ConfigEntries, denoise: ConfigEntries, log: WarningLog) -> ConfigEntries:
    """Return the options of an AR stage that runs alone, and warn of those that only denoising would use."""
    for name in DENOISE_ONLY:
        if name in denoise and denoise[name].value != 1:
            log.warn(f"{denoise[name]} has no effect: only the AR stage runs, which tensor_parallel_size splits.")
    return without_disaggregation(ar, log)


def without_disaggregation(entries: ConfigEntries, log: WarningLog) -> ConfigEntries:
    """Return the options of a stage that has no partner, and warn of those that are for a pair of stages."""
    for name in DISAGGREGATION_OPTIONS:
        if name in entries:
            log.no_effect(name, entries[name].source)
    return {name: entry for name, entry in entries.items() if name not in DISAGGREGATION_OPTIONS}
