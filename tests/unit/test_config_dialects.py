"""The names and config files of vLLM-Omni and LightX2V."""

import functools

import pytest

from configs import DISAGGREGATED, chosen, warned, write_config
from diptych import Engine, Request
from diptych.config import ModelTraits, preview, resolve
from diptych.config.dialects.vllm_omni_args import KEYS, VLLM_OMNI_ARGS
from diptych.engine.planning.placement import place_stages
from diptych.errors import InputError
from diptych.family import families
from support import WIDE

INSTRUCT, TURBO = "tencent/HunyuanImage-3.0-Instruct", "Tongyi-MAI/Z-Image-Turbo"
Z_IMAGE = ModelTraits(families()["Z-Image"], guides_by_default=False)
LIGHTX2V = {
    "infer_steps": 20,
    "target_height": 768,
    "target_width": 1280,
    "enable_cfg": False,
    "text_do_sample": False,
    "use_system_prompt": "None",
    "attn_impl": "sdpa",
    "use_taylor_cache": False,
    "feature_caching": "NoCaching",
    "parallel": {"phase_aware": True, "ar": {"tensor_p_size": 4}, "denoise": {"tensor_p_size": 2, "seq_p_size": 2}},
}


@pytest.fixture
def write(tmp_path):
    return functools.partial(write_config, tmp_path)


def test_vllm_omni_names():
    deployment = resolve(
        {
            "parallel_config": {"sequence_parallel_size": 4, "ring_degree": 2, "use_hsdp": False},
            "num_gpus": 8,
            "quantization_config": {"method": "fp8"},
            "diffusion_load_format": "dummy",
            "worker_backend": "multi_process",
            "flow_shift": 3,
            "log_stats": False,
            "init_timeout": 600,
        }
    )
    assert chosen(deployment) == {
        "ulysses_degree": 2,
        "ring_degree": 2,
        "gpus": 8,
        "quantization": "fp8",
        "load_format": "dummy",
        "distributed_executor_backend": "mp",
    }
    assert deployment.sampling["denoise"] == {"flow_shift": 3}
    assert deployment.warnings == ["In the options, init_timeout has no effect here."]


@pytest.mark.parametrize("name", VLLM_OMNI_ARGS)
def test_no_vllm_omni_name_is_dropped_in_silence(name):
    value = {bool: True, int: 2, float: 2.5, str: "other", dict: {"other": 1}}[VLLM_OMNI_ARGS[name]]
    try:
        deployment = resolve({name: value})
    except InputError:
        assert KEYS[name].unsupported or KEYS[name].means
    else:
        assert warned(deployment, name) or chosen(deployment) or deployment.sampling["denoise"]


def test_base_config_and_platforms(write):
    write(DISAGGREGATED, "base.yaml")
    stages = [
        {"stage_id": 0, "default_sampling_params": {"top_k": 5}},
        {"stage_id": 1, "parallel_config": {"ulysses_degree": 2}},
    ]
    platforms = {"cuda": {"stages": [{"stage_id": 0, "enforce_eager": False}]}}
    write({"base_config": "base.yaml", "stages": stages, "platforms": platforms}, "middle.yaml")
    deployment = resolve({"deploy_config": write({"base_config": "middle.yaml", "dtype": "bfloat16"})})
    assert deployment.sampling["ar"] == {"temperature": 0, "max_new_tokens": 99, "top_k": 5}
    assert "base.yaml, line 12" in deployment.settings["ar"]["tensor_parallel_size"].source
    assert not deployment.stages[0].options.enforce_eager
    assert chosen(deployment, 1).keys() & {"dtype", "ulysses_degree", "tensor_parallel_size"} == {
        "dtype",
        "ulysses_degree",
    }
    flat = write({"base_config": "base.yaml", "stages": [{"stage_id": 1, "tensor_parallel_size": 1}]})
    assert chosen(resolve({"deploy_config": flat}), 1)["tensor_parallel_size"] == 1


def test_lightx2v_for_z_image(write):
    config = {
        "infer_steps": 9,
        "aspect_ratio": "16:9",
        "enable_cfg": False,
        "patch_size": 2,
        "attn_type": "flash_attn3",
    }
    deployment = resolve({"deploy_config": write(config, "config.json")}, Z_IMAGE)
    assert deployment.sampling["denoise"] == {"num_inference_steps": 9, "aspect_ratio": "16:9", "guidance_scale": 0}
    assert warned(deployment, "patch_size", "no effect")
    config = {"request_defaults": {"aspect_ratio": "4:3"}, "strength": 0.5, "dit_quantized": True}
    config |= {"dit_quantized_ckpt": "a/b/c.safetensors", "lora_configs": [{"path": "a", "strength": 2}, {"path": "b"}]}
    deployment = resolve({"deploy_config": write(config, "config.json")}, Z_IMAGE)
    assert chosen(deployment) == {"quantization": "fp8", "weights": ("a/b/c.safetensors",)}
    expected = {"aspect_ratio": "4:3", "strength": 0.5, "lora": ("a", "b"), "lora_scale": (2, 1)}
    assert deployment.sampling["denoise"] == expected


def test_quantization_by_component():
    given = {"diffusion_quantization_config": '{"transformer": {"method": "fp8"}, "vae": null}'}
    deployment = resolve(given, Z_IMAGE)
    assert (chosen(deployment), deployment.warnings) == ({"quantization": "fp8"}, [])
    assert warned(resolve(given), "the AR phase too")
    assert warned(resolve({"quantization_config": {"vae": "fp8"}}), "quantization_config.vae", "no effect")


def test_lightx2v(write):
    deployment = resolve({"deploy_config": (path := write(LIGHTX2V, "config.json"))})
    assert chosen(deployment) == {"tensor_parallel_size": 2, "ulysses_degree": 2, "ar_tensor_parallel_size": 4}
    assert deployment.sampling == {
        "ar": {"temperature": 0, "use_system_prompt": "None"},
        "denoise": {"num_inference_steps": 20, "height": 768, "width": 1280, "guidance_scale": 1},
    }
    assert deployment.settings["denoise"]["num_inference_steps"].source == f"{path}, line 2"
    assert chosen(resolve({"deploy_config": path, "usp": 1}))["ar_tensor_parallel_size"] == 2
    gathered = write({"parallel": {"seq_p_size": 2, "seq_p_attn_type": "kv_all_gather"}}, "config.json")
    assert chosen(resolve({"deploy_config": gathered})) == {"ring_degree": 2}
    with pytest.raises(InputError, match=r"line 2: 'infer_step' is unknown; did you mean 'infer_steps'"):
        resolve({"deploy_config": write({"infer_step": 3}, "config.json")})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("    tensor_parallel_size", "    tensor_paralel_size", "line 12: .*did you mean 'tensor_parallel_size'"),
        ("max_tokens", "max_token", "line 16: .*did you mean 'max_tokens'"),
        ("stages:\n  - stage_id: 0", "stagse:\n  - stage_id: 0", "line 9: .*did you mean 'stages'"),
        ("- stage_id: 1", "- stageid: 1", "line 17: .*did you mean 'stage_id'"),
        ("protocol", "protokol", "line 5: .*did you mean 'protocol'"),
        ("pipeline_parallel_size: 1", "pipeline_parallel_size: 0", "line 19: pipeline_parallel_size is 0"),
        ("enforce_eager: true", "quantization: awq", "line 13: quantization is 'awq'"),
        ("enforce_eager: true", "devices: 0", "line 13: 'devices' is given twice"),
        ("    enforce_eager", "\tenforce_eager", "line 13, column 1: .*indent with spaces"),
        ("to_stage_1: fast", "to_stage_1: fats", "line 15: .*did you mean 'fast'"),
        (": fast}", ": other}", "line 7: connector is 'VendorConnector'"),
        ("tcp", '"${NOT_SET_ANYWHERE}"', "line 5: .*NOT_SET_ANYWHERE"),
        ("pipeline: hunyuan_image_3_moe", "base_config: config.yaml", "line 1: .*circle"),
        ("enforce_eager: true", "worker_cls: !!python/name:os.getcwd", "line 13"),
    ],
)
def test_errors_name_the_line(old, new, message, write):
    with pytest.raises(InputError, match=f"config.yaml, {message}"):
        resolve({"deploy_config": write(DISAGGREGATED.replace(old, new))})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_files_from_windows_and_variables(encoding, tmp_path, monkeypatch):
    monkeypatch.setenv("AR_DEVICES", "4, 5")
    (path := tmp_path / "config.yml").write_bytes(
        DISAGGREGATED.replace("0,1", "${AR_DEVICES}").replace("\n", "\r\n").encode(encoding)
    )
    assert resolve({"deploy_config": path}).settings["ar"]["devices"] == ([4, 5], f"{path}, line 11")


def test_offloading_and_caches_under_other_engines_names(tmp_path):
    theirs = {"cache_backend": "tea_cache", "diffusion_offload_config": {"mode": "layer", "components": ["dit"]}}
    deployment = resolve(theirs | {"lora_path": "style", "lora_scale": 0.5})
    options = deployment.stages[0].options
    assert (options.cache_backend, options.enable_layerwise_offload) == ("residual", True)
    assert deployment.sampling["denoise"] == {"lora": "style", "lora_scale": 0.5}
    assert ["'residual'" in (warnings := " ".join(deployment.warnings)), "components" in warnings] == [True, True]
    (path := tmp_path / "a.json").write_text(
        '{"use_taylor_cache": true, "taylor_cache_interval": 3, "cpu_offload": true}'
    )
    options = resolve({"deploy_config": path}).stages[0].options
    assert (options.cache_backend, options.cache_config) == ("taylor", {"taylor_cache_interval": 3})
    assert options.enable_layerwise_offload
    assert resolve({"deploy_config": path, "cache_backend": "residual"}).stages[0].options.cache_config == {}


def planned(model, **given):
    """The deployment that an engine would get, at the model's published dimensions."""
    return place_stages(model, {"load_format": "dummy", "device": "cpu", **given}).deployment


@pytest.mark.parametrize(
    ("model", "enable_cfg", "theirs", "ours"),
    [
        (TURBO, False, 0, 0),
        ("Tongyi-MAI/Z-Image", False, 4, 0),
        ("Tongyi-MAI/Z-Image", True, 4, 3),
        (TURBO, True, 1, 0),
        ("zai-org/GLM-Image", False, 4, 1),
        (INSTRUCT, False, 4, 1),
        (INSTRUCT, True, 4, 4),
        (f"{INSTRUCT}-Distil", False, 2.5, 2.5),
    ],
)
def test_lightx2v_guidance_means_the_same_for_every_family(model, enable_cfg, theirs, ours, write):
    path = write({"enable_cfg": enable_cfg, "sample_guide_scale": theirs}, "config.json")
    assert planned(model, deploy_config=path).sampling["denoise"] == {"guidance_scale": ours}


def test_lightx2v_image_to_image_runs_unguided_at_its_strength(models, write):
    path = write({"enable_cfg": False, "infer_steps": 4, "i2i_denoise_strength": 0.5}, "config.json")
    with Engine(models("z_image"), device="cpu", deploy_config=path) as engine:
        settings = engine.generate(Request(prompt="a fox", images=[WIDE])).settings
    assert (settings["guidance_scale"], settings["strength"]) == (0, 0.5)


def test_lightx2v_keys_rank_and_offload_as_they_do_there(write):
    config = {"infer_steps": 9, "diff_infer_steps": 50, "sample_shift": 2, "flow_shift": 3, "parallel": False}
    config |= {"cpu_offload": True, "offload_granularity": "model", "rms_norm_type": "torch", "enable_cfg": False}
    config |= {"dit_quantized": True, "dit_quant_scheme": "int8-iluvatar", "dit_quantized_ckpt": "", "text_top_k": 5}
    deployment = resolve({"deploy_config": write(config, "config.json")}, Z_IMAGE)
    assert chosen(deployment) == {"enable_cpu_offload": True, "quantization": "int8"}
    assert deployment.sampling == {
        "ar": {},
        "denoise": {"num_inference_steps": 9, "flow_shift": 2, "guidance_scale": 0},
    }
    assert warned(deployment, "top_k", "Z-Image has no AR phase")
    assert not warned(deployment, "turns guidance off")


def test_stage_0_of_a_model_without_an_ar_phase_denoises(write):
    no_stages = write({"connectors": {}, "max_num_seqs": 2})
    for given in ({}, {"deploy_config": no_stages}):
        (stage,) = planned(TURBO, stage_0_ulysses_degree=2, stage_0_devices="2,3", **given).stages
        assert (stage.options.ulysses_degree, stage.devices) == (2, [[2, 3]])
    lone = write({"stages": [{"stage_id": 0, "default_sampling_params": {"max_tokens": 9}}]})
    assert [stage.phase for stage in planned(TURBO, deploy_config=lone).stages] == [None]


def test_a_model_without_an_ar_phase_keeps_all_gpus_beside_a_connector():
    (stage,) = (deployment := planned(TURBO, connector="auto", gpus=2)).stages
    assert (stage.phase, stage.options.gpus) == (None, 2)
    assert warned(deployment, "The AR stage has no effect")


def test_the_model_is_opened_with_the_options_of_the_stage_that_denoises():
    dummy = {"load_format": "dummy", "device": "cpu"}
    controlnet = "alibaba-pai/Z-Image-Turbo-Fun-Controlnet-Union-2.1"
    assert place_stages(TURBO, dummy | {"stage_0_controlnet": controlnet}).model.networks.controlnet is not None
    for_ar_only = dummy | {"stage_0_hf_overrides": {"num_hidden_layers": 1}}
    assert place_stages(INSTRUCT, for_ar_only).model.config.num_hidden_layers == 32


def test_a_preview_holds_for_any_family():
    first = preview({"stage_0_tensor_parallel_size": 2, "default_sampling_params": {"0": {"seed": 7}}})
    assert (first.names_layout, first.text_only, first.seed) == (True, False, 7)
    assert (preview({}).names_layout, preview({"mode": "text-to-text"}).text_only) == (False, True)
    with pytest.raises(InputError, match="dtype"):
        preview({"stage_0_dtype": "int4"})


@pytest.mark.parametrize(
    ("ar", "denoise", "backend", "warning"),
    [
        ({}, {"diffusion_attention_backend": "TORCH_SDPA"}, "torch", "applies to both phases"),
        ({"attention_backend": "TORCH_SDPA"}, {"attention_backend": "CUDNN_ATTN"}, "prefer_cudnn", "and both use"),
        ({"attention_backend": "FLASHINFER"}, {"attention_backend": "FLASH_ATTN"}, "auto", "no such backend"),
        ({}, {"diffusion_attention_config": {"per_role": {"self": {"backend": "X"}}}}, "auto", "per_role has no"),
    ],
)
def test_attention_backends_in_a_file_never_split_the_weights(ar, denoise, backend, warning, write):
    deployment = resolve({"deploy_config": write({"stages": [{"stage_id": 0, **ar}, {"stage_id": 1, **denoise}]})})
    assert [stage.options.attention_backend for stage in deployment.stages] == [backend]
    assert warned(deployment, warning)


def test_disaggregated_stages_keep_their_attention_backends():
    deployment = resolve({"connector": "auto", "attention_backend": "cudnn", "stage_1_attention_backend": "torch"})
    assert [stage.options.attention_backend for stage in deployment.stages] == ["cudnn", "torch"]


@pytest.mark.parametrize("name", ["cudn", "ASCEND", "FLASH_ATTN_VLLM_V1", "", 3, False, ["x"]])
def test_an_unknown_attention_backend_is_an_error_except_in_a_file(name, write):
    for option in ("deploy_config", "stage_configs_path"):
        deployment = resolve({option: write({"attention_backend": name})})
        assert deployment.stages[0].options.attention_backend == "auto"
        assert warned(deployment, "line 1) has no effect: there is no such backend")
    for key in ("attention_backend", "stage_1_attention_backend"):
        with pytest.raises(InputError, match="cudnn"):
            resolve({key: name})


@pytest.mark.parametrize("name", ["fa3", "FLASH_ATTN_3", "cudnn", "CUDNN_ATTN"])
def test_a_file_that_names_a_backend_for_gpus_opens_on_a_cpu(name, write, models, caplog):
    Engine(models("z_image"), device="cpu", deploy_config=write({"attention_backend": name})).close()
    assert ("not on cuDNN: the model runs on a CPU" in caplog.text) == ("cudnn" in name.lower())


def test_the_preview_lists_every_file_that_was_read(write):
    base = write({"max_num_seqs": 2}, "base.yaml")
    path = write({"base_config": "base.yaml"})
    assert preview({"deploy_config": path}).config_files == [path, base]


@pytest.mark.parametrize(
    ("document", "options", "degrees", "devices"),
    [
        ({"pipeline_parallel": True}, {"gpus": 3}, "PP3", [0, 1, 2]),
        ({"pipeline_parallel": True, "parallel": {"cfg_p_size": 2}}, {"gpus": 8}, "CFG2 x PP4", [*range(8)]),
        (
            {"parallel": {"pipeline_parallel": True, "seq_p_size": 2}},
            {"devices": "4,5,6,7"},
            "Ulysses2 x PP2",
            [4, 5, 6, 7],
        ),
        ({"parallel": {"pipeline_devices": ["cuda:2", "cuda:0"]}}, {}, "PP2", [2, 0]),
        ({"hunyuan_image3_pipeline_devices": "1, 3"}, {}, "PP2", [1, 3]),
        ({"pipeline_parallel_devices": "cuda:1 cuda:3,"}, {}, "PP2", [1, 3]),
        ({"parallel": {"pipeline_parallel": False, "tensor_p_size": 2}}, {}, "TP2", [0, 1]),
    ],
)
def test_lightx2vs_pipeline_takes_the_devices_that_its_other_degrees_leave(document, options, degrees, devices, write):
    given = {"deploy_config": write(document), "load_format": "dummy", "device": "cpu", **options}
    (stage,) = place_stages(TURBO, given).stages
    assert (str(stage.degrees), stage.devices) == (degrees, [devices])


@pytest.mark.parametrize("options", [{"devices": "0,1"}, {"vae_patch_parallel_size": 2}])
def test_turning_the_pipeline_off_leaves_the_other_degrees_open(options, write):
    given = {"deploy_config": write({"pipeline_parallel": False}), "load_format": "dummy", "device": "cpu", **options}
    (stage,) = place_stages(TURBO, given).stages
    assert (stage.degrees.ranks, stage.degrees.pipeline_parallel_size) == (2, 1)


def test_lightx2vs_pipeline_without_devices_for_it_is_named(write):
    assert warned(resolve({"deploy_config": write({"pipeline_parallel": True})}), "no effect", "--gpus")


def test_vllm_omnis_pipeline_settings(write, monkeypatch):
    def resolved(ar, denoise, **options):
        stages = [{"stage_id": number, "devices": "0,1", **own} for number, own in enumerate((ar, denoise))]
        return resolve({"deploy_config": write({"stages": stages}), **options})

    pipeline, tensor = {"parallel_config": {"pipeline_parallel_size": 2}}, {"tensor_parallel_size": 2}
    assert [stage.options.pipeline_parallel_size for stage in resolved(pipeline, pipeline).stages] == [2]
    assert [stage.options.pipeline_parallel_size for stage in resolved(tensor, pipeline).stages] == [None, 2]
    assert [stage.options.pipeline_parallel_size for stage in resolved(pipeline, tensor).stages] == [2, None]
    uneven = {"pipeline_layer_partition": [20, 12]}
    assert chosen(resolved(uneven, uneven)) == {"pipeline_parallel_size": 2, "pipeline_layer_partition": (20, 12)}
    assert warned(resolved(uneven, uneven, pipeline_parallel_size=1), "pipeline_layer_partition", "no effect")

    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", "10,22")
    assert chosen(resolved(pipeline, pipeline))["pipeline_layer_partition"] == (10, 22)
    assert chosen(resolved(uneven, uneven))["pipeline_layer_partition"] == (20, 12)
    assert warned(resolve({"pipeline_parallel_size": 3}), "VLLM_PP_LAYER_PARTITION", "no effect")
    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", "half")
    with pytest.raises(InputError, match="VLLM_PP_LAYER_PARTITION"):
        resolve({"pipeline_parallel_size": 2})
