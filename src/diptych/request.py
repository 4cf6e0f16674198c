"""`Request`: what a caller asks an engine to generate."""

import enum
import functools
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from PIL import Image
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    ValidationInfo,
    create_model,
    field_validator,
    model_validator,
)
from pydantic.fields import FieldInfo

from diptych.utils.arrays import image_from_array, is_array
from diptych.utils.diffusers_names import request_fields_of
from diptych.utils.records import map_values
from diptych.utils.sampler_names import SamplerName, sampler_named
from diptych.utils.validation import Checked, should_be

MAX_SIDE = 8192
NUM_SEEDS = 2**64
MAX_TOP_LOGPROBS = 20  # as in OpenAI's API


def _check_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"character {error.start} is not valid Unicode; was it read in the wrong encoding?") from None
    return text


def _check_image(source: Any, info: ValidationInfo) -> Any:
    if is_array(source):
        return image_from_array(source, is_mask=info.field_name == "mask")
    if not isinstance(source, str | os.PathLike | bytes | bytearray | Image.Image):
        raise ValueError("an image should be a path, the bytes of a file, a PIL image, a NumPy array or a tensor")
    return source


def _check_message(message: Mapping[str, Any], info: ValidationInfo) -> Mapping[str, Any]:
    """Return the message with its content as a list of parts."""
    role, content = message.get("role"), message.get("content")
    if set(message) != {"role", "content"} or role not in ("system", "user", "assistant"):
        raise ValueError("a message should have a 'role' (system, user or assistant), a 'content' and nothing else")
    parts = list(content) if isinstance(content, list | tuple) else [{"type": "text", "text": content}]
    for number, part in enumerate(parts):  # any other key of a part is left out
        match part:
            case {"type": "text", "text": str(text)}:
                parts[number] = {"type": "text", "text": _check_text(text)}
            case {"type": "image", "image": source} if role != "system":
                parts[number] = {"type": "image", "image": _check_image(source, info)}
            case _:
                raise ValueError(
                    "content should be a string, or a list of {'type': 'text', 'text': ...} and, outside "
                    "system messages, {'type': 'image', 'image': ...}"
                )
    return {"role": role, "content": parts}


def parse_aspect_ratio(ratio: str) -> tuple[float, float]:
    """Return the width and the height of a ratio that is written as "W:H"."""
    try:
        width, height = map(float, ratio.split(":"))
    except ValueError:
        width = height = math.nan
    if not (0 < width <= MAX_SIDE and 0 < height <= MAX_SIDE):
        raise ValueError("it should be width:height in positive numbers, such as '16:9'")
    return width, height


Text = Annotated[str, AfterValidator(_check_text)]
Message = Annotated[Mapping[str, Any], AfterValidator(_check_message)]
InputImage = Annotated[Any, AfterValidator(_check_image)]
BotTask = Literal["image", "auto", "think", "recaption", "think_recaption"]
MaskChannel = Literal["luminance", "alpha", "opacity"]
SchedulerName = Literal["simple", "beta"]
SystemPromptMode = Literal[
    "None", "dynamic", "en_vanilla", "en_recaption", "en_think_recaption", "en_unified", "custom"
]


def image_seed(seed: int, number: int) -> int:
    """Return the seed of a request's image `number`. After the largest seed comes 0."""
    return (seed + number) % NUM_SEEDS


class Tag(enum.Enum):
    """A group of request fields. Each field names its groups on `Request`, and other code asks `fields_tagged`."""

    INPUT = enum.auto()  # the user's text and images
    PRECOMPUTED = enum.auto()  # replaces a stage of the model; like INPUT, it is refused rather than ignored
    AR_TEXT = enum.auto()  # takes an earlier result's `text` in place of the AR phase
    AR_TOKENS = enum.auto()  # takes an earlier result's `token_ids` in place of the AR phase
    TENSOR = enum.auto()  # a tensor, or nested lists of numbers
    IMAGE = enum.auto()  # one image that steers denoising, as a path, bytes or a PIL image
    SIZE = enum.auto()  # one of the ways to give the image's size
    AR = enum.auto()  # steers the AR phase
    AR_TASK = enum.auto()  # decides what the AR phase decodes, so a new value makes `--repaint` decode again
    AR_LENGTH = enum.auto()  # limits how much the AR phase decodes
    SAMPLING = enum.auto()  # steers how each token is sampled
    SYSTEM_PROMPT = enum.auto()  # one of the ways to choose the system prompt
    NEEDS_IMAGE = enum.auto()  # has no effect without an input image
    IMAGE_ONLY = enum.auto()  # has no effect on a request for text
    IMPLIES_IMAGE = enum.auto()  # makes a chat request without `modalities` one for an image
    DELIVERY = enum.auto()  # decides when or how the result is delivered, and never what it is
    PORTABLE = enum.auto()  # means the same in every family, so `--repaint` keeps it for another family's model
    NO_FLAG = enum.auto()  # `diptych generate` has no flag of this name, or defines that flag itself


@dataclass(frozen=True)
class SupersededBy:
    """Marks a field whose recorded value `--repaint` drops when the user gives the field `name`."""

    name: str


@dataclass(frozen=True)
class Supersedes:
    """The reverse of `SupersededBy`, with which a family's own field replaces the shared field `name`."""

    name: str


# The types of fields that take an image or a tensor. A model that lacks such a field refuses it.
ImageField = Annotated[InputImage | None, Tag.INPUT, Tag.IMAGE, Tag.IMAGE_ONLY, Tag.IMPLIES_IMAGE, Field(repr=False)]
TensorField = Annotated[Any, Tag.PRECOMPUTED, Tag.TENSOR, Field(repr=False)]
_Side = Annotated[int | None, Tag.SIZE, Tag.IMAGE_ONLY, Tag.IMPLIES_IMAGE, Tag.PORTABLE]


class FamilyFields(BaseModel):
    """The base of the fields that a family adds to `Request`. Each has a docstring, and the default None.

    `Request` takes over only the fields, so a validator belongs in its field's annotation.
    """

    model_config = ConfigDict(use_attribute_docstrings=True)

    @classmethod
    def of(cls, request: "Request") -> Self:
        """Return a request's values of these fields, with their types."""
        return cls.model_construct(**{name: getattr(request, name) for name in cls.model_fields})


class Request(Checked):
    """One generation request. A field that is None takes the checkpoint's default; 0 is a value.

    It also takes the fields that installed model families add, and diffusers' names for its own.
    """

    def __new__(cls, **fields: Any) -> Self:
        return super().__new__(with_family_fields(cls) if fields else cls)

    @classmethod
    def model_validate(cls, *arguments: Any, **keywords: Any) -> Self:
        extended: Any = super(Request, with_family_fields(cls))
        return extended.model_validate(*arguments, **keywords)

    @classmethod
    def model_validate_json(cls, *arguments: Any, **keywords: Any) -> Self:
        extended: Any = super(Request, with_family_fields(cls))
        return extended.model_validate_json(*arguments, **keywords)

    prompt: Annotated[Text | None, Tag.INPUT, Tag.NO_FLAG, Tag.PORTABLE] = None
    """The description of the image, or the question. It is literal: the name of a special token stays text."""

    messages: Annotated[Sequence[Message] | None, Tag.INPUT, Tag.PORTABLE] = None
    """A conversation that ends with the user's turn, in place of a prompt."""

    images: Annotated[Sequence[InputImage], Tag.INPUT, Tag.NO_FLAG, Tag.PORTABLE] = Field(default=(), repr=False)
    """Images to edit or ask about: paths, bytes, PIL images, arrays or tensors. They open the last user turn."""

    output: Annotated[Literal["image", "text"], Tag.NO_FLAG] = "image"
    """Whether to generate an image or to answer in text."""

    height: _Side = Field(default=None, ge=1, le=MAX_SIDE)
    """The image's height in pixels; give width too. Without a size or an aspect ratio, the model chooses."""

    width: _Side = Field(default=None, ge=1, le=MAX_SIDE)
    """The image's width in pixels; give height too."""

    aspect_ratio: Annotated[str | None, Tag.SIZE, Tag.IMAGE_ONLY, Tag.IMPLIES_IMAGE, Tag.PORTABLE] = None
    """The image's shape as width:height, such as 16:9, in place of a size."""

    num_inference_steps: Annotated[int | None, Tag.IMAGE_ONLY, Tag.IMPLIES_IMAGE, SupersededBy("sigmas")] = Field(
        default=None, ge=1, le=1000
    )
    """The number of denoising steps."""

    guidance_scale: Annotated[float | None, Tag.IMAGE_ONLY, Tag.IMPLIES_IMAGE] = Field(default=None, ge=0, le=100)
    """The scale of classifier-free guidance (CFG): how strongly the image follows the prompt."""

    flow_shift: Annotated[float | None, Tag.IMAGE_ONLY, Tag.IMPLIES_IMAGE] = Field(default=None, ge=0.01, le=100)
    """The shift of the noise schedule. Above 1, more of the steps are spent at high noise."""

    seed: Annotated[int | None, Tag.PORTABLE] = Field(default=None, ge=0, lt=NUM_SEEDS)
    """The seed of the noise and of token sampling. By default it is random, and the result states it."""

    n: int = Field(default=1, ge=1, le=64)
    """The number of images. They share one AR phase, and image i uses seed + i."""

    negative_prompt: Annotated[Text | None, Tag.IMAGE_ONLY, Tag.IMPLIES_IMAGE] = None
    """What guidance steers away from."""

    strength: Annotated[float | None, Tag.NEEDS_IMAGE, Tag.IMAGE_ONLY, Tag.IMPLIES_IMAGE, Tag.PORTABLE] = Field(
        default=None, ge=0, le=1
    )
    """Start from the first input image, or else from latents, and run this share of the schedule. 1 keeps nothing."""

    mask: Annotated[ImageField, Tag.PORTABLE] = None
    """An image that marks what is repainted in the first input image. `mask_channel` says how."""

    mask_channel: Annotated[MaskChannel | None, Tag.IMAGE_ONLY, Tag.PORTABLE, SupersededBy("mask")] = None
    """Repaint the mask's white (luminance), transparent (alpha) or painted (opacity) part. By default it tells."""

    soft_mask: Annotated[bool | None, Tag.IMAGE_ONLY, Tag.PORTABLE] = None
    """Repaint the mask's gray parts with a strength as high as their level. By default gray is black or white."""

    alpha_mode: Annotated[Literal["white", "ignore"] | None, Tag.NEEDS_IMAGE, Tag.PORTABLE] = None
    """Put transparent inputs on white, or ignore their alpha. By default white, but RGBA models and masks keep it."""

    control_image: ImageField = None
    """Edges, depth or a pose for the engine's ControlNet to follow."""

    control_scale: Annotated[float | None, Tag.IMAGE_ONLY] = Field(default=None, ge=0, le=100)
    """How strongly the ControlNet steers. By default the scale of its publisher's examples."""

    sampler: Annotated[SamplerName | None, Tag.IMAGE_ONLY, Tag.IMPLIES_IMAGE] = None
    """The solver that takes the denoising steps; by default euler. Other tools' spellings work too."""

    scheduler: Annotated[SchedulerName | None, Tag.IMAGE_ONLY, Tag.IMPLIES_IMAGE, SupersededBy("sigmas")] = None
    """How the noise levels are spaced before flow_shift, as in ComfyUI. By default as the model's publisher does."""

    noise_level: Annotated[float | None, Tag.IMAGE_ONLY, SupersededBy("sampler")] = Field(default=None, ge=0, le=10)
    """How much noise the samplers sde and cps add at a step; by default 0.7. For cps it is at most 1."""

    sde_step_indices: Annotated[tuple[NonNegativeInt, ...] | None, Tag.IMAGE_ONLY, SupersededBy("sampler")] = Field(
        default=None, min_length=1, max_length=1000
    )
    """The steps, from 0, at which sde and cps add noise; by default all. The others are Euler's."""

    sigmas: Annotated[
        tuple[float, ...] | None,
        Tag.IMAGE_ONLY,
        Tag.IMPLIES_IMAGE,
        SupersededBy("num_inference_steps"),
        SupersededBy("scheduler"),
    ] = Field(default=None, max_length=1000)
    """Each step's noise level before flow_shift, falling from at most 1. By default they are evenly spaced."""

    latents: TensorField = None
    """The initial noise, `[n, channels, rows, columns]`, or with strength and no image, the latents to start from."""

    generator_device: Annotated[Literal["cpu", "cuda"] | None, Tag.IMAGE_ONLY, Tag.PORTABLE] = None
    """Where noise is drawn; by default on the model's device. With cpu, a seed gives the same noise on any machine."""

    max_sequence_length: Annotated[int | None, Tag.IMAGE_ONLY] = Field(default=None, ge=1)
    """Cut the prompt after this many tokens. By default all of it is read, and one that is too long is an error."""

    bot_task: Annotated[BotTask | None, Tag.AR, Tag.AR_TASK] = None
    """What the model decodes before it denoises: a thought, a new caption or both. image and auto decode neither."""

    use_system_prompt: Annotated[SystemPromptMode | None, Tag.AR, Tag.SYSTEM_PROMPT, SupersededBy("system_prompt")] = (
        None
    )
    """Which of the checkpoint's system prompts to use."""

    system_prompt: Annotated[Text | None, Tag.AR, Tag.SYSTEM_PROMPT] = None
    """A system prompt of your own."""

    drop_think: Annotated[bool | None, Tag.AR, Tag.IMAGE_ONLY] = None
    """Condition the image on the new caption alone, without the thought before it."""

    infer_align_image_size: Annotated[bool | None, Tag.NEEDS_IMAGE] = None
    """Stretch input images instead of cropping them, and give the output the input's aspect ratio."""

    resize_mode: Annotated[Literal["crop", "stretch", "pad"] | None, Tag.NEEDS_IMAGE] = None
    """How an input image is fitted to a size that the model reads. By default only a thin edge is ever cropped."""

    max_new_tokens: Annotated[int | None, Tag.AR, Tag.AR_LENGTH] = Field(default=None, ge=1)
    """The most tokens to decode for the reasoning or the answer."""

    stop: Annotated[tuple[Text, ...], Tag.AR] = Field(default=(), max_length=16)
    """Strings that end an answer. Neither the string nor anything after it is part of the text."""

    temperature: Annotated[float | None, Tag.AR, Tag.SAMPLING] = Field(default=None, ge=0, le=100)
    """The temperature for sampling tokens; 0 is greedy."""

    top_k: Annotated[int | None, Tag.AR, Tag.SAMPLING] = Field(default=None, ge=-1)
    """Sample among this many likeliest tokens; 0 or -1 means all."""

    top_p: Annotated[float | None, Tag.AR, Tag.SAMPLING] = Field(default=None, ge=0, le=1)
    """Sample among the likeliest tokens that add up to this probability."""

    repetition_penalty: Annotated[float | None, Tag.AR, Tag.SAMPLING] = Field(default=None, ge=0.01, le=100)
    """Above 1, tokens that are already in the sequence become less likely."""

    min_p: Annotated[float | None, Tag.AR, Tag.SAMPLING] = Field(default=None, ge=0, le=1)
    """Sample among the tokens whose probability is at least this fraction of the likeliest one's."""

    reasoning: Annotated[Text | None, Tag.PRECOMPUTED, Tag.AR_TEXT, Tag.IMPLIES_IMAGE] = None
    """The text of an earlier result, which is used in place of decoding a new reasoning."""

    prior_token_ids: Annotated[TensorField, Tag.AR_TOKENS, Tag.NO_FLAG] = None
    """Image tokens, which are used in place of the AR phase."""

    prompt_embeds: TensorField = None
    """The text encoder's output, which is used in place of encoding the prompt."""

    negative_prompt_embeds: Annotated[TensorField, SupersededBy("negative_prompt")] = None
    """The same for the negative prompt."""

    cfg_normalization: Annotated[float | None, Tag.IMAGE_ONLY] = Field(default=None, ge=0)
    """A cap on the norm of the guided velocity, as a multiple of the conditional one's."""

    cfg_truncation: Annotated[float | None, Tag.IMAGE_ONLY] = Field(default=None, ge=0)
    """The share of the schedule after which guidance stops, which saves the time of its second branch."""

    lora: Annotated[str | Path | tuple[str | Path, ...] | None, should_be("a path, or a list of paths")] = None
    """A LoRA to apply to this request, or several. Each is a path, or owner/repo or owner/repo/file on the hub."""

    lora_scale: Annotated[float | tuple[float, ...] | None, should_be("a finite number, or a list of them")] = None
    """The strength of all LoRAs, or of each; by default 1."""

    priority: Annotated[int, Tag.DELIVERY] = Field(default=0, ge=-(2**63), lt=2**63)
    """Requests with a lower value are admitted and denoised first, as in vLLM. By default 0."""

    cache_salt: Annotated[Text | None, Tag.DELIVERY] = Field(default=None, max_length=1024, repr=False)
    """Requests reuse each other's cached KV only if they have the same salt, as in vLLM."""

    return_latents: Annotated[bool, Tag.IMAGE_ONLY, Tag.DELIVERY] = False
    """Also return the final latents."""

    return_trajectory: Annotated[bool, Tag.IMAGE_ONLY, Tag.IMPLIES_IMAGE, Tag.DELIVERY] = False
    """Also return each step's latents, timestep and log-probability. It turns return_latents on."""

    logprobs: Annotated[bool, Tag.AR, Tag.DELIVERY] = False
    """Also return each decoded token's log-probability, before temperature, penalty and truncation."""

    top_logprobs: Annotated[int, Tag.AR, Tag.DELIVERY] = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)
    """Also return so many of the likeliest tokens at each position. It turns logprobs on."""

    partial_images: Annotated[int | None, Tag.IMAGE_ONLY, Tag.IMPLIES_IMAGE, Tag.DELIVERY, Tag.NO_FLAG] = Field(
        default=None, ge=0, le=8
    )
    """How many previews of each image a stream yields. Each costs a pass of the VAE."""

    @model_validator(mode="before")
    @classmethod
    def _from_diffusers(cls, values: Any) -> Any:
        return request_fields_of(values, cls.model_fields) if isinstance(values, dict) else values

    @field_validator("images", mode="before")
    @classmethod
    def _list_images(cls, images: Any) -> Any:
        is_batch = is_array(images) and images.ndim == 4
        return tuple(images) if is_batch or isinstance(images, list | tuple) else (images,)

    @field_validator("stop", mode="before")
    @classmethod
    def _list_stop_strings(cls, stop: Any) -> Any:
        texts = [stop] if isinstance(stop, str) else stop
        return [text for text in texts if text != ""] if isinstance(texts, list | tuple) else texts

    @field_validator("generator_device", mode="before")
    @classmethod
    def _device_type(cls, device: Any) -> str:
        return str(device).partition(":")[0]

    @field_validator("sampler", mode="before")
    @classmethod
    def _own_sampler_name(cls, name: Any) -> Any:
        return (sampler_named(name) or name) if isinstance(name, str) else name

    @field_validator("scheduler", mode="before")
    @classmethod
    def _own_scheduler_name(cls, name: Any) -> Any:
        if isinstance(name, str) and (sampler := sampler_named(name)):
            raise ValueError(f"that names a sampler; give it as sampler={sampler!r}")
        return name.lower() if isinstance(name, str) else name

    @field_validator("sigmas", "sde_step_indices", mode="before")
    @classmethod
    def _list_numbers(cls, numbers: Any) -> Any:
        return numbers.tolist() if hasattr(numbers, "tolist") else numbers

    @field_validator("sigmas")
    @classmethod
    def _check_sigmas(cls, sigmas: tuple[float, ...]) -> tuple[float, ...]:
        """A last 0 is dropped. ComfyUI's lists have one, and diffusers adds it itself."""
        steps = sigmas[:-1] if sigmas[-1:] == (0,) else sigmas
        if not steps or steps[0] > 1 or any(later >= earlier for earlier, later in pairwise((*steps, 0))):
            raise ValueError("they should fall at every step, from at most 1 toward 0")
        return steps

    @field_validator("aspect_ratio")
    @classmethod
    def _check_aspect_ratio(cls, ratio: str) -> str:
        parse_aspect_ratio(ratio)
        return ratio

    def model_post_init(self, context: Any) -> None:
        if self.return_trajectory:
            vars(self)["return_latents"] = True  # the model is frozen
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
        if isinstance(self.lora_scale, tuple) and len(self.lora_scale) not in (1, count := len(as_tuple(self.lora))):
            raise ValueError(
                f"lora_scale has {len(self.lora_scale)} values for {count} LoRAs; give one, or one for each"
            )
        if self.output == "text" and (self.n > 1 or self.reasoning is not None):
            raise ValueError("n and reasoning are for images, but output is 'text'; send a request for each answer")


def with_family_fields(base: Any = Request) -> Any:
    """Return `Request`, or a subclass of it, extended by the fields of the installed families if they have any."""
    from diptych.family import families  # which imports this module

    return _extended(base, *(family.own_fields for family in families().values()))


@functools.cache
def _extended(base: Any, *declarations: type[FamilyFields]) -> Any:
    fields = {name: field for each in declarations for name, field in each.model_fields.items()}
    added: dict[str, Any] = {name: (field.annotation, field) for name, field in fields.items()}
    if added.keys() <= base.model_fields.keys():
        return base

    def reduce(request: Request) -> tuple[Any, ...]:
        """Pickle cannot find this class by its name."""
        return base.model_validate, ({name: getattr(request, name) for name in request.model_fields_set},)

    extended: Any = create_model(base.__name__, __base__=base, __doc__=base.__doc__, **added)
    extended.__reduce__ = reduce
    return extended


def request_fields() -> Mapping[str, FieldInfo]:
    """Return the declaration of each field of a request, with those that the installed families add."""
    return with_family_fields().model_fields


def as_tuple(value: Any) -> tuple[Any, ...]:
    """Return the values of a setting that may be None, one value or a tuple of several."""
    return value if isinstance(value, tuple) else () if value is None else (value,)


def loras_of(request: Request) -> list[tuple[str, float]]:
    """Return each LoRA that the request names, with its scale."""
    sources, scales = as_tuple(request.lora), as_tuple(request.lora_scale) or (1.0,)
    return [(os.fspath(source), scale) for source, scale in zip(sources, cycle(scales)) if source]


def fields_tagged(*tags: Tag | SupersededBy | Supersedes) -> tuple[str, ...]:
    """Return the names of the request fields that have any of `tags`, in the order of their declaration."""
    return _fields_tagged(with_family_fields(), tags)


@functools.cache
def _fields_tagged(model: Any, tags: tuple[Tag | SupersededBy | Supersedes, ...]) -> tuple[str, ...]:
    return tuple(name for name, field in model.model_fields.items() if any(tag in field.metadata for tag in tags))


def schema_of(name: str, json_type: str) -> dict[str, Any] | None:
    """Return the JSON schema of a field's values of one type, such as "array", or None if it takes none of those."""
    schema = _schemas(with_family_fields()).get(name, {})
    return next((each for each in schema.get("anyOf", [schema]) if each.get("type") == json_type), None)


@functools.cache
def _schemas(model: Any) -> dict[str, Any]:
    return model.model_json_schema()["properties"]


def choice_from_text(name: str, text: str) -> Any:
    """Return the number that text names among a field's choices, or else the text. Pydantic reads other numbers."""
    schema = schema_of(name, "integer") or schema_of(name, "number") or {}
    return next((choice for choice in schema.get("enum", ()) if str(choice) == text), text)


def fields_in_use(request: Request, names: Iterable[str]) -> list[str]:
    """Return those of `names` with which the request asks for something. False, "" and no images ask for nothing."""

    def in_use(name: str) -> bool:
        value = getattr(request, name)
        if isinstance(value, str | list | tuple):
            return len(value) > 0
        if isinstance(value, int):
            return value is not False and value != type(request).model_fields[name].default
        return value is not None

    return [name for name in names if in_use(name)]


def with_message_images(messages: Any, change: Callable[[Any], Any]) -> Any:
    """Return a conversation with `change` applied to each image. Anything malformed is left for `Request` to refuse."""

    def convert_part(part: Any) -> Any:
        return part | {"image": change(part["image"])} if isinstance(part, dict) and "image" in part else part

    def convert_turn(turn: Any) -> Any:
        has_parts = isinstance(turn, dict) and isinstance(turn.get("content"), list)
        return turn | {"content": [*map(convert_part, turn["content"])]} if has_parts else turn

    return [*map(convert_turn, messages)] if isinstance(messages, list) else messages


def with_images(fields: dict[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    """Return a valid request's fields with `change` applied to each image, in the order in which a model reads them."""
    messages = list(fields["messages"] or ())
    earlier = with_message_images(messages[:-1], change)
    images = [change(image) for image in fields["images"]]  # they open the last turn
    last = with_message_images(messages[-1:], change)
    return fields | {"images": images, "messages": [*earlier, *last] or None}


def input_images(request: Request) -> list[Any]:
    """Return the images of a request and of its messages, in the order in which a model reads them."""
    sources: list[Any] = []
    with_images({"images": request.images, "messages": request.messages}, sources.append)
    return sources


def with_newest_images(request: Request, count: int | None) -> tuple[Request, list[str]]:
    """Return a conversation without as many of its oldest images as it takes to leave `count`, and a warning of that.

    The last turn's images stay, and so does the newest one. The first stays too if a mask or `strength` refers to it,
    and there is room for two. If that cannot leave `count`, the request is returned as it is.
    """
    total = len(input_images(request))
    if count is None or total <= count or not request.messages:
        return request, []
    *earlier, last = request.messages
    in_earlier_turns = sum(part["type"] == "image" for message in earlier for part in message["content"])
    is_source = count > 1 and (request.mask is not None or request.strength is not None)
    first = 1 if is_source else 0
    dropped = range(first, first + total - count)
    if dropped.stop > min(in_earlier_turns, total - 1):
        return request, []
    numbers, messages = iter(range(total)), []
    for message in earlier:
        parts = [part for part in message["content"] if part["type"] != "image" or next(numbers) not in dropped]
        messages.append({"role": message["role"], "content": parts or [{"type": "text", "text": ""}]})
    warning = (
        f"The conversation has {total} images and there is room for {count}, so the oldest are left out"
        f"{', except for the first, from which denoising starts' if is_source else ''}. The text of their turns stays."
    )
    return request.model_copy(update={"messages": [*messages, last]}), [warning]


def strings_in(value: Any) -> list[str]:
    """Return the strings and the paths within nested lists and dicts, such as the values of fields and options."""
    found: list[str] = []
    map_values(value, lambda item: isinstance(item, str | os.PathLike), lambda item: found.append(os.fspath(item)))
    return found


class ScriptedRequest(Request):
    """A request for benchmarks and tests, in which each token is decoded and sampled, then replaced by the script's.

    Random weights never close a tag, so this is how a run gets a reasoning of a chosen length.
    """

    script: str = ""

    tokens_per_pass: float | None = Field(default=None, ge=1)
    """Makes speculative decoding of image tokens accept its guesses at this rate, whether they are right or wrong."""
