"""Brings messages, images and tensors into the forms that `Request` takes. Only a mask is ever decoded here."""

import base64
import math
import reprlib
from collections.abc import Callable
from typing import Any

import numpy as np

from diptych.errors import InputError
from diptych.request import Request, Tag, fields_tagged, with_images
from diptych.server.parsing.media import read_image
from diptych.server.replies.image_store import FILE_PATH
from diptych.server.state import ServerState
from diptych.utils.images import REDUCED_PIXELS, check_header, reduced_size
from diptych.utils.masks import AmbiguousMaskError, read_mask

_IMAGE_FIELDS = ("image", "url", "reference_image", "images")
_TRAJECTORY_BYTES = 6  # for each pixel and step: latents take up to one, and the reply makes copies of them in base64
_DEFAULT_STEPS = 50  # the most that a family takes by default
_DEFAULT_PIXELS = 1024 * 1024
_INPUT_COPIES = 2  # of each channel of each pixel: in the message to the workers and as it is sent
_OUTPUT_COPIES = 4  # the image, its file, and that in base64


def normalize_inputs(fields: dict[str, Any]) -> None:
    """Bring images, messages and tensors into the forms that `Request` takes."""
    images = []
    for given in (fields.pop(name, []) for name in _IMAGE_FIELDS):
        images += given if isinstance(given, list) else [given]
    fields["images"] = [_image_source(image) for image in images]
    if isinstance(fields.get("messages"), list):
        fields["messages"] = [_normalize_message(message) for message in fields["messages"]]
    for name in fields.keys() & fields_tagged(Tag.IMAGE):
        fields[name] = _image_source(fields[name])
    for name in fields.keys() & fields_tagged(Tag.TENSOR):
        fields[name] = _read_tensor(fields[name], name)


def _image_source(image: Any) -> bytes | str:
    """Return the URL, path, base64 or bytes of an image, in any of the forms that clients send."""
    match image:
        case {"image_url": {"url": str(url)} | str(url)} | {"image": str(url)} | {"url": str(url)}:
            return url
        case str() | bytes():
            return image
    raise InputError(f"An image is {reprlib.repr(image)}, but it should be a file, base64, or a data: URL.")


def _normalize_message(message: Any) -> Any:
    """Return a chat message in the form that `Request` takes. What is malformed is left for `Request` to refuse."""
    if not isinstance(message, dict):
        return message
    role, content, images = message.get("role"), message.get("content"), message.get("images")
    if images and isinstance(images, list):  # an earlier reply with chat_image_format="images", sent back
        texts = [{"type": "text", "text": content}] if content else []
        parts = content if isinstance(content, list) else texts
        content = parts + [{"image": _image_source(image)} for image in images]
    if isinstance(content, list):
        content = [
            {"type": "image", "image": _image_source(item)}
            if isinstance(item, dict) and item.keys() & {"image", "image_url"}
            else item
            for item in content
        ]
    return {"role": "system" if role == "developer" else role, "content": content}


def user_turns_only(request: Request, warn: Callable[[str], None]) -> Request:
    """Keep only the user's turns, for a model that does not support conversations. It joins them into one prompt."""
    turns = [message["content"] for message in request.messages or () if message["role"] == "user"]
    if len(turns) < len(request.messages or ()):
        warn("The model does not support conversations: the user's turns are joined, and the others are left out.")
    messages = []
    for parts in turns:
        images = [part for part in parts if part["type"] == "image"]
        text = " ".join(part["text"] for part in parts if part["type"] == "text")
        messages.append({"role": "user", "content": [*images, {"type": "text", "text": text}]})
    return request.model_copy(update={"messages": messages})


def with_image_bytes(request: Request, state: ServerState, claim: Callable[[int], None]) -> Request:
    """Return the request with each image's source replaced by its file's bytes, whose header has been checked.

    `claim` is told of the memory that these files, their pixels and the generated images will take.
    """
    settings, sizes = state.settings, list[tuple[int, int]]()

    def load(source: bytes | str, label: str | None = None) -> bytes:
        label = label or f"Image {len(sizes) + 1}"
        data = _stored_image(source, label, state) or read_image(source, label, settings)
        claim(max(len(data) - len(source), 0))  # what came in the body is already counted
        sizes.append(check_header(data, label, settings.max_image_pixels))
        return data

    fields = with_images(dict(request), load)
    changes = {"images": fields["images"], "messages": fields["messages"]}
    pixels = (request.width or 0) * (request.height or 0)
    if request.mask is not None and sizes and not pixels and request.aspect_ratio is None:
        pixels = math.prod(sizes[0])  # the model denoises at a size of its own, which is pasted into the whole image
    for name in fields_tagged(Tag.IMAGE):
        if (source := getattr(request, name)) is not None:
            changes[name] = load(source, f"The {name.replace('_', ' ')}")

    may_stay_whole = request.mask is not None or pixels > REDUCED_PIXELS
    channels = 4 if state.require_ready().family.has_alpha else 3
    claim(_INPUT_COPIES * channels * sum(math.prod(size if may_stay_whole else reduced_size(size)) for size in sizes))
    if request.output == "image":
        claim(_OUTPUT_COPIES * channels * (request.n + (request.partial_images or 0)) * (pixels or _DEFAULT_PIXELS))
        if request.return_trajectory:
            steps = len(request.sigmas or ()) or request.num_inference_steps or _DEFAULT_STEPS
            claim(_TRAJECTORY_BYTES * request.n * (steps + 1) * (pixels or _DEFAULT_PIXELS))
    return request.model_copy(update=changes)


def with_openai_mask(request: Request) -> Request:
    """Return a loaded request in which an ambiguous mask marks its transparent part, as in OpenAI's API."""
    if request.mask is not None and request.mask_channel is None:
        try:
            read_mask(request.mask, None)
        except AmbiguousMaskError:
            return request.model_copy(update={"mask_channel": "alpha"})
    return request


def _stored_image(source: bytes | str, label: str, state: ServerState) -> bytes | None:
    """Return the image behind a URL from one of this server's replies, or None if `source` is anything else."""
    if not isinstance(source, str) or not source.startswith("http") or not (found := FILE_PATH.search(source[-99:])):
        return None
    if (data := state.store.get(found[1])) is None and not state.settings.allowed_media_domains:
        raise InputError(f"{label} is the URL of an image that this server no longer has; send the image itself.")
    return data


def _read_tensor(value: Any, name: str) -> Any:
    """Return a tensor field, which is nested lists or, as in a reply, its shape and its base64. It is never a path."""
    match value:
        case list():
            return value
        case {"shape": list(shape), "dtype": "float32", "b64": str(text)}:
            try:
                return np.frombuffer(bytearray(base64.b64decode(text, validate=True)), "<f4").reshape(shape)
            except (TypeError, ValueError, OverflowError):
                raise InputError(f"{name} does not hold float32 values of the shape {reprlib.repr(shape)}.") from None
    raise InputError(
        f"{name} is {reprlib.repr(value)}, but it should be lists of numbers, or an object with shape, "
        'dtype "float32" and b64.'
    )
