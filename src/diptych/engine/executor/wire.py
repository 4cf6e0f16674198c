"""A request as it travels among ranks, perhaps on other machines."""

import hashlib
import itertools
import os
import secrets
from collections.abc import Sequence

from diptych.engine.executor import codec
from diptych.engine.kv_transfer import HandoffMetadata
from diptych.models.common.diffusion import as_tensor, given
from diptych.request import Request, ScriptedRequest, Tag, fields_tagged, with_images
from diptych.utils.images import open_image


def settle(request: Request) -> tuple[Request, list[str]]:
    """With its images as pixels, since ranks may not have the files. Also return the warnings of reading them."""
    warnings, numbers = list[str](), itertools.count(1)
    fields = with_images(dict(request), lambda source: open_image(source, next(numbers), warnings.append))
    if request.lora:  # the ranks stay in the folder that they started in
        fields["lora"] = os.path.abspath(os.path.expanduser(request.lora))
    return request.model_validate(fields), warnings


def pack(request: Request, warnings: list[str]) -> bytes:
    """`request` is settled. A random seed goes with it, for all ranks and stages to use if it has none."""
    fields = dict(request)
    fields |= {name: as_tensor(fields[name], name) for name in fields_tagged(Tag.TENSOR) if fields[name] is not None}
    return codec.dumps([secrets.randbits(32), codec.dumps([fields, warnings]), request.output, []])


def paints(packed: bytes) -> bool:
    return codec.loads(packed)[2] == "image"


def with_parcels(packed: bytes, handoffs: Sequence[HandoffMetadata]) -> bytes:
    """For the denoising stage."""
    return codec.dumps([*codec.loads(packed)[:-1], handoffs])


def fingerprint(packed: bytes) -> bytes:
    """Equal for equal requests."""
    return hashlib.sha256(codec.loads(packed)[1]).digest()


def unpack(packed: bytes) -> tuple[Request, list[str], list[HandoffMetadata]]:
    seed, body, _, handoffs = codec.loads(packed)
    fields, warnings = codec.loads(body)
    kind = ScriptedRequest if "script" in fields else Request
    return kind.model_validate(fields | {"seed": given(fields["seed"], seed)}), warnings, handoffs
