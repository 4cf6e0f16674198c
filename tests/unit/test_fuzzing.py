"""A short, seeded run of the fuzzer, and the inputs that longer runs have found. `make fuzz` is the long run."""

import json
import struct

import pytest

import fuzz
from diptych import CheckpointError, Engine
from diptych.loader.weight_file import WeightFile


@pytest.mark.parametrize("parser", fuzz.PARSERS)
def test_damaged_input_is_read_or_refused(parser, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outcomes = {fuzz.is_accepted(parser, seed, tmp_path) for seed in range(12 if parser == "checkpoint" else 100)}
    assert outcomes == {True, False}  # so the damage is neither harmless nor always fatal


@pytest.mark.parametrize("length", [2**16, 2**63])
def test_a_gguf_array_longer_than_its_file_is_refused(length, tmp_path):
    one_array_of_bytes = struct.pack("<4sIQQQ1sIIQ", b"GGUF", 3, 0, 1, 1, b"a", 9, 0, length)
    with pytest.raises(CheckpointError, match=f"claims {length} items"):
        WeightFile(fuzz.write(tmp_path / "a.gguf", one_array_of_bytes)).weights  # noqa: B018


@pytest.mark.parametrize(
    "index",
    [*(json.dumps({"weight_map": bad}) for bad in (7, {"a": 7}, {"a": "\ud800"}, {"a": "a\0"})), "[" * 10**5],
    ids=["no map", "a number", "a surrogate", "a NUL", "too deep"],
)
def test_a_damaged_index_is_named(index, copy):
    (copy / "model.safetensors.index.json").write_text(index)
    with pytest.raises(CheckpointError, match=r"index\.json"):
        Engine(copy, device="cpu")
