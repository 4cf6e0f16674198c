"""Krea 2 against diffusers and transformers, on a tiny checkpoint."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
import transformers

import loras
import tiny_krea
from diptych import CheckpointError, Engine, InputError, Request, Result, TextDelta
from diptych.bench.suite import open_suite
from diptych.cli import app
from diptych.cli.runs.record import load_record
from diptych.config.deployment import ModelTraits
from diptych.config.options import Options
from diptych.config.resolution import resolve
from diptych.engine.api import core_of
from diptych.models.common.qwen3_files import canonical_name_without_vision
from diptych.models.krea2 import FAMILY, RAW, TURBO, bench
from diptych.models.krea2.template import REWRITING_SYSTEM_PROMPT
from diptych.models.registry import open_family
from diptych.runtime.model import build_on_meta
from ranks import run_on_ranks
from support import FINAL_LATENTS, difference, relative_error
from tiny_pipelines import box_mask, levels_apart, random_image
from tiny_wan_vae import wan_state
from weight_files import comfy, load_folder, quantize_layers, save, write_gguf

SMALL = {"height": 48, "width": 80, "num_inference_steps": 3}
GREEDY = {"rewrite_prompt": True, "temperature": 0, "max_new_tokens": 12}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("krea2")


@pytest.fixture(scope="module")
def reference(folder):
    pipeline = tiny_krea.krea2(folder)

    def run(seed=1, is_distilled=True, **fields):
        pipeline.register_to_config(is_distilled=is_distilled)
        fields = {"prompt": "a fox", "guidance_scale": 0.0, "max_sequence_length": 128, **SMALL, **fields}
        return pipeline(**fields, generator=torch.manual_seed(seed)).images[0]

    run.pipeline = pipeline
    return run


@pytest.fixture(scope="module")
def engine(folder, reference):
    with Engine(folder, device="cpu") as engine:
        yield engine


def request(**fields):
    return Request(**{"prompt": "a fox", "seed": 1, "return_latents": True, **SMALL, **fields})


def diptych(*arguments):
    assert not app([*map(str, arguments)], standalone_mode=False)


def generate(model, fields=None, **options):
    with Engine(model, device="cpu", **options) as engine:
        return engine.generate(request(**fields or {}))


@pytest.mark.parametrize(
    "fields",
    [
        {"height": 64, "width": 64},
        {"height": 96, "width": 32, "num_inference_steps": 8},
        {"prompt": "\n一只狐狸 🦊,  with\ntwo lines"},
        {"guidance_scale": 0.5},
        {"guidance_scale": 4.0, "negative_prompt": "blurred " * 9},
        {"sigmas": [1.0, 0.6, 0.1]},
    ],
    ids=str,
)
def test_turbo_matches_diffusers(fields, engine, reference):
    result = engine.generate(request(**fields))
    assert levels_apart(result.images[0], reference(**fields)) <= 1
    assert (result.warnings, result.text, result.token_ids) == ([], "", [])
    assert result.images[0] != engine.generate(request()).images[0]


def test_only_is_distilled_tells_raw_from_turbo(folder, engine, reference, tmp_path):
    index = shutil.copytree(folder, tmp_path / "raw") / "model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"is_distilled": False}))
    raw = generate(index.parent, {"num_inference_steps": None})
    assert levels_apart(raw.images[0], reference(is_distilled=False, num_inference_steps=28, guidance_scale=4.5)) <= 1
    turbo = engine.generate(request(num_inference_steps=None)).settings
    assert (turbo["num_inference_steps"], turbo["guidance_scale"], turbo["flow_shift"]) == (8, 0, math.exp(1.15))


def test_embeddings_from_diffusers_replace_the_prompts(engine, reference):
    with torch.no_grad():
        embeds, mask = reference.pipeline.encode_prompt(["an owl", "blurred"], max_sequence_length=32)
    given = {"prompt_embeds": embeds[0][mask[0]], "negative_prompt_embeds": embeds[1][mask[1]], "guidance_scale": 2}
    result = engine.generate(request(rewrite_prompt=True, **given))
    assert levels_apart(result.images[0], reference(prompt="an owl", negative_prompt="blurred", guidance_scale=2)) <= 1
    assert result.warnings == ["prompt and rewrite_prompt have no effect: prompt_embeds is given."]
    assert engine.generate(request(prompt=None, **given)).images == result.images
    with pytest.raises(InputError, match=r"Pass prompt_embeds\[prompt_embeds_mask\]"):
        engine.generate(request(prompt_embeds=embeds[:1]))


def test_a_batch_of_unequal_prompts_and_sizes(engine, reference):
    batch = [{"prompt": "a"}, {"prompt": "a longer prompt " * 4, "height": 32}, {"guidance_scale": 3}]
    results = engine.generate([request(seed=seed, **fields) for seed, fields in enumerate(batch)])
    for seed, (fields, result) in enumerate(zip(batch, results, strict=True)):
        assert levels_apart(result.images[0], reference(seed, **fields)) <= 1


def test_a_prompt_is_cut_only_on_request_and_with_a_warning(engine, reference):
    prompt = "fox " * 140  # past the 512 tokens at which diffusers cuts by default
    whole, cut = (engine.generate(request(prompt=prompt, max_sequence_length=limit)) for limit in (None, 20))
    assert levels_apart(whole.images[0], reference(prompt=prompt, max_sequence_length=570)) <= 1
    assert levels_apart(cut.images[0], reference(prompt=prompt, max_sequence_length=20)) <= 1
    assert whole.warnings == []
    assert cut.warnings == [
        "The prompt is truncated: with its template it has 565 tokens, and max_sequence_length is 20."
    ]


def test_sides_are_rounded_up_as_in_diffusers(engine, reference):
    result = engine.generate(request(height=33, width=50))
    assert levels_apart(result.images[0], reference(height=33, width=50)) <= 1
    assert "50 x 33 becomes 64 x 48" in result.warnings[0]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"height": 4096, "width": 4096}, "at most as many pixels as 3072 x 3072"),
        ({"prompt": "x" * 2044}, "The prompt has 2049 tokens"),
        ({"negative_prompt": "x" * 2044, "guidance_scale": 2}, "The negative prompt has 2049 tokens"),
        ({"max_sequence_length": 5}, "from 6 to 2048"),
        ({"rewrite_prompt": True, "max_new_tokens": 4096}, "room for 4096 in all"),
        ({"images": [random_image(32, 32)] * 2}, "at most 1"),
        ({"output": "text"}, "only generates images"),
    ],
)
def test_bad_requests_are_refused(fields, message, engine):
    with pytest.raises(InputError, match=message):
        engine.generate(request(**fields))


def test_image_to_image_continues_diffusers_schedule_from_the_noised_source(engine, reference):
    source, vae = random_image(80, 48), reference.pipeline.vae
    pixels = torch.from_numpy(np.array(source)).permute(2, 0, 1)[None, :, None] / 127.5 - 1
    mean, std = (torch.tensor(vae.config[name]).view(-1, 1, 1) for name in ("latents_mean", "latents_std"))
    latents = (vae.encode(pixels).latent_dist.mode()[:, :, 0] - mean) / std
    sigma = math.exp(1.15) / (math.exp(1.15) + 1)  # 0.5, shifted
    noised = sigma * torch.randn(latents.shape, generator=torch.manual_seed(1)) + (1 - sigma) * latents
    packed = reference.pipeline._pack_latents(noised, *noised.shape)
    fields = {"images": [source], "height": None, "width": None, "num_inference_steps": 4}
    result = engine.generate(request(strength=0.5, **fields))
    assert levels_apart(result.images[0], reference(latents=packed, sigmas=[0.5, 0.25])) <= 1

    inpainted = engine.generate(request(mask=box_mask(80, 48, (0, 0, 32, 48)), **fields))
    assert difference(inpainted.latents[..., 4:], latents[..., 4:]) <= FINAL_LATENTS
    assert levels_apart(*(image.crop((48, 0, 80, 48)) for image in (inpainted.images[0], source))) == 0
    assert levels_apart(inpainted.images[0], source) > 20


@pytest.mark.parametrize("system_prompt", [None, "Be brief."])
def test_greedy_rewriting_matches_transformers_alone_and_in_a_batch(system_prompt, engine, reference):
    encoder, tokenizer = reference.pipeline.text_encoder, reference.pipeline.tokenizer
    model = transformers.Qwen3VLForConditionalGeneration(encoder.config).eval()
    model.model.load_state_dict(encoder.state_dict())
    prompts = ["a fox", "an owl in the snow"]
    results = engine.generate([request(prompt=prompt, system_prompt=system_prompt, **GREEDY) for prompt in prompts])
    for prompt, result in zip(prompts, results, strict=True):
        chat = f"<|im_start|>system\n{system_prompt or REWRITING_SYSTEM_PROMPT}<|im_end|>\n"
        chat += f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"
        ids = tokenizer(chat, return_tensors="pt").input_ids
        expected = model.generate(ids, do_sample=False, max_new_tokens=12, repetition_penalty=1.05)[0, ids.shape[1] :]
        assert len(set(expected.tolist())) > 3
        assert (result.token_ids, result.text) == (
            expected.tolist(),
            tokenizer.decode(expected, skip_special_tokens=True),
        )
        assert levels_apart(result.images[0], reference(prompt=result.text.strip())) <= 1
        assert result.warnings == ["The rewritten prompt was cut off after 12 tokens; max_new_tokens sets that limit."]


def test_a_rewrite_is_seeded_streamed_and_replayed(engine):
    fields = {"rewrite_prompt": True, "max_new_tokens": 12}
    events = list(engine.stream(request(**fields)))
    result = events[-1]
    assert "".join(event.text for event in events if isinstance(event, TextDelta)) == result.text
    assert FAMILY.revised_prompt(result.text) == result.text.strip() != ""
    again, other = (engine.generate(request(seed=seed, cache_salt="other", **fields)) for seed in (1, 2))
    assert again.text == result.text != other.text
    assert again.timings["reused_tokens"] > 100  # the system prompt's
    replayed = engine.generate(request(**FAMILY.replay_fields(result)))
    assert (replayed.images, replayed.text, replayed.timings["decode_seconds"]) == (result.images, result.text, 0)


def test_the_stop_token_ends_a_rewrite_and_an_empty_one_leaves_the_prompt(engine, monkeypatch):
    tokens = engine.generate(request(**GREEDY)).token_ids
    template = core_of(engine).model.template
    monkeypatch.setattr(template, "stop_tokens", [tokens[4]])
    stopped, before = engine.generate(request(**GREEDY)), tokens[: tokens.index(tokens[4])]
    assert (stopped.text, stopped.warnings) == (template.tokenizer.decode(before), [])
    monkeypatch.setattr(template, "stop_tokens", [tokens[0]])
    empty = engine.generate(request(max_sequence_length=8, **GREEDY))
    assert empty.images == engine.generate(request(max_sequence_length=8)).images
    assert engine.generate(request(rewrite_prompt=True, **FAMILY.replay_fields(empty))).token_ids == []
    assert "is empty" in empty.warnings[0]
    assert "is truncated" in empty.warnings[1]


def test_settings_of_rewriting_warn_without_it_unless_they_are_defaults(folder, engine):
    result = engine.generate(request(temperature=0.5, system_prompt="Be brief."))
    assert result.warnings == ["system_prompt and temperature have no effect: rewrite_prompt is off."]
    with Engine(folder, device="cpu", default_sampling_params={"ar": GREEDY}) as rewriting:
        assert rewriting.generate(request()).text == engine.generate(request(**GREEDY)).text
        assert rewriting.generate(request(rewrite_prompt=False)).warnings == []


def test_repaint_replays_the_rewrite_until_a_flag_asks_for_another(folder, reference, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    flags = "--height 32 --width 32 --num-inference-steps 1 --seed 1 --rewrite-prompt --max-new-tokens 8"
    diptych("generate", "a fox", "--model", folder, "--device", "cpu", *flags.split(), "-o", "first.png")
    diptych("generate", "--repaint", "first.png", "--seed", "2", "-o", "seed.png")
    diptych("generate", "--repaint", "first.png", "--system-prompt", "Be brief.", "-o", "system.png")
    diptych("generate", "--repaint", "first.png", "--no-rewrite-prompt", "-o", "plain.png")
    texts = {path.stem: load_record(path)["reasoning"] for path in tmp_path.glob("*.png")}
    assert texts["first"] == texts["seed"] != texts["system"] != texts["plain"] == ""
    assert "no effect" not in capsys.readouterr().err


def test_two_ranks_match_one(folder, engine, tmp_path):
    requests = [request(guidance_scale=2, **GREEDY), request(prompt="an owl", height=32, n=2)]
    names = ("tensor_parallel_size", "ulysses_degree", "ring_degree", "cfg_parallel_size", "gpus")
    jobs = {name: ("generate", folder, {"device": "cpu", name: 2}, requests) for name in names}
    expected = engine.generate(requests)
    for name, (results, _) in run_on_ranks(2, jobs, tmp_path).items():
        for result, alone in zip(results, expected, strict=True):
            assert isinstance(result, Result), (name, result)
            assert result.token_ids == alone.token_ids, name
            assert difference(result.latents, alone.latents) <= FINAL_LATENTS, name


def test_a_run_of_seeds_encodes_its_prompt_once(engine, monkeypatch):
    first = engine.generate(request(prompt="a hen"))
    monkeypatch.setattr(core_of(engine).model.networks.text_encoder, "encode", None)
    again, other = (engine.generate(request(prompt="a hen", seed=seed)) for seed in (1, 2))
    assert first.images == again.images != other.images


def test_quantizing_the_denoiser_draws_no_warning_about_the_ar_phase():
    deployment = resolve({"diffusion_quantization_config": "fp8"}, ModelTraits(FAMILY))
    assert (deployment.stages[0].options.quantization, deployment.warnings) == ("fp8", [])


def test_offloading_and_the_residual_cache(folder, engine):
    expected = engine.generate(request(**GREEDY))
    assert generate(folder, GREEDY, enable_layerwise_offload=True).images == expected.images
    config = {"threshold": 10, "max_warmup_steps": 1}
    cached = generate(folder, GREEDY, cache_backend="residual", cache_config=config)
    assert cached.timings["cached_steps"] == 2
    assert 0 < relative_error(cached.latents, expected.latents) < 0.5


def test_a_quantized_copy_gives_the_same_image_as_quantizing_at_load(folder, engine, tmp_path):
    diptych("quantize", folder, "-o", tmp_path / "int8", "--device", "cpu")
    stored, direct = generate(tmp_path / "int8"), generate(folder, quantization="int8")
    assert torch.equal(stored.latents, direct.latents)
    assert 0 < relative_error(stored.latents, engine.generate(request()).latents) < 0.05
    quantized = {name for name, tensor in load_folder(tmp_path / "int8/transformer").items() if tensor.itemsize == 1}
    assert len(quantized) == 2 * 8  # all matrices of the main blocks, and none of text fusion


LORA_KEYS = {
    "diffusers": lambda layer, half: f"transformer.{layer}.lora_{half}.weight",
    "ComfyUI": lambda layer, half: f"diffusion_model.{tiny_krea.publishers_name(layer)}.lora_{half}.weight",
    "ai-toolkit": lambda layer, half: f"base_model.model.{tiny_krea.publishers_name(layer)}.lora_{half}.weight",
    "kohya": lambda layer, half: "lora_unet_{}.lora_{}.weight".format(
        tiny_krea.publishers_name(layer).replace(".", "_"), "down" if half == "A" else "up"
    ),
}


def test_a_lora_on_every_layer_in_each_key_style_equals_merged_weights(folder, engine, reference, tmp_path):
    pairs = loras.for_every_layer(folder, only="transformer.")
    linear_layers = [
        module for module in reference.pipeline.transformer.modules() if isinstance(module, torch.nn.Linear)
    ]
    assert len(pairs) == len(linear_layers)
    expected = generate(loras.merged(folder, pairs, 0.8, tmp_path / "merged"))
    assert relative_error(expected.latents, engine.generate(request()).latents) > 0.05
    within = {name.removeprefix("transformer."): pair for name, pair in pairs.items()}
    for style, key in LORA_KEYS.items():
        (tmp_path / style).mkdir()
        result = engine.generate(request(lora=loras.save(within, tmp_path / style, key), lora_scale=0.8))
        assert difference(result.latents, expected.latents) <= FINAL_LATENTS, style


@pytest.mark.parametrize("suffix", ["diff", "scale.diff"])
def test_a_lora_updates_a_norm_under_the_publishers_name(suffix, folder, engine, tmp_path):
    update = {"transformer.transformer_blocks.0.norm1.weight": torch.linspace(-0.5, 0.5, 128)}
    expected = generate(loras.merged(folder, {}, 1, tmp_path / "merged", update))
    file = loras.save({}, tmp_path, more={f"diffusion_model.blocks.0.prenorm.{suffix}": next(iter(update.values()))})
    assert difference(engine.generate(request(lora=file)).latents, expected.latents) <= FINAL_LATENTS


def test_comfyuis_single_files(folder, engine, reference, tmp_path):
    pipeline = reference.pipeline
    dit = tiny_krea.publishers_state(pipeline.transformer)
    leftovers = {"last.up.weight": torch.ones(4, 4), "last.down.weight": torch.ones(4, 4)}
    encoder = {f"model.{name}": tensor for name, tensor in pipeline.text_encoder.state_dict().items()}
    parts = {"krea2_turbo": dit | leftovers, "qwen3vl_4b": encoder, "qwen_image_vae": wan_state(pipeline.vae)}
    files = [save(tensors, tmp_path / f"{name}.safetensors") for name, tensors in parts.items()]
    configs = shutil.copytree(folder, tmp_path / "configs", ignore=shutil.ignore_patterns("*.safetensors"))
    assert generate(configs, GREEDY, weights=files).images == engine.generate(request(**GREEDY)).images
    with pytest.raises(CheckpointError, match=f"--model {RAW}"):
        open_family(shutil.copy(files[0], tmp_path / "krea2_raw_bf16.safetensors"), Options())
    plain_qwen3 = {name.replace("language_model.", ""): x for name, x in encoder.items() if "visual" not in name}
    with pytest.raises(CheckpointError, match="Krea 2's text encoder is Qwen3-VL-4B"):
        open_family(folder, Options(weights=[save(plain_qwen3, tmp_path / "qwen_3_4b.safetensors")]))


@pytest.mark.parametrize("format", ["int8 convrot", "float8_e4m3fn", "gguf"])
def test_quantized_single_files_equal_what_their_library_decodes(format, folder, reference, tmp_path):
    dit = tiny_krea.publishers_state(reference.pipeline.transformer)
    if format == "gguf":
        flat = dit | {"txtfusion.projector.weight": dit["txtfusion.projector.weight"][0]}
        decoded = write_gguf(file := tmp_path / "dit.gguf", flat, "krea2")
    else:
        stored, decoded = quantize_layers(dit, r"blocks\.", comfy(format))
        file = save(stored, tmp_path / "dit.safetensors")
    expected = generate(folder, weights=[save(decoded, tmp_path / "decoded.safetensors")])
    assert difference(generate(folder, weights=[file], quantization="none").latents, expected.latents) <= FINAL_LATENTS
    assert relative_error(generate(folder, weights=[file]).latents, expected.latents) < 0.1


def test_the_preset_has_the_libraries_tensors_and_the_published_size():
    model = build_on_meta(open_family(TURBO, Options(load_format="dummy"))[1])
    ours = {name: tuple(loader.shape) for name, loader in model.weight_loaders().items()}
    with torch.device("meta"):
        theirs = torch.nn.ModuleDict(bench.networks(model.config))
    shapes = {canonical_name_without_vision(name): tuple(value.shape) for name, value in theirs.named_parameters()}
    del shapes[None]  # the vision tower
    assert ours == shapes
    sizes = {part: sum(math.prod(shape) for name, shape in ours.items() if name.startswith(part)) for part in theirs}
    assert sizes == {"transformer": 12_820_073_036, "text_encoder": 4_022_468_096, "vae": 126_892_531}


def test_bench_times_rewriting_and_diffusers(folder, reference, monkeypatch):
    monkeypatch.setattr(bench, "_REWRITTEN_TOKENS", 4)
    suite = open_suite(str(folder), {"device": "cpu"}, {"side": 32}, 1)
    figures = {figure.name: figure.samples for figure in (*suite.request(), *suite.rewriting(), *suite.baseline())}
    assert {"whole request (float32, 8 steps)", "a token of rewriting"} < set(figures)
    assert len(figures["diffusers, eager: denoising step"]) == 7
