"""Values as bytes, for other processes and machines: JSON, then raw blocks, and never a pickle.

Only the classes named here can be made by a message. A plain tuple comes back as a list.
"""

import dataclasses
import json
import os
from collections.abc import Mapping
from typing import Any

import torch
from PIL import Image
from pydantic import BaseModel

from diptych.config.options import Options
from diptych.engine.executor.health import Status, as_error
from diptych.engine.executor.messages import Assignment, Message
from diptych.engine.executor.rendezvous import Address
from diptych.engine.kv_transfer import HandoffMetadata, TensorHandle, TransferDone
from diptych.errors import DiptychError
from diptych.parallel import Degrees
from diptych.result import Preview, Progress, Result, TextDelta

_CLASSES: Mapping[str, Any] = {
    kind.__name__: kind
    for kind in (
        Address,
        Assignment,
        Degrees,
        Message,
        TensorHandle,
        Options,
        HandoffMetadata,
        Preview,
        Progress,
        Result,
        Status,
        TransferDone,
        TextDelta,
    )
}
_LENGTH_BYTES = 8


def dumps(value: Any) -> bytes:
    blocks: list[bytes] = []

    def encode(value: Any) -> Any:
        """Whatever JSON lacks becomes an object with one key, which names its kind."""
        name = type(value).__name__
        if _CLASSES.get(name) is type(value):
            if isinstance(value, BaseModel):
                return {name: encode(value.model_dump(exclude_unset=True))}
            return {name: encode(vars(value) if dataclasses.is_dataclass(value) else value._asdict())}
        match value:
            case bytes():
                blocks.append(value)
                return {"bytes": len(value)}
            case torch.Tensor():
                data = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
                return {"tensor": encode([str(value.dtype).removeprefix("torch."), list(value.shape), data])}
            case Image.Image():
                return {"image": encode([value.mode, value.size, value.tobytes()])}
            case DiptychError():
                return {"error": [name, str(value)]}
            case Mapping():
                return {"dict": [[key, encode(item)] for key, item in value.items()]}
            case list() | tuple():
                return [encode(item) for item in value]
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    text = json.dumps(encode(value)).encode()
    return b"".join([len(text).to_bytes(_LENGTH_BYTES), text, *blocks])


def loads(data: bytes) -> Any:
    at = end = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES])

    def decode(tagged: dict[str, Any]) -> Any:
        nonlocal at
        ((kind, content),) = tagged.items()
        match kind:
            case "bytes":
                return data[at : (at := at + content)]
            case "tensor":
                dtype, (shape, block) = getattr(torch, content[0]), content[1:]
                flat = torch.frombuffer(bytearray(block), dtype=dtype) if block else torch.empty(0, dtype=dtype)
                return flat.view(shape)
            case "image":
                return Image.frombytes(*content)
            case "error":
                return as_error(*content)
            case "dict":
                return dict(content)
        return _CLASSES[kind](**content)

    return json.loads(data[_LENGTH_BYTES:end], object_hook=decode)
