"""The server's settings. Each field is a flag of `diptych serve`."""

import functools
import os
import re
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from diptych.request import as_tuple
from diptych.server.keys import keys_in_file, keys_in_list
from diptych.utils.images import MAX_PIXELS
from diptych.utils.validation import Checked

ChatImageFormat = Literal["content", "images"]
Word = Annotated[str, Field(min_length=1)]

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+(/.+)?")


class Limits(Checked):
    """The limits on one request, which /v1/models also reports."""

    max_body_bytes: int = Field(default=50 * 2**20, ge=1)
    """The size limit of a request's body, and of each image that it names."""

    max_images: int = Field(default=10, ge=0)
    """The most input images in a request."""

    max_image_pixels: int = Field(default=52_000_000, ge=1, le=MAX_PIXELS)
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

    api_key: str | tuple[str, ...] | None = Field(default=None, repr=False)
    """The key that clients must send as a bearer token, or several. By default $DIPTYCH_API_KEY."""

    named_api_key: str | tuple[str, ...] | None = Field(default=None, repr=False)
    """Further keys, each with a name for logs and metrics, as NAME=KEY. By default $DIPTYCH_NAMED_API_KEY."""

    api_key_file: str | None = Field(default=None, repr=False)
    """A file of further keys, with NAME=KEY on each line."""

    priority_keys: tuple[str, ...] = ()
    """The names of the keys that may go ahead of others with a request's priority, with commas. By default none."""

    admin_key: str | None = Field(default=None, repr=False)
    """The key for the routes that change the engine, which exist only with it. By default $DIPTYCH_ADMIN_KEY."""

    served_model_name: str | tuple[Word, ...] | None = None
    """The model's name in the API, or several. By default its hub id, or the name of its folder."""

    max_queue: int = Field(default=32, ge=0)
    """How many requests may wait beyond those that run; more get 429, unless their key has less than its share."""

    max_connections: int = Field(default=1024, ge=4)
    """The most open connections, by default 1,024 or half of `ulimit -n`. At the limit, idle ones are closed."""

    request_memory_bytes: int = Field(default=2 * 2**30, ge=1)
    """The host memory for the files and pixels of all requests together, by default 2 GiB; more get 429."""

    request_timeout: float = Field(default=1800, gt=0, le=1e6)
    """The seconds from a request's arrival to its deadline."""

    drain_timeout: float = Field(default=120, ge=0)
    """The seconds that requests get to finish after SIGTERM."""

    idle_sleep: float | None = Field(default=None, gt=0)
    """Free the GPU after this many seconds without a request, and wake for the next. By default never."""

    warmup: bool = True
    """Run one short request before accepting others, which compiles the kernels."""

    warmup_timeout: float = Field(default=120, gt=0, le=1e6)
    """The seconds after which the warm-up is given up."""

    json_logs: bool = False
    """Log one JSON object per line."""

    chat_image_format: ChatImageFormat = "content"
    """Where a chat reply has its images: in content, as in vLLM-Omni, or in images, for LiteLLM and Open WebUI."""

    image_store_bytes: int = Field(default=256 * 2**20, ge=1)
    """The memory for the images of response_format="url", by default 256 MiB. The oldest give way."""

    image_store_seconds: float = Field(default=3600, gt=0)
    """How long the URL of an image works, by default an hour."""

    root_path: str = ""
    """The path under which a proxy offers this server, such as /images."""

    public_url: str | None = None
    """The server's address in the URLs of images. By default it comes from each request's headers."""

    allowed_hosts: tuple[str, ...] = ()
    """Further names in the Host header, such as a proxy's, with commas. By default none on loopback, and else all."""

    allowed_origins: tuple[str, ...] = ()
    """The sites whose pages may call this server (CORS), such as https://chat.example.com, or * for all."""

    ssl_certfile: str | None = None
    """The PEM file of the certificate with which to serve HTTPS."""

    ssl_keyfile: str | None = None
    """The PEM file of its private key, unless the certificate's file holds that too."""

    ssl_ca_certs: str | None = None
    """The PEM file of the authorities that sign clients' certificates."""

    ssl_cert_reqs: int = Field(default=0, ge=0, le=2)
    """Whether clients show a certificate: 0 never (the default), 1 optionally, 2 always."""

    ssl_ciphers: str | None = None
    """The ciphers for TLS 1.2, in OpenSSL's notation."""

    allowed_local_media_path: str | None = None
    """A folder whose images requests may name."""

    lora_modules: str | None = None
    """The LoRAs that requests may use, as comma-separated NAME=PATH."""

    lora_dir: str | None = None
    """A folder whose LoRAs requests may use by name, as they come and go."""

    allowed_media_domains: str | None = None
    """The hosts from which images may be fetched, as comma-separated HOST, or HOST:PORT for a non-default port."""

    @field_validator("root_path")
    @classmethod
    def _check_root_path(cls, path: str) -> str:
        if not re.fullmatch(r"[\w./~-]*", path, re.ASCII):
            raise ValueError("it should be a path such as /images")
        return f"/{path.strip('/')}".rstrip("/")

    @field_validator("public_url")
    @classmethod
    def _check_public_url(cls, url: str) -> str:
        if not re.fullmatch(r"https?://[^\s?#/][^\s?#]*", url):
            raise ValueError("it should be a URL such as https://example.com/images")
        return url.rstrip("/")

    @field_validator("allowed_hosts")
    @classmethod
    def _check_hosts(cls, hosts: tuple[str, ...]) -> tuple[str, ...]:
        if not all(re.fullmatch(r"\*|[\w.-]+(:\d+)?", host, re.ASCII) for host in hosts):
            raise ValueError("each should be * or a name without a scheme, such as images.example.com")
        return tuple(host.lower() for host in hosts)

    @field_validator("allowed_origins")
    @classmethod
    def _check_origins(cls, origins: tuple[str, ...]) -> tuple[str, ...]:
        if not all(re.fullmatch(r"\*|[\w+.-]+://[^\s/*]+/?", origin) for origin in origins):
            raise ValueError("each should be * or a scheme with a host, such as https://chat.example.com")
        return tuple(origin.rstrip("/").lower() for origin in origins)

    @functools.cached_property
    def tenant_by_key(self) -> dict[str, str]:
        """The name of each API key. Those that were given none are numbered."""
        named = [pair for text in as_tuple(self.named_api_key) for pair in keys_in_list(text)]
        if self.api_key_file is not None:
            named += keys_in_file(self.api_key_file)
        numbered = enumerate(as_tuple(self.api_key or None), start=1)
        names: dict[str, str] = {}
        for name, key in named:
            if names.setdefault(key, name) != name:
                raise ValueError("two names have the same API key; give each its own")
        return {key: f"unnamed_{number}" for number, key in numbered} | names

    @property
    def tenants(self) -> tuple[str, ...]:
        """The names of the keys. A server without keys has one tenant, whose name is empty."""
        return tuple(dict.fromkeys(self.tenant_by_key.values())) or ("",)

    @property
    def is_shared(self) -> bool:
        return len(self.tenants) > 1

    @property
    def api_keys(self) -> tuple[str, ...]:
        return tuple(self.tenant_by_key)

    @property
    def all_keys(self) -> tuple[str, ...]:
        """The API keys and the admin key, which no log may show."""
        return (*self.api_keys, *as_tuple(self.admin_key))

    @property
    def served_names(self) -> tuple[str, ...]:
        return as_tuple(self.served_model_name or None)

    @property
    def loras(self) -> dict[str, str]:
        """The path or hub id of each LoRA in `lora_modules`, by its name."""
        pairs = [entry.strip().partition("=") for entry in (self.lora_modules or "").split(",") if entry.strip()]
        found: dict[str, str] = {}
        for name, _, path in pairs:
            if found.setdefault(name, path) != path:
                raise ValueError(f"lora_modules has two LoRAs named {name!r}; rename one")
        return found

    def model_post_init(self, context: Any) -> None:
        # This is no validator of the field, because the error of one would quote the keys.
        if self.api_key == "" or not all(key and key == key.strip() for key in self.all_keys):
            raise ValueError("an API key is empty, or has white space at one end, so no client could send it")
        if self.admin_key in self.api_keys:
            raise ValueError("the admin key is also an API key, so its clients could change the engine; choose another")
        if set(self.tenants) & set(self.all_keys):
            raise ValueError("a key is also the name of a key, which logs and metrics show; choose another")
        if not set(self.priority_keys) <= set(self.tenant_by_key.values()):  # not quoted, for it may be a key
            names = ", ".join(self.tenants) or "this server has none"
            raise ValueError(f"priority_keys should list names of API keys ({names})")
        if self.lora_dir is not None and not os.path.isdir(os.path.expanduser(self.lora_dir)):
            raise ValueError(f"lora_dir is {self.lora_dir!r}, which is not a folder")
        for name, path in self.loras.items():
            if not os.path.exists(os.path.expanduser(path)) and not _HUB_ID.fullmatch(path):
                raise ValueError(f"lora_modules should be NAME=PATH, but the path of {name!r} does not exist")
            if name in self.served_names:
                raise ValueError(f"{name!r} names both the model and a LoRA; rename one")
        needs_certificate = self.ssl_keyfile or self.ssl_ca_certs or self.ssl_cert_reqs or self.ssl_ciphers
        if needs_certificate and not self.ssl_certfile:
            raise ValueError("TLS needs --ssl-certfile too")
