"""How a server is set up. Each field is a flag of `diptych serve`."""

import os
from typing import Any

from pydantic import Field

from diptych.utils.images import MAX_PIXELS
from diptych.utils.validation import Checked


class Limits(Checked):
    max_body_bytes: int = Field(default=50 * 2**20, ge=1)
    """Of a request, and of each image that it names."""

    max_images: int = Field(default=8, ge=0)
    """Input images in a request."""

    max_image_pixels: int = Field(default=50_000_000, ge=1, le=MAX_PIXELS)
    """Of an input image."""

    max_generated_image_size: int = Field(default=4096 * 4096, ge=1)
    """Width times height."""

    max_n: int = Field(default=10, ge=1)
    """Pictures in a request."""

    max_steps: int = Field(default=200, ge=1)
    """The highest num_inference_steps."""

    max_tokens: int = Field(default=8192, ge=1)
    """The highest max_new_tokens."""

    max_text_characters: int = Field(default=100_000, ge=1)
    """Of all the text in a request."""


class Settings(Limits):
    host: str = "127.0.0.1"
    """The address to listen on; by default only this machine can connect."""

    port: int = Field(default=8000, ge=0, le=65535)
    """By default 8000; 0 takes a free one."""

    api_key: str | None = Field(default=None, min_length=1, repr=False)
    """What clients must send as a bearer token. By default $DIPTYCH_API_KEY."""

    served_model_name: str | None = None
    """What clients call the model. By default the name that it was loaded by."""

    max_queue: int = Field(default=32, ge=0)
    """Requests that may wait beside those that run; more get 429."""

    request_timeout: float = Field(default=1800, gt=0, le=1e6)
    """The seconds from a request's arrival to its deadline."""

    drain_timeout: float = Field(default=120, ge=0)
    """The seconds that requests get to finish after SIGTERM."""

    warmup: bool = True
    """Paint one short picture before taking requests, which compiles the kernels."""

    warmup_timeout: float = Field(default=120, gt=0, le=1e6)
    """The seconds after which the warm-up is given up."""

    json_logs: bool = False
    """Log a JSON object a line."""

    allowed_local_media_path: str | None = None
    """A folder whose images requests may name."""

    lora_modules: str | None = None
    """The adapters that requests may ask for: NAME=PATH, with commas between."""

    allowed_media_domains: str | None = None
    """Hosts, with commas, from which requests may have images fetched: HOST, or HOST:PORT for an unusual port."""

    @property
    def adapters(self) -> dict[str, str]:
        pairs = [entry.strip().partition("=") for entry in (self.lora_modules or "").split(",") if entry.strip()]
        found: dict[str, str] = {}
        for name, _, path in pairs:
            if found.setdefault(name, path) != path:
                raise ValueError(f"lora_modules has two adapters named {name!r}; rename one")
        return found

    def model_post_init(self, context: Any) -> None:
        for name, path in self.adapters.items():
            if not os.path.exists(os.path.expanduser(path)):
                raise ValueError(f"lora_modules should be NAME=PATH, but the path of {name!r} does not exist")
