"""Runs jobs on ranks. Those on a CPU are forked from one process, which spares each the seconds of importing.

Usage: python ranks.py FILE. The file holds the number of ranks and the jobs, and then each rank's outcomes.
"""

import multiprocessing
import os
import pickle
import queue
import sys
import traceback
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from diptych import DiptychError, Result
from diptych.config.options import Options
from diptych.engine.executor import wire
from diptych.engine.executor.lockstep import Lockstep
from diptych.engine.executor.messages import Kind, Message
from diptych.engine.planning.degrees import choose_degrees
from diptych.engine.planning.hardware import choose_build_config, choose_device
from diptych.engine.startup import start
from diptych.kernels.attention import BlockTables
from diptych.layers.batch import PagedBatch, Row, SpanBatch
from diptych.layers.weight_loader import find_weight_loaders
from diptych.loader.weights import load_dummy_weights
from diptych.models import open_family
from diptych.parallel.world import ProcessWorld
from diptych.runtime.cuda_graph import capture
from diptych.runtime.model import build_on_meta
from support import pages_in_use, python


def run_on_ranks(count, jobs, folder):
    """`jobs` maps names to (a function's name, model, options, arguments). Each name gets an outcome for each rank."""
    (file := folder / "jobs").write_bytes(pickle.dumps((count, jobs)))
    env = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1"}
    run = python(__file__, file, env=env)
    assert run.returncode == 0, run.stderr
    outcomes = [pickle.loads(file.with_suffix(f".{rank}").read_bytes()) for rank in range(count)]
    return {name: [own[name] for own in outcomes] for name in jobs}


def generate(files, options, world, requests):
    return _generate(start(*files, options, world), world, requests)


def _generate(loaded, world, requests):
    """All at once, as an engine's ranks run them."""
    results, inbox = {}, queue.SimpleQueue()

    def emit(number, event):
        if isinstance(event, Result | DiptychError):
            results[number] = event
            if len(results) == len(requests):
                inbox.put(Message(Kind.STOP))

    for number, request in enumerate(requests):
        inbox.put(Message(Kind.SUBMIT, number, wire.pack(*wire.settle(request))))
    Lockstep(loaded, world, inbox, emit).run()
    assert pages_in_use(loaded.loop) == 0
    return [results[number] for number in range(len(requests))]


def passes(files, options, world, requests):
    """On a GPU: the requests' results, and what the layers add to a token whose step is one CUDA graph."""
    loaded = start(*files, options, world)
    found = {"results": _generate(loaded, world, requests)}
    if (ar_model := loaded.model.transformer) is not None:
        pool, pages = loaded.loop.pool.storage, np.arange(1, 302)
        positions, x = np.arange(301)[:, None].repeat(ar_model.axes, 1), ar_model.embed(torch.arange(301).cuda())
        ar_model(x[:300], SpanBatch.pack([Row(positions[:300])], pool.device, pool, pages[:300]))
        table, rows, length, last = (torch.tensor(v).cuda() for v in (pages[None], [0], [301], positions[300:]))
        batch = PagedBatch(last, BlockTables(table.int(), rows, length), length, pool)

        def step():
            return (hidden := ar_model(x[300:], batch)).float() - x[300:], ar_model.logits(hidden)

        added, logits = step()
        if options.dtype != "float32":
            assert len(loaded.loop._decoder._graphs) == options.max_num_seqs + 1
            graph, captured = capture(step, torch.cuda.Stream(), None)
            graph.replay()
            assert all(map(torch.equal, captured, (added, logits)))
        found |= {"token": added.cpu(), "logits": logits.cpu()}
    loaded.free()
    return found


def vae_peaks(files, options, world, sides):
    """By side, the bytes that decoding and encoding take beside the weights, and a sample of the decoded pixels."""
    model, found = build_on_meta(files[1], choose_build_config(options, cuda := choose_device(options), world)), {}
    vae = model.networks.vae.to_empty(device=cuda)
    load_dummy_weights(find_weight_loaders(vae), model.random_weight, cuda)
    scale, channels = (16, 32) if model.capabilities.family.startswith("Hunyuan") else (8, 16)

    def peak(run, argument):
        torch.cuda.reset_peak_memory_stats()
        before, output = torch.cuda.memory_allocated(), run(argument)
        return torch.cuda.max_memory_allocated() - before, output

    for side in sides:
        latents = torch.randn(1, channels, side // scale, side // scale, generator=torch.manual_seed(0)).cuda()
        decoding, pixels = peak(vae.decode, latents)
        encoding = 0 if model.capabilities.family == "Z-Image" else peak(vae.encode, pixels)[0]
        found[side] = decoding, encoding, pixels[..., ::64].float().cpu()
        torch.cuda.empty_cache()
    return found


def _rank(rank, count, jobs, file):
    dist.init_process_group("gloo", store=dist.FileStore(f"{file}.store"), rank=rank, world_size=count)
    outcomes = {}
    for name, (function, model, options, argument) in jobs.items():
        options = Options(**options)
        files = open_family(model, options)
        world = ProcessWorld(choose_degrees(files[1], options), choose_device(options))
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
    if on_cpu := all(options["device"] == "cpu" for _, _, options, _ in work.values()):
        import transformers

        assert all((transformers.T5EncoderModel, transformers.GlmImageVisionModel))  # imported on first use
    context = multiprocessing.get_context("fork" if on_cpu else "spawn")
    ranks = [context.Process(target=_guarded, args=(rank, size, work, path)) for rank in range(size)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))
