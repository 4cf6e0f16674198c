"""Reads a request's body into a dict, whether it came as JSON or as a form."""

import asyncio
import json
import re
from typing import Any

from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import Request

from diptych.errors import InputError
from diptych.request import Tag, fields_tagged
from diptych.server.settings import Settings

_JSON_FIELDS = ("messages", *fields_tagged(Tag.TENSOR), "lora", "extra_body", "extra_args", "extra_params")
_MAX_FORM_FIELDS = 20_000  # OpenAI's client sends a list item by item


async def read_body(request: Request, settings: Settings) -> dict[str, Any]:
    data = await request.body()
    is_form = request.headers.get("content-type", "").lower().startswith(("multipart/", "application/x-www-form"))
    if is_form and not data.lstrip().startswith(b"{"):  # curl labels JSON as a form unless told otherwise
        return await _read_form(request, settings)
    body = await asyncio.to_thread(_parse_json, data, "The body")
    if not isinstance(body, dict):
        raise InputError('The body should be a JSON object, such as {"prompt": "a red fox"}.')
    return body


def _parse_json(text: str | bytes, name: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON: {error}.") from None


async def _read_form(request: Request, settings: Settings) -> dict[str, Any]:
    body: dict[str, Any] = {}
    try:
        async with request.form(max_fields=_MAX_FORM_FIELDS, max_part_size=settings.max_body_bytes) as form:
            for name, value in form.multi_items():
                _add_form_field(body, name, await value.read() if isinstance(value, UploadFile) else value)
    except (HTTPException, ValueError, LookupError) as error:
        raise InputError(f"The form cannot be read: {getattr(error, 'detail', error)}") from None
    return body


def _add_form_field(body: dict[str, Any], key: str, value: str | bytes) -> None:
    """Add a form field to the body. `name[]` is an item of a list, and `name[key]` an entry of an object."""
    found = re.fullmatch(r"([^\[\]]*)(?:\[([^\[\]]*)\])?", key)
    if not found:
        raise InputError(f"The form's field {key!r} is nested too deeply; send its value as JSON text.")
    name, inner = found.groups()
    if isinstance(value, str) and name in _JSON_FIELDS and not inner and (name != "lora" or value.startswith("{")):
        value = _parse_json(value, name)
    container: Any = None
    if inner:
        container = {}
    elif inner == "" or name in ("image", "images", "url"):
        container = []
    if name in body and (container is None or type(body[name]) is not type(container)):
        raise InputError(f"{name} is given twice; keep one.")
    if container is None:
        body[name] = None if value == "" else value
    elif inner:
        body.setdefault(name, container)[inner] = value
    else:
        body.setdefault(name, container).append(value)
