"""Runs jobs on several CPU ranks. They are forked from one process, so that torch is imported only once.

Usage: python ranks.py FILE. The file holds the number of ranks and the jobs, and then each rank's outcomes.
"""

import gc
import multiprocessing
import os
import pickle
import queue
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from diptych import DiptychError, Result
from diptych.config.options import Options
from diptych.engine.commands import CommandCall
from diptych.engine.executor.lockstep import Lockstep
from diptych.engine.executor.messages import Stop, Submit, encode
from diptych.engine.executor.serialization import pack_submission, prepare_for_workers
from diptych.engine.planning.degrees import choose_degrees
from diptych.engine.planning.hardware import choose_device
from diptych.engine.sleep import Sleep, WakeUp
from diptych.engine.startup import start
from diptych.kernels import Kernels
from diptych.kernels.sampling import sample
from diptych.loader import weights
from diptych.models.registry import open_family
from diptych.parallel.communicator import TorchCommunicator
from diptych.parallel.world import ProcessWorld, init_default_group
from support import pages_in_use, python, shorten_glm_previews


def run_on_ranks(count, jobs, folder):
    """Run jobs on `count` ranks, and return each job's outcome on each rank.

    `jobs` maps a name to (the name of a function in this module, model, options, that function's last argument).
    """
    (file := folder / "jobs").write_bytes(pickle.dumps((count, jobs)))
    env = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    run = python(__file__, file, env=env)
    assert run.returncode == 0, run.stderr
    outcomes = [pickle.loads(file.with_suffix(f".{rank}").read_bytes()) for rank in range(count)]
    return {name: [own[name] for own in outcomes] for name in jobs}


def generate(files, options, world, requests):
    return generate_in_lockstep(start(*files, options, world), world, requests)


def generate_latents(files, options, world, requests, sleeps=True):
    """Run requests with short previews and without decoding their latents, which takes most of a tiny model's time.

    By default the ranks first sleep at level 2 and wake up, so each layout is tested on weights that were read again.
    """
    loaded = start(*files, options, world)
    loaded.model.networks.vae.decode = lambda latents, *lora: torch.zeros(1, 3, *latents.shape[2:])
    commands = (Sleep(2), WakeUp()) if sleeps else ()
    with pytest.MonkeyPatch.context() as monkeypatch:
        shorten_glm_previews(monkeypatch)
        return generate_in_lockstep(loaded, world, requests, commands)


def generate_as_over_nvlink(files, options, world, requests):
    """Do as `generate_latents`, with the fewer cuts that a pass gets over NVLink."""
    with patch.object(TorchCommunicator, "has_nvlink", True):
        return generate_latents(files, options, world, requests, sleeps=False)


_SUM_ERRORS = {
    None: lambda total: total,
    "coarse": lambda total: total.to(torch.float8_e5m2).to(total.dtype),  # so that even a few tokens differ
    "overflow": lambda total: total * torch.inf,
    # A step cache sums a distance and a norm. This is as if rounding had tipped their ratio over the threshold.
    "distance": lambda total: total * torch.tensor([1e6, 1]) if total.shape == (2,) else total,
}


def generate_with_unequal_sums(files, options, world, argument):
    """Run a request while every group without rank 0 adds in the reverse order, and then applies `error` to its sum.

    Return the result, and the tokens that this rank would have sampled by itself.
    """
    (request, error), own_tokens = argument, []

    def all_reduce(self, x):
        terms = self.all_gather(x)
        if 0 in dist.get_process_group_ranks(self._process_group):
            return sum(terms)
        return _SUM_ERRORS[error](sum(reversed(terms)))

    def record(logits, params, seeds, *masks):
        tipped = logits.float().log_softmax(1).view(torch.int32).sum(1) % 3 == 0  # so that rounding often decides
        own_tokens.extend((tokens := sample(logits, params, seeds + tipped, *masks)).tolist())
        return tokens

    recorded = patch.object(Kernels, "sample", staticmethod(record))
    with patch.object(TorchCommunicator, "all_reduce", all_reduce), recorded:
        return generate_latents(files, options, world, [request], sleeps=False)[0], own_tokens


def generate_on_unequal_hosts(files, options, world, argument):
    """Run requests of which some ranks cannot prepare some, and for which the last rank finds another LoRA file.

    `failing` has, for a request's seed, the ranks that run out of memory as they prepare it.
    """
    (requests, failing, other_lora), loaded = argument, start(*files, options, world)

    def bind(parsed, handoffs):
        if world.rank in failing.get(parsed.request.seed, ()):
            raise MemoryError(f"rank {world.rank} is full")
        if parsed.request.lora and world.rank == world.degrees.ranks - 1:
            parsed = parsed._replace(request=parsed.request.model_copy(update={"lora": other_lora}))
        return loaded.bind(parsed, handoffs)

    return generate_in_lockstep(SimpleNamespace(model=loaded.model, loop=loaded.loop, bind=bind), world, requests), []


def generate_in_lockstep(loaded, world, requests, commands=()):
    """Run all requests concurrently, as an engine's workers do, after any commands. Return their results."""
    results, inbox = {}, queue.SimpleQueue()

    def emit(number, event):
        if isinstance(event, Result | DiptychError):
            results[number] = event
            if len(results) == len(requests):
                inbox.put(encode(Stop()))

    for number, command in enumerate(commands, -len(commands)):
        inbox.put(encode(pack_submission(number, CommandCall(command))))
    for number, request in enumerate(requests):
        inbox.put(encode(Submit(number, prepare_for_workers(loaded.model, request))))
    Lockstep(loaded, world, inbox, emit).run()
    assert pages_in_use(loaded.loop) == 0
    return [results[number] for number in range(len(requests))]


_GLOO_ALL_REDUCE = dist.all_reduce


def _all_reduce(x, op=dist.ReduceOp.SUM, group=None, async_op=False):
    """Reduce in one round of messages. Gloo's ring needs many, and each is slow among more ranks than cores."""
    size = dist.get_world_size(group)
    if async_op or size <= 2:
        return _GLOO_ALL_REDUCE(x, op, group, async_op)
    terms = x.new_empty(size, *x.shape)
    dist.all_to_all_single(terms, torch.stack([x] * size), group=group)
    x.copy_({"SUM": terms.sum, "MIN": terms.amin}[op.name](0))
    return None


def _planned(function, model, options, argument):
    """Open a job's model and choose its layout. As in an engine, this is done once for all ranks."""
    options = Options(**options)
    files = open_family(model, options)
    return function, files, options, choose_degrees(files[1], options), argument


def _rank(rank, count, jobs, file):
    init_default_group(dist.FileStore(f"{file}.store"), rank, count)
    weights._READERS = 1  # as in conftest.py
    outcomes = {}
    for name, (function, files, options, degrees, argument) in jobs.items():
        # Quantized results change with the order of a sum, so those jobs keep the order that an engine has.
        dist.all_reduce = _GLOO_ALL_REDUCE if options.quantization else _all_reduce
        world = ProcessWorld(degrees, choose_device(options))
        with torch.no_grad():
            outcomes[name] = globals()[function](files, options, world, argument)
    file.with_suffix(f".{rank}").write_bytes(pickle.dumps(outcomes))
    dist.barrier()


def _guarded(*arguments):
    try:
        _rank(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)  # which ends the others' collectives


if __name__ == "__main__":
    path = Path(sys.argv[1])
    size, work = pickle.loads(path.read_bytes())
    work = {name: _planned(*job) for name, job in work.items()}
    gc.freeze()  # or each rank's collector would walk, and so copy, all the imported objects
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=_guarded, args=(rank, size, work, path)) for rank in range(size)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))
