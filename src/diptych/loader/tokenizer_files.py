"""Tokenizers that do not come from the model's own files: a folder, or the metadata of a GGUF file."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import pre_tokenizers

from diptych.errors import CheckpointError
from diptych.loader.formats import gguf

# How Qwen's tokenizers split text before they merge bytes. Only a tokenizer.json states this.
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_NORMAL, _UNUSED = 1, 5  # among GGUF's types of tokens; the others are added tokens
_FILES = ("tokenizer.json", "vocab.json", "merges.txt", "tokenizer_config.json", "system_prompt.py")


def find_tokenizer(name: str) -> Path:
    """Return the folder or the GGUF file that the option `tokenizer` means. A model's folder means its tokenizer's."""
    path = Path(os.path.expanduser(name))
    if path.is_file():
        return path.parent if path.name in _FILES else path
    for folder in (path, path / "tokenizer", path / "processor"):
        if (folder / "tokenizer.json").is_file() or (folder / "vocab.json").is_file():
            return folder
    problem = "has neither tokenizer.json nor vocab.json" if path.is_dir() else "does not exist"
    raise CheckpointError(f"The tokenizer {name} {problem}. Name a copy of the published folder, or a GGUF file.")


def tokenizer_files(path: Path) -> list[Path]:
    """Return the files that may be read of what `find_tokenizer` has found."""
    return [path] if path.is_file() else [path / name for name in _FILES if (path / name).is_file()]


def has_tokenizer(metadata: Mapping[str, Any]) -> bool:
    """Return whether a GGUF file's metadata hold a tokenizer that can be read."""
    has_lists = all(isinstance(metadata.get(name), list) for name in gguf.TOKENIZER_ARRAYS)
    return has_lists and metadata.get("tokenizer.ggml.pre") == "qwen2"


def read_tokenizer(path: Path) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    """Return the tokenizer that `find_tokenizer` has found, and its tokenizer_config.json if it has one."""
    try:
        return (_from_gguf(path), {}) if path.is_file() else _from_folder(path)
    except CheckpointError:
        raise
    except Exception as error:  # the library raises nothing narrower
        raise CheckpointError(f"The tokenizer in {path} is incomplete or damaged ({error}); copy it again.") from None


def _from_folder(folder: Path) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    config_file = folder / "tokenizer_config.json"
    config = dict(json.loads(config_file.read_text("utf-8-sig"))) if config_file.exists() else {}
    if (folder / "tokenizer.json").exists():
        return tokenizers.Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8-sig")), config
    if not str(config.get("tokenizer_class")).startswith("Qwen2"):
        raise CheckpointError(
            f"{folder} has no tokenizer.json. vocab.json and merges.txt can replace it only for Qwen's tokenizer, "
            "with its tokenizer_config.json beside them."
        )
    vocabulary, merges = tokenizers.models.BPE.read_file(str(folder / "vocab.json"), str(folder / "merges.txt"))
    added = {token["content"]: int(number) for number, token in config["added_tokens_decoder"].items()}
    return _qwen_tokenizer(vocabulary, merges, added), config


def _from_gguf(path: Path) -> tokenizers.Tokenizer:
    with path.open("rb") as file:
        is_gguf = file.read(len(gguf.MAGIC)) == gguf.MAGIC
    metadata = gguf.read_file(path)[1] if is_gguf else {}
    if not has_tokenizer(metadata):
        raise CheckpointError(f"{path} holds no Qwen tokenizer. Name a text encoder's GGUF file, or a folder.")
    tokens, types, merges = (metadata[name] for name in gguf.TOKENIZER_ARRAYS)
    vocabulary, added = {}, {}
    for number, (token, kind) in enumerate(zip(tokens, types, strict=True)):
        if kind == _NORMAL:
            vocabulary[token] = number
        elif kind != _UNUSED:
            added[token] = number
    return _qwen_tokenizer(vocabulary, [tuple(merge.split(" ")) for merge in merges], added)


def _qwen_tokenizer(
    vocabulary: dict[str, int], merges: list[tuple[str, str]], added: dict[str, int]
) -> tokenizers.Tokenizer:
    # An added token keeps its id only if the vocabulary has it too.
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary | added, merges))
    tokenizer.normalizer = tokenizers.normalizers.NFC()
    words = pre_tokenizers.Split(tokenizers.Regex(_QWEN_WORDS), behavior="isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(list(added))
    return tokenizer
