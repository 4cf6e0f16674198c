"""Reads engine arguments, under our names or vLLM-Omni's, into a `ConfigLayer`.

The table of vLLM-Omni's names is in `vllm_omni_args`. Options, stage overrides and all config files are read here.
"""

import contextlib
import json
from collections.abc import Collection, Mapping
from typing import Any

from diptych.config import sampling
from diptych.config.dialects.vllm_omni_args import KEYS, NESTED_KEYS, RESIDUAL_CACHES, VALUE_ALIASES, stored_backend
from diptych.config.documents import ConfigSection, error_at
from diptych.config.layer import ConfigLayer, positive_int
from diptych.config.options import CONFIG_FILE_OPTIONS, Options
from diptych.errors import InputError
from diptych.utils.validation import nearest, suggest

_OFFLOAD_MODES: Mapping[Any, str] = {"module": "enable_cpu_offload", "layer": "enable_layerwise_offload"}
_DENOISER_COMPONENTS = ("transformer", "default")
_OTHER_COMPONENTS = ("vae", "text_encoder", "language_model", "vision_language_encoder")


def read_engine_args(layer: ConfigLayer, section: ConfigSection, skip: Collection[str] = ()) -> ConfigLayer:
    """Read `section` into `layer`, and return the layer. `skip` names the keys that the caller reads itself."""
    _read_section(layer, section, skip)
    _expand_sequence_parallel_size(layer)
    if (partition := layer.options.get("pipeline_layer_partition")) and isinstance(partition.value, tuple):
        layer.options.setdefault("pipeline_parallel_size", partition._replace(value=len(partition.value)))
    return layer


def set_translated(layer: ConfigLayer, name: str, key: str, value: Any, source: str) -> None:
    """Set an option as `ConfigLayer.set` does, after translating another engine's word for its value."""
    if isinstance(value, str):
        value = VALUE_ALIASES.get(name, {}).get(value.lower(), value)
    if name == "cache_backend" and value in RESIDUAL_CACHES:
        layer.log.warn(f"{key}={value} ({source}) is run as the cache 'residual', which may skip other steps.")
        value = "residual"
    if layer.in_file and name == "attention_backend":
        value = stored_backend(value, f"{key}={value} ({source})", layer.log.warn)
    if layer.in_file and name == "hf_overrides" and isinstance(value, dict):
        # These overrides only steer vLLM's own RoPE.
        mrope = [field for field, content in value.items() if isinstance(content, dict) and "mrope_section" in content]
        for field in mrope:
            layer.log.no_effect(f"hf_overrides.{field}", source)
        value = {field: content for field, content in value.items() if field not in mrope}
        if not value:
            return
    layer.set(name, key, value, source)


def _read_section(layer: ConfigLayer, section: ConfigSection, skip: Collection[str]) -> None:
    # The key that is read last wins. As in vLLM-Omni, that is the nested one in a file and the flat one elsewhere.
    for key in sorted(section, key=lambda key: key in NESTED_KEYS, reverse=not layer.in_file):
        value, source = section[key], section.source_of(key)
        if key in skip:
            continue
        if key not in Options.model_fields and key not in KEYS:
            raise _unknown_key(key, source, skip)
        if value is None:
            continue
        if key in NESTED_KEYS:
            _read_section(layer, section.section(key), [name for name in skip if name == "model_stage"])
        elif key == "default_sampling_params":
            layer.read_sampling(section.section(key))
        elif key in CONFIG_FILE_OPTIONS:
            raise error_at(source, f"{key} can only be given as an option; a file includes another with base_config.")
        elif key in Options.model_fields:
            set_translated(layer, key, key, value, source)
        else:
            _read_vllm_omni_key(layer, key, value, source)


def _unknown_key(key: str, source: str, also_known: Collection[str]) -> InputError:
    if key in sampling.accepted_keys() and source != "option":
        return error_at(source, f"{key!r} is unknown; it belongs under default_sampling_params")
    ours = [*Options.model_fields, *also_known]
    near = nearest(key, [*ours, *KEYS])  # vLLM-Omni's names are suggested but never listed
    return error_at(source, f"{key!r} is unknown; {suggest(key, [near] if near else ours)}")


def _read_vllm_omni_key(layer: ConfigLayer, key: str, value: Any, source: str) -> None:
    rule = KEYS[key]
    if rule.means == "quantization_config":
        _read_quantization_config(layer, key, value, source)
    elif rule.means == "attention_config":
        _read_attention_config(layer, key, value, source)
    elif rule.means == "diffusion_offload_config":
        _read_offload_config(layer, key, value, source)
    elif rule.means in sampling.accepted_keys():
        layer.read_sampling(ConfigSection({key: value}, source))
    elif rule.means or rule.unsupported:  # an unsupported value is an error only if no other layer replaces it
        set_translated(layer, rule.means or key, key, value, source)
    elif not rule.is_neutral(value) and (layer.in_file or value is not False):
        layer.log.no_effect(key, source)


def _read_quantization_config(layer: ConfigLayer, key: str, value: Any, source: str) -> None:
    """Read a method's name, or a mapping that holds it. The mapping may be JSON text."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = json.loads(value)
    if not isinstance(value, Mapping):
        set_translated(layer, "quantization", key, value, source)
        return
    section = value if isinstance(value, ConfigSection) else ConfigSection(value, source)
    if section.keys() & {*_DENOISER_COMPONENTS, *_OTHER_COMPONENTS}:
        _read_quantization_by_component(layer, key, section)
        return
    section.check_keys(("method", "quant_method", "ignored_layers", "activation_scheme"))
    for name, content in section.items():
        if name != "activation_scheme":
            option = name if name == "ignored_layers" else "quantization"
            set_translated(layer, option, f"{key}.{name}", content, section.source_of(name))
        elif content not in (None, "dynamic"):
            raise error_at(section.source_of(name), f"{name} is {content!r}, but only 'dynamic' scales are supported.")


def _read_quantization_by_component(layer: ConfigLayer, key: str, section: ConfigSection) -> None:
    """Read a config for each component, as in {"transformer": {"method": "fp8"}, "vae": null}."""
    section.check_keys((*_DENOISER_COMPONENTS, *_OTHER_COMPONENTS))
    if name := next((name for name in _DENOISER_COMPONENTS if name in section), None):
        _read_quantization_config(layer, f"{key}.{name}", section[name] or "none", section.source_of(name))
    for other in _OTHER_COMPONENTS:
        if section.get(other) not in (None, "none"):
            layer.log.no_effect(f"{key}.{other}", section.source_of(other))


def _read_attention_config(layer: ConfigLayer, key: str, value: Any, source: str) -> None:
    """Read vLLM's {"backend": ...} or vLLM-Omni's {"default": {"backend": ...}}. One backend serves every role."""
    if not isinstance(value, Mapping):
        set_translated(layer, "attention_backend", key, value, source)
        return
    for name, content in value.items():
        if name in ("default", "backend"):
            _read_attention_config(layer, f"{key}.{name}", content, source)
        elif content not in (None, {}):
            layer.log.no_effect(f"{key}.{name}", source)


def _read_offload_config(layer: ConfigLayer, key: str, value: Any, source: str) -> None:
    mode = value.get("mode") if isinstance(value, Mapping) else None
    if mode not in _OFFLOAD_MODES:
        raise error_at(source, f"{key} should have the mode {' or '.join(map(repr, _OFFLOAD_MODES))}.")
    layer.set(_OFFLOAD_MODES[mode], key, True, source)
    for name in value.keys() - {"mode"}:
        layer.log.no_effect(f"{key}.{name}", source)


def _expand_sequence_parallel_size(layer: ConfigLayer) -> None:
    """Replace `sequence_parallel_size` by its two factors, `ulysses_degree` and `ring_degree`."""
    total = layer.options.pop("sequence_parallel_size", None)
    allgather = layer.options.pop("allgather_degree", None)
    if allgather and positive_int(allgather) > 1:
        layer.log.warn(f"{allgather} is run as ring_degree, which gives the same image.")
        layer.options["ring_degree"] = allgather._replace(value=positive_int(allgather))
    if total is None:
        return
    size = positive_int(total)
    ulysses, ring = layer.options.get("ulysses_degree"), layer.options.get("ring_degree")
    if ring:
        ring_degree = positive_int(ring)
    elif ulysses:
        ring_degree = size // positive_int(ulysses)
    else:
        ring_degree = 1
    ulysses_degree = positive_int(ulysses) if ulysses else size // ring_degree
    if ulysses_degree * ring_degree != size:
        factors = " and ".join(str(entry) for entry in (ulysses, ring) if entry)
        raise InputError(f"{total} should be ulysses_degree x ring_degree, but there is {factors}; leave it out.")
    layer.options.setdefault("ulysses_degree", total._replace(value=ulysses_degree))
    layer.options.setdefault("ring_degree", total._replace(value=ring_degree))
