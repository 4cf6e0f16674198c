"""A request as it travels among ranks, perhaps on other machines."""

import hashlib
import itertools
import os
import secrets
from collections.abc import Sequence

from diptych.engine.ferry import Parcel
from diptych.engine.ranks import codec
from diptych.models.painting import as_tensor, given
from diptych.photos import open_photo
from diptych.request import Request, ScriptedRequest, with_images

_TENSORS = ("prior_token_ids", "prompt_embeds")


def settle(request: Request) -> tuple[Request, list[str]]:
    """With its images as pixels, since ranks may not have the files. Also return the warnings of reading them."""
    warnings, numbers = list[str](), itertools.count(1)
    fields = with_images(dict(request), lambda source: open_photo(source, next(numbers), warnings.append))
    if request.lora:  # the ranks stay in the folder that they started in
        fields["lora"] = os.path.abspath(os.path.expanduser(request.lora))
    return request.model_validate(fields), warnings


def pack(request: Request, warnings: list[str]) -> bytes:
    """`request` is settled. A random seed goes with it, for all ranks and stages to use if it has none."""
    fields = dict(request)
    fields |= {name: as_tensor(fields[name], name) for name in _TENSORS if fields[name] is not None}
    return codec.dumps([secrets.randbits(32), codec.dumps([fields, warnings]), request.output, []])


def paints(packed: bytes) -> bool:
    return codec.loads(packed)[2] == "image"


def with_parcels(packed: bytes, parcels: Sequence[Parcel]) -> bytes:
    """For the denoising stage."""
    return codec.dumps([*codec.loads(packed)[:-1], parcels])


def fingerprint(packed: bytes) -> bytes:
    """Equal for equal requests."""
    return hashlib.sha256(codec.loads(packed)[1]).digest()


def unpack(packed: bytes) -> tuple[Request, list[str], list[Parcel]]:
    seed, body, _, parcels = codec.loads(packed)
    fields, warnings = codec.loads(body)
    kind = ScriptedRequest if "script" in fields else Request
    return kind.model_validate(fields | {"seed": given(fields["seed"], seed)}), warnings, parcels
