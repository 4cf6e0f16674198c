"""What one source says about one stage, under our names."""

import contextlib
import difflib
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from diptych.config import sampling
from diptych.config.dialects.vllm_omni_args import KEYS, NESTS, RESIDUAL_CACHES, VALUES
from diptych.config.documents import ConfigSection, error_at
from diptych.config.notes import Notes
from diptych.config.options import Options, Phase
from diptych.errors import InputError
from diptych.utils.validation import suggest

# Strengths, the weakest first. A platform's section is half a step above its file.
DEPLOY_CONFIG, OPTION, OVERRIDE, STAGE_CONFIGS = 1, 2, 3, 4

OF_THE_CALL = ("stage_configs_path", "deploy_config", "stage_overrides", "default_sampling_params")
_MOST_SEQS = 64
_OFFLOADS: Mapping[Any, str] = {"module": "enable_cpu_offload", "layer": "enable_layerwise_offload"}


class ConfigEntry(NamedTuple):
    key: str  # as the user wrote it
    value: Any
    source: str
    strength: float

    def __str__(self) -> str:
        value = ",".join(map(str, self.value)) if isinstance(self.value, tuple) else self.value
        return f"{self.key}={value} ({self.source})"


ConfigEntries = dict[str, ConfigEntry]


@dataclass
class ConfigLayer:
    phase: Phase | None  # None speaks of both
    strength: float
    notes: Notes
    options: ConfigEntries = field(default_factory=dict)
    sampling: ConfigEntries = field(default_factory=dict)

    def read(self, section: ConfigSection, skip: Collection[str] = ()) -> "ConfigLayer":
        """Within a file a nested key beats the flat one, and elsewhere the flat one wins, as in vLLM-Omni."""
        self._read(section, skip)
        self._split_sequence()
        return self

    def set(self, name: str, key: str, value: Any, source: str) -> None:
        value = VALUES.get(name, {}).get(value.lower(), value) if isinstance(value, str) else value
        if name == "cache_backend" and value in RESIDUAL_CACHES:
            self.notes.warn(f"{key}={value} ({source}) is run as the cache 'residual', which may skip other steps.")
            value = "residual"
        if name in Options.model_fields:
            with contextlib.suppress(InputError):  # it is reported if nothing beats it
                value = getattr(Options(**{name: value}), name)
        if self.in_file and name == "max_num_seqs" and isinstance(value, int) and value > _MOST_SEQS:
            self.notes.warn(f"{key}={value} ({source}) becomes {_MOST_SEQS}, the most requests that run at once.")
            value = _MOST_SEQS
        if self.in_file and name == "hf_overrides" and isinstance(value, dict):
            for rope in [rope for rope, own in value.items() if isinstance(own, dict) and "mrope_section" in own]:
                self.notes.idle(f"hf_overrides.{rope}", source)  # it only steers vLLM's own RoPE
                del value[rope]
            if not value:
                return
        if value is None:
            return
        entry = ConfigEntry(key, value, source, self.strength)
        if (earlier := self.options.get(name)) and earlier.value != value:
            self.notes.warn(f"{earlier} has no effect: {entry} sets the same thing.")
        self.options[name] = entry

    def read_sampling(self, section: ConfigSection) -> None:
        for name, (key, value) in sampling.translate(section, self.notes).items():
            self.sampling[name] = ConfigEntry(key, value, section.where(key), self.strength)

    @property
    def in_file(self) -> bool:
        return self.strength not in (OPTION, OVERRIDE)

    def _read(self, section: ConfigSection, skip: Collection[str]) -> None:
        for key in sorted(section, key=lambda key: (key in NESTS) == self.in_file):
            value, source = section[key], section.where(key)
            if key in skip:
                continue
            if key not in Options.model_fields and key not in KEYS:
                names = [*Options.model_fields, *skip]
                near = difflib.get_close_matches(key, [*names, *KEYS], n=1)
                advice = suggest(key, near or names)
                if key in sampling.NAMES and source != "option":
                    advice = "it belongs under default_sampling_params"
                raise error_at(source, f"{key!r} is unknown; {advice}")
            if value is None:
                continue
            if key in NESTS:
                self._read(section.section(key), [name for name in skip if name == "model_stage"])
            elif key == "default_sampling_params":
                self.read_sampling(section.section(key))
            elif key in OF_THE_CALL:
                raise error_at(source, f"{key} can only be given as an option; a file names another as base_config.")
            elif key in Options.model_fields:
                self.set(key, key, value, source)
            else:
                self._read_foreign(key, value, source)

    def _read_foreign(self, key: str, value: Any, source: str) -> None:
        known = KEYS[key]
        if known.means == "quantization_config":
            self._read_quantization(key, value, source)
        elif known.means == "diffusion_offload_config":
            self._read_offload(key, value, source)
        elif known.means in sampling.NAMES:
            self.read_sampling(ConfigSection({key: value}, source))
        elif known.means or known.refusal:
            self.set(known.means or key, key, value, source)
        elif not known.is_neutral(value) and (self.in_file or value is not False):
            self.notes.idle(key, source)

    def _read_quantization(self, key: str, value: Any, source: str) -> None:
        if isinstance(value, str):
            with contextlib.suppress(ValueError):
                value = json.loads(value)
        if not isinstance(value, Mapping):
            self.set("quantization", key, value, source)
            return
        section = value if isinstance(value, ConfigSection) else ConfigSection(value, source)
        section.allow(("method", "quant_method", "ignored_layers", "activation_scheme"))
        for name, own in section.items():
            if name != "activation_scheme":
                self.set(name if name in KEYS else "quantization", f"{key}.{name}", own, section.where(name))
            elif own not in (None, "dynamic"):
                raise error_at(section.where(name), f"{name} is {own!r}, but only 'dynamic' scales are computed.")

    def _read_offload(self, key: str, value: Any, source: str) -> None:
        mode = value.get("mode") if isinstance(value, Mapping) else None
        if mode not in _OFFLOADS:
            raise error_at(source, f"{key} should have the mode {' or '.join(map(repr, _OFFLOADS))}.")
        self.set(_OFFLOADS[mode], key, True, source)
        for name in value.keys() - {"mode"}:
            self.notes.idle(f"{key}.{name}", source)

    def _split_sequence(self) -> None:
        """sequence_parallel_size is the product of the two degrees, and so sets both."""
        total, gather = (self.options.pop(name, None) for name in ("sequence_parallel_size", "allgather_degree"))
        if gather and count(gather) > 1:
            self.notes.warn(f"{gather} is run as ring_degree, which gives the same picture.")
            self.options["ring_degree"] = gather._replace(value=count(gather))
        if total is None:
            return
        ulysses, ring = (self.options.get(name) for name in ("ulysses_degree", "ring_degree"))
        rings = count(ring) if ring else count(total) // count(ulysses) if ulysses else 1
        ways = count(ulysses) if ulysses else count(total) // rings
        if ways * rings != count(total):
            parts = " and ".join(str(entry) for entry in (ulysses, ring) if entry)
            raise InputError(f"{total} should be ulysses_degree x ring_degree, but there is {parts}; leave it out.")
        self.options.setdefault("ulysses_degree", total._replace(value=ways))
        self.options.setdefault("ring_degree", total._replace(value=rings))


def count(entry: ConfigEntry) -> int:
    if not str(entry.value).isdecimal() or int(entry.value) < 1:
        raise error_at(entry.source, f"{entry.key} is {entry.value!r}, but it should be a whole number from 1.")
    return int(entry.value)


@dataclass(frozen=True)
class ConfigSources:
    """A config file of any dialect."""

    layers: list[ConfigLayer]  # the weakest first
    stages: Mapping[str, Phase | None]  # by stage id; None is the whole model
