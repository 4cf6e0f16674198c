"""`Options`: how an engine is set up.

Each field is a keyword of `Engine` and a flag of the command line, whose help text is the field's docstring. A new
option needs a `Topic` here, and must be listed by the families that support it (see `family.py`).
"""

import enum
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from diptych.config.interconnect import link_of
from diptych.utils.validation import Checked

Phase = Literal["ar", "denoise"]

MAX_RANKS = 64
MAX_NUM_SEQS = 64
MAX_SPECULATIVE_TOKENS = 63
TEXT_MODES = ("image-to-text", "text-to-text")  # these run only the AR stage
# Their product is the number of ranks.
DENOISE_DEGREES = (
    "tensor_parallel_size", "ulysses_degree", "ring_degree", "cfg_parallel_size", "pipeline_parallel_size"
)  # fmt: skip
DEGREES = (*DENOISE_DEGREES, "ar_tensor_parallel_size", "vae_patch_parallel_size")
_ATTENTION_ALIASES = {  # the names in vLLM, vLLM-Omni, SGLang and transformers
    **dict.fromkeys(("flash_attn", "flash_attn_3", "flash_attention_3", "fa"), "fa3"),
    "cudnn_attn": "cudnn",
    **dict.fromkeys(("torch_sdpa", "sdpa"), "torch"),
}


class Topic(enum.Enum):
    """A group of options. Its value is its heading in `--help`, and other code asks `options_about` for its members."""

    MODEL = "Model and precision"  # stages can share their weights only if they agree on these
    MEMORY = "Memory and offloading"
    APPROXIMATION = "Approximations (they change the image)"
    SCHEDULING = "Kernels, batching and caching"
    PARALLELISM = "Parallelism"
    PLACEMENT = "Devices and replicas"
    CONFIG_FILES = "Config files and stages"  # each is a layer of the precedence rule, and cannot be set in a file
    DISAGGREGATION = "Disaggregation"  # without effect unless the phases run as separate stages


class Options(Checked):
    """An engine's options. One that is None takes its default."""

    device: Annotated[str | None, Topic.MODEL] = None
    """The device: cpu, cuda or cuda:N. By default the GPU, if there is one. All ranks share a cuda:N, for testing."""

    dtype: Annotated[Literal["float32", "bfloat16"] | None, Topic.MODEL] = None
    """The dtype of weights and activations. By default bfloat16 on a GPU and float32 on a CPU."""

    quantization: Annotated[Literal["fp8", "fp8_weights", "int8", "w4a8", "none"] | None, Topic.MODEL] = None
    """The weight format; fp8_weights is weight-only FP8. By default the most exact that fits: none, int8 or w4a8."""

    attention_backend: Annotated[Literal["auto", "fa3", "cudnn", "prefer_cudnn", "torch"], Topic.SCHEDULING] = "auto"
    """FlashAttention 3, cuDNN or plain PyTorch, by default the fastest. prefer_cudnn falls back with a warning."""

    ignored_layers: Annotated[tuple[str, ...], Topic.MODEL] = ()
    """Layers to leave unquantized, by names or patterns such as to_out,layers.0. It may be repeated."""

    weights: Annotated[tuple[str, ...], Topic.MODEL] = ()
    """A safetensors or GGUF file that replaces a part of the model: a path, or owner/repo/file. It may be repeated."""

    tokenizer: Annotated[str | None, Topic.MODEL] = None
    """A folder or a GGUF file with the model's tokenizer. If weights hold all parts, the hub is then not needed."""

    controlnet: Annotated[str | None, Topic.MODEL] = None
    """A ControlNet for the model: a folder, a safetensors file, or either of them on the hub."""

    load_format: Annotated[Literal["auto", "dummy"], Topic.MODEL] = "auto"
    """How to get weights. dummy makes random ones, and needs no files for a published model's hub id."""

    revision: Annotated[str | None, Topic.MODEL] = None
    """The branch, tag or commit of a model on the Hugging Face Hub."""

    hf_overrides: Annotated[dict[str, Any], Topic.MODEL] = Field(default_factory=dict)
    """Values that replace those in the checkpoint's config.json."""

    enforce_eager: Annotated[bool, Topic.SCHEDULING] = False
    """Run without CUDA graphs, which makes decoding several times slower."""

    enable_prefix_caching: Annotated[bool, Topic.SCHEDULING] = True
    """Let requests share encoded prompts and images, and the KV cache of a common prefix. On by default."""

    kv_reuse: Annotated[bool, Topic.SCHEDULING] = True
    """Let a request's two phases and its guidance branches share their KV cache. On by default."""

    max_num_seqs: Annotated[int, Topic.SCHEDULING] = Field(default=16, ge=1, le=MAX_NUM_SEQS)
    """The most requests that run at once; the others wait. By default 16."""

    num_speculative_tokens: Annotated[int | None, Topic.SCHEDULING] = Field(
        default=None, ge=0, le=MAX_SPECULATIVE_TOKENS
    )
    """The guessed tokens that a decode pass verifies; 0 turns that off. By default it adapts to their acceptance."""

    kv_cache_memory_bytes: Annotated[int | None, Topic.MEMORY] = Field(default=None, ge=1)
    """The size of the KV cache in bytes. By default the free memory, up to 12 GiB."""

    gpus: Annotated[int | None, Topic.PARALLELISM] = Field(default=None, ge=1, le=MAX_RANKS)
    """The number of devices to use. Parallel degrees that are not given are chosen to fill them."""

    tensor_parallel_size: Annotated[int | None, Topic.PARALLELISM] = Field(default=None, ge=1, le=MAX_RANKS)
    """The degree of tensor parallelism (TP), which shards the weights."""

    enable_expert_parallel: Annotated[bool, Topic.PARALLELISM] = False
    """Give each TP rank whole experts, instead of a shard of every expert."""

    ulysses_degree: Annotated[int | None, Topic.PARALLELISM] = Field(default=None, ge=1, le=MAX_RANKS)
    """The degree of Ulysses sequence parallelism, which shards a denoising step's tokens and attention heads."""

    ring_degree: Annotated[int | None, Topic.PARALLELISM] = Field(default=None, ge=1, le=MAX_RANKS)
    """The degree of ring attention, which shards a denoising step's tokens and passes their KV between ranks."""

    cfg_parallel_size: Annotated[int | None, Topic.PARALLELISM] = Field(default=None, ge=1, le=2)
    """The degree of CFG parallelism: 2 runs the two guidance branches on different devices."""

    pipeline_parallel_size: Annotated[int | None, Topic.PARALLELISM] = Field(default=None, ge=1, le=MAX_RANKS)
    """The degree of pipeline parallelism (PP), which gives each rank a range of the layers. It suits PCIe."""

    pipeline_layer_partition: Annotated[tuple[PositiveInt, ...] | None, Topic.PARALLELISM] = Field(
        default=None, max_length=MAX_RANKS
    )
    """The layers of each pipeline rank, as in 12,10,10, or their proportions. By default they follow the GPUs."""

    ar_tensor_parallel_size: Annotated[int | None, Topic.PARALLELISM] = Field(default=None, ge=1, le=MAX_RANKS)
    """The TP degree of the AR phase. By default tensor_parallel_size, or with gpus the quickest."""

    vae_patch_parallel_size: Annotated[int | None, Topic.PARALLELISM] = Field(default=None, ge=1, le=MAX_RANKS)
    """The number of devices that share the VAE's work on an image, with the same result. By default all."""

    interconnect: Annotated[str | None, Topic.PARALLELISM] = None
    """The GPUs' links, for choosing a layout: nvlink, pcie4, pcie5 or a bandwidth in GB/s. By default detected."""

    vae_use_tiling: Annotated[bool, Topic.MEMORY] = False
    """Run the VAE tile by tile. It needs less GPU memory and gives the same image, but is slower."""

    enable_cpu_offload: Annotated[bool, Topic.MEMORY] = False
    """Keep only the network that is running on the GPU. By default weights are offloaded only if they must be."""

    enable_layerwise_offload: Annotated[bool, Topic.MEMORY] = False
    """Keep the denoiser's layers, or the experts, in CPU memory, and stream them to the GPU."""

    cache_backend: Annotated[Literal["none", "spectrum", "taylor", "residual"], Topic.APPROXIMATION] = "none"
    """The step cache, which skips most of the network on some denoising steps."""

    cache_config: Annotated[dict[str, Any], Topic.APPROXIMATION] = Field(default_factory=dict)
    """The step cache's settings, such as {"flex_window": 3}, {"interval": 5} or {"cfg_gate": 0.5}."""

    diffusion_kv_cache_dtype: Annotated[Literal["auto", "fp8"], Topic.APPROXIMATION] = "auto"
    """The precision of the denoiser's attention. fp8 runs it in FP8."""

    disable_custom_all_reduce: Annotated[bool, Topic.PARALLELISM] = False
    """Run decoding's all-reduce on NCCL, never on symmetric memory. Try it if several GPUs hang at the first token."""

    rank_timeout: Annotated[float, Topic.PARALLELISM] = Field(default=6, ge=2)
    """The seconds that a rank may keep the others waiting without progress before it counts as hung. By default 6."""

    devices: Annotated[tuple[NonNegativeInt, ...] | None, Topic.PLACEMENT] = None
    """The visible GPUs to use, as in 0,1. By default they are taken in order."""

    gpu_memory_utilization: Annotated[float | None, Topic.PLACEMENT] = Field(default=None, gt=0, le=1)
    """The fraction of each GPU's memory to use. By default what is free."""

    data_parallel_size: Annotated[int, Topic.PLACEMENT] = Field(default=1, ge=1, le=MAX_RANKS)
    """The number of replicas, each on devices of its own. A request goes to the least loaded."""

    distributed_executor_backend: Annotated[Literal["mp", "ray"], Topic.PLACEMENT] = "mp"
    """What starts the worker processes: this process (mp, the default) or Ray."""

    ray_address: Annotated[str | None, Topic.PLACEMENT] = None
    """The address of the Ray cluster. By default a running one, or else a new local one."""

    mode: Annotated[
        Literal["text-to-image", "image-editing", "image-to-text", "text-to-text"] | None, Topic.PLACEMENT
    ] = None
    """Load only the stages that this task needs."""

    stage_configs_path: Annotated[Path | None, Topic.CONFIG_FILES] = None
    """A vLLM-Omni YAML file of stage_args. Its values override other options."""

    deploy_config: Annotated[Path | None, Topic.CONFIG_FILES] = None
    """A vLLM-Omni YAML file of stages, or LightX2V's JSON. Other options override its values."""

    stage_overrides: Annotated[dict[int | str, dict[str, Any]], Topic.CONFIG_FILES] = Field(default_factory=dict)
    """Options for single stages, as in {"0": {"devices": "0,1"}}. They override other options and deploy_config."""

    default_sampling_params: Annotated[dict[int | str, dict[str, Any]], Topic.CONFIG_FILES] = Field(
        default_factory=dict
    )
    """Defaults for request fields, by stage, as in {"0": {"temperature": 0}}."""

    connector: Annotated[
        Literal["auto", "shared_memory", "cuda_ipc", "mooncake", "nixl"] | None, Topic.DISAGGREGATION
    ] = None
    """Run the AR phase and denoising as separate stages, and transfer the KV cache with this connector."""

    connector_config: Annotated[dict[str, Any], Topic.DISAGGREGATION] = Field(default_factory=dict)
    """The connector's settings. Mooncake takes host, protocol and device_name; NIXL takes host and backends."""

    max_inflight: Annotated[int | None, Topic.DISAGGREGATION] = Field(default=None, ge=1)
    """The most image requests that have started but not reached the denoising stage. By default max_num_seqs."""

    transfer_timeout: Annotated[float, Topic.DISAGGREGATION] = Field(default=30, gt=0)
    """The seconds to wait for a KV transfer before the KV is recomputed instead. By default 30."""

    @property
    def parallel(self) -> bool:
        """Whether any option asks for more than one device."""
        return any((getattr(self, name) or 1) > 1 for name in ("gpus", *DEGREES))

    @property
    def decode_rows(self) -> int:
        """The most rows of a decode pass, with the guesses that `num_speculative_tokens` asks for."""
        requests = self.max_num_seqs + 1  # the scheduler has a further slot for a text-only request
        with_guesses = requests * (1 + (self.num_speculative_tokens or 0))
        return max(requests, min(with_guesses, MAX_SPECULATIVE_TOKENS + 1))

    @property
    def names_a_gpu(self) -> bool:
        """Whether `device` is a cuda:N, which every rank of this process then takes."""
        return ":" in (self.device or "")

    @field_validator("device", mode="before")
    @classmethod
    def _check_device(cls, device: object) -> str:
        if not re.fullmatch(r"cpu|cuda(:\d+)?", str(device)):
            raise ValueError("it should be 'cpu', 'cuda' or 'cuda:N'")
        return str(device)

    @field_validator("weights", "ignored_layers", mode="before")
    @classmethod
    def _list_names(cls, names: object) -> object:
        if isinstance(names, str | os.PathLike):
            names = [names]
        return [cls._path_as_text(name) for name in names] if isinstance(names, list | tuple) else names

    @field_validator("controlnet", "tokenizer", mode="before")
    @classmethod
    def _path_as_text(cls, path: object) -> object:
        return os.fspath(path) if isinstance(path, os.PathLike) else path

    @field_validator("ignored_layers")
    @classmethod
    def _split_at_commas(cls, entries: tuple[str, ...]) -> tuple[str, ...]:
        """Read "a,b" as two names, as vLLM-Omni's flag does. A regular expression keeps its commas."""
        split = ([entry] if entry.startswith("re:") else entry.split(",") for entry in entries)
        return tuple(name.strip() for names in split for name in names if name.strip())

    @field_validator("devices", "pipeline_layer_partition", mode="before")
    @classmethod
    def _list_numbers(cls, numbers: object) -> object:
        if isinstance(numbers, str):
            numbers = numbers.strip("[] ").replace(",", " ").split()
        if isinstance(numbers, list | tuple) and not numbers:
            raise ValueError("it should list at least one number")
        return [numbers] if type(numbers) is int else numbers

    @field_validator("interconnect", mode="before")
    @classmethod
    def _link_name(cls, interconnect: object) -> str | None:
        return None if interconnect == "auto" else link_of(str(interconnect)).name

    @field_validator("attention_backend", mode="before")
    @classmethod
    def _backend_name(cls, name: object) -> object:
        return _ATTENTION_ALIASES.get(name.lower(), name.lower()) if isinstance(name, str) else name

    @field_validator("dtype", mode="before")
    @classmethod
    def _dtype_name(cls, dtype: object) -> str | None:
        return None if dtype == "auto" else str(dtype).removeprefix("torch.")


def options_about(*topics: Topic) -> tuple[str, ...]:
    """Return the names of the options that have any of `topics`, in the order of their declaration."""
    fields = Options.model_fields
    return tuple(name for name, field in fields.items() if any(topic in field.metadata for topic in topics))


DEFAULTS = Options()
APPROXIMATION_OPTIONS = options_about(Topic.APPROXIMATION)
CONFIG_FILE_OPTIONS = options_about(Topic.CONFIG_FILES)
DEPLOYMENT_OPTIONS = options_about(Topic.PLACEMENT, Topic.CONFIG_FILES, Topic.DISAGGREGATION)  # where an engine runs

# These decide where and how fast a result is computed, and change it only by rounding. All others decide the result.
_EXECUTION_OPTIONS = {*DEPLOYMENT_OPTIONS, *options_about(Topic.MEMORY, Topic.SCHEDULING, Topic.PARALLELISM)}
RESULT_OPTIONS = tuple(name for name in Options.model_fields if name not in _EXECUTION_OPTIONS)
