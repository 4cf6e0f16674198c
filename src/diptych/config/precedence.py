"""The rule: key by key, the strongest layer that speaks of a phase wins."""

from collections.abc import Sequence

from diptych.config.dialects.vllm_omni_args import KEYS
from diptych.config.documents import error_at, unset_variable
from diptych.config.layer import OPTION, STAGE_CONFIGS, ConfigEntries, ConfigEntry, ConfigLayer
from diptych.config.notes import Notes
from diptych.config.options import Options, Phase
from diptych.config.sampling import AR_FIELDS
from diptych.errors import InputError

TENSOR, AR_TENSOR = "tensor_parallel_size", "ar_tensor_parallel_size"
DENOISE_ONLY = ("ulysses_degree", "ring_degree", "cfg_parallel_size", "vae_patch_parallel_size")
HANDOFF = ("connector", "connector_config", "max_inflight", "transfer_timeout")
SHARED = (*HANDOFF, "data_parallel_size", "distributed_executor_backend", "ray_address", "mode")

_BY_KEY = ("hf_overrides", "connector_config")


def weigh(layers: Sequence[ConfigLayer], notes: Notes) -> dict[Phase, ConfigEntries]:
    """Each phase's options. The AR phase's own degree is its tensor_parallel_size."""
    ar: ConfigEntries = {}
    denoise: ConfigEntries = {}
    shared: ConfigEntries = {}
    for layer in layers:
        for name, entry in sorted(layer.options.items(), key=lambda item: item[0] == AR_TENSOR):
            if name in SHARED:
                _share(shared, name, entry, layer.phase is not None, notes)
            elif name == AR_TENSOR:
                _put(ar, TENSOR, entry, notes)
            elif name == "gpus" and layer.phase and ar.get(name) is denoise.get(name):
                (ar if layer.phase == "ar" else denoise)[name] = entry  # a count for the whole lives on in the other
            else:
                if layer.phase != "ar":
                    _put(denoise, name, entry, notes)
                if layer.phase == "ar" and name in DENOISE_ONLY and entry.value != 1:
                    notes.warn(f"{entry} has no effect: the AR stage is split only by tensor_parallel_size.")
                left_out = name == TENSOR and layer.in_file and TENSOR in ar and ar[TENSOR].key == AR_TENSOR
                if layer.phase != "denoise" and name not in DENOISE_ONLY and not (left_out and layer.phase is None):
                    _put(ar, name, entry, notes)
    for entries in (ar, denoise):
        cache, config = entries.get("cache_backend"), entries.get("cache_config")
        theirs = [
            e.value
            for layer in layers
            if (e := layer.options.get("cache_backend")) and config and e.strength == config.strength
        ]
        if cache and theirs and cache.value not in theirs:
            notes.warn(f"{entries.pop('cache_config')} has no effect: it is for the cache that {cache} replaces.")
    connector, config = shared.get("connector"), shared.get("connector_config")
    declared = [layer.options["connector"].value for layer in layers if layer.in_file and "connector" in layer.options]
    if config and config.key == "extra" and connector and connector.value not in declared:
        del shared["connector_config"]  # it was for the file's connector
    return {"ar": ar | shared, "denoise": denoise | shared}


def weigh_sampling(layers: Sequence[ConfigLayer], notes: Notes) -> dict[Phase, ConfigEntries]:
    """A field goes to the phase that uses it, whichever stage it was given for. Both use a seed."""
    phases: dict[Phase, ConfigEntries] = {"ar": {}, "denoise": {}}
    for layer in layers:
        for name, entry in layer.sampling.items():
            user = layer.phase if name == "seed" else "ar" if name in AR_FIELDS else "denoise"
            for phase, entries in phases.items():
                if user in (None, phase):
                    _put(entries, name, entry, notes)
    ar, denoise = phases.values()
    if "seed" in ar and "seed" in denoise and ar["seed"].value != denoise["seed"].value:
        if ar["seed"].strength > denoise["seed"].strength:
            _put(denoise, "seed", ar["seed"], notes)
        else:
            notes.warn(f"{ar['seed']} holds only for text: a picture has one seed, which is {denoise['seed']}.")
    sides = [denoise[name] for name in ("height", "width") if name in denoise]
    if sides and (ratio := denoise.get("aspect_ratio")):
        strongest = max(side.strength for side in sides)
        if ratio.strength == strongest:
            raise InputError(f"The defaults have both {sides[0]} and {ratio}; keep a size or an aspect ratio.")
        for name in ("height", "width") if ratio.strength > strongest else ("aspect_ratio",):
            if lost := denoise.pop(name, None):
                overrule(lost, ratio if name != "aspect_ratio" else sides[0], notes)
    if ("height" in denoise) != ("width" in denoise):
        raise InputError(f"The defaults have only {sides[0]}; give both height and width, or neither.")
    return phases


def overrule(lost: ConfigEntry, winner: ConfigEntry, notes: Notes) -> None:
    """Options are expected to win, so each that does not is named."""
    if winner.strength >= STAGE_CONFIGS > lost.strength >= OPTION:
        notes.warn(
            f"{lost} is overruled by {winner}, as a stage_configs_path file beats options. Edit the file, or pass it "
            "as --deploy-config."
        )


def _put(entries: ConfigEntries, name: str, entry: ConfigEntry, notes: Notes) -> None:
    if earlier := entries.get(name):
        if name in _BY_KEY and isinstance(earlier.value, dict) and isinstance(entry.value, dict):
            if any(earlier.value.get(key, value) != value for key, value in entry.value.items()):
                overrule(earlier, entry, notes)
            entry = entry._replace(value=earlier.value | entry.value)
        elif earlier.value != entry.value:
            overrule(earlier, entry, notes)
    entries[name] = entry


def _share(shared: ConfigEntries, name: str, entry: ConfigEntry, of_a_stage: bool, notes: Notes) -> None:
    earlier = shared.get(name)
    if of_a_stage and earlier and earlier.strength == entry.strength and earlier.value != entry.value:
        notes.warn(f"{earlier} has no effect: the stages have one {name}, which is {entry}.")
    _put(shared, name, entry, notes)


def check(entries: ConfigEntries) -> ConfigEntries:
    """Those that are options. Values are judged only now, so that one which has lost does no harm."""
    for name, entry in entries.items():
        if entry.source != "option" and (variable := unset_variable(entry.value)):
            raise error_at(entry.source, f"{entry.key} needs the environment variable {variable}, which is not set.")
        if name in KEYS and not KEYS[name].is_neutral(entry.value):
            raise error_at(entry.source, f"{entry.key} is {entry.value!r}, but {KEYS[name].refusal}.")
    options = {name: entry for name, entry in entries.items() if name not in KEYS}
    for name, entry in options.items():
        if entry.source != "option" or entry.key != name:
            try:
                Options(**{name: entry.value})
            except InputError as error:
                problem = str(error).removeprefix("Invalid options: ").replace(name, entry.key, 1)
                raise error_at(entry.source, problem) from None
    as_options(options)
    return options


def as_options(entries: ConfigEntries) -> Options:
    return Options(**{name: entry.value for name, entry in entries.items()})
