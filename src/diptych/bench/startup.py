"""Measures start-up: the time from a fresh process to its first image."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from typing import Any

from diptych.bench.figures import Figure
from diptych.errors import DiptychError

_FIRST_IMAGE = """
import json, sys
from diptych import Engine, Request
engine = Engine(sys.argv[1], **json.loads(sys.argv[2]))
engine.generate(Request(prompt="a red fox", **json.loads(sys.argv[3])))
print(flush=True)
"""


def first_image(model: str, options: Mapping[str, Any], fields: Mapping[str, Any]) -> Iterator[Figure]:
    """Yield the time to a first image with empty kernel caches, and then again with those caches filled.

    It covers imports, loading, compiling kernels, capturing CUDA graphs and one request with `fields`.
    """
    with tempfile.TemporaryDirectory() as folder:
        caches = {"TRITON_CACHE_DIR": f"{folder}/triton", "CUDA_CACHE_PATH": f"{folder}/cuda"}
        for state in ("cold", "warm"):
            began = time.perf_counter()
            command = [sys.executable, "-c", _FIRST_IMAGE, model, json.dumps(options), json.dumps(fields)]
            with subprocess.Popen(command, env=os.environ | caches, stdout=subprocess.PIPE) as process:
                assert process.stdout is not None
                finished, seconds = process.stdout.readline(), time.perf_counter() - began
            if not finished:
                raise DiptychError("The process that was to generate a first image failed; its error is above.")
            yield Figure(f"start to first image, {state} kernel caches", "s", [seconds])
