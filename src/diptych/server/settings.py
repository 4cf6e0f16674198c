"""The server's settings. Each field is a flag of `diptych serve`."""

import os
from typing import Any

from pydantic import Field

from diptych.utils.images import MAX_PIXELS
from diptych.utils.validation import Checked


class Limits(Checked):
    """The limits on one request, which /v1/models also reports."""

    max_body_bytes: int = Field(default=50 * 2**20, ge=1)
    """The size limit of a request's body, and of each image that it names."""

    max_images: int = Field(default=8, ge=0)
    """The most input images in a request."""

    max_image_pixels: int = Field(default=50_000_000, ge=1, le=MAX_PIXELS)
    """The most pixels in an input image."""

    max_generated_image_size: int = Field(default=4096 * 4096, ge=1)
    """The most pixels in a generated image."""

    max_n: int = Field(default=10, ge=1)
    """The most images that a request may generate."""

    max_steps: int = Field(default=200, ge=1)
    """The highest num_inference_steps."""

    max_tokens: int = Field(default=8192, ge=1)
    """The highest max_new_tokens."""

    max_text_characters: int = Field(default=100_000, ge=1)
    """The most characters of text in a request."""


class Settings(Limits):
    """All settings of a server, apart from the engine's options."""

    host: str = "127.0.0.1"
    """The address to listen on; by default only this machine can connect."""

    port: int = Field(default=8000, ge=0, le=65535)
    """The port to listen on, by default 8000; 0 takes a free one."""

    api_key: str | None = Field(default=None, min_length=1, repr=False)
    """The key that clients must send as a bearer token. By default $DIPTYCH_API_KEY."""

    served_model_name: str | None = None
    """The model's name in the API. By default the name that it was loaded by."""

    max_queue: int = Field(default=32, ge=0)
    """How many requests may wait beyond those that run; more get 429."""

    request_timeout: float = Field(default=1800, gt=0, le=1e6)
    """The seconds from a request's arrival to its deadline."""

    drain_timeout: float = Field(default=120, ge=0)
    """The seconds that requests get to finish after SIGTERM."""

    warmup: bool = True
    """Run one short request before accepting others, which compiles the kernels."""

    warmup_timeout: float = Field(default=120, gt=0, le=1e6)
    """The seconds after which the warm-up is given up."""

    json_logs: bool = False
    """Log one JSON object per line."""

    allowed_local_media_path: str | None = None
    """A folder whose images requests may name."""

    lora_modules: str | None = None
    """The LoRAs that requests may use, as comma-separated NAME=PATH."""

    allowed_media_domains: str | None = None
    """The hosts from which images may be fetched, as comma-separated HOST, or HOST:PORT for a non-default port."""

    @property
    def loras(self) -> dict[str, str]:
        """The path of each LoRA in `lora_modules`, by its name."""
        pairs = [entry.strip().partition("=") for entry in (self.lora_modules or "").split(",") if entry.strip()]
        found: dict[str, str] = {}
        for name, _, path in pairs:
            if found.setdefault(name, path) != path:
                raise ValueError(f"lora_modules has two LoRAs named {name!r}; rename one")
        return found

    def model_post_init(self, context: Any) -> None:
        for name, path in self.loras.items():
            if not os.path.exists(os.path.expanduser(path)):
                raise ValueError(f"lora_modules should be NAME=PATH, but the path of {name!r} does not exist")
