"""A request as it travels among ranks, perhaps on other machines: JSON and tensors, and never a pickle."""

import hashlib
import itertools
import json
import os
import secrets

import numpy as np
import safetensors.torch
import torch
from PIL import Image

from diptych.models.painting import as_tensor, given
from diptych.photos import open_photo
from diptych.request import Request, ScriptedRequest, with_images

_SEED_BYTES = 4
_TENSORS = ("prior_token_ids", "prompt_embeds")


def settle(request: Request) -> tuple[Request, list[str]]:
    """With its images as pixels, since ranks may not have the files. Also return the warnings of reading them."""
    warnings, numbers = list[str](), itertools.count(1)
    fields = with_images(dict(request), lambda source: open_photo(source, next(numbers), warnings.append))
    return request.model_validate(fields), warnings


def pack(request: Request, warnings: list[str]) -> bytes:
    """`request` is settled. A random seed comes first, for all ranks to use if it has none."""
    fields = dict(request)
    tensors = {
        name: as_tensor(value, name).contiguous() for name in _TENSORS if (value := fields.pop(name)) is not None
    }

    def store(image: Image.Image) -> str:
        tensors[name := f"image {len(tensors)}"] = torch.from_numpy(np.array(image))
        return name

    text = json.dumps([with_images(fields, store), warnings], default=os.fspath)
    tensors["request"] = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
    return secrets.token_bytes(_SEED_BYTES) + safetensors.torch.save(tensors)


def fingerprint(packed: bytes) -> bytes:
    """Equal for equal requests."""
    return hashlib.sha256(memoryview(packed)[_SEED_BYTES:]).digest()


def unpack(packed: bytes) -> tuple[Request, list[str]]:
    tensors = safetensors.torch.load(packed[_SEED_BYTES:])
    fields, warnings = json.loads(tensors["request"].numpy().tobytes())
    fields = with_images(fields, lambda name: Image.fromarray(tensors[name].numpy()))
    fields["seed"] = given(fields["seed"], int.from_bytes(packed[:_SEED_BYTES]))
    kind = ScriptedRequest if "script" in fields else Request
    return kind.model_validate(fields | {name: tensors.get(name) for name in _TENSORS}), warnings
