"""What a caller asks for."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from PIL import Image
from pydantic import AfterValidator, Field, field_validator

from diptych.validation import Checked

MAX_SIDE = 8192


def _check_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"character {error.start} is not valid Unicode; was it read in the wrong encoding?") from None
    return text


def _check_photo(source: Any) -> Any:
    if not isinstance(source, str | os.PathLike | bytes | bytearray | Image.Image):
        raise ValueError("an image should be a path, the bytes of a file, or a PIL image")
    return source


def _check_message(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the message with its content as a list of parts."""
    role, content = message.get("role"), message.get("content")
    if set(message) != {"role", "content"} or role not in ("system", "user", "assistant"):
        raise ValueError("a message should have a 'role' (system, user or assistant), a 'content' and nothing else")
    parts = list(content) if isinstance(content, list | tuple) else [{"type": "text", "text": content}]
    for part in parts:
        match part:
            case {"type": "text", "text": str(text)}:
                _check_text(text)
            case {"type": "image", "image": source} if role != "system":
                _check_photo(source)
            case _:
                raise ValueError(
                    "content should be a string, or a list of {'type': 'text', 'text': ...} and, outside "
                    "system messages, {'type': 'image', 'image': ...}"
                )
    return {"role": role, "content": parts}


def parse_aspect_ratio(ratio: str) -> tuple[float, float]:
    """Width and height from "W:H"."""
    try:
        width, height = map(float, ratio.split(":"))
    except ValueError:
        width = height = math.nan
    if not (0 < width <= MAX_SIDE and 0 < height <= MAX_SIDE):
        raise ValueError("it should be width:height in positive numbers, such as '16:9'")
    return width, height


Text = Annotated[str, AfterValidator(_check_text)]
BotTask = Literal["image", "auto", "think", "recaption", "think_recaption"]
SystemPromptMode = Literal[
    "None", "dynamic", "en_vanilla", "en_recaption", "en_think_recaption", "en_unified", "custom"
]


class Request(Checked):
    """One job for an engine. None means the checkpoint's default; 0 is a value."""

    prompt: Text | None = None
    """What to paint or answer. It is literal: the name of a special token stays text."""

    messages: Sequence[Annotated[Mapping[str, Any], AfterValidator(_check_message)]] | None = None
    """A conversation that ends with the user's turn, in place of a prompt."""

    images: Sequence[Annotated[Any, AfterValidator(_check_photo)]] = Field(default=(), repr=False)
    """Photos to edit or ask about: paths, bytes or PIL images. They open the last user turn."""

    output: Literal["image", "text"] = "image"
    """Whether to paint or to answer."""

    height: int | None = Field(default=None, ge=1, le=MAX_SIDE)
    """In pixels, with width. Without a size or an aspect ratio, the model chooses."""

    width: int | None = Field(default=None, ge=1, le=MAX_SIDE)
    """In pixels, with height."""

    aspect_ratio: str | None = None
    """Width:height, such as 16:9."""

    num_inference_steps: int | None = Field(default=None, ge=1, le=1000)
    """How many denoising steps."""

    guidance_scale: float | None = Field(default=None, ge=0, le=100)
    """How strongly the picture follows the prompt."""

    flow_shift: float | None = Field(default=None, ge=0.01, le=100)
    """Above 1, more of the steps are spent at high noise."""

    seed: int | None = Field(default=None, ge=0, lt=2**63)
    """Fixes the noise and the sampling of text. By default a random one, which the result states."""

    n: int = Field(default=1, ge=1, le=64)
    """How many pictures from one reasoning. Picture i uses seed + i."""

    negative_prompt: Text | None = None
    """What to steer away from, for models that have one."""

    bot_task: BotTask | None = None
    """What the model writes before it paints; image and auto write nothing."""

    use_system_prompt: SystemPromptMode | None = None
    """Which of the checkpoint's system prompts to use."""

    system_prompt: Text | None = None
    """Your own system prompt."""

    drop_think: bool | None = None
    """Paint from the recaption alone, without the thought before it."""

    infer_align_image_size: bool | None = None
    """Stretch input images instead of cropping them, and give the picture the input's aspect."""

    max_new_tokens: int | None = Field(default=None, ge=1)
    """The budget for the reasoning or the answer."""

    temperature: float | None = Field(default=None, ge=0, le=100)
    """For sampling text; 0 is greedy."""

    top_k: int | None = Field(default=None, ge=-1)
    """Sample among this many likeliest tokens; 0 or -1 means all."""

    top_p: float | None = Field(default=None, ge=0, le=1)
    """Sample among the likeliest tokens that add up to this probability."""

    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    """Above 1, tokens already in the sequence become less likely."""

    reasoning: Text | None = None
    """An earlier result's text, to paint from it without writing again."""

    prior_token_ids: Any = Field(default=None, repr=False)
    """Image tokens in place of the AR phase, for models whose AR phase writes them."""

    prompt_embeds: Any = Field(default=None, repr=False)
    """The text encoder's output, for models that have one."""

    cfg_normalization: float | None = Field(default=None, ge=0)
    """A cap on the norm of the guided velocity, for models that have one."""

    cfg_truncation: float | None = Field(default=None, ge=0)
    """The share of the schedule after which guidance stops, for models that have one."""

    lora: str | Path | None = None
    """An adapter, for models that take one."""

    lora_scale: float | None = None
    """The adapter's strength."""

    return_latents: bool = False
    """Also return the final latents."""

    partial_images: int | None = Field(default=None, ge=0, le=8)
    """How many previews of each picture a stream yields. Each costs a pass of the VAE."""

    @field_validator("images", mode="before")
    @classmethod
    def _list_images(cls, images: Any) -> Any:
        return tuple(images) if isinstance(images, list | tuple) else (images,)

    @field_validator("aspect_ratio")
    @classmethod
    def _check_aspect_ratio(cls, ratio: str) -> str:
        parse_aspect_ratio(ratio)
        return ratio

    def model_post_init(self, context: Any) -> None:
        texts = (self.prompt is not None) + (self.messages is not None)
        if texts > 1 or (not texts and self.prompt_embeds is None):
            raise ValueError("give either a prompt or messages")
        if self.messages is not None and [message["role"] for message in self.messages[-1:]] != ["user"]:
            raise ValueError("messages should end with a turn of the user")
        last: Any = self.messages[-1]["content"] if self.messages else [{"type": "text", "text": self.prompt}]
        given = self.images or self.prompt_embeds is not None
        if not given and all(part["type"] == "text" and not part["text"].strip() for part in last):
            raise ValueError("the prompt is empty")
        if (self.height is None) != (self.width is None):
            raise ValueError("give both height and width, or neither")
        if self.height is not None and self.aspect_ratio is not None:
            raise ValueError("give either height and width or aspect_ratio")
        if self.output == "text" and (self.n > 1 or self.reasoning is not None):
            raise ValueError("n and reasoning are for painting, but output is 'text'; send a request for each answer")


def with_images(fields: dict[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    """A checked request's fields with each image changed, in the order in which a model reads them."""

    def turn(message: dict[str, Any]) -> dict[str, Any]:
        parts = [
            {"type": "image", "image": change(p["image"])}
            if p["type"] == "image"
            else {"type": "text", "text": p["text"]}
            for p in message["content"]
        ]
        return {**message, "content": parts}

    messages = fields["messages"] or []
    earlier, images = [turn(message) for message in messages[:-1]], [change(image) for image in fields["images"]]
    return fields | {"images": images, "messages": [*earlier, *map(turn, messages[-1:])] or None}


class ScriptedRequest(Request):
    """For benchmarks and tests: every token is decoded and sampled, then replaced by the script's.

    Random weights never close a tag, so this is how a run gets a reasoning of a chosen length.
    """

    script: str
