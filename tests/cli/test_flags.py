"""vLLM-Omni's flags, and flags that new options get by themselves."""

import contextlib
import json
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Literal

import pytest
import typer
from PIL import Image, PngImagePlugin
from pydantic import create_model

from diptych import Request
from diptych.cli import app, main
from diptych.cli.arguments.flags import given_values, with_flags
from diptych.config import resolve
from diptych.config.dialects.vllm_omni_args import VLLM_OMNI_ARGS
from diptych.config.dialects.vllm_omni_flags import REFUSED_FLAGS
from diptych.config.options import Options
from support import SQUARE, TALL, WIDE


@pytest.fixture
def diptych(tmp_path, monkeypatch, capsys):
    """Run a command up to where the engine would start, and return what that would get."""
    monkeypatch.chdir(tmp_path)
    seen = SimpleNamespace()

    def run_tasks(tasks, run, as_json):
        seen.tasks, seen.requests = tasks, [task.request for task in tasks]
        seen.model, seen.options = run.model, run.options
        return True

    def serve(listener, model, options, settings):
        seen.model, seen.options, seen.settings = model, options, settings

    monkeypatch.setattr(sys.modules["diptych.cli.commands.generate"], "run_tasks", run_tasks)
    monkeypatch.setattr("diptych.server.process.serve", serve)
    monkeypatch.setattr("diptych.cli.commands.serve._listen", lambda settings: contextlib.nullcontext())
    monkeypatch.setattr(
        "logging.Logger.addHandler", lambda log, handler: monkeypatch.setattr(log, "handlers", [handler])
    )

    def run(line, *more, code=0):
        monkeypatch.setattr(sys, "argv", ["diptych", *line.split(), *map(str, more)])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        assert stop.value.code == code, err
        return SimpleNamespace(out=out, err=err, **vars(seen))

    return run


@pytest.mark.parametrize("name", ["generate", "serve"])
def test_every_name_has_one_flag_in_each_spelling_and_help_shows_only_ours(name, diptych):
    command = typer.main.get_command(app).commands[name]
    flags = [flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)]
    assert [flag for flag in set(flags) if flags.count(flag) > 1] == []
    for key in (*Options.model_fields, *VLLM_OMNI_ARGS):
        assert {f"--{key}", f"--{key.replace('_', '-')}"} <= set(flags)
    shown = [word for word in diptych(f"{name} --help").out.split() if word.startswith("--")]
    assert not [flag for flag in shown if "_" in flag]
    assert not {"--omni", "--usp", "--steps", "--trust-remote-code"} & set(shown)


@pytest.mark.parametrize("separator", ["-", "_"])
def test_the_text_to_image_command(separator, diptych):
    flags = "num.inference.steps=9 cfg.scale=4 num.images.per.prompt=2 tensor.parallel.size=2 no.enable.prefix.caching"
    flags += " init.timeout=600 trust.remote.code lora.path=style lora.scale=0.5 flow.shift=2"
    run = diptych(
        "generate --prompt fox --output out.png",
        *(f"--{flag}".replace(".", separator, flag.split("=")[0].count(".")) for flag in flags.split()),
    )
    assert run.requests == [
        Request(prompt="fox", num_inference_steps=9, n=2, lora="style", lora_scale=0.5, flow_shift=2)
    ]
    assert run.options == {
        "tensor_parallel_size": 2,
        "enable_prefix_caching": False,
        "init_timeout": 600,
        "trust_remote_code": True,
    }
    assert [target.path.name for target in run.tasks[0].output_files] == ["out_0.png", "out_1.png"]
    assert "cfg_scale has no effect" in run.err


def test_a_second_lora_does_not_replace_the_first(diptych):
    run = diptych("generate fox --lora a --lora-scale 0.5 --lora b --lora-scale -1")
    assert run.requests == [Request(prompt="fox", lora=["a", "b"], lora_scale=[0.5, -1])]
    assert "two LoRAs named 'a'" in diptych("serve --lora-modules a=. --lora-modules a=..", code=1).err


@pytest.mark.parametrize("sigmas", ["1,0.5,0.25", "1, 0.5, 0.25, 0", "[1, 0.5, 0.25]"])
def test_the_flags_that_control_an_image(sigmas, diptych):
    line = "generate fox --strength 0.4 --sampler unipc --control-scale 0.5 --controlnet union --stop a,b --stop c"
    run = diptych(line, "--image", WIDE, "--mask", TALL, "--control-image", SQUARE, "--sigmas", sigmas)
    fields = {"images": [WIDE], "mask": str(TALL), "control_image": str(SQUARE), "control_scale": 0.5}
    fields |= {"strength": 0.4, "sampler": "unipc", "sigmas": [1, 0.5, 0.25], "stop": ["a,b", "c"]}
    assert (run.requests, run.options) == ([Request(prompt="fox", **fields)], {"controlnet": "union"})


def test_a_prompt_may_look_like_a_file(diptych):
    run = diptych("generate --prompt promts.csv --prompt .")
    assert [request.prompt for request in run.requests] == ["promts.csv", "."]


def test_the_hunyuan_command(diptych):
    line = "generate --modality img2img --prompts one a.txt --steps 3 --bot-task none --sys-type en_vanilla --stream"
    run = diptych(line, "--image-path", f"{WIDE}, {TALL}", "--output", "results")
    fields = {"images": [WIDE, TALL], "num_inference_steps": 3, "bot_task": "image", "use_system_prompt": "en_vanilla"}
    assert run.requests == [Request(prompt="one", **fields), Request(prompt="a.txt", **fields)]
    assert (run.tasks[0].output_files[0].path, run.options, run.err) == (Path("results/output.png"), {}, "")


def test_the_edit_and_glm_commands(diptych):
    run = diptych("generate --prompt snow --image", WIDE, TALL, SQUARE, "--model-path", "glm", "--num-prompts", 2)
    assert (run.model, run.requests) == ("glm", [Request(prompt="snow", images=[WIDE, TALL, SQUARE])] * 2)


def test_extras_beat_flags_and_say_so(diptych):
    run = diptych("generate fox --seed 1 --extra-body", '{"seed": 2, "bot_task": "vanilla"}')
    assert run.requests == [Request(prompt="fox", seed=2, bot_task="image", use_system_prompt="en_vanilla")]
    assert "the flag's 1 has no effect" in run.err


def test_a_mode_without_denoising_answers_in_text(diptych):
    assert diptych("generate why --mode text-to-text").requests == [Request(prompt="why", output="text")]


def test_the_serve_command(diptych):
    line = "serve some/model --omni --port 0 -tp 2 --usp 2 --no-async-chunk --max_generated_image_size 99"
    run = diptych(line, "--stage-overrides", '{"0": {"max_num_seqs": 2}}', "--uvicorn-log-level", "debug")
    assert (run.model, run.settings.max_generated_image_size) == ("some/model", 99)
    overrides = {"0": {"max_num_seqs": 2}}
    assert run.options == {"tensor_parallel_size": 2, "usp": 2, "async_chunk": False, "stage_overrides": overrides}
    assert "--uvicorn-log-level has no effect" in run.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--steps 2 --num-inference-steps 3", "given twice"),
        ("--top_k 2 --top-k 3", "given twice"),
        ('--extra-body {"bot_tsk":"think"}', "did you mean 'bot_task'"),
        ("--extra-args [1]", "should be an object"),
        ("--stage_overrides {", "--stage-overrides should be JSON"),
        ("--interconnect ethernet", "nvlink, pcie4, pcie5"),
        ("--deploy-config none.yaml", "none.yaml"),
        ("--config-path none.yaml", "none.yaml"),
        ("--model a --model-path b", "Two models"),
        ("--num-prompts 0", "at least 1"),
    ],
)
def test_bad_flags_are_explained_before_anything_loads(flags, message, diptych):
    assert message in diptych(f"generate fox {flags}", code=1).err


def test_a_field_of_any_type_becomes_a_flag():
    kinds = {
        "file": Path,
        "some_ids": tuple[int, ...],
        "names": list[str],
        "table": dict[str, int],
        "bits": Literal[4, 8],
    }
    model = create_model("New", **{name: (kind | None, None) for name, kind in kinds.items()})
    values, new = {}, typer.Typer()
    new.command()(with_flags(model)(lambda **flags: values.update(given_values(model, flags))))
    new(
        ["--file", "a.yaml", "--some_ids", "0,1", "--names", '["a b"]', "--table", '{"a": 1}', "--bits", "4"],
        standalone_mode=False,
    )
    assert model(**values) == model(file="a.yaml", some_ids=(0, 1), names=["a b"], table={"a": 1}, bits=4)


def test_repainting_recalls_nothing_of_the_deployment(diptych):
    settings = {"model": "builtin", "device": "cpu", "dtype": "float32", "gpus": 4, "data_parallel_size": 2}
    settings |= {"deploy_config": "gone.yaml", "devices": [2, 3], "connector": "nixl", "mode": "image-editing"}
    info = PngImagePlugin.PngInfo()
    info.add_itxt("diptych", json.dumps({"version": 1, "prompt": "fox", "images": [], "settings": settings}))
    Image.new("RGB", (8, 8)).save("old.png", pnginfo=info)
    assert diptych("generate --repaint old.png").options == {"device": "cpu", "dtype": "float32"}


@pytest.mark.parametrize(
    "line",
    [
        "a/b --omni --block-size 16 --enable-dbo --eplb-config.size=2 -O3 --numa-bind-cpus 0 1",
        "--block-size=16 --numa-bind-cpus 0 1 -O3 --eplb-config.size 2 --enable-dbo a/b --omni",
        "--omni -ma/b --api-key k --block-size 16 --numa-bind-cpus 0 -O3 --eplb-config {} --enable-dbo",
    ],
)
def test_on_a_vllm_command_line_an_unknown_flag_is_named_in_a_warning(line, diptych):
    run = diptych(f"serve {line} -tp 2")
    assert (run.model, run.options) == ("a/b", {"tensor_parallel_size": 2})
    (warning,) = run.err.splitlines()
    for flag in ("--block-size", "--enable-dbo", "--eplb-config", "-O3", "--numa-bind-cpus", "no effect"):
        assert flag in warning


@pytest.mark.parametrize(
    "flag", ["--data-parallel-size-local", "--master-port", "--pooler-config", "--tokenizer-mode", "--code-revision"]
)
def test_a_flag_of_vllm_that_resembles_ours_is_no_near_miss(flag, diptych):
    assert f"{flag} has no effect" in diptych(f"serve a/b --omni {flag} 1").err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--omni --prot 1", "Did you mean --port?"),
        ("--omni --tensor_paralel_size 2", "Did you mean --tensor-parallel-size?"),
        ("--omni --tensor-parallel 2", "Did you mean --tensor-parallel-size?"),
        ("--omni --quant fp8", "Did you mean --quantization?"),
        ("--omni --apikey SECRET", "Did you mean --api-key?"),
        ("--omni --api-keys=SECRET", "Did you mean --api-key?"),
        ("--omni --ssl-private-key SECRET", "keys and TLS"),
        ("--some-token=SECRET", "No such option: --some-token. If it is one of vLLM's, add --omni"),
    ],
)
def test_a_near_miss_is_an_error_and_so_is_any_unknown_flag_without_omni(flags, message, diptych):
    err = diptych(f"serve a/b {flags}", code=2).err
    assert (message in err, "SECRET" in err) == (True, False)


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        ("--some-token SECRET", 0),
        ("--some-token=SECRET/x", 0),
        ("--some-token -SECRET", 0),
        ("--some-token -mSECRET", 0),
        ("--some-token SECRET0123/456789ab", 1),
        ("--hf-token SECRET", 1),
        ("--api-key A --SECRET", 1),
        ("--host --api-key SECRET", 1),
    ],
)
def test_no_value_that_may_be_a_secret_is_printed(flags, code, diptych):
    run = diptych(f"serve --omni {flags}", code=code)
    assert run.err
    assert "SECRET" not in run.out + run.err


def test_flags_that_matter_explain_themselves_with_or_without_omni(diptych):
    for flag in REFUSED_FLAGS:
        assert f"{flag} cannot be used: " in diptych(f"serve a/b --omni {flag} 7", code=1).err
    run = diptych("serve --nnodes 1 a/b --enable-lora --seed 0 --device-ids 1 --shutdown_timeout 9 -ep")
    assert (run.model, run.settings.drain_timeout) == ("a/b", 9)
    assert run.options == {"devices": ["1"], "enable_expert_parallel": True}
    assert ("any LoRA" in run.err, "its own seed" in run.err) == (True, True)


def test_a_config_file_is_written_for_vllm(diptych):
    lines = ["model: a/b", "block-size: 16", "enable_dbo: false", "headless: false", "tensor_parallel_size: 4"]
    Path("serve.yaml").write_text("\n".join([*lines, "attention-backend: FLASHINFER", "enforce-eager: true"]))
    run = diptych("serve --config serve.yaml -tp 2 --no-enforce-eager")
    assert run.options == {"tensor_parallel_size": 2, "attention_backend": "auto", "enforce_eager": False}
    assert (run.model, "--block-size" in run.err, "FLASHINFER" in run.err) == ("a/b", True, True)
    assert diptych("serve c/d --config serve.yaml").model == "c/d"
    Path("serve.yaml").write_text("api_kye: SECRET")
    assert "Did you mean --api-key?" in diptych("serve --config serve.yaml", code=2).err


@pytest.mark.parametrize(
    "line",
    [
        "attention-backend: NEW",
        "stage_1_diffusion_attention_backend: NEW",
        "attention-config.backend: NEW",
        "diffusion-attention-config: {default: {backend: NEW}}",
        """attention-config: '{"backend": "NEW"}'""",
        "stage-overrides: {1: {attention_backend: NEW}}",
    ],
)
def test_a_config_file_opens_whatever_attention_backend_it_names(line, diptych):
    Path("serve.yaml").write_text(line)
    run = diptych("serve --config serve.yaml")
    assert "NEW (serve.yaml, line 1) has no effect" in run.err
    assert resolve(run.options).stages[0].options.attention_backend == "auto"


def test_a_list_in_a_config_file_repeats_its_flag(diptych):
    Path("serve.yaml").write_text("weights: [a.gguf, b.gguf]\napi-key: []\nport: 1")
    run = diptych("serve --config serve.yaml")
    assert (run.model, run.options, run.settings.port) == (None, {"weights": ["a.gguf", "b.gguf"]}, 1)


def test_keys_in_a_flags_name_join_its_json(diptych):
    line = (
        "generate --stage-0-enforce-eager one --stage-1-no-kv-reuse --stage-0-max-num-seqs=2 two --hf-overrides.a.b 1"
    )
    run = diptych(line, "--stage-overrides", '{"0": {"max_num_seqs": 3, "devices": "0"}}')
    overrides = {"0": {"max_num_seqs": 2, "devices": "0", "enforce_eager": True}, "1": {"kv_reuse": False}}
    assert run.options == {"stage_overrides": overrides, "hf_overrides": {"a": {"b": 1}}}
    assert [request.prompt for request in run.requests] == ["one", "two"]


@pytest.mark.parametrize(
    "flags",
    [
        "--attention-backend {}",
        "--diffusion-attention-backend {}",
        "--attention-config.backend {}",
        '-ac {{"backend":"{}"}}',
        "-dac.default.backend={}",
        '-dac {{"default":{{"backend":"{}"}}}}',
        "--stage-1-diffusion-attention-backend {}",
    ],
)
def test_every_way_to_name_an_attention_backend(flags, diptych):
    (stage,) = resolve(diptych(f"serve a/b --omni {flags.format('TORCH_SDPA')}").options).stages
    assert stage.options.attention_backend == "torch"
    assert "cudnn" in diptych(f"serve a/b --omni {flags.format('SAGE_ATTN')}", code=1).err
