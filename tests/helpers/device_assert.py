"""Kills the CUDA context of its own process with a real device-side assert, in the middle of a request.

Usage: python device_assert.py WORK FILE. It runs an engine in this process, and prints what its caller sees as JSON.
"""

import contextlib
import json
import sys
from pathlib import Path

import torch

from diptych import DiptychError, Engine, Request
from diptych.engine import step_loop
from diptych.runtime.decode_runner import DecodeRunner

OPTIONS = {"device": "cuda", "max_num_seqs": 1, "kv_cache_memory_bytes": 2**24}
QUESTION = Request(prompt="how many sides does a triangle have?", output="text", temperature=0, max_new_tokens=8)


def kill_context():
    torch.zeros(1, device="cuda")[torch.tensor([7], device="cuda")]
    with contextlib.suppress(RuntimeError):  # so that the engine's next call of CUDA is the first that it sees fail
        torch.cuda.synchronize()


def arm(work, trigger):
    """Kill the context during `work`, once the file `trigger` exists. It is removed, so that this happens only once."""
    owner, name = {"prefill": (step_loop, "prefill"), "decode": (DecodeRunner, "step")}[work]
    original = getattr(owner, name)

    def run(first, *arguments):
        if Path(trigger).exists() and (work == "prefill" or first._in_flight):  # a step in flight has pinned memory
            Path(trigger).unlink()
            kill_context()
        return original(first, *arguments)

    setattr(owner, name, run)


def outcome(engine):
    try:
        return engine.generate(QUESTION).text
    except DiptychError as error:
        return f"{type(error).__name__}: {error}"


def main(work, trigger):
    arm(work, trigger)
    with Engine(**OPTIONS) as engine:
        outcomes = [outcome(engine)]
        Path(trigger).touch()
        outcomes += [outcome(engine), outcome(engine)]
        print(json.dumps(outcomes), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
