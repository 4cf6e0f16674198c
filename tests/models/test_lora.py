"""LoRAs against checkpoints with the same weights merged in, and the key styles of LoRA files."""

import json
import shutil
import weakref
from unittest import mock

import pytest
import torch

import loras
from diptych import Engine, InputError
from diptych.layers.build_config import BuildConfig
from diptych.layers.lora import NO_LORA, LoRA
from diptych.layers.weight_loader import find_weight_loaders
from diptych.loader import lora_file
from diptych.runtime import cuda_graph
from diptych.runtime.lora import LoadedLoRA
from support import (
    FAMILIES,
    FINAL_LATENTS,
    LEVELS,
    difference,
    levels,
    relative_error,
    skip_vae_decoding,
    small_request,
)
from tiny_pipelines import random_image, z_image_controlnet


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.usefixtures("short_previews")
def test_a_lora_equals_merged_weights_and_affects_no_other_request(family, models, tmp_path, monkeypatch):
    pairs, request = loras.for_every_layer(models(family)), small_request(family)
    with Engine(loras.merged(models(family), pairs, 0.5, tmp_path / "merged"), device="cpu") as engine:
        skip_vae_decoding(engine, monkeypatch)
        expected = engine.generate(request)
    with_lora = request.model_copy(update={"lora": loras.save(pairs, tmp_path), "lora_scale": 0.5})
    with Engine(models(family), device="cpu") as engine:
        skip_vae_decoding(engine, monkeypatch)
        plain = engine.generate(request)  # this also puts its prefix into the cache
        result, concurrent = engine.generate([with_lora, request])
        after = engine.generate(request)
    assert result.token_ids == expected.token_ids
    assert difference(result.latents, expected.latents) <= FINAL_LATENTS
    assert difference(result.latents, plain.latents) > 20 * FINAL_LATENTS
    assert all(difference(other.latents, plain.latents) <= FINAL_LATENTS for other in (concurrent, after))
    assert (result.settings["lora_scale"], "lora" in after.settings) == (0.5, False)


@pytest.mark.parametrize("family", [*FAMILIES, "tiny-distil"])
def test_every_target_is_applied_in_every_pass(family, models, tmp_path, monkeypatch):
    """The request runs all networks: the encoders, the AR phase, the ControlNet, the denoiser and the VAE."""
    model, fields = shutil.copytree(models(family), tmp_path / "model"), {"images": [random_image(96, 64)]}
    if family == "z_image":
        z_image_controlnet(model / "controlnet")
        fields["control_image"] = random_image(96, 64)

    def options(folder):
        return {"controlnet": folder / "controlnet"} if family == "z_image" else {}

    pairs, vectors = loras.for_every_layer(model, **options(model)), loras.for_every_vector(model, **options(model))
    diffs = {name.replace(".weight", ".diff").replace(".bias", ".diff_b"): value for name, value in vectors.items()}
    merged = loras.merged(model, pairs, 1, tmp_path / "merged", vectors)
    with Engine(merged, device="cpu", **options(merged)) as engine:
        expected = engine.generate(small_request(family, **fields))

    asked, of = [], LoRA.of
    with Engine(model, device="cpu", **options(model)) as engine:
        monkeypatch.setattr(LoRA, "of", lambda lora, module: asked.append((lora, module)) or of(lora, module))
        result = engine.generate(small_request(family, lora=loras.save(pairs, tmp_path, more=diffs), **fields))
    (lora,) = {lora for lora, _ in asked}  # no layer was given another, such as NO_LORA
    assert lora.weights
    assert lora.weights.keys() <= {module for _, module in asked}
    assert result.token_ids == expected.token_ids
    assert difference(result.latents, expected.latents) <= FINAL_LATENTS
    assert levels(result.images[0], expected.images[0]) <= LEVELS


def test_a_layer_that_cannot_be_given_a_lora_is_no_target():
    assert [loader.shard_lora for loader in find_weight_loaders(torch.nn.Linear(2, 2)).values()] == [None, None]


def test_each_lora_has_its_own_cuda_graphs_which_are_freed_with_it(monkeypatch):
    graphs = []

    class Graph:
        replay = pool = mock.Mock()

    def capture(run, stream, pool):
        graphs.append(weakref.ref(graph := Graph()))
        return graph, run()

    monkeypatch.setattr(cuda_graph, "capture", capture)
    monkeypatch.setattr(torch.cuda, "Stream", object)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    runner = cuda_graph.CudaGraphRunner(BuildConfig(cuda_graphs=True))

    def run(lora):
        return runner(lambda x, lora: x + len(lora.weights), torch.zeros(1), lora=lora, tokens=1).item()

    adapter = LoRA({runner: {}})
    assert [run(lora) for lora in (adapter, NO_LORA, adapter, NO_LORA)] == [1, 0, 1, 0]
    assert run(LoRA({runner: {}}, capturable=False)) == 1
    assert [graph() is not None for graph in graphs] == [True, True]
    del adapter
    assert [graph() is not None for graph in graphs] == [False, True]


@pytest.mark.parametrize("method", ["fp8", "int8", "w4a8"])
def test_on_quantized_weights_a_lora_is_as_near_to_float32_as_merged_weights_are(method, models, tmp_path):
    pairs, request = loras.for_every_layer(model := models("z_image")), small_request("z_image")

    def latents(folder, **options):
        with Engine(folder, device="cpu", quantization=options.pop("quantization", None)) as engine:
            return engine.generate(request.model_copy(update=options)).latents

    exact = latents(merged := loras.merged(model, pairs, 1, tmp_path / "merged"))
    unmerged = latents(model, quantization=method, lora=loras.save(pairs, tmp_path))
    assert relative_error(unmerged, exact) < 1.2 * relative_error(latents(merged, quantization=method), exact)


@pytest.fixture(scope="module")
def z_image(models):
    """A function that returns Z-Image's latents with the LoRA at a path."""
    with Engine(models("z_image"), device="cpu") as engine, pytest.MonkeyPatch.context() as monkeypatch:
        skip_vae_decoding(engine, monkeypatch)
        yield lambda path, **more: engine.generate(small_request("z_image", lora=path, **more)).latents


@pytest.fixture(scope="module")
def pairs(models):
    """A and B for each layer of the DiT, named without its prefix. Q, K and V share A, so that they can be fused."""
    found = loras.for_every_layer(models("z_image"), "transformer.")
    found = {
        name: (found[name.replace(".to_k", ".to_q").replace(".to_v", ".to_q")][0], up)
        for name, (_, up) in found.items()
    }
    return {name.removeprefix("transformer."): pair for name, pair in found.items()}


def fused(pairs):
    """Return the same LoRA under the names of checkpoints that have a fused QKV projection."""
    found = {}
    for name, (down, up) in pairs.items():
        if name.endswith("to_q"):
            found[name.replace("to_q", "qkv")] = down, torch.cat([pairs[name[:-1] + letter][1] for letter in "qkv"])
        elif not name.endswith(("to_k", "to_v")):
            found[name.replace("to_out.0", "out").replace("all_", "").replace(".2-1", "")] = down, up
    return found


HALVES = {"A": "down", "B": "up"}
STYLES = {
    "ai-toolkit": "diffusion_model.{}.lora_{}.weight".format,
    "diffusers": lambda name, half: f"transformer.{name}.lora_{HALVES[half]}.weight",
    "raw PEFT": "{}.lora_{}.default.weight".format,
    "kohya": lambda name, half: f"lora_unet_{name.replace('.', '_')}.lora_{HALVES[half]}.weight",
}


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("form", ["split", "fused", "both"])
def test_key_styles(style, form, z_image, pairs, tmp_path):
    expected = z_image(loras.save(pairs, tmp_path), lora_scale=1.5)
    stale = {name: (down, up + 1) for name, (down, up) in fused(pairs).items() if name.endswith((".qkv", ".out"))}
    own = {"split": pairs, "fused": fused(pairs), "both": stale | pairs}[form]
    alphas = {STYLES[style](name, "A").rpartition(".lora_")[0] + ".alpha": torch.tensor(3) for name in own}
    assert difference(z_image(loras.save(own, tmp_path, STYLES[style], alphas)), expected) < 1e-5


def test_alpha_from_metadata_and_from_pefts_config(z_image, pairs, tmp_path):
    expected = z_image(loras.save(pairs, tmp_path), lora_scale=2)
    metadata = {"lora_adapter_metadata": json.dumps({"transformer.r": 2, "transformer.lora_alpha": 4})}
    assert difference(z_image(loras.save(pairs, tmp_path, STYLES["diffusers"], None, metadata)), expected) < 1e-5
    loras.save(pairs, tmp_path)
    patterns = {r"[\w-]+": 4}, {f"^{name}": 4 for name in pairs}
    for config in (
        {"lora_alpha": 8**0.5, "use_rslora": True},
        *({"lora_alpha": 1, "alpha_pattern": p} for p in patterns),
    ):
        (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 2} | config))
        assert difference(z_image(tmp_path), expected) < 1e-5
    renamed = (tmp_path / "adapter_model.safetensors").rename(tmp_path / "style.safetensors")
    assert difference(z_image(renamed), expected) < 1e-5


def test_a_lora_is_read_again_only_after_it_has_changed(z_image, pairs, tmp_path, monkeypatch):
    reads, updates, path = [], lora_file.LoRAFile.updates, loras.save(pairs, tmp_path, metadata={"new": "content"})
    monkeypatch.setattr(lora_file.LoRAFile, "updates", lambda *arguments: reads.append(1) or updates(*arguments))
    once, twice = z_image(path), z_image(path, lora_scale=2)
    assert (torch.equal(z_image(path), once), torch.equal(z_image(path, lora_scale=2), twice)) == (True, True)
    assert len(reads) == 2
    (tmp_path / "adapter_config.json").write_text('{"r": 2, "lora_alpha": 4}')
    assert torch.equal(z_image(path), twice)
    loras.save({name: (down / 2, up) for name, (down, up) in pairs.items()}, tmp_path)
    assert torch.equal(z_image(path), once)


def test_a_lora_stays_on_the_device_until_other_work_runs(z_image, pairs, tmp_path, monkeypatch):
    uploads, upload = [], LoadedLoRA._upload
    monkeypatch.setattr(LoadedLoRA, "_upload", lambda *arguments: uploads.append(None) or upload(*arguments))
    copies, on_device = weakref.WeakSet(), LoadedLoRA.on_device
    monkeypatch.setattr(LoadedLoRA, "on_device", lambda *arguments: copies.add(copy := on_device(*arguments)) or copy)
    path, counts = loras.save(pairs, tmp_path), []
    for lora in (path, path, None, path):
        z_image(lora, lora_scale=lora and 0.37)
        counts.append((len(uploads), len(copies)))
    assert counts == [(1, 1), (1, 1), (1, 0), (2, 1)]


def test_tensors_that_no_network_reads_are_skipped_and_named(models, z_image, pairs, tmp_path):
    expected = z_image(loras.save(pairs, tmp_path))
    extracted = loras.save(pairs, tmp_path, more={"diffusion_model.norm_final.diff": torch.ones(96)})
    with Engine(models("z_image"), device="cpu") as engine:
        result = engine.generate(small_request("z_image", lora=extracted))
    assert torch.equal(result.latents, expected)
    assert "skipped: diffusion_model.norm_final.diff." in result.warnings[-1]


def test_a_config_that_may_belong_to_another_lora_is_an_error_if_it_matters(models, pairs, tmp_path):
    second = shutil.copy(loras.save(pairs, tmp_path), tmp_path / "second.safetensors")
    (tmp_path / "adapter_config.json").write_text("{}")
    with Engine(models("z_image"), device="cpu") as engine:
        assert "is not used" in engine.generate(small_request("z_image", lora=second)).warnings[-1]
        (tmp_path / "adapter_config.json").write_text('{"r": 2, "lora_alpha": 4}')
        with pytest.raises(InputError, match="holds several LoRAs and one such file"):
            engine.generate(small_request("z_image", lora=second))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"lora_alpha": "16"}, "take numbers"),
        ({"init_lora_weights": "pissa_niter_4"}, "changes the base weights"),
        ({"transformer.init_lora_weights": "OLoRA"}, "changes the base weights"),
        ({"lora_bias": True}, "made with lora_bias"),
    ],
)
def test_refused_settings(config, message, z_image, pairs, tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 2} | config))
    with pytest.raises(InputError, match=message):
        z_image(loras.save(pairs, tmp_path))


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"layers.9.attention.to_q.lora_A.weight": torch.ones(2, 96)}, r"1 of the \d+ keys .* match no .*layers\.9"),
        ({"layers.0.attention.to_q.lora_A.weight": torch.ones(2, 96)}, r"has down \[2, 96\], which make no update"),
        (
            {"base_model.model.layers.0.attention.to_q.lora_A.weight": torch.ones(2, 95)},
            r"down \[2, 95\].* tensor of \[96, 96\]",
        ),
        ({"layers.0.attention.to_q.oft_blocks": torch.ones(4, 24, 24)}, "is an OFT or BOFT adapter.* Merge it"),
        ({"layers.0.attention.to_q.dora_scale": torch.ones(96)}, r"magnitude \[96\], which make no"),
        ({"layers.0.attention.to_q.lokr_w1": torch.ones(2)}, r"lokr_w1 \[2\], which make no"),
        ({"base_model.model.layers.0.attention.to_q.lora_A.weight": torch.ones(2, 96) / 0}, "not finite; its training"),
        ({"base_model.model.layers.0.attention.to_q.lora_A.weight": torch.ones(2, 96).char()}, "quantized as"),
    ],
)
def test_refusals(more, message, z_image, pairs, tmp_path):
    with pytest.raises(InputError, match=message):
        z_image(loras.save(pairs, tmp_path, more=more))
