"""The precedence rule: for each key and each phase, the layer of the highest priority wins."""

from collections.abc import Sequence

from diptych.config.dialects.vllm_omni_args import KEYS
from diptych.config.documents import WarningLog, error_at, unset_variable
from diptych.config.layer import OPTION, STAGE_CONFIGS, ConfigEntries, ConfigEntry, ConfigLayer
from diptych.config.options import Options, Phase, Topic, options_about
from diptych.errors import InputError
from diptych.request import Tag, fields_tagged
from diptych.utils.validation import InvalidFieldsError

TP_SIZE, AR_TP_SIZE = "tensor_parallel_size", "ar_tensor_parallel_size"
PP_SIZE, PP_PARTITION = "pipeline_parallel_size", "pipeline_layer_partition"
DENOISE_ONLY = ("ulysses_degree", "ring_degree", "cfg_parallel_size", "vae_patch_parallel_size")
DISAGGREGATION_OPTIONS = options_about(Topic.DISAGGREGATION)
SHARED_BY_STAGES = (
    *DISAGGREGATION_OPTIONS,
    "data_parallel_size",
    "distributed_executor_backend",
    "ray_address",
    "mode",
)

_MERGED_BY_KEY = ("hf_overrides", "connector_config")


def merge_options(layers: Sequence[ConfigLayer], log: WarningLog) -> dict[Phase, ConfigEntries]:
    """Return each phase's options. `ar_tensor_parallel_size` becomes the AR phase's `tensor_parallel_size`."""
    ar: ConfigEntries = {}
    denoise: ConfigEntries = {}
    shared: ConfigEntries = {}
    for layer in layers:
        # The AR phase's own TP size comes last, so that it replaces the general one of the same layer.
        for name, entry in sorted(layer.options.items(), key=lambda item: item[0] == AR_TP_SIZE):
            if name in SHARED_BY_STAGES:
                _put_shared(shared, name, entry, layer.phase is not None, log)
            elif name == AR_TP_SIZE:
                _put(ar, TP_SIZE, entry, log)
            elif name == "gpus" and layer.phase and ar.get(name) is denoise.get(name):
                # One phase's GPU count replaces the deployment's count only for that phase.
                (ar if layer.phase == "ar" else denoise)[name] = entry
            else:
                if layer.phase != "ar":
                    _put(denoise, name, entry, log)
                elif name in DENOISE_ONLY and entry.value != 1:
                    log.warn(
                        f"{entry} has no effect: the AR stage is split only by tensor_parallel_size and a pipeline."
                    )
                if _applies_to_ar(name, layer, ar):
                    _put(ar, name, entry, log)
    for entries in (ar, denoise):
        _drop_stale_cache_config(entries, layers, log)
    _drop_stale_connector_config(shared, layers)
    return {"ar": ar | shared, "denoise": denoise | shared}


def _applies_to_ar(name: str, layer: ConfigLayer, ar: ConfigEntries) -> bool:
    if layer.phase == "denoise" or name in DENOISE_ONLY:
        return False
    # A file's TP size for both phases does not replace an explicit ar_tensor_parallel_size.
    has_own_tp_size = TP_SIZE in ar and ar[TP_SIZE].key == AR_TP_SIZE
    return not (name == TP_SIZE and has_own_tp_size and layer.in_file and layer.phase is None)


def _drop_stale_cache_config(entries: ConfigEntries, layers: Sequence[ConfigLayer], log: WarningLog) -> None:
    """Drop a `cache_config` that was written for a `cache_backend` which a higher priority has replaced."""
    backend, config = entries.get("cache_backend"), entries.get("cache_config")
    if not backend or not config:
        return
    peers = [layer.options for layer in layers if layer.priority == config.priority]
    intended = [options["cache_backend"].value for options in peers if "cache_backend" in options]
    if intended and backend.value not in intended:
        del entries["cache_config"]
        log.warn(f"{config} has no effect: it is for the cache that {backend} replaces.")


def _drop_stale_connector_config(shared: ConfigEntries, layers: Sequence[ConfigLayer]) -> None:
    """Drop the `extra` settings of a file's connector if an option has chosen another connector."""
    connector, config = shared.get("connector"), shared.get("connector_config")
    declared = [layer.options["connector"].value for layer in layers if layer.in_file and "connector" in layer.options]
    if config and config.key == "extra" and connector and connector.value not in declared:
        del shared["connector_config"]


def merge_sampling(layers: Sequence[ConfigLayer], log: WarningLog) -> dict[Phase, ConfigEntries]:
    """Return each phase's defaults for request fields.

    A field goes to the phase that uses it, whichever stage it was given for. Both phases use a seed.
    """
    defaults: dict[Phase, ConfigEntries] = {"ar": {}, "denoise": {}}
    for layer in layers:
        for name, entry in layer.sampling.items():
            if name == "seed":
                phases = [layer.phase] if layer.phase else list(defaults)
            else:
                phases = ["ar" if name in fields_tagged(Tag.AR) else "denoise"]
            for phase in phases:
                _put(defaults[phase], name, entry, log)
    ar, denoise = defaults.values()
    if "seed" in ar and "seed" in denoise and ar["seed"].value != denoise["seed"].value:
        if ar["seed"].priority > denoise["seed"].priority:
            _put(denoise, "seed", ar["seed"], log)
        else:
            log.warn(f"{ar['seed']} applies only to text: an image request has one seed, which is {denoise['seed']}.")
    _keep_one_size(denoise, log)
    _check_lora_scales(denoise)
    if "sigmas" in denoise and "num_inference_steps" in denoise:
        lost, winner = sorted((denoise["num_inference_steps"], denoise["sigmas"]), key=lambda entry: entry.priority)
        del denoise["sigmas" if lost is denoise["sigmas"] else "num_inference_steps"]
        log.warn(f"{lost} has no effect: {winner} sets the number of steps.")
    return defaults


def _check_lora_scales(defaults: ConfigEntries) -> None:
    """Refuse a default list of scales that does not match the default LoRAs."""
    scales, loras = defaults.get("lora_scale"), defaults.get("lora")
    count = len(loras.value) if loras and isinstance(loras.value, tuple) else 1
    if scales and isinstance(scales.value, tuple) and len(scales.value) not in (1, count):
        raise InputError(f"{scales} does not match {loras or 'any default LoRA'}; give one scale, or one for each.")


def _keep_one_size(defaults: ConfigEntries, log: WarningLog) -> None:
    """Keep either height and width or the aspect ratio, whichever has the higher priority."""
    sides = [defaults[name] for name in ("height", "width") if name in defaults]
    if sides and (ratio := defaults.get("aspect_ratio")):
        size_priority = max(side.priority for side in sides)
        if ratio.priority == size_priority:
            raise InputError(f"The defaults have both {sides[0]} and {ratio}; keep a size or an aspect ratio.")
        if ratio.priority < size_priority:
            warn_overruled(defaults.pop("aspect_ratio"), sides[0], log)
        else:
            for name in sorted(defaults.keys() & {"height", "width"}):
                warn_overruled(defaults.pop(name), ratio, log)
    if ("height" in defaults) != ("width" in defaults):
        raise InputError(f"The defaults have only {sides[0]}; give both height and width, or neither.")


def warn_overruled(lost: ConfigEntry, winner: ConfigEntry, log: WarningLog) -> None:
    """Warn if an option has lost to a `stage_configs_path` file, because users expect their options to win."""
    if winner.priority >= STAGE_CONFIGS > lost.priority >= OPTION:
        log.warn(
            f"{lost} is overruled by {winner}, because a stage_configs_path file overrides options. Edit the file, "
            "or pass it as --deploy-config."
        )


def _put(entries: ConfigEntries, name: str, entry: ConfigEntry, log: WarningLog) -> None:
    """Replace the earlier entry of this name, or merge the two if the option is merged key by key."""
    if earlier := entries.get(name):
        if name in _MERGED_BY_KEY and isinstance(earlier.value, dict) and isinstance(entry.value, dict):
            if any(earlier.value.get(key, value) != value for key, value in entry.value.items()):
                warn_overruled(earlier, entry, log)
            entry = entry._replace(value=earlier.value | entry.value)
        elif earlier.value != entry.value:
            warn_overruled(earlier, entry, log)
    entries[name] = entry


def _put_shared(shared: ConfigEntries, name: str, entry: ConfigEntry, for_one_stage: bool, log: WarningLog) -> None:
    """Set an option of which all stages have one value, and warn if two stages give different ones."""
    earlier = shared.get(name)
    if for_one_stage and earlier and earlier.priority == entry.priority and earlier.value != entry.value:
        log.warn(f"{earlier} has no effect: the stages have one {name}, which is {entry}.")
    _put(shared, name, entry, log)


def check_options(entries: ConfigEntries) -> ConfigEntries:
    """Validate the entries that have won, and return those that are fields of `Options`.

    Values are validated only now, so that a bad one does no harm if another layer has replaced it.
    """
    for name, entry in entries.items():
        if entry.source != "option" and (variable := unset_variable(entry.value)):
            raise error_at(entry.source, f"{entry.key} needs the environment variable {variable}, which is not set.")
        if name in KEYS and not KEYS[name].is_neutral(entry.value):
            raise error_at(entry.source, f"{entry.key} is {entry.value!r}, but {KEYS[name].unsupported}.")
    options = {name: entry for name, entry in entries.items() if name not in KEYS}
    for name, entry in options.items():
        if entry.source != "option" or entry.key != name:
            try:
                Options(**{name: entry.value})
            except InvalidFieldsError as error:
                raise error_at(entry.source, error.details(spellings={name: entry.key})) from None
    as_options(options)
    return options


def as_options(entries: ConfigEntries) -> Options:
    return Options(**{name: entry.value for name, entry in entries.items()})
