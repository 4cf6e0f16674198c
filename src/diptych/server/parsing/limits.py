"""Checks a request against the server's limits, before the work that each limit guards against."""

from collections.abc import Iterable, Mapping
from typing import Any

from diptych.request import Request, Tag, fields_tagged, schema_of, strings_in
from diptych.server.replies.errors import HttpError
from diptych.server.settings import Limits

_MAX_ITEMS = 10_000  # in a list that is no tensor; the parts of all messages count together
_MAX_JSON_NODES = 300_000  # objects, lists and keys
_MAX_JSON_VALUES = 4_000_000  # enough for the embeddings of a prompt and a negative prompt
_LOGPROB_BYTES = 600  # of one log-probability, as Python's objects and in the reply
# The strings of these fields are not text for the model. Those of all others count, a family's own too.
_NOT_TEXT = {"messages", "images", "lora", *fields_tagged(Tag.IMAGE, Tag.TENSOR, Tag.SIZE, Tag.DELIVERY)}


def check_limit(what: str, value: int, limit: int) -> None:
    if value > limit:
        raise HttpError(400, "limit_exceeded", f"{what} is {value:,}, and this server's limit is {limit:,}.")


def check_json(texts: Iterable[bytes], limits: Limits) -> None:
    """Refuse JSON whose values would take many times its size in memory, by counting its punctuation."""
    nodes = values = 0
    for text in texts:
        nodes += sum(map(text.count, (b"{", b"[", b":")))
        values += text.count(b",")
    spare = limits.max_text_characters  # punctuation inside strings is counted too
    check_limit("The number of JSON objects, lists and keys", nodes, _MAX_JSON_NODES + spare)
    check_limit("The number of JSON values", values, _MAX_JSON_VALUES + spare)


def check_lists(fields: Mapping[str, Any]) -> None:
    """Refuse lists that would take long to validate."""
    tensors = fields_tagged(Tag.TENSOR)
    for name, value in fields.items():
        if isinstance(value, list) and name not in tensors:
            check_limit(f"The length of {name[:99]}", len(value), _MAX_ITEMS)
    if isinstance(messages := fields.get("messages"), list):
        lists = (message.get(key) for message in messages if isinstance(message, dict) for key in ("content", "images"))
        parts = sum(len(items) for items in lists if isinstance(items, list))
        check_limit("The number of message parts", parts, _MAX_ITEMS)


def logprob_bytes(request: Request, limits: Limits) -> int:
    """Return the memory that the log-probabilities of a request may take."""
    return (request.max_new_tokens or limits.max_tokens) * (1 + request.top_logprobs) * _LOGPROB_BYTES


def check_request(request: Request, images: int, limits: Limits) -> None:
    """Refuse a request that asks for too much. `images` counts its input images."""
    items = [item.get("text") for message in request.messages or () for item in message["content"]]
    choices = [name for name, _ in request if "enum" in (schema_of(name, "string") or {})]
    values = [value for name, value in request if name not in _NOT_TEXT and name not in choices]
    characters = sum(map(len, strings_in([items, values]))) + len(items)
    for what, value, limit in (
        ("The number of images", images, limits.max_images),
        ("n", request.n, limits.max_n),
        ("num_inference_steps", request.num_inference_steps, limits.max_steps),
        ("The number of sigmas", len(request.sigmas or ()), limits.max_steps),
        ("max_new_tokens", request.max_new_tokens, limits.max_tokens),
        ("Width times height", (request.width or 0) * (request.height or 0), limits.max_generated_image_size),
        ("The text's length", characters, limits.max_text_characters),
    ):
        check_limit(what, value or 0, limit)
