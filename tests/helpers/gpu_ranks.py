"""Ranks that share a GPU and stay up from test to test, since starting them and connecting NCCL is slow."""

import faulthandler
import functools
import gc
import multiprocessing
import os
import pickle
import signal
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import wait
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist

from diptych.config.options import Options
from diptych.engine.executor.worker_handle import worker_environment
from diptych.engine.planning.degrees import choose_degrees
from diptych.engine.planning.hardware import choose_build_config, choose_device
from diptych.engine.startup import start
from diptych.kernels import Kernels
from diptych.kernels.attention import BlockTables
from diptych.layers import overlap_policy
from diptych.layers.batch import PagedBatch, Row, SpanBatch
from diptych.layers.lora import NO_LORA
from diptych.layers.weight_loader import find_weight_loaders
from diptych.loader.weights import load_dummy_weights
from diptych.models.registry import open_family
from diptych.parallel.communicator import TorchCommunicator
from diptych.parallel.world import ProcessWorld, World, init_default_group
from diptych.runtime.cuda_graph import capture
from diptych.runtime.model import build_on_meta
from ranks import generate_in_lockstep

_JOB_SECONDS = 180


class RunningRanks:
    """`count` processes that run jobs. A job is a function of this module, a model, options and a last argument."""

    def __init__(self, count, store):
        context, self._processes = multiprocessing.get_context("spawn"), {}
        for rank in range(count):
            pipe, theirs = context.Pipe()
            self._processes[pipe] = context.Process(target=_serve, args=(rank, count, str(store), theirs), daemon=True)
            with theirs, patch.dict(os.environ, worker_environment(count, single_host=True)):
                self._processes[pipe].start()

    @property
    def alive(self):
        return all(process.is_alive() for process in self._processes.values())

    def together(self, *job):
        """Run a job as the ranks of one layout, and return each rank's outcome."""
        return self.apart([job] * len(self._processes))

    def apart(self, jobs):
        """Give each of the first ranks a job, and return the outcomes. A failure or a hang ends all ranks."""
        pipes, outcomes = list(self._processes)[: len(jobs)], {}
        try:
            for pipe, job in zip(pipes, jobs, strict=True):
                pipe.send(job)
            while waiting := [pipe for pipe in pipes if pipe not in outcomes]:
                ready = wait(waiting, _JOB_SECONDS)
                assert ready, f"no answer in {_JOB_SECONDS} s; the ranks' stacks are on stderr"
                outcomes[ready[0]], error = ready[0].recv()
                assert error is None, f"on rank {pipes.index(ready[0])}: {error}"
        except BaseException as failure:
            if not isinstance(failure, AssertionError) or not ready:
                self._print_stacks()
            self.close()
            raise
        return [outcomes[pipe] for pipe in pipes]

    def close(self):
        for process in self._processes.values():
            process.kill()
            process.join()

    def _print_stacks(self):
        for process in self._processes.values():
            with suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGUSR1)
            time.sleep(0.1)  # so that they do not mingle


class _Alone(World):
    def broadcast(self, message, length):
        return message


def _serve(rank, count, store, pipe):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    faulthandler.register(signal.SIGUSR1)
    init_default_group(dist.FileStore(store), rank, count)
    new_group, groups = dist.new_group, {}

    def cached_group(members, **settings):
        if tuple(members) not in groups:
            groups[tuple(members)] = new_group(members, **settings)
        return groups[tuple(members)]

    dist.new_group = cached_group
    overlap_policy._MIN_TOKENS, overlap_policy._MIN_QUERIES = 100, 1  # so that small images hide their collectives
    while True:
        function, model, options, argument = pipe.recv()
        try:
            options = Options(**options)
            files = open_family(model, options)
            degrees = choose_degrees(files[1], options)
            world = ProcessWorld(degrees, choose_device(options)) if degrees.ranks > 1 else _Alone()
            with torch.no_grad():
                reply = function(files, options, world, argument), None
        except Exception:
            reply = None, traceback.format_exc()
        gc.collect()
        torch.cuda.empty_cache()
        pipe.send_bytes(pickle.dumps(reply))  # `send` would share tensors through file descriptors


def passes(files, options, world, requests):
    """Return the tokens and images of each request, and the outputs to compare with one device's."""
    loaded = start(*files, options, world)
    results = generate_in_lockstep(loaded, world, requests)
    for result in results:
        if isinstance(result, Exception):
            raise result
    outputs = {"latents": results[0].latents, "pixels": torch.tensor(np.array(results[0].images[0])).float()}
    if loaded.model.ar_model is not None:
        outputs |= _decode_step(loaded, captures=options.dtype != "float32")
    loaded.free()
    return [(result.token_ids, result.images) for result in results], outputs


def passes_as_over_nvlink(*job):
    """Run `passes` with the few cuts that a quick link is worth. Ranks that share a GPU otherwise count as PCIe."""
    with patch.object(TorchCommunicator, "has_nvlink", True):
        return passes(*job)


def _decode_step(loaded, captures):
    """Return the outputs of one decode step after a fixed prefix. A CUDA graph of it must give the same bits."""
    ar_model, pool, pages = loaded.model.ar_model, loaded.loop.pool.storage, np.arange(1, 302)
    positions = np.arange(301)[:, None].repeat(ar_model.position_axes, 1)
    x = ar_model.embed(torch.arange(301, device=pool.device))
    ar_model(x[:300], SpanBatch.pack([Row(positions[:300])], pool.device, pool, pages[:300]), NO_LORA)
    table, rows, length, last = (
        torch.tensor(values, device=pool.device) for values in (pages[None], [0], [301], positions[300:])
    )
    paged = PagedBatch(last, BlockTables(table.int(), rows, length), length, pool)

    def step():
        hidden = ar_model(x[300:], paged, NO_LORA)
        return hidden.float() - x[300:], ar_model.logits(hidden, NO_LORA)

    added, logits = step()
    if captures:
        assert loaded.loop._decoder._graphs
        graph, captured = capture(step, torch.cuda.Stream(), None)
        graph.replay()
        assert all(map(torch.equal, captured, (added, logits)))
    return {"token": added.cpu(), "logits": logits.cpu()}


def sampling_steps(files, options, world, request):
    """Return a request's tokens, and each of the sampler's arguments with a row for each step, as graphs saw them."""
    from diptych.kernels.tuned import TunedKernels  # which needs Triton

    records, step = [], torch.zeros(1, dtype=torch.int64, device=choose_device(options))

    def record(sample, *arguments):
        if not records:  # the first call is outside any graph
            records.extend(each.new_zeros(request.max_new_tokens, *each.shape[1:]) for each in arguments)
        for rows, argument in zip(records, arguments, strict=True):
            rows.index_copy_(0, step % len(rows), argument[:1])
        step.add_(1)
        return sample(*arguments)

    kernels = Kernels if options.dtype == "float32" else TunedKernels
    with patch.object(kernels, "sample", staticmethod(functools.partial(record, kernels.sample))):
        loaded = start(*files, options, world)
        step.zero_()
        (result,) = generate_in_lockstep(loaded, world, [request])
    loaded.free()
    return result.token_ids, [rows.cpu() for rows in records]


def vae_peaks(files, options, world, side):
    """Return the peak activation bytes of decoding and of encoding a square image, and a sample of its pixels."""
    cuda = choose_device(options)
    model = build_on_meta(files[1], choose_build_config(options, cuda, world))
    vae = model.networks.vae.to_empty(device=cuda)
    load_dummy_weights(find_weight_loaders(vae), model.random_weight, cuda)
    scale, channels = (16, 32) if model.family.name.startswith("Hunyuan") else (8, 16)
    lora = () if model.family.name.startswith("Hunyuan") else (NO_LORA,)  # its VAE has no linear layer

    def peak(run, argument):
        torch.cuda.reset_peak_memory_stats()
        before, output = torch.cuda.memory_allocated(), run(argument, *lora)
        return torch.cuda.max_memory_allocated() - before, output

    latents = torch.randn(1, channels, side // scale, side // scale, generator=torch.manual_seed(0)).cuda()
    decoding, pixels = peak(vae.decode, latents)
    encoding = 0 if model.family.name == "Z-Image" else peak(vae.encode, pixels)[0]
    return decoding, encoding, pixels[..., ::64].float().cpu()
