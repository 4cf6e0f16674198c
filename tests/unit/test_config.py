"""The precedence rule, stages, devices and sampling defaults. No engine is started."""

import functools
import json
import random
import sys
from pathlib import Path

import pytest

from configs import DISAGGREGATED, chosen, layout, warned, write_config
from diptych.config import ModelTraits, resolve, with_defaults
from diptych.config.options import Options, Topic, options_about
from diptych.errors import InputError
from diptych.models.glm_image import FAMILY as GLM_IMAGE
from diptych.models.hunyuan_image3 import FAMILY as HUNYUAN
from diptych.models.z_image import FAMILY as Z_IMAGE
from diptych.request import Request, ScriptedRequest
from diptych.utils.validation import InvalidFieldsError

EXAMPLES = Path(__file__).parents[2] / "examples"

DIFFUSION_STAGE = """\
stage_args:
  - stage_id: 0
    stage_type: diffusion
    runtime: {process: true, devices: "4,5,6,7", max_batch_size: 2}
    engine_args:
      model_stage: dit
      worker_cls: no_such_module.Worker
      parallel_config: {tensor_parallel_size: 4, sequence_parallel_size: 1}
    default_sampling_params: {seed: 42, aspect_ratio: 16:9}
"""


@pytest.fixture
def write(tmp_path):
    return functools.partial(write_config, tmp_path)


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"gpus": 4, "device": "cpu", "dtype": None},
        {"tensor_parallel_size": 2, "ulysses_degree": 2, "ar_tensor_parallel_size": 4, "enforce_eager": True},
        {"tensor_parallel_size": 2, "ar_tensor_parallel_size": 3, "gpus": 5},  # for the engine to refuse
        {"hf_overrides": {"a": 1}, "quantization": "none", "max_num_seqs": 1, "vae_patch_parallel_size": 2},
    ],
)
def test_plain_options_stay_as_they_are(given):
    deployment = resolve(given)
    assert layout(deployment) == [(None, None)]
    assert deployment.stages[0].options == Options(**given)
    assert not deployment.warnings


@pytest.mark.parametrize("given", [{"dtype": "int4"}, {"gpus": 0}, {"max_num_seqs": 65}, {"quantisation": "fp8"}])
def test_plain_options_keep_their_errors(given):
    with pytest.raises(InputError) as expected:
        Options(**given)
    with pytest.raises(InputError) as found:
        resolve(given)
    assert str(found.value) == str(expected.value)


def test_every_option_has_one_topic():
    assert sorted(name for topic in Topic for name in options_about(topic)) == sorted(Options.model_fields)


def test_a_validation_error_carries_its_problems():
    with pytest.raises(InvalidFieldsError) as caught:
        Options(devices=[0, -1], device="tpu")
    assert [problem.path for problem in caught.value.problems] == [("device",), ("devices", "1")]
    assert str(caught.value) == f"Invalid options: {caught.value.details()}"
    reworded = caught.value.details(spellings={"devices": "gpu_ids"})
    assert reworded.startswith("device is 'tpu', but it should be 'cpu', 'cuda' or 'cuda:N'; gpu_ids.1 is -1")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"interconnect": "pcie9"}, "nvlink, pcie4, pcie5, or a bandwidth"),
        ({"interconnect": "nan"}, "or a bandwidth"),
        ({"interconnect": "200Gb/s"}, "or a bandwidth"),
        ({"pipeline_layer_partition": "12:10"}, "'12:10', but it should be a valid integer[^;]*$"),
        ({"pipeline_layer_partition": True}, "pipeline_layer_partition is True"),
        ({"devices": ""}, "at least one number"),
        ({"pipeline_layer_partition": "3,0"}, "pipeline_layer_partition"),
        ({"quantization_config": {"method": "awq"}}, "'awq'.*'fp8'"),
        ({"parallel_config": {"ulyses_degree": 2}}, "did you mean 'ulysses_degree'"),
        ({"sequence_parallel_size": 4, "usp": 3}, "ulysses_degree x ring_degree"),
        ({"stage_overrides": {"2": {"devices": 0}}}, "the stages are 0, 1, ar, denoise"),
        ({"stage_overrides": {"0": {"temperature": 0}}}, "belongs under default_sampling_params"),
        ({"default_sampling_params": {"1": {"height": 512}}}, "both height and width"),
        ({"default_sampling_params": {"0": {"top_p": 2}}}, "top_p is 2"),
        ({"deploy_config": "a.yaml", "stage_configs_path": "b.yaml"}, "not both"),
        ({"deploy_config": "missing.yaml"}, "missing.yaml cannot be read"),
        ({"devices": "0", "tensor_parallel_size": 2}, "needs 2 devices"),
        ({"devices": "0", "gpus": 2, "connector": "auto"}, "needs 2 devices"),
        ({"devices": "0,0"}, "twice"),
        ({"num_gpus": 0}, "^Invalid options: num_gpus is 0"),
        ({"gpus": 3, "data_parallel_size": 2}, "should divide it"),
        ({"gpus": 3, "tensor_parallel_size": 2, "connector": "auto"}, "Give 4"),
    ],
)
def test_bad_options_are_refused(given, message):
    with pytest.raises(InputError, match=message):
        resolve(given)


@pytest.mark.parametrize("seed", range(150))
def test_the_highest_priority_wins_key_by_key(seed, write):
    draw = random.Random(seed)
    choices = {
        "tensor_parallel_size": [1, 2, 4],
        "max_num_seqs": [2, 3, 5],
        "enforce_eager": [False, True],
        "quantization": ["fp8", "none"],
        "gpu_memory_utilization": [0.5, 0.8],
    }

    def some():
        return {name: draw.choice([*values, None]) for name, values in choices.items() if draw.random() < 0.5}

    def entry(number, values):
        values = dict(values)
        if draw.random() < 0.5:
            values["parallel_config"] = {"tensor_parallel_size": values.pop("tensor_parallel_size", None)}
        return {"stage_id": number, **({"engine_args": values} if legacy else values)}

    legacy, options = draw.random() < 0.5, some()
    stages, overrides = [some(), some()], [some(), some()]
    path = write({"stage_args" if legacy else "stages": [entry(*stage) for stage in enumerate(stages)]})
    file = {"stage_configs_path" if legacy else "deploy_config": path}
    deployment = resolve(options | file | {"stage_overrides": dict(enumerate(overrides)), "connector": "auto"})

    for number, phase in enumerate(("ar", "denoise")):
        order = [("stage_overrides", overrides[number]), ("option", options)]
        order.insert(0 if legacy else 2, (str(path), stages[number]))
        for name in choices:
            said = [(source, values[name]) for source, values in order if values.get(name) is not None]
            source, value = [*said, ("default", Options.model_fields[name].default)][0]
            setting = deployment.settings[phase][name]
            assert setting.value == value == getattr(deployment.stages[number].options, name)
            assert setting.source.startswith(source)
            if legacy and source == str(path):
                assert all(
                    warned(deployment, f"{name}={lost} ({by})", "overruled") for by, lost in said[1:2] if lost != value
                )
    json.dumps(deployment.settings)


def test_a_file_with_separate_stages(write):
    deployment = resolve({"deploy_config": (path := write(DISAGGREGATED))})
    assert layout(deployment) == [("ar", [[0, 1]]), ("denoise", [[2, 3]])]
    shared = {"connector": "mooncake", "connector_config": {"protocol": "tcp"}, "max_inflight": 3}
    assert chosen(deployment, 0) == shared | {"tensor_parallel_size": 2, "enforce_eager": True}
    degrees = {"tensor_parallel_size": 2, "pipeline_parallel_size": 1, "enable_expert_parallel": True}
    assert chosen(deployment, 1) == shared | degrees
    assert deployment.settings["ar"]["max_new_tokens"] == (99, f"{path}, line 16")
    assert warned(deployment, "no effect", "detokenize", "zmq_port", "rope_parameters")
    assert warned(deployment, "line 13", "--no-enforce-eager")
    assert warned(deployment, "guidance_scale=0", "--guidance-scale")
    assert chosen(resolve({"deploy_config": path, "connector": "nixl"})).keys().isdisjoint({"connector_config"})


@pytest.mark.parametrize(
    ("given", "ar", "denoise"),
    [
        ({"tensor_parallel_size": 1}, [[0]], [[2]]),
        ({"tensor_parallel_size": 1, "data_parallel_size": 2}, [[0], [1]], [[2], [3]]),
        ({"usp": 2}, [[0, 1]], [[2, 3, 4, 5]]),
        ({"stage_0_tensor_parallel_size": 4}, [[0, 1, 4, 5]], [[2, 3]]),
        ({"devices": "4,5,6,7"}, [[4, 5]], [[6, 7]]),
        ({"devices": "0,1"}, [[0, 1]], [[0, 1]]),
        ({"gpus": 4}, [[0, 1]], [[2, 3]]),
        ({"gpus": 6}, [[0, 1]], [[2, 3, 4, 5]]),
        ({"gpus": 1}, [[0]], [[0]]),
        ({"stage_overrides": {"denoise": {"devices": [6, 7]}}}, [[0, 1]], [[6, 7]]),
    ],
)
def test_devices_follow_the_degrees(given, ar, denoise, write):
    assert layout(resolve({"deploy_config": write(DISAGGREGATED), **given})) == [("ar", ar), ("denoise", denoise)]


def test_devices_without_a_file():
    assert layout(replicated := resolve({"devices": "0,1,2,3", "data_parallel_size": 2})) == [(None, [[0, 1], [2, 3]])]
    assert chosen(replicated)["gpus"] == chosen(resolve({"gpus": 4, "data_parallel_size": 2}))["gpus"] == 2
    assert layout(separate := resolve({"connector": "auto", "ulysses_degree": 2})) == [("ar", None), ("denoise", None)]
    assert "ulysses_degree" not in chosen(separate, 0)
    assert [stage.options.gpus for stage in resolve({"connector": "auto", "gpus": 4}).stages] == [2, 2]
    assert layout(resolve({"connector": "auto", "gpus": 1})) == [("ar", [[0]]), ("denoise", [[0]])]
    assert layout(resolve({"stage_1_devices": 0})) == [("ar", [[1]]), ("denoise", [[0]])]
    assert layout(resolve({"stage_0_devices": 1}, ModelTraits(Z_IMAGE))) == [(None, [[1]])]


def test_a_legacy_file_beats_options_and_names_them(write):
    given = {"tensor_parallel_size": 2, "cfg_parallel_size": 2, "gpus": 8, "quantization": "fp8", "max_num_seqs": 2}
    deployment = resolve({"stage_configs_path": write(DIFFUSION_STAGE), **given})
    assert layout(deployment) == [(None, [[4, 5, 6, 7]])]
    assert chosen(deployment).items() >= {"tensor_parallel_size": 4, "quantization": "fp8"}.items()
    assert [name for name in given if warned(deployment, f"{name}={given[name]} (option)")] == list(given)[:3]
    assert deployment.sampling["denoise"] == {"seed": 42, "aspect_ratio": "16:9"}
    assert warned(deployment, "worker_cls", "no effect")
    assert "no_such_module" not in sys.modules


def test_gpus_beside_a_files_own_counts(write):
    assert len(resolve({"stage_configs_path": EXAMPLES / "four-gpus.yaml", "gpus": 1}).stages) == 1
    path = write({"stage_args": [{"stage_id": 0, "devices": 0}, {"stage_id": 1, "devices": 1, "num_gpus": 1}]})
    assert not resolve({"stage_configs_path": path, "gpus": 2}).warnings
    assert warned(resolve({"stage_configs_path": path, "gpus": 1}), "gpus=1 (option)", "overruled")
    replicated = resolve({"deploy_config": path, "data_parallel_size": 2})
    assert layout(replicated) == [("ar", [[0], [2]]), ("denoise", [[1], [3]])]


def test_a_step_cache_for_the_ar_stage_alone_is_named():
    cache = {"cache_backend": "taylor"}
    assert warned(resolve({"connector": "auto", "stage_overrides": {0: cache}}), "taylor", "no effect")
    assert not resolve({"connector": "auto", **cache}).warnings


def test_options_beat_a_deploy_config(write):
    lowered = resolve({"deploy_config": (path := write(DIFFUSION_STAGE)), "tensor_parallel_size": 2})
    assert layout(lowered) == [(None, [[4, 5]])]
    assert warned(lowered, "first", "4,5")
    assert layout(resolve({"deploy_config": path, "gpus": 1})) == [(None, [[4]])]
    assert layout(resolve({"deploy_config": path, "stage_0_devices": "0,1,2,3"})) == [(None, [[0, 1, 2, 3]])]


def test_stages_on_the_same_devices_share_weights_unless_they_differ():
    hybrid = {"deploy_config": EXAMPLES / "four-gpus.yaml"}
    assert warned(eager := resolve(hybrid | {"stage_1_enforce_eager": True}), "enforce_eager", "both phases")
    assert len(eager.stages) == 1
    assert warned(separate := resolve(hybrid | {"stage_0_quantization": "fp8"}), "separate processes", "quantization")
    assert [stage.options.quantization for stage in separate.stages] == ["fp8", None]
    assert chosen(fewer := resolve(hybrid | {"gpus": 2})) == {"gpus": 2, "ar_tensor_parallel_size": 2}
    assert layout(fewer) == [(None, [[0, 1]])]


def test_only_the_stages_needed(write):
    deployment = resolve({"deploy_config": write(DISAGGREGATED), "mode": "image-to-text"})
    assert layout(deployment) == [("ar", [[0, 1]])]
    assert list(deployment.settings) == ["ar"]
    assert deployment.stages[0].options.connector is None
    ar_only = write({"pipeline": "hunyuan_image3_ar", "stages": [{"stage_id": 0, "tensor_parallel_size": 4}]})
    assert layout(resolve({"deploy_config": ar_only})) == [("ar", None)]
    with pytest.raises(InputError, match="only an AR stage"):
        resolve({"deploy_config": ar_only, "mode": "text-to-image"})


def test_a_default_is_taken_only_where_it_has_an_effect():
    defaults = {"strength": 0.4, "control_scale": 2, "num_inference_steps": 9, "size": "64x64", "stop": "."}
    deployment = resolve({"default_sampling_params": {"1": defaults}})

    def added(**fields):
        request = Request(prompt="a", **fields)
        return with_defaults(request, deployment, HUNYUAN).model_fields_set - request.model_fields_set

    assert added() == {"num_inference_steps", "height", "width"}
    assert added(sigmas=[1], images=b".", mask=b".", control_image=b".") == {"strength", "control_scale"}
    assert added(output="text") == {"stop"}
    with pytest.raises(InputError, match="one for each"):
        resolve({"lora_path": ["a", "b", "c"], "lora_scale": [1, 2]})


def test_a_deployment_knows_whether_it_is_for_images(write):
    path = write({"stages": [{"stage_id": 0, "model_stage": "dit", "hf_config_name": "thinker"}]})
    assert resolve({"deploy_config": path}).for_images
    assert resolve({"mode": "text-to-image"}).for_images
    for given in ({}, {"deploy_config": EXAMPLES / "one-gpu.yaml"}, {"mode": "image-to-text"}):
        assert not resolve(given).for_images


def test_only_a_near_name_is_suggested():
    with pytest.raises(InputError, match=r"'generous' is unknown; the choices are .*, seed, "):
        Request(prompt="a", generous=1)


def test_a_request_overrides_the_defaults_and_takes_only_those_that_affect_it():
    defaults = {
        "ar": {"temperature": 0.5, "max_tokens": 9, "sys_type": "en_unified", "seed": 1},
        "denoise": {"size": "512x256", "num_outputs_per_prompt": 2, "infer_align_image_size": True, "seed": 2},
    }
    deployment = resolve({"default_sampling_params": defaults})

    def added(has_ar_phase=True, **fields):
        request = with_defaults(
            Request(**{"prompt": "a fox"} | fields), deployment, HUNYUAN if has_ar_phase else Z_IMAGE
        )
        assert request.model_dump(include=set(fields) - {"messages", "seed"}).items() <= fields.items()
        return request.model_dump(exclude_unset=True, exclude={"prompt", *fields})

    ar_defaults = {"temperature": 0.5, "max_new_tokens": 9, "use_system_prompt": "en_unified"}
    denoise_defaults = {"width": 512, "height": 256, "n": 2, "seed": 2}
    assert added() == ar_defaults | denoise_defaults
    assert added(has_ar_phase=False) == denoise_defaults
    assert added(output="text") == ar_defaults | {"seed": 1}
    assert added(aspect_ratio="1:1", n=1, temperature=0, system_prompt="Be brief") == {"max_new_tokens": 9, "seed": 2}
    assert "temperature" not in added(bot_task="image")
    assert with_defaults(Request(prompt="a", seed=None), deployment, HUNYUAN).seed == 2
    assert with_defaults(Request(prompt="a", images=b""), deployment, HUNYUAN).infer_align_image_size
    assert with_defaults(Request(prompt="a"), deployment, GLM_IMAGE).max_new_tokens is None
    assert with_defaults(ScriptedRequest(prompt="a", script="b"), deployment, HUNYUAN).script == "b"


def test_the_examples():
    examples = {path.stem: resolve({"deploy_config": path}) for path in EXAMPLES.glob("*.yaml")}
    assert {name: layout(deployment) for name, deployment in examples.items()} == {
        "one-gpu": [(None, [[0]])],
        "four-gpus": [(None, [[0, 1, 2, 3]])],
        "four-gpus-editing": [(None, [[0, 1, 2, 3]])],
        "stages-apart": [("ar", [[0]]), ("denoise", [[1]])],
    }
    assert not any(deployment.warnings for deployment in examples.values())
    hybrid = examples["four-gpus"].settings
    assert [hybrid[phase]["tensor_parallel_size"].value for phase in hybrid] == [4, 2]
