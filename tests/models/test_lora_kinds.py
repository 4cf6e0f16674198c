"""Adapters other than a plain LoRA, and several at once, against checkpoints with their updates merged in."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import loras
from diptych import Engine, InputError
from diptych.loader import lora_sources, lora_updates
from support import FINAL_LATENTS, difference, skip_vae_decoding, small_request

LAYERS = ("layers.0.attention.to_k", "layers.1.feed_forward.w2", "layers.0.adaLN_modulation.0")


def draw(*shape):
    return 0.2 * torch.randn(*shape)


# Each returns a layer's tensors by their suffixes, and the adapted weight.
def lokr(weight):
    rows, columns = weight.shape
    w1, a, b = draw(4, 4), draw(rows // 4, 2), draw(2, columns // 4)
    tensors = {"lokr_w1": w1, "lokr_w2_a": a, "lokr_w2_b": b, "alpha": torch.tensor(6.0)}
    return tensors, weight + 3 * torch.einsum("ij,kl->ikjl", w1, a @ b).reshape(weight.shape)


def whole_lokr(weight):
    w1, w2 = draw(2, 2), draw(weight.shape[0] // 2, weight.shape[1] // 2)
    tensors = {"lokr_w1": w1, "lokr_w2": w2, "alpha": torch.tensor(1e10).half()}  # ai-toolkit's, which overflows
    return tensors, weight + torch.einsum("ij,kl->ikjl", w1, w2).reshape(weight.shape)


def loha(weight):
    a1, b1, a2, b2 = (draw(*shape) for shape in [(len(weight), 4), (4, weight.shape[1])] * 2)
    tensors = {"hada_w1_a": a1, "hada_w1_b": b1, "hada_w2_a": a2, "hada_w2_b": b2, "alpha": torch.tensor(8.0)}
    return tensors, weight + 2 * (a1 @ b1) * (a2 @ b2)


def dora(weight):
    up, down, magnitude = draw(len(weight), 2), draw(2, weight.shape[1]), 1 + draw(len(weight), 1)
    tensors = {"lora_up.weight": up, "lora_down.weight": down, "dora_scale": magnitude}
    return tensors, magnitude * torch.nn.functional.normalize(weight + up @ down, dim=1)


def diff(weight):
    update = draw(*weight.shape) / 4
    return {"diff": update}, weight + update


@pytest.fixture(scope="module")
def z_image(models):
    with Engine(models("z_image"), device="cpu") as engine, pytest.MonkeyPatch.context() as monkeypatch:
        skip_vae_decoding(engine, monkeypatch)
        yield lambda **fields: engine.generate(small_request("z_image", **fields))


@pytest.fixture(scope="module")
def base(models):
    return load_file(models("z_image") / "transformer" / "diffusion_pytorch_model.safetensors")


@pytest.fixture
def with_weights(models, base, tmp_path, monkeypatch):
    """A function that returns the latents of a DiT in which some tensors are replaced."""

    def latents(replaced):
        save_file(base | replaced, path := tmp_path / "merged.safetensors")
        with Engine(models("z_image"), device="cpu", weights=[path]) as engine:
            skip_vae_decoding(engine, monkeypatch)
            return engine.generate(small_request("z_image")).latents

    return latents


def write(kind, base, path, key="diffusion_model.{}".format):
    """Save an adapter of `LAYERS`, and return its update to each weight."""
    made = {layer: kind(base[f"{layer}.weight"]) for layer in LAYERS}
    save_file({f"{key(layer)}.{role}": value for layer in made for role, value in made[layer][0].items()}, path)
    return {f"{layer}.weight": adapted - base[f"{layer}.weight"] for layer, (_, adapted) in made.items()}


@pytest.mark.parametrize(
    ("kind", "key"),
    [
        (lokr, lambda layer: f"lycoris_{layer.replace('.', '_')}"),
        (whole_lokr, "diffusion_model.{}".format),
        (loha, lambda layer: f"lora_unet__{layer.replace('.', '_')}"),
        (dora, "transformer.{}".format),
        (diff, "diffusion_model.{}".format),
    ],
    ids=lambda function: function.__name__,
)
def test_each_kind_equals_merged_weights(kind, key, base, z_image, with_weights, tmp_path):
    torch.manual_seed(0)
    updates = write(kind, base, path := tmp_path / "adapter.safetensors", key)
    expected = with_weights({name: base[name] + 0.7 * update for name, update in updates.items()})
    assert difference(z_image(lora=path, lora_scale=0.7).latents, expected) <= FINAL_LATENTS
    assert difference(z_image().latents, expected) > 20 * FINAL_LATENTS


def test_diffs_of_biases_and_norms_equal_merged_weights(base, z_image, with_weights, tmp_path):
    torch.manual_seed(0)
    names = {
        "layers.0.adaLN_modulation.0.diff_b": "layers.0.adaLN_modulation.0.bias",
        "final_layer.linear.diff_b": "all_final_layer.2-1.linear.bias",
        "layers.1.ffn_norm1.diff": "layers.1.ffn_norm1.weight",
        "layers.0.attention.q_norm.diff": "layers.0.attention.norm_q.weight",
        "cap_embedder.0.diff": "cap_embedder.0.weight",
    }
    updates = {name: draw(*base[name].shape) for name in names.values()}
    save_file({f"diffusion_model.{key}": updates[name] for key, name in names.items()}, tmp_path / "a.safetensors")
    expected = with_weights({name: base[name] + update for name, update in updates.items()})
    assert difference(z_image(lora=tmp_path / "a.safetensors").latents, expected) <= FINAL_LATENTS


def test_several_adapters_add_up(base, models, z_image, with_weights, tmp_path):
    torch.manual_seed(0)
    pairs = loras.for_every_layer(models("z_image"), "transformer.layers")
    low_rank = {f"{name.removeprefix('transformer.')}.weight": up @ down for name, (down, up) in pairs.items()}
    paths = [loras.save(pairs, tmp_path), tmp_path / "lokr.safetensors", tmp_path / "adapter_model.safetensors"]
    updates = write(lokr, base, paths[1])
    expected = with_weights({name: base[name] + 1.5 * low_rank[name] - 0.5 * updates.get(name, 0) for name in low_rank})
    result = z_image(lora=paths, lora_scale=[1, -0.5, 0.5])
    assert difference(result.latents, expected) <= FINAL_LATENTS
    assert (result.settings["lora"], result.settings["lora_scale"]) == ([*map(str, paths)], [1, -0.5, 0.5])
    with pytest.raises(InputError, match="2 values for 3 LoRAs"):
        z_image(lora=paths, lora_scale=[1, 2])


@pytest.mark.parametrize(
    "key",
    [
        lambda name, half: f"lora_te1_{name.replace('.', '_')}.lora_{half}.weight",
        "text_encoders.qwen3_4b.transformer.model.{}.lora_{}.weight".format,
    ],
    ids=["kohya", "ComfyUI"],
)
def test_prefixes_of_the_text_encoder(key, models, z_image, tmp_path):
    pairs = loras.for_every_layer(models("z_image"), "text_encoder.")
    expected = z_image(lora=loras.save(pairs, tmp_path)).latents
    renamed = {name.removeprefix("text_encoder."): pair for name, pair in pairs.items()}
    assert torch.equal(z_image(lora=loras.save(renamed, tmp_path, key)).latents, expected)
    assert not torch.equal(z_image().latents, expected)


def test_an_adapter_may_be_named_on_the_hub(models, z_image, tmp_path, monkeypatch):
    path, patterns = loras.save(loras.for_every_layer(models("z_image")), tmp_path), []
    monkeypatch.setattr(lora_sources, "download_snapshot", lambda name, only, _: patterns.append(only) or tmp_path)
    monkeypatch.setattr(lora_sources, "download_file", lambda name, file, _: tmp_path / file)
    for name in ("someone/style", f"someone/style/{path.name}"):
        result = z_image(lora=name)
        assert (torch.equal(result.latents, z_image(lora=path).latents), result.settings["lora"]) == (True, name)
    assert ["*.safetensors"] not in patterns


@pytest.mark.parametrize(
    ("up", "down", "expected"),
    [([8, 2], [2, 6], [8, 6]), ([8, 2], [3, 6], None), ([8, 0], [0, 6], None), ([8, 2, 1, 1], [2, 6, 1, 1], None)],
)
def test_a_plain_loras_shape_needs_no_arithmetic(up, down, expected, monkeypatch):
    """On the meta device, any would import torch's compiler."""
    monkeypatch.delattr(lora_updates, "weight_update")
    assert lora_updates.update_shape({"up": up, "down": down, "alpha": []}) == expected
