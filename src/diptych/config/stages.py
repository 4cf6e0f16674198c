"""Whether the two phases are one stage or two."""

import math

from diptych.config.layer import ConfigEntries
from diptych.config.notes import Notes
from diptych.config.options import DENOISE_DEGREES, Options
from diptych.config.precedence import AR_TENSOR, DENOISE_ONLY, HANDOFF, TENSOR

_OF_THE_WEIGHTS = ("device", "dtype", "quantization", "load_format", "revision", "hf_overrides")
_OF_A_PHASE = (TENSOR, "devices", "gpu_memory_utilization")


def least_ranks(entries: ConfigEntries) -> int | None:
    """Of one replica, as far as its degrees say."""
    if degrees := [entries[name].value for name in DENOISE_DEGREES if name in entries]:
        return math.prod(degrees)
    return max(
        (entries[name].value for name in (AR_TENSOR, "vae_patch_parallel_size") if name in entries), default=None
    )


def replicas(entries: ConfigEntries) -> int:
    return entries["data_parallel_size"].value if "data_parallel_size" in entries else 1


def same_devices(ar: ConfigEntries, denoise: ConfigEntries) -> bool:
    one, other = (sorted(entries["devices"].value) if "devices" in entries else None for entries in (ar, denoise))
    return one == other


def difference(ar: ConfigEntries, denoise: ConfigEntries) -> str | None:
    """What keeps two stages on the same devices from sharing their weights."""
    for name in Options.model_fields:
        one, other = ar.get(name), denoise.get(name)
        if name in _OF_THE_WEIGHTS:
            default = Options.model_fields[name].get_default(call_default_factory=True)
            values = [default if entry is None or entry.value == "none" else entry.value for entry in (one, other)]
            if values[0] != values[1]:
                return f"{one or f'no {name}'} for writing and {other or f'no {name}'} for denoising"
        elif name not in _OF_A_PHASE and one and other and one.value != other.value:
            return f"{one} for writing and {other} for denoising"
    writing, tensor = ar.get(TENSOR), denoise.get(TENSOR)
    if not writing or writing is tensor or writing.key == AR_TENSOR:
        return None
    ranks = least_ranks(denoise) or writing.value
    if (gpus := denoise.get("gpus")) and gpus.strength <= writing.strength:
        each = max(gpus.value // replicas(denoise), 1)
        ranks = each if gpus.strength == writing.strength or each % ranks == 0 else ranks
    if ranks % writing.value or (tensor and writing.value % tensor.value):
        return f"{writing} for writing, which should divide denoising's {ranks} ranks and be a multiple of its own"
    return None


def join(ar: ConfigEntries, denoise: ConfigEntries, notes: Notes) -> ConfigEntries:
    """The options of one stage that runs both phases."""
    joined = {name: entry for name, entry in ar.items() if name != TENSOR} | denoise
    if TENSOR in ar and ar[TENSOR] is not denoise.get(TENSOR):
        joined[AR_TENSOR] = ar[TENSOR]
    for name in ar.keys() ^ denoise.keys():
        if name in (TENSOR, *DENOISE_ONLY, "enable_expert_parallel", "vae_use_tiling", "devices", "gpus"):
            continue
        if joined[name].value != Options.model_fields[name].default:
            notes.warn(f"{joined[name]} holds for both phases, as they share one copy of the weights.")
    one, other = ar.get("gpu_memory_utilization"), denoise.get("gpu_memory_utilization")
    if one and other and one is not other:
        total = min(round(one.value + other.value, 6), max(one.value, other.value, 0.95))
        joined["gpu_memory_utilization"] = other._replace(value=total)
        notes.warn(f"{one} and {other} become {total:g} together, as the phases share one copy of the weights.")
    return without_handoff(joined, notes)


def only_writing(ar: ConfigEntries, denoise: ConfigEntries, notes: Notes) -> ConfigEntries:
    for name in DENOISE_ONLY:
        if name in denoise and denoise[name].value != 1:
            notes.warn(f"{denoise[name]} has no effect: only the AR stage runs, which tensor_parallel_size splits.")
    return without_handoff(ar, notes)


def without_handoff(entries: ConfigEntries, notes: Notes) -> ConfigEntries:
    for name in HANDOFF:
        if name in entries:
            notes.idle(name, entries[name].source)
    return {name: entry for name, entry in entries.items() if name not in HANDOFF}
