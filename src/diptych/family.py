"""`Family`: all that shared code may know of a model family, and the discovery of the installed ones.

docs/adding-a-family.md walks through an example. This module does not import torch, and the module that defines a
family should not either, since flags and request fields are made from all families before any model is loaded.
"""

import abc
import functools
import json
import logging
import re
import sys
import threading
import tomllib
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from diptych.errors import InputError
from diptych.request import FamilyFields, Request, Tag, fields_in_use, fields_tagged, input_images, request_fields
from diptych.utils.tensor_names import TensorNames

if TYPE_CHECKING:
    from diptych.config.options import Options
    from diptych.layers.build_config import BuildConfig
    from diptych.loader.checkpoint import Checkpoint
    from diptych.loader.weight_file import WeightFile
    from diptych.models.common.tokenizer import Tokenizer
    from diptych.result import Result
    from diptych.runtime.model import Model

log = logging.getLogger("diptych")

ENTRY_POINT_GROUP = "diptych.families"

Build = Callable[["BuildConfig"], "Model"]
"""Builds a model whose configs have been read. The engine calls it on the meta device."""

# The options that the engine and the shared layers honor for any family. They are named one by one, so that a new
# option draws a warning until it is listed here or by a family.
ENGINE_OPTIONS = frozenset({
    "device", "dtype", "quantization", "load_format", "revision", "hf_overrides", "enforce_eager",
    "weights", "tokenizer", "ignored_layers", "attention_backend",
    "enable_prefix_caching", "kv_reuse", "max_num_seqs", "gpu_memory_utilization",
    "vae_use_tiling", "enable_cpu_offload", "enable_layerwise_offload",
    "cache_backend", "cache_config", "diffusion_kv_cache_dtype",
    "gpus", "devices", "tensor_parallel_size", "ulysses_degree", "ring_degree", "cfg_parallel_size",
    "vae_patch_parallel_size", "data_parallel_size", "distributed_executor_backend", "ray_address", "rank_timeout",
    "pipeline_parallel_size", "pipeline_layer_partition", "interconnect", "disable_custom_all_reduce",
    "mode", "stage_configs_path", "deploy_config", "stage_overrides", "default_sampling_params",
    "connector", "connector_config", "max_inflight", "transfer_timeout",
})  # fmt: skip

# The same for request fields: those of the step loop, of LoRAs, and of the shared denoising loop. A family that reads
# no images leaves out the first set.
INPUT_IMAGE_FIELDS = frozenset({"images", "strength", "mask", "mask_channel", "soft_mask", "alpha_mode"})
SHARED_FIELDS = INPUT_IMAGE_FIELDS | {
    "prompt", "messages", "output", "seed", "n", "priority", "cache_salt", "lora", "lora_scale",
    "height", "width", "aspect_ratio", "num_inference_steps", "guidance_scale", "cfg_truncation", "flow_shift",
    "sampler", "sigmas", "latents", "generator_device", "return_latents", "partial_images",
    "scheduler", "noise_level", "sde_step_indices", "return_trajectory",
}  # fmt: skip
LOGPROB_FIELDS = ("logprobs", "top_logprobs")  # a family that decodes lists these, and the runner honors them

_WHY_UNSUPPORTED = {  # completes "<family> ..."
    **dict.fromkeys(("ar_tensor_parallel_size", "num_speculative_tokens", *LOGPROB_FIELDS), "has no AR phase"),
    "kv_cache_memory_bytes": "keeps no KV cache",
    "enable_expert_parallel": "has no experts",
    "negative_prompt": "has no negative prompt",
    **dict.fromkeys(("controlnet", "control_scale"), "has no ControlNet"),
}

# A family cannot give a field one of these names, which mean something else as a flag, in the body of an HTTP request
# or in a record. Most of their owners are above this module, so a test keeps the set complete.
TAKEN_NAMES = frozenset({
    *Request.model_fields, *dir(Request), *ENGINE_OPTIONS, *_WHY_UNSUPPORTED,
    "model", "image", "modality", "prompts", "prompts_file", "repaint", "metadata", "prompt_column", "other_key",
    "resume", "shard", "keep_going", "as_json", "literal", "help", "image_column", "image_root", "api_key",
    "size", "url", "reference_image", "modalities", "stream", "stream_options", "response_format", "timeout",
    "chat_image_format", "embed_record", "output_format", "output_compression", "extra_body", "extra_args", "steps",
    "background", "sampler_name", "dry_run", "return_provenance",
    "extra_params", "sys_type", "num_outputs_per_prompt", "num_images_per_prompt", "max_tokens", "cfg_normalize",
    "max_completion_tokens", "lora_path", "mask_image", "controlnet_conditioning_scale", "target_h", "target_w",
    "version", "settings", "identity", "family", "sample", "denoiser", "guidance_offset", "script",
})  # fmt: skip

_discovery_lock = threading.RLock()


def no_effect(names: Sequence[str], reason: str) -> str:
    """Return the warning for settings that are accepted but change nothing."""
    return f"{' and '.join(names)} {'has' if len(names) == 1 else 'have'} no effect: {reason}."


class Family(abc.ABC):
    """The models that share an architecture. An entry point in the group `diptych.families` names an instance.

    A request field or an option that a family does not list is refused, or draws a warning.
    """

    name: str  # as results and messages give it
    model_type: str  # `_class_name` in a checkpoint's model_index.json, or else `model_type` in its config.json
    presets: Collection[str] = ()  # the hub ids of its published models, which `from_preset` can build
    tensor_names: TensorNames = TensorNames()  # how single files and LoRAs name its tensors

    fields: Set[str] = SHARED_FIELDS  # those of `Request` that it takes
    own_fields: type[FamilyFields] = FamilyFields  # those that it adds to `Request`
    options: Set[str] = ENGINE_OPTIONS
    step_caches: Sequence[str] = ()  # the values of `cache_backend` that its network applies; "spectrum" needs no help
    ar_output: Literal["text", "prompt", "image_tokens"] | None = None  # what its AR phase decodes, if it has one
    max_images: int | None = None  # input images in a request; None if only the context's length limits them
    default_strength: float | None = None  # for an input image without a mask; None if it is then only a condition
    has_alpha: bool = False  # whether it reads and generates RGBA, so that input images keep their transparency
    shares_weights: bool = False  # whether one network both decodes and denoises
    guidance_offset: float = 0  # added to its `guidance_scale`, this gives the usual CFG scale, at which 1 is none

    bench_suite: str = "diptych.bench.suite:Suite"  # its workload for `diptych bench`, as module:class

    def recognizes(self, config: Mapping[str, Any]) -> bool:
        """Return whether a checkpoint is of this family, given its model_index.json or else its config.json."""
        return config.get("_class_name", config.get("model_type")) == self.model_type

    @abc.abstractmethod
    def from_checkpoint(
        self, checkpoint: "Checkpoint", options: "Options", files: Sequence["WeightFile"]
    ) -> tuple["Checkpoint", Build]:
        """Read the configs and the tokenizer. Return the model's files, in which the single `files` replace parts."""

    def from_preset(self, checkpoint: "Checkpoint", options: "Options") -> Build:
        """Return the builder of the preset `checkpoint.name` at its published dimensions, without any of its files."""
        raise NotImplementedError(f"{self.name} lists presets, so it must implement from_preset")

    def model_for(self, file: "WeightFile") -> str | None:
        """Return the hub id of the model that a single file of weights is a part of, or None if it is not ours."""
        return None

    def parts_in(self, file: "WeightFile") -> Set[str]:
        """Return the parts, such as "transformer" or "vae", that a file holds for which `model_for` names a model."""
        return set()

    def unused_defaults(self, request: Request, defaults: Mapping[str, Any]) -> Set[str]:
        """Return those of a deployment's default fields that this family would have no use for in this request."""
        return set()

    def translate_fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Replace other engines' words for the values of its fields. All families are asked, before a model is open."""
        return fields

    def unwrap_prompt(self, fields: dict[str, Any], model: "Model", warn: Callable[[str], None]) -> dict[str, Any]:
        """Take its chat template off a prompt that a script has given to `diptych.compat`.

        All families are asked, so that each can refuse its template if `model` is of another.
        """
        return fields

    def prompt_tokenizer(self, model: "Model") -> "Tokenizer | None":
        """Return the tokenizer that decodes `prompt_token_ids` in `diptych.compat`, or None if they cannot be used."""
        return None

    def ar_tokenizer(self, model: "Model") -> "Tokenizer | None":
        """Return the tokenizer that decodes a result's `token_ids`, or None if they are not text."""
        return self.prompt_tokenizer(model) if self.answers_in_text else None

    def implies_image(self, fields: Mapping[str, Any]) -> bool:
        """Return whether a chat request's unchecked fields ask for an image, although none has `Tag.IMPLIES_IMAGE`."""
        return False

    def revised_prompt(self, text: str) -> str | None:
        """Return the rewritten prompt within a result's `text`, or None if it has none."""
        return None

    def replay_fields(self, result: "Result") -> Mapping[str, Any]:
        """Return the request fields that give the output of `result`'s AR phase, so that it is not decoded again."""
        outputs = {self.field_tagged(Tag.AR_TEXT): result.text, self.field_tagged(Tag.AR_TOKENS): result.token_ids}
        return {name: output for name, output in outputs.items() if name is not None}

    def field_tagged(self, tag: Tag) -> str | None:
        """Return the name of its request field that has `tag`, or None if it takes no such field."""
        return min(self.request_fields & {*fields_tagged(tag)}, default=None)

    def check_model(self, model: "Model") -> Mapping[str, Request]:
        """Make this family's own checks for `diptych doctor`, and raise a `DiptychError` for a fault in the files.

        Return further requests, by what they ask for, that the model must be able to parse.
        """
        return {}

    @property
    def request_fields(self) -> Set[str]:
        """All fields that it takes."""
        return {*self.fields, *self.own_fields.model_fields}

    @property
    def has_ar_phase(self) -> bool:
        return self.ar_output is not None

    @property
    def answers_in_text(self) -> bool:
        """Whether it reads a conversation, and takes `output="text"`."""
        return self.ar_output == "text"

    @property
    def reads_images(self) -> bool:
        return "images" in self.request_fields

    def check_request(self, request: Request) -> list[str]:
        """Refuse a request whose content the family cannot use. Return warnings about the settings that it ignores."""
        if request.output == "text" and not self.answers_in_text:
            raise InputError(f"{self.name} only generates images; for text use a model that answers in text.")
        images = len(input_images(request))
        if images and not self.reads_images:  # also those within messages
            raise InputError(f"images cannot be used with {self.name}; leave them out.")
        if self.max_images is not None and images > self.max_images:
            raise InputError(f"The request has {images} images, and {self.name} takes at most {self.max_images}.")
        unlisted = [name for name in request_fields() if name not in self.request_fields]
        for name in fields_tagged(Tag.INPUT, Tag.PRECOMPUTED):
            if name in unlisted and fields_in_use(request, [name]):
                raise InputError(f"{name} cannot be used with {self.name}; leave it out.")
        return self._warnings(fields_in_use(request, unlisted))

    def check_options(self, options: "Options") -> tuple["Options", list[str]]:
        """Refuse a step cache that the family lacks. Return `options` without those that it ignores, and warnings."""
        backends = ["spectrum", *self.step_caches]
        if options.cache_backend not in ("none", *backends):
            choices = " or ".join(f"cache_backend={name!r}" for name in backends)
            raise InputError(f"{self.name} has no {options.cache_backend!r} step cache; use {choices}.")
        defaults = type(options)()
        ignored = {name: default for name, default in defaults if name not in self.options}
        ignored = {name: default for name, default in ignored.items() if getattr(options, name) != default}
        return options.model_copy(update=ignored), self._warnings(list(ignored))

    def _warnings(self, ignored: Sequence[str]) -> list[str]:
        by_reason: dict[str, list[str]] = {}
        for name in ignored:
            by_reason.setdefault(_WHY_UNSUPPORTED.get(name, "has no such setting"), []).append(name)
        return [no_effect(names, f"{self.name} {reason}") for reason, names in by_reason.items()]


def families() -> Mapping[str, Family]:
    """Return the installed families by their names. One that is broken is named in a warning and left out.

    A family's module may make requests while it is imported. Until that import has ended, there are no families.
    """
    with _discovery_lock:
        return {} if any(map(_is_being_imported, _entry_points())) else _discover()


@functools.cache
def _entry_points() -> list[EntryPoint]:
    """Return each family's entry point once, with ours first, so that another package cannot displace one of them.

    A clone that runs without being installed has ours in pyproject.toml.
    """
    found = {each.value: each for each in entry_points(group=ENTRY_POINT_GROUP)}
    source_root = Path(__file__).parents[1]
    if source_root.name == "src" and (pyproject := source_root.with_name("pyproject.toml")).is_file():
        project = tomllib.loads(pyproject.read_text("utf-8")).get("project", {})
        declared = project.get("entry-points", {}).get(ENTRY_POINT_GROUP, {})
        found |= {value: EntryPoint(name, value, ENTRY_POINT_GROUP) for name, value in declared.items()}
    return sorted(found.values(), key=lambda each: (not each.value.startswith("diptych."), each.name))


def _is_being_imported(entry_point: EntryPoint) -> bool:
    module = sys.modules.get(entry_point.value.partition(":")[0])
    return module is not None and getattr(module.__spec__, "_initializing", False)


@functools.cache
def _discover() -> dict[str, Family]:
    found: dict[str, Family] = {}
    for entry_point in _entry_points():
        try:
            family = entry_point.load()
            _check_declaration(family, found)
            _check_own_fields(family.own_fields, found)
        except (Exception, SystemExit) as error:  # another package's fault must not stop the models that work
            log.warning("The model family %s cannot be used: %s: %s", entry_point.value, type(error).__name__, error)
        else:
            found[family.name] = family
    return found


def _check_declaration(family: object, others: Mapping[str, Family]) -> None:
    if not isinstance(family, Family):
        raise TypeError("the entry point should name an instance of diptych.family.Family")
    identifiers = {family.name, family.model_type, *family.presets}
    for other in others.values():
        if shared := identifiers & {other.name, other.model_type, *other.presets}:
            raise ValueError(f"{min(shared)} already belongs to the family {other.name}")
    if unknown := set(family.fields) - Request.model_fields.keys():
        raise ValueError(f"Request has no field {min(unknown)}; declare it in own_fields")


def _check_own_fields(fields: type[FamilyFields], others: Mapping[str, Family]) -> None:
    """Refuse fields that would not work everywhere. Two families may share a field if they declare it alike."""
    decorators = fields.__pydantic_decorators__
    if decorators.field_validators or decorators.model_validators:
        raise ValueError("its own_fields have a validator method; put an AfterValidator into the field's annotation")
    for name, schema in fields.model_json_schema()["properties"].items():
        field = fields.model_fields[name]
        earlier = [other.own_fields.model_fields.get(name, field) for other in others.values()]
        differs = any(each.annotation != field.annotation or each.metadata != field.metadata for each in earlier)
        if name in TAKEN_NAMES or differs:
            raise ValueError(f"the name of its request field {name} is taken; give it another")
        if field.default is not None:
            raise ValueError(f"its request field {name} should have the default None")
        if re.search(r'"(\$ref|format)":', json.dumps(schema)):  # such as an Enum, a nested model or a path
            raise ValueError(f"its request field {name} should hold JSON's types, an ImageField or a TensorField")
