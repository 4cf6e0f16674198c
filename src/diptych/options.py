"""How an engine is set up. Each field is a keyword of `Engine` and a flag of the command line."""

import re
from typing import Any, Literal

from pydantic import Field, field_validator

from diptych.validation import Checked


class Options(Checked):
    device: str | None = None
    """cpu, cuda or cuda:N. By default the GPU, if there is one."""

    dtype: Literal["float32", "bfloat16"] | None = None
    """By default bfloat16 on a GPU and float32 on a CPU."""

    quantization: Literal["fp8", "none"] | None = None
    """By default none where the model fits, else fp8."""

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

    @field_validator("device", mode="before")
    @classmethod
    def _name_device(cls, device: object) -> str | None:
        if device is not None and not re.fullmatch(r"cpu|cuda(:\d+)?", str(device)):
            raise ValueError("it should be 'cpu', 'cuda' or 'cuda:N'")
        return None if device is None else str(device)

    @field_validator("dtype", mode="before")
    @classmethod
    def _name_dtype(cls, dtype: object) -> str | None:
        return None if dtype in (None, "auto") else str(dtype).removeprefix("torch.")
