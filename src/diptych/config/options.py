"""How an engine is set up. Each field is a keyword of `Engine` and a flag of the command line."""

import os
import re
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, field_validator

from diptych.utils.validation import Checked

Phase = Literal["ar", "denoise"]

MAX_RANKS = 64
LOSSY = ("cache_backend", "cache_config", "diffusion_kv_cache_dtype")
DENOISE_DEGREES = ("tensor_parallel_size", "ulysses_degree", "ring_degree", "cfg_parallel_size")
DEGREES = (*DENOISE_DEGREES, "ar_tensor_parallel_size", "vae_patch_parallel_size")


class Options(Checked):
    device: str | None = None
    """cpu, cuda or cuda:N. By default the GPU, if there is one. Several ranks share a cuda:N, for testing."""

    dtype: Literal["float32", "bfloat16"] | None = None
    """By default bfloat16 on a GPU and float32 on a CPU."""

    quantization: Literal["fp8", "fp8_weights", "int8", "w4a8", "none"] | None = None
    """By default the first that fits of none, 8 bits and w4a8. fp8_weights only stores in FP8, and computes in dtype."""

    ignored_layers: tuple[str, ...] = ()
    """Layers to leave unquantized, by names or patterns such as to_out or layers.0.*."""

    weights: tuple[str, ...] = ()
    """Single files that replace parts of the model."""

    load_format: Literal["auto", "dummy"] = "auto"
    """dummy makes random weights, and needs no files for a published model's hub id."""

    revision: str | None = None
    """The branch, tag or commit of a model on the hub."""

    hf_overrides: dict[str, Any] = Field(default_factory=dict)
    """Values that replace those of the checkpoint's config.json."""

    enforce_eager: bool = False
    """Run without CUDA graphs, which makes decoding several times slower."""

    enable_prefix_caching: bool = True
    """Let requests share the keys and values of a common start, such as the system prompt."""

    kv_reuse: bool = True
    """Let a request's phases and guidance branches share keys and values."""

    max_num_seqs: int = Field(default=16, ge=1, le=64)
    """How many requests run at once; the rest wait."""

    kv_cache_memory_bytes: int | None = Field(default=None, ge=1)
    """The size of the KV pool. By default what is free, up to 12 GiB."""

    gpus: int | None = Field(default=None, ge=1, le=MAX_RANKS)
    """How many devices. Degrees that are not given are chosen to fill them."""

    tensor_parallel_size: int | None = Field(default=None, ge=1, le=MAX_RANKS)
    """Split the weights so many ways."""

    enable_expert_parallel: bool = False
    """Give each tensor-parallel rank whole experts, in place of a slice of every expert."""

    ulysses_degree: int | None = Field(default=None, ge=1, le=MAX_RANKS)
    """Split a denoising step's tokens so many ways, and its heads for attention."""

    ring_degree: int | None = Field(default=None, ge=1, le=MAX_RANKS)
    """Split a denoising step's tokens so many ways, and pass keys round for attention."""

    cfg_parallel_size: int | None = Field(default=None, ge=1, le=2)
    """2 runs the guidance branches on different devices."""

    ar_tensor_parallel_size: int | None = Field(default=None, ge=1, le=MAX_RANKS)
    """Split the weights so many ways while writing. By default tensor_parallel_size."""

    vae_patch_parallel_size: int | None = Field(default=None, ge=1, le=MAX_RANKS)
    """Split the VAE's picture so many ways, exactly. By default among all devices."""

    vae_use_tiling: bool = False
    """Run the VAE strip by strip, exactly, in bounded device memory. It is slower."""

    enable_cpu_offload: bool = False
    """Keep on the GPU only the networks at work. By default weights move only as far as they must."""

    enable_layerwise_offload: bool = False
    """Keep the denoiser's layers, or the experts, in the host's memory, and stream them in."""

    cache_backend: Literal["none", "taylor", "residual"] = "none"
    """Skip most of the network on some denoising steps. It changes the picture."""

    cache_config: dict[str, Any] = Field(default_factory=dict)
    """The step cache's settings, such as {"interval": 5} or {"threshold": 0.1}."""

    diffusion_kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    """fp8 runs the denoiser's attention in FP8. It changes the picture."""

    rank_timeout: float = Field(default=6, ge=2)
    """With several devices: the seconds that one may keep the others waiting without moving on."""

    devices: tuple[NonNegativeInt, ...] | None = Field(default=None, min_length=1)
    """Which of the visible GPUs, as in 0,1. By default the first."""

    gpu_memory_utilization: float | None = Field(default=None, gt=0, le=1)
    """The share of each GPU's memory to plan for. By default what is free."""

    data_parallel_size: int = Field(default=1, ge=1, le=MAX_RANKS)
    """Replicas, each on devices of its own. The least loaded takes a request."""

    distributed_executor_backend: Literal["mp", "ray"] = "mp"
    """What starts the ranks: this process, or Ray."""

    ray_address: str | None = None
    """The Ray cluster. By default a running one, or else a new local one."""

    mode: Literal["text-to-image", "image-editing", "image-to-text", "text-to-text"] | None = None
    """Run only the stages that this needs."""

    stage_configs_path: Path | None = None
    """A YAML file of stage_args. It beats other options."""

    deploy_config: Path | None = None
    """A YAML file of stages, or LightX2V's JSON. Other options beat it."""

    stage_overrides: dict[int | str, dict[str, Any]] = Field(default_factory=dict)
    """Options by stage, as in {"0": {"devices": "0,1"}}. They beat the others, and a deploy_config."""

    default_sampling_params: dict[int | str, dict[str, Any]] = Field(default_factory=dict)
    """Request fields by stage, for requests that leave them out."""

    connector: Literal["auto", "shared_memory", "cuda_ipc", "mooncake", "nixl"] | None = None
    """Run writing and painting apart, and pass the handoff this way."""

    connector_config: dict[str, Any] = Field(default_factory=dict)
    """For Mooncake: host, protocol, device_name. For NIXL: backends."""

    max_inflight: int | None = Field(default=None, ge=1)
    """With stages apart: the most pictures begun but not yet taken over by denoising. By default max_num_seqs."""

    transfer_timeout: float = Field(default=30, gt=0)
    """With stages apart: the seconds after which a handoff is computed again instead."""

    @property
    def parallel(self) -> bool:
        """Whether any option asks for more than one device."""
        return any((getattr(self, name) or 1) > 1 for name in ("gpus", *DEGREES))

    @property
    def names_a_gpu(self) -> bool:
        """Whether `device` is a cuda:N, which every rank of this process then takes."""
        return ":" in (self.device or "")

    @field_validator("device", mode="before")
    @classmethod
    def _name_device(cls, device: object) -> str | None:
        if device is not None and not re.fullmatch(r"cpu|cuda(:\d+)?", str(device)):
            raise ValueError("it should be 'cpu', 'cuda' or 'cuda:N'")
        return None if device is None else str(device)

    @field_validator("weights", "ignored_layers", mode="before")
    @classmethod
    def _list_names(cls, names: object) -> object:
        names = [names] if isinstance(names, str | os.PathLike) else names
        if not isinstance(names, list | tuple):
            return names
        return [os.fspath(name) if isinstance(name, os.PathLike) else name for name in names]

    @field_validator("devices", mode="before")
    @classmethod
    def _list_devices(cls, devices: object) -> object:
        if isinstance(devices, str):
            return devices.strip("[] ").replace(",", " ").split()
        return [devices] if isinstance(devices, int) else devices

    @field_validator("dtype", mode="before")
    @classmethod
    def _name_dtype(cls, dtype: object) -> str | None:
        return None if dtype in (None, "auto") else str(dtype).removeprefix("torch.")
