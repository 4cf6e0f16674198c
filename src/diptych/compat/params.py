"""vLLM-Omni's parameter classes. A field is None until a script sets it."""

import copy
import enum
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

from diptych.config.dialects.request_aliases import ALIASES

OmniPromptType: TypeAlias = str | Mapping[str, Any]


class RequestOutputKind(enum.Enum):
    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


@dataclass
class LoRARequest:
    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]


class Params:
    """The base of the parameter classes. It tells the fields that a script has set from those that show defaults."""

    _shown: frozenset[str] = frozenset()  # fields that only display a stage's default

    @classmethod
    def showing(cls, defaults: Mapping[str, Any]) -> Self:
        """Return parameters that show a stage's defaults. The engine applies those, so they do not count as given."""
        params = cls()
        shown = {name: defaults[alias] for name in vars(params) if (alias := ALIASES.get(name, name)) in defaults}
        vars(params).update(shown, _shown=frozenset(shown))
        return params

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in self._shown:
            self._shown -= {name}

    def given(self) -> dict[str, Any]:
        """Return the attributes that a script has set, including ones that are not fields of the class."""
        unset = {"_shown", *self._shown}
        return {name: value for name, value in vars(self).items() if value is not None and name not in unset}

    def clone(self) -> Self:
        clone = copy.copy(self)
        vars(clone).update({name: value.copy() for name, value in vars(self).items() if isinstance(value, dict | list)})
        return clone


@dataclass(kw_only=True)
class SamplingParams(Params):
    """The sampling parameters of the AR stage."""

    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    logprobs: int | None = None
    detokenize: bool | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    output_kind: RequestOutputKind | None = None
    extra_args: dict[str, Any] | None = None


@dataclass(kw_only=True)
class OmniDiffusionSamplingParams(Params):
    """The sampling parameters of the denoising stage."""

    height: int | None = None
    width: int | None = None
    num_inference_steps: int | None = None
    guidance_scale: float | None = None
    guidance_scale_provided: bool | None = None
    true_cfg_scale: float | None = None
    guidance_scale_2: float | None = None
    guidance_rescale: float | None = None
    cfg_normalize: bool | float | None = None
    seed: int | None = None
    generator: Any = None
    generator_device: str | None = None
    num_outputs_per_prompt: int | None = None
    max_sequence_length: int | None = None
    strength: float | None = None
    layers: int | None = None
    resolution: int | None = None
    sigmas: Any = None
    timesteps: Any = None
    latents: Any = None
    output_type: str | None = None
    quality: str | None = None
    lora_request: LoRARequest | list[LoRARequest] | None = None
    lora_scale: float | list[float] | None = None
    extra_args: dict[str, Any] = field(default_factory=dict)


@dataclass(kw_only=True)
class DiffusionParallelConfig(Params):
    """The parallel degrees, for `Omni`'s keyword `parallel_config`."""

    tensor_parallel_size: int | None = None
    enable_expert_parallel: bool | None = None
    pipeline_parallel_size: int | None = None
    data_parallel_size: int | None = None
    sequence_parallel_size: int | None = None
    ulysses_degree: int | None = None
    ring_degree: int | None = None
    allgather_degree: int | None = None
    ulysses_mode: str | None = None
    ulysses_a2a_permute: bool | None = None
    mask_sp_padding: bool | None = None
    cfg_parallel_size: int | None = None
    vae_patch_parallel_size: int | None = None
    vae_parallel_mode: str | None = None
    text_encoder_tp_size: int | None = None
    use_hsdp: bool | None = None
    hsdp_shard_size: int | None = None
    hsdp_replicate_size: int | None = None
