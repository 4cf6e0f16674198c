"""The messages between processes: what survives encoding, and what is refused."""

import os
import queue

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import tiny_pipelines
from diptych import DiptychError, Engine, InputError, Preview, Progress, Request, Result, TextDelta
from diptych.config.options import Options
from diptych.engine.api import core_of
from diptych.engine.core import EngineCore
from diptych.engine.executor.messages import (
    Command,
    ErrorData,
    Report,
    RequestEvent,
    Submit,
    WorkerStatus,
    decode,
    encode,
)
from diptych.engine.executor.serialization import (
    pack_event,
    pack_options,
    plain_dict,
    prepare_for_workers,
    unpack_event,
    unpack_parsed,
)
from diptych.engine.step_loop import Submission
from diptych.models.registry import open_family
from diptych.runtime.model import build_on_meta
from diptych.utils.images import is_opened
from support import FAMILIES, REQUEST_CASES, WIDE, small_request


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


def test_a_tensor_keeps_its_strides_and_an_output_image_is_not_taken_for_an_opened_one():
    values = {
        "pixels": torch.randn(4, 5, 3).permute(2, 0, 1),
        "sliced": torch.arange(12).view(3, 4)[1:, ::2],
        "empty": torch.empty(0, 3),
        "scalar": torch.tensor(True),
    }
    arrived = decode(encode(plain_dict(values)), dict)
    assert all(torch.equal(arrived[name], values[name]) for name in values)
    assert arrived["pixels"].stride() == values["pixels"].stride()
    assert not is_opened(round_trip(Preview(Image.new("RGB", (2, 3)), 0, 0)).image)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.usefixtures("linear_vae")
def test_a_worker_runs_the_program_that_the_caller_parsed(family, models, tmp_path, monkeypatch):
    source, mask = Image.new("RGBA", (96, 64), (9, 99, 9, 200)), Image.new("L", (96, 64))
    mask.paste(255, (0, 0, 48, 64))
    source.save(path := tmp_path / os.fsdecode(b"\xff.png"))  # a warning quotes this name
    request = small_request(family, images=[path], mask=mask, alpha_mode="white", cfg_normalization=1)
    without_storage = build_on_meta(open_family(models(family), Options())[1])
    command = decode(encode(Submit(0, prepare_for_workers(without_storage, request))), Command)

    def parse_again(self, request):
        pytest.fail("the worker parsed the request again")

    with EngineCore.open(models(family), {"device": "cpu", "enable_prefix_caching": False}) as core:
        expected = core.generate(request)
        parse_again.__annotations__ = type(core.model).program.__annotations__
        monkeypatch.setattr(type(core.model), "program", parse_again)
        path.unlink()
        events = queue.SimpleQueue()
        core.executor.submit(Submission(core.loaded.bind(unpack_parsed(core.model, command.request)), events.put))
        while not isinstance(result := events.get(timeout=300), Result | DiptychError):
            pass
    assert (result.token_ids, result.images, result.settings) == (
        expected.token_ids,
        expected.images,
        expected.settings,
    )
    assert result.warnings == expected.warnings != []
    assert torch.equal(result.latents, expected.latents)


@pytest.mark.parametrize("case", REQUEST_CASES, ids=lambda case: case.name)
def test_the_program_of_each_reference_case_arrives_equal(case, engines):
    model = core_of(engines(case.checkpoint)).model
    arrived = unpack_parsed(model, prepare_for_workers(model, case.request()))
    again = model.program(arrived.request)
    assert (arrived.program.parsed.prompt, arrived.program.networks) == (again.parsed.prompt, model.networks)
    assert arrived.program.parsed.settings() == again.parsed.settings()


def test_a_program_takes_the_workers_controlnet_and_the_requests_own_image(models, tmp_path):
    sizes = {"control_layers_places": [0], "n_refiner_layers": 1, "control_refiner_layers_places": [0]}
    tiny_pipelines.z_image_controlnet(tmp_path, "1", **sizes)
    build = open_family(models("z_image"), Options(controlnet=str(tmp_path)))[1]
    callers, workers = build_on_meta(build), build_on_meta(build)
    embeds = torch.randn(3, callers.config.transformer.cap_feat_dim)
    request = small_request("z_image", control_image=WIDE, negative_prompt_embeds=embeds)
    arrived = unpack_parsed(workers, prepare_for_workers(callers, request))
    assert arrived.program.steering.controlnet is workers.networks.controlnet
    assert arrived.program.steering.image is arrived.request.control_image
    assert torch.equal(arrived.program.prompts[1], embeds)


def test_a_program_that_is_not_data_is_refused_with_the_remedy(engine, monkeypatch):
    monkeypatch.setattr(model := core_of(engine).model, "program", lambda request: lambda job: None)
    with pytest.raises(DiptychError, match="Make it a dataclass"):
        prepare_for_workers(model, Request(prompt="a fox"))


def test_requests_without_a_seed_have_one_fingerprint_and_seeds_of_their_own(engine):
    first, second = (prepare_for_workers(core_of(engine).model, Request(prompt="a fox")) for _ in range(2))
    assert first.fingerprint == second.fingerprint
    assert first.seed != second.seed
    assert unpack_parsed(core_of(engine).model, first).request.seed == first.seed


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
