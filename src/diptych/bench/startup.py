"""Starting up: a fresh process to its first image, and the rate of loading shards."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from diptych.bench.figures import Figure
from diptych.engine import Engine
from diptych.errors import DiptychError
from diptych.models.hunyuan_image3 import MODEL_TYPE
from diptych.models.hunyuan_image3.model import HunyuanImage3

_SHARD_BYTES = 5 * 10**9  # as published

_FIRST_IMAGE = """
import json, sys
from diptych import Engine, Request
engine = Engine(sys.argv[1], **json.loads(sys.argv[2]))
engine.generate(Request(prompt="a red fox", bot_task="image", aspect_ratio="1:1"))
print(flush=True)
"""


def first_image(model: str, options: Mapping[str, Any]) -> Iterator[Figure]:
    """Imports, weights, kernels, graphs and one picture without reasoning; then again with kernels cached."""
    with tempfile.TemporaryDirectory() as folder:
        caches = {"TRITON_CACHE_DIR": f"{folder}/triton", "CUDA_CACHE_PATH": f"{folder}/cuda"}
        for state in ("cold", "warm"):
            began = time.perf_counter()
            command = [sys.executable, "-c", _FIRST_IMAGE, model, json.dumps(options)]
            with subprocess.Popen(command, env=os.environ | caches, stdout=subprocess.PIPE) as process:
                assert process.stdout is not None
                painted, seconds = process.stdout.readline(), time.perf_counter() - began
            if not painted:
                raise DiptychError("The process that was to paint a first image failed; its error is above.")
            yield Figure(f"start to first image, {state} kernel caches", "s", [seconds])


def load_rate(model: HunyuanImage3, options: Mapping[str, Any], device: torch.device) -> Iterator[Figure]:
    """Write `model`, which has no storage, as a random checkpoint in the temporary folder, and load that."""
    with tempfile.TemporaryDirectory() as name:
        shards = _write_checkpoint(model, Path(name), device)
        gigabytes = sum(shard.stat().st_size for shard in shards) / 1e9
        for shard in shards:
            with shard.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        for source in ("disk", "the page cache"):
            with Engine(name, **options) as engine:
                assert engine._loaded is not None
                rate = gigabytes / engine._loaded.load_seconds
            yield Figure(f"loading {gigabytes:.1f} GB from {source}", "GB/s", [rate])


def _write_checkpoint(model: HunyuanImage3, folder: Path, device: torch.device) -> list[Path]:
    groups: list[dict[str, torch.Size]] = [{}]
    for name, destination in model.destinations().items():
        if 2 * sum(shape.numel() for shape in groups[-1].values()) > _SHARD_BYTES:
            groups.append({})
        groups[-1][name] = torch.Size(destination.shape)
    shards = [folder / f"model-{number + 1:04}-of-{len(groups):04}.safetensors" for number in range(len(groups))]
    for shard, group in zip(shards, groups, strict=True):
        noise = ((name, torch.randn(shape, dtype=torch.bfloat16, device=device)) for name, shape in group.items())
        save_file({name: model.random_weight(name, values).cpu() for name, values in noise}, shard)

    index = {name: shard.name for shard, group in zip(shards, groups, strict=True) for name in group}
    for name, text in {
        "model.safetensors.index.json": json.dumps({"weight_map": index}),
        "config.json": json.dumps(model.config.model_dump() | {"model_type": MODEL_TYPE}),
        "generation_config.json": model.defaults.model_dump_json(),
        "tokenizer.json": model.template.tokenizer.to_json(),
        "tokenizer_config.json": "{}",
    }.items():
        (folder / name).write_text(text, encoding="utf-8")
    return shards
