"""With every part and the tokenizer as files, a published model needs nothing from the hub."""

import json
import shutil

import gguf
import pytest
import tokenizers
import torch
import transformers

from diptych import CheckpointError, Engine
from diptych.cli import app
from diptych.loader.tokenizer_files import find_tokenizer, read_tokenizer
from presets import PRESET_IDS, single_files, use_tiny_preset
from support import skip_vae_decoding, small_request
from weight_files import close_gguf, load_folder

TEXT = "It's 2026:  cafe\u0301 狐狸, the FOX'S den!\r\n\n <|im_end|>x"
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]


def latents(name, model, **options):
    with Engine(model, device="cpu", **options) as engine, pytest.MonkeyPatch.context() as monkeypatch:
        if name.startswith("tiny"):
            skip_vae_decoding(engine, monkeypatch)
        return engine.generate(small_request(name, num_inference_steps=1)).latents


def write_tokenizer_gguf(path, tokenizer, tensors=None):
    """Write a tokenizer as llama.cpp's converter does, with a padding token at its end.

    The library writes no empty list, so there is one more merge, of bytes that no text has.
    """
    content = json.loads(tokenizer.to_str())
    tokens = sorted(tokenizer.get_vocab(), key=tokenizer.token_to_id)
    types = [gguf.TokenType.CONTROL if token in SPECIAL else gguf.TokenType.NORMAL for token in tokens]
    writer = gguf.GGUFWriter(path, "qwen3")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list([*tokens, "ÿÿ", "[PAD]"])
    writer.add_token_types([*types, gguf.TokenType.NORMAL, gguf.TokenType.UNUSED])
    writer.add_token_merges([" ".join(pair) for pair in content["model"]["merges"]] + ["ÿ ÿ"])
    for name, tensor in (tensors or {}).items():
        writer.add_tensor(name, tensor.float().numpy())
    close_gguf(writer)
    return path


@pytest.mark.parametrize("name", PRESET_IDS)
def test_files_and_a_tokenizer_give_the_folders_image(name, models, tmp_path, monkeypatch):
    use_tiny_preset(name, models(name), monkeypatch)
    weights = list(single_files(models(name), tmp_path).values())
    offline = latents(name, PRESET_IDS[name], weights=weights, tokenizer=models(name))
    assert torch.equal(offline, latents(name, models(name)))


def test_the_record_finds_the_tokenizer_again(models, tmp_path, monkeypatch):
    folder = models("z_image")
    use_tiny_preset("z_image", folder, monkeypatch)
    weights = list(single_files(folder, tmp_path).values())
    tokenizer = shutil.copytree(folder / "tokenizer", tmp_path / "words")
    with Engine(PRESET_IDS["z_image"], device="cpu", weights=weights, tokenizer=tokenizer) as engine:
        (png,) = engine.generate(small_request("z_image", return_latents=False)).save(tmp_path / "first.png")
    assert str(tmp_path).encode() not in png.read_bytes()
    app(["generate", "--repaint", str(png), "-o", str(tmp_path / "again.png")], standalone_mode=False)
    assert (tmp_path / "again.png").exists()

    with pytest.raises(CheckpointError, match="all of Tongyi-MAI/Z-Image-Turbo but its tokenizer"):
        Engine(PRESET_IDS["z_image"], device="cpu", weights=weights)
    with pytest.raises(CheckpointError, match="could not be fetched from the hub"):
        Engine(PRESET_IDS["z_image"], device="cpu", weights=weights[:2], tokenizer=tokenizer)
    for wrong, message in [("absent", "does not exist"), (".", "neither tokenizer.json"), ("first.png", "no Qwen")]:
        with pytest.raises(CheckpointError, match=message):
            Engine(PRESET_IDS["z_image"], device="cpu", weights=weights, tokenizer=tmp_path / wrong)


def test_a_gguf_text_encoder_brings_its_tokenizer(models, tmp_path, monkeypatch):
    folder = models("z_image")
    use_tiny_preset("z_image", folder, monkeypatch)
    files = single_files(folder, tmp_path)
    tokenizer, _ = read_tokenizer(folder / "tokenizer")
    encoder = write_tokenizer_gguf(tmp_path / "qwen.gguf", tokenizer, load_folder(folder / "text_encoder"))
    offline = latents("z_image", PRESET_IDS["z_image"], weights=[files["transformer"], files["vae"], encoder])
    assert torch.equal(offline, latents("z_image", folder))


def test_qwens_tokenizer_is_rebuilt_as_transformers_builds_it(tmp_path):
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator([TEXT] * 4, vocab_size=300, show_progress=False)
    trained.save_model(str(tmp_path))
    added = {str(trained.get_vocab_size() + number): {"content": token} for number, token in enumerate(SPECIAL)}
    config = {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": added}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    theirs = transformers.Qwen2Tokenizer.from_pretrained(tmp_path).backend_tokenizer
    for source in (tmp_path, write_tokenizer_gguf(tmp_path / "qwen.gguf", theirs)):
        ours, _ = read_tokenizer(find_tokenizer(str(source)))
        assert ours.encode(TEXT).ids == theirs.encode(TEXT).ids
        assert ours.decode(ours.encode("狐狸 den").ids) == "狐狸 den"
