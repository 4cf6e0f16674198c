"""A request's body as a dictionary, whether it came as JSON or as a form."""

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

_AS_JSON = ("messages", *fields_tagged(Tag.TENSOR), "lora", "extra_body", "extra_args", "extra_params")
_MOST_FIELDS = 20_000  # OpenAI's client sends a list item by item


async def read_body(request: Request, settings: Settings) -> dict[str, Any]:
    data = await request.body()
    is_form = request.headers.get("content-type", "").lower().startswith(("multipart/", "application/x-www-form"))
    if is_form and not data.lstrip().startswith(b"{"):  # curl calls JSON a form unless it is told otherwise
        return await _read_form(request, settings)
    if not isinstance(body := await asyncio.to_thread(_parse, data, "The body"), dict):
        raise InputError('The body should be a JSON object, such as {"prompt": "a red fox"}.')
    return body


def _parse(text: str | bytes, name: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON: {error}.") from None


async def _read_form(request: Request, settings: Settings) -> dict[str, Any]:
    body: dict[str, Any] = {}
    try:
        async with request.form(max_fields=_MOST_FIELDS, max_part_size=settings.max_body_bytes) as form:
            for name, value in form.multi_items():
                _add(body, name, await value.read() if isinstance(value, UploadFile) else value)
    except (HTTPException, ValueError, LookupError) as error:
        raise InputError(f"The form cannot be read: {getattr(error, 'detail', error)}") from None
    return body


def _add(body: dict[str, Any], key: str, value: str | bytes) -> None:
    """`name[]` is an item of a list, and `name[key]` one of an object."""
    if not (found := re.fullmatch(r"([^\[\]]*)(?:\[([^\[\]]*)\])?", key)):
        raise InputError(f"The form's field {key!r} is nested too deeply; send its value as JSON text.")
    name, inner = found.groups()
    if isinstance(value, str) and name in _AS_JSON and not inner and (name != "lora" or value.startswith("{")):
        value = _parse(value, name)
    container: Any = {} if inner else [] if inner == "" or name in ("image", "images", "url") else None
    if name in body and (container is None or type(body[name]) is not type(container)):
        raise InputError(f"{name} is given twice; keep one.")
    if container is None:
        body[name] = None if value == "" else value
    elif inner:
        body.setdefault(name, container)[inner] = value
    else:
        body.setdefault(name, container).append(value)
