"""Other tools' files give the image of the weights that their own libraries decode from them."""

import json
import logging
import re
import shutil

import huggingface_hub
import pytest
import torch
from PIL import Image

import weight_files
from diptych import CheckpointError, DiptychError, Engine, InputError
from diptych.cli import app
from diptych.engine.api import core_of
from support import relative_error, skip_vae_decoding, small_request
from tiny_pipelines import z_image_controlnet
from weight_files import comfy, comfy_dit, load_folder, quantize_layers, save, write_gguf

HUNYUAN = "tiny-instruct"
DIT_LAYERS = r"(attention|feed_forward)\.|adaLN_modulation\.0"
EXACT = 2e-4  # of the latents' norm, between two float32 runs on weights that differ in their last bit


def run(model, family="z_image", **options):
    with Engine(model, device="cpu", **options) as engine, pytest.MonkeyPatch.context() as monkeypatch:
        if family == HUNYUAN:
            skip_vae_decoding(engine, monkeypatch)
        return engine.generate(small_request(family, **{"bot_task": "image"} if family == HUNYUAN else {}))


def with_weights(source, target, **by_folder):
    """Copy a checkpoint, with other tensors in some of its folders, or with none."""
    shutil.copytree(source, target)
    for folder, tensors in by_folder.items():
        folder = target / folder.replace("root", "")
        for path in folder.glob("*.safetensors*"):
            path.unlink()
        if tensors:
            stem = "diffusion_pytorch_model" if folder.name in ("transformer", "vae") else "model"
            save(tensors, folder / f"{stem}.safetensors")
    return target


def declare(folder, **quantization_config):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization_config}))


def published_dit(tensors):
    """diffusers' own conversion, which so checks the names that `comfy_dit` made up."""
    from diffusers.loaders.single_file_utils import convert_z_image_transformer_checkpoint_to_diffusers

    return convert_z_image_transformer_checkpoint_to_diffusers(dict(tensors))


def comfy_vae(published):
    tensors = {}
    for name, tensor in published.items():
        tensor = tensor[..., None, None] if ".attentions." in name and tensor.ndim == 2 else tensor
        name = re.sub(r"up_blocks\.(\d)", lambda found: f"up.{3 - int(found[1])}", name.replace("down_blocks", "down"))
        for theirs, ours in {
            "mid.block_1": "mid_block.resnets.0", "mid.block_2": "mid_block.resnets.1", ".block.": ".resnets.",
            "mid.attn_1": "mid_block.attentions.0", "sample": "samplers.0", ".norm.": ".group_norm.",
            "proj_out": "to_out.0", "_1.": "_1.to_", "nin_shortcut": "conv_shortcut", "norm_out": "conv_norm_out",
        }.items():  # fmt: skip
            name = name.replace(ours, theirs)
        tensors[name] = tensor
    return tensors


def prefixed(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


@pytest.fixture(scope="module")
def z_image(models):
    return models("z_image")


@pytest.fixture(scope="module")
def dit(z_image):
    return comfy_dit(load_folder(z_image / "transformer"))


def test_an_all_in_one_file_needs_only_the_models_configs(z_image, dit, pipelines, tmp_path, caplog):
    from diffusers.loaders.single_file_utils import convert_ldm_vae_checkpoint

    vae = comfy_vae(published := load_folder(z_image / "vae"))
    assert convert_ldm_vae_checkpoint(vae, pipelines("z_image")[1].vae.config).keys() == published.keys()
    tensors = prefixed("model.diffusion_model.", dit | {"norm_final.weight": torch.ones(96)}) | prefixed("vae.", vae)
    tensors |= prefixed("text_encoders.qwen3_4b.transformer.model.", load_folder(z_image / "text_encoder"))
    tensors["text_encoders.spiece_model"] = torch.zeros(3, dtype=torch.uint8)
    tensors["model_sampling.sigmas"] = torch.linspace(0, 1, 1000)
    bare = with_weights(z_image, tmp_path / "bare", transformer=None, text_encoder=None, vae=None)
    broken = {name: tensor * 0 if name.startswith("vae.") else tensor for name, tensor in tensors.items()}
    expected = run(z_image)
    for files in (
        [save(tensors, tmp_path / "all.safetensors")],
        [save(vae, tmp_path / "ae.safetensors"), save(broken, tmp_path / "other.safetensors")],
    ):
        result = run(bare, weights=files)
        assert result.images[0].tobytes() == expected.images[0].tobytes()
        assert result.settings["weights"] == list(map(str, files))
    assert "skipped: model.diffusion_model.norm_final.weight, model_sampling.sigmas" in caplog.text


@pytest.mark.parametrize(
    ("format", "became", "quantization", "drift"),
    [
        ("float8_e4m3fn", "scaled FP8 used as stored, as FP8", "fp8", 0.1),
        ("int8 convrot", "INT8 ConvRot used as stored, as INT8", "int8", 0.03),
        ("asym_w4a8_int8", "W4A8 used as stored, as W4A8", "w4a8", 0.03),
        ("nvfp4", "NVFP4 decoded to float32", "none", EXACT),
    ],
)
def test_a_quantized_transformer(format, became, quantization, drift, z_image, dit, tmp_path, caplog):
    """`drift` is what rounding the activations may add."""
    stored, decoded = quantize_layers(dit, DIT_LAYERS, comfy(format))
    expected = run(with_weights(z_image, tmp_path / "decoded", transformer=published_dit(decoded)))
    file = save(stored, tmp_path / "dit.safetensors")
    with caplog.at_level(logging.INFO, "diptych"):
        result = run(z_image, weights=file)
    assert became in caplog.text
    assert result.settings["quantization"] == quantization
    assert relative_error(result.latents, expected.latents) < drift
    assert relative_error(run(z_image, weights=file, quantization="none").latents, expected.latents) < EXACT


def test_a_second_rounding_or_an_overruled_option_is_warned_of(z_image, dit, tmp_path, caplog):
    for format, quantization, warning in [
        ("nvfp4", "w4a8", "NVFP4 rounded again to W4A8"),
        ("int8 convrot", "w4a8", "INT8 ConvRot rounded again to W4A8"),
        ("int8 convrot", "fp8", "quantization='fp8' has no effect on the layers that stay in INT8"),
    ]:
        caplog.clear()
        file = save(quantize_layers(dit, DIT_LAYERS, comfy(format))[0], tmp_path / "dit.safetensors")
        Engine(z_image, device="cpu", weights=[file], quantization=quantization).close()
        assert any(warning in record.message for record in caplog.records if record.levelno == logging.WARNING)


def test_gguf_files(z_image, dit, tmp_path, caplog):
    names = {"embed_tokens": "token_embd", "layers.": "blk.", "self_attn.o_proj": "attn_output", "self_attn.": "attn_"}
    names |= {"_proj": "", "mlp.": "ffn_", "input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}

    def gguf_name(name):
        for ours, theirs in names.items():
            name = name.replace(ours, theirs)
        return "output_norm.weight" if name == "norm.weight" else name

    qwen, files = load_folder(z_image / "text_encoder"), [tmp_path / "dit.gguf", tmp_path / "qwen.gguf"]
    flat = {name: tensor[0] if name.endswith("pad_token") else tensor for name, tensor in dit.items()}
    decoded = {name: x.view(dit[name].shape) for name, x in write_gguf(files[0], flat, kind="Q5_1").items()}
    text = write_gguf(files[1], {gguf_name(n): x for n, x in qwen.items()}, "qwen3", **{"qwen3.rope.freq_base": 50.0})
    text = {name: text[gguf_name(name)] for name in qwen}
    reference = with_weights(z_image, tmp_path / "decoded", transformer=published_dit(decoded), text_encoder=text)
    expected = run(reference, hf_overrides={"text_encoder": {"rope_parameters": {"rope_theta": 50}}})
    assert relative_error(run(z_image, weights=files).latents, expected.latents) < EXACT
    assert "has the RoPE base 50" in caplog.text


def test_a_text_encoder_may_mix_formats_within_a_fused_layer(z_image, tmp_path):
    stored, decoded = quantize_layers(load_folder(z_image / "text_encoder"), "q_proj", comfy("nvfp4"))
    more, also_decoded = quantize_layers(decoded, "[kv]_proj", comfy("float8_e4m3fn"))
    stored |= {name: tensor for name, tensor in more.items() if "q_proj" not in name}
    expected = run(with_weights(z_image, tmp_path / "decoded", text_encoder=also_decoded))
    result = run(z_image, weights=save(prefixed("model.", stored), tmp_path / "qwen.safetensors"))
    assert relative_error(result.latents, expected.latents) < EXACT


def stack_experts(tensors):
    stacks = {}
    for name in sorted(tensors):
        if found := re.fullmatch(r"(.+)\.experts\.\d\.(\w+)\.(.+)", name):
            layer = found[2].replace("_and", "")
            stacks.setdefault(f"{found[1]}.experts_{layer}.{found[3]}", []).append(tensors.pop(name))
    for name, parts in stacks.items():
        stack = parts[0] if name.endswith("comfy_quant") else torch.stack(parts)
        tensors[name] = stack.view(torch.uint8) if name.endswith("s_rel") else stack
    return tensors


@pytest.mark.parametrize("format", [None, "int8 convrot", "asym_w4a8_int8"])
def test_hunyuan_images_stacked_files(format, models, tmp_path):
    def with_its_own_codebook(weight):
        levels = torch.linspace(-1, 1, 16) * (1 + weight.float().std()).clamp(max=1.2)
        return comfy(format, codebook_tensor=levels.sign() * levels.abs() ** 1.3)(weight)

    stored = decoded = load_folder(models(HUNYUAN))
    if format:
        write = with_its_own_codebook if "w4a8" in format else comfy(format)
        stored, decoded = quantize_layers(stored, r"^model\.layers.*proj", write)
    expected = run(with_weights(models(HUNYUAN), tmp_path / "decoded", root=decoded), HUNYUAN)
    parts = {"vae": r"vae\.", "siglip": "vision_", "head": r"lm_head|model\.ln_f"}
    parts["main"] = r"(?!vae\.|vision_model|lm_head|model\.ln_f)"
    files = []
    for part, pattern in parts.items():
        own = {name.removeprefix("vae."): x for name, x in stored.items() if re.match(pattern, name)}
        files.append(save(stack_experts(own), tmp_path / f"{part}.safetensors"))
    bare = with_weights(models(HUNYUAN), tmp_path / "bare", root=None)
    exact = run(bare, HUNYUAN, weights=files, quantization="none")
    assert relative_error(exact.latents, expected.latents) < (EXACT if format else 1e-9)
    with Engine(bare, device="cpu", weights=files) as engine:  # as stored, the experts hold the very same numbers
        down = core_of(engine).model.ar_model.layers[1].mlp.down.matrix
        assert down.format == {None: "unquantized", "int8 convrot": "int8"}.get(format, "w4a8")
        for expert in range(8):
            theirs = decoded[f"model.layers.1.mlp.experts.{expert}.down_proj.weight"]
            assert relative_error(down.select(expert).dequantize(), theirs) < 1e-6
        assert engine.generate(small_request(HUNYUAN, bot_task="image")).latents.isfinite().all()
    with pytest.raises(CheckpointError, match="name files for these parts: head, vision tower"):
        Engine(bare, device="cpu", weights=[files[0], files[3]])


@pytest.mark.parametrize(
    ("family", "folder", "pattern", "write", "config"),
    [
        (HUNYUAN, "root", r"^model\.layers|vision_model.*mlp", weight_files.bitsandbytes_4bit(), "bitsandbytes"),
        (HUNYUAN, "root", r"\.experts\.", weight_files.bitsandbytes_int8, "bitsandbytes"),
        (HUNYUAN, "root", r"\.experts\.", weight_files.modelopt_nvfp4, "modelopt_mixed"),
        ("glm_image", "transformer", r"blocks.*(attn1|ff)", weight_files.auto_round, "auto-round"),
    ],
    ids=["NF4", "LLM.int8", "ModelOpt", "AutoRound"],
)
def test_quantized_folders(family, folder, pattern, write, config, models, tmp_path):
    stored, decoded = quantize_layers(load_folder(models(family) / folder.replace("root", "")), pattern, write)
    ours = with_weights(models(family), tmp_path / "stored", **{folder: stored})
    declare(ours / folder.replace("root", ""), quant_method=config)
    expected = run(with_weights(models(family), tmp_path / "decoded", **{folder: decoded}), family)
    assert relative_error(run(ours, family).latents, expected.latents) < EXACT


def test_files_on_the_hub_are_fetched_and_the_parts_that_they_replace_are_not(z_image, dit, tmp_path, monkeypatch):
    (tmp_path / "split").mkdir()
    save(dit, tmp_path / "split/dit.safetensors")
    fetched = []

    def snapshot_download(name, revision, allow_patterns, local_files_only):
        if name == "a/b":
            fetched.append((name, *allow_patterns, revision))
            return tmp_path
        fetched.extend(allow_patterns)
        return z_image

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    for name, revision in {
        "a/b/split/dit.safetensors": "main",
        "hf://a/b@v2/split/dit.safetensors": "v2",
        "https://huggingface.co/a/b/resolve/main/split/dit.safetensors?download=true": "main",
    }.items():
        fetched.clear()
        Engine("someone/z-image", device="cpu", weights=[name]).close()
        assert ("a/b", "split/dit.safetensors", revision) in fetched
        assert {item.partition("/")[0] for item in fetched if "/" in item} == {"text_encoder", "vae"}


def test_a_file_in_the_wrong_place_is_told_the_right_one(z_image, dit, models, tmp_path):
    file = save(dit, tmp_path / "z_image_turbo.safetensors")
    lumina = save({name: x for name, x in dit.items() if "pad_token" not in name}, tmp_path / "lumina.safetensors")
    deeper = save(dit | {"layers.7.ffn_norm1.weight": torch.ones(96)}, tmp_path / "deeper.safetensors")
    for model, weights, message in [
        (file, [], f"--model Tongyi-MAI/Z-Image-Turbo --weights {file}"),
        (None, [file], "for another model than builtin; use --model Tongyi-MAI/Z-Image-Turbo"),
        (models(HUNYUAN), [file], "for another model .* use --model Tongyi-MAI/Z-Image-Turbo"),
        (z_image, [lumina], "is for another model: its tensors"),
        (z_image, [deeper], "deeper.safetensors do not match the model's config: 1 unexpected"),
        (z_image, [file, deeper], "both hold the transformer"),
        (z_image, [save({"a.lora_A.weight": torch.ones(1)}, tmp_path / "a.safetensors")], "is a LoRA"),
        (models(HUNYUAN), [save(load_folder(models("tiny-distil")), tmp_path / "d.safetensors")], "Instruct-Distil"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            Engine(model, device="cpu", weights=weights)
    with pytest.raises(InputError, match="load_format='dummy' reads none"):
        Engine(z_image, device="cpu", weights=[file], load_format="dummy")


def test_a_file_that_is_no_whole_part_is_told_what_it_is(z_image, dit, tmp_path):
    def only(keep):
        return {name: tensor for name, tensor in dit.items() if keep(name)}

    qwen = load_folder(z_image / "text_encoder")
    z_image_controlnet(tmp_path)
    write_gguf(tmp_path / "vl.gguf", {"blk.0.attn_q_norm.weight": torch.ones(16)}, "qwen3vl")
    files = {
        "diffusion_pytorch_model.safetensors": (None, "is a ControlNet; pass it as controlnet"),
        "vl.gguf": (None, "Qwen3-VL, but Z-Image's text encoder is Qwen3-4B"),
        "vl.safetensors": (prefixed("model.language_model.", qwen), "text encoder is Qwen3-4B"),
        "seeing.safetensors": (prefixed("model.", qwen | {"visual.norm.weight": torch.ones(1)}), "is Qwen3-4B"),
        "first.safetensors": (only(lambda name: "layers.1" not in name), "To use shards"),
        "second.safetensors": (only(lambda name: "layers.1" in name), "is one shard"),
        "dit-00003-of-00003.safetensors": (only(lambda name: "embedder" in name), "is one shard"),
        "lokr.safetensors": ({"layers.0.attention.to_q.lokr_w1": torch.ones(2, 2)}, "pass it as lora"),
    }
    for name, (tensors, message) in files.items():
        with pytest.raises(CheckpointError, match=message):
            Engine(z_image, device="cpu", weights=save(tensors, tmp_path / name) if tensors else tmp_path / name)


@pytest.mark.parametrize("option", ["weights", "controlnet", "lora"])
def test_a_missing_file_below_a_local_folder_is_not_sought_on_the_hub(option, z_image, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "loras").mkdir()
    named = {option: "loras/ink/v1.safetensors"}
    options, fields = ({}, named) if option == "lora" else (named, {})
    with pytest.raises(DiptychError, match="no such file"), Engine(z_image, device="cpu", **options) as engine:
        engine.generate(small_request("z_image", **fields))


def test_the_flag_may_be_repeated_and_the_png_repeats_the_image(z_image, dit, tmp_path):
    stored = quantize_layers(dit, r"^layers.*feed_forward", comfy("int8 convrot"))[0]
    files = save(stored, tmp_path / "my dit, v2.safetensors"), tmp_path / "ae.safetensors"
    save(comfy_vae(load_folder(z_image / "vae")), files[1])
    flags = ["a fox", "-m", z_image, "--weights", files[0], "--weights", files[1], "--height", 32, "--width", 32]
    first, again = tmp_path / "first.png", tmp_path / "again.png"
    for arguments in ([*flags, "--device", "cpu", "-o", first], ["--repaint", first, "-o", again]):
        app(["generate", *map(str, arguments)], standalone_mode=False)
    with Image.open(first) as expected, Image.open(again) as image:
        assert json.loads(image.info["diptych"])["settings"]["weights"] == [file.name for file in files]
        assert image.tobytes() == expected.tobytes()
