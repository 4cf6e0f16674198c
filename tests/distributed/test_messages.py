"""The messages between processes: what survives encoding, and what is refused."""

import os

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from diptych import DiptychError, Engine, InputError, Preview, Progress, Result, TextDelta
from diptych.config.options import Options
from diptych.engine.executor.messages import ErrorData, Report, RequestEvent, WorkerStatus, decode, encode
from diptych.engine.executor.serialization import pack_event, pack_options, plain_dict, unpack_event


def round_trip(event):
    return unpack_event(decode(encode(RequestEvent(0, pack_event(event))), Report).event)


integers = st.integers(-(2**63), 2**64 - 1)
file_names = st.binary().map(os.fsdecode)  # not always valid Unicode
scalars = st.none() | st.booleans() | integers | st.floats(allow_nan=False) | st.text() | st.binary() | file_names
keys = st.sampled_from(["type", "bytes", "ResultData"]) | integers


@given(st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(keys, inner), max_leaves=8))
def test_any_plain_value_survives(value):
    status = WorkerStatus(settings=plain_dict({"value": value}))
    assert decode(encode(status), Report).settings == {"value": value}


def test_events_survive():
    image = Image.new("RGB", (2, 3), "red")
    for event in (TextDelta("山"), Progress(1, 2), Preview(image, 1, 2)):
        assert round_trip(event) == event
    assert repr(round_trip(InputError("no"))) == "InputError('no')"
    assert str(round_trip(InputError("a\udcff"))) == "a\\udcff"

    latents, timings = torch.randn(2, 3).bfloat16().T, {"prefill_tokens": 5, "total_seconds": np.float32(0.5)}
    fields = {"images": [image], "text": "a", "token_ids": [1], "seed": 2**63 - 1, "settings": {}, "warnings": ["b"]}
    result = round_trip(Result(**fields, latents=latents, timings=timings))
    assert {name: getattr(result, name) for name in fields} == fields
    assert (result.latents.dtype, result.latents.tolist()) == (torch.bfloat16, latents.tolist())
    assert repr(result.timings) == "{'prefill_tokens': 5, 'total_seconds': 0.5}"


def test_a_subclass_of_an_error_arrives_as_its_base():
    class SpecialError(InputError):
        pass

    assert type(round_trip(SpecialError("no"))) is InputError


def test_a_message_makes_only_the_types_that_it_may():
    with pytest.raises(msgspec.DecodeError):
        decode(encode({"type": "Popen"}), Report)
    assert type(ErrorData("explain", "a").to_error()) is DiptychError


def test_numpy_scalars_in_options_become_numbers():
    options = Options(cache_config={"interval": np.int64(3), "threshold": np.float64(0.5)})
    assert repr(decode(encode(pack_options(options)), dict)) == "{'cache_config': {'interval': 3, 'threshold': 0.5}}"


@pytest.mark.parametrize("value", [object(), 2**64])
def test_an_option_that_cannot_be_sent_is_refused_before_any_worker_starts(value, checkpoints):
    with pytest.raises(InputError, match=r"cache_config\['odd'\] is .* cannot be sent to a worker"):
        Engine(checkpoints / "tiny-distil", device="cpu", gpus=2, cache_config={"odd": value})
