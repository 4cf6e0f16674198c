"""Pipeline parallelism on three CPU ranks, with uneven ranges. `test_layouts.py` combines it with the other modes."""

import itertools
import json
import re
import shutil
from contextlib import ExitStack, closing

import pytest
import torch

import loras
import tiny_pipelines
from diptych import Engine, InputError, Result
from diptych.config.options import Options
from diptych.kv.pool import PagePool, PageShape
from diptych.kv.prefix_cache import PrefixCache
from diptych.layers.build_config import BuildConfig
from diptych.layers.lora import NO_LORA
from diptych.layers.pipeline import run_pipeline
from diptych.models.registry import open_family
from diptych.parallel import Degrees, Group
from diptych.parallel.communicator import Communicator, Traffic
from diptych.parallel.connectors.on_host import SharedMemory
from diptych.parallel.layout import split_layers
from diptych.parallel.world import World
from diptych.runtime.handoff import Handoff, TwoStageProgram
from diptych.runtime.job import Job
from diptych.runtime.kv_transfer import KVTransfer
from diptych.runtime.lora_manager import LoRAManager
from diptych.runtime.model import build_on_meta
from diptych.runtime.work import Transfer
from ranks import run_on_ranks
from support import FINAL_LATENTS, difference, skip_vae_decoding, small_request
from tiny_pipelines import random_image
from weight_files import comfy, load_folder, quantize_layers, save

CPU = torch.device("cpu")
THREE = {"pipeline_parallel_size": 3}
UNEVEN = THREE | {"pipeline_layer_partition": (1, 1, 2)}
GUESSING = UNEVEN | {"num_speculative_tokens": 5}
DUMMY = {"load_format": "dummy"}
RESIDUAL = {"cache_backend": "residual", "cache_config": {"threshold": 0.9, "max_warmup_steps": 1}}
REWRITES = {"rewrite_prompt": True, "max_new_tokens": 4, "temperature": 0}
JOBS = ["hunyuan", "glm_image", "qwen_image21", "krea2", "single file", "residual", "ControlNet"]


def deepened(model, folder, *configs):
    """Copy a model without its weights, and give the networks of these config files four layers."""
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    for path in (folder / config / "config.json" for config in configs):
        config = json.loads(path.read_text())
        network = config.get("text_config", config)
        network |= {key: 4 for key in ("num_layers", "num_hidden_layers") if key in network}
        path.write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def jobs(models, tmp_path_factory):
    """For each name in `JOBS`: the model, the options of any layout, the pipeline's, and the requests."""
    folder = tmp_path_factory.mktemp("pipeline")
    hunyuan, qwen, image = models("tiny-instruct"), models("qwen_image21"), [random_image(64, 32)]
    tiny_pipelines.z_image(z_image := folder / "z_image", n_layers=4)
    glm = deepened(models("glm_image"), folder / "glm_image", "transformer", "vision_language_encoder")
    krea = deepened(models("krea2"), folder / "krea2", "transformer")
    lora = loras.save(loras.for_every_layer(hunyuan, only="model.layers.1."), folder)  # it is for one rank alone

    stored, _ = quantize_layers(load_folder(z_image / "transformer"), r"^layers\.3\.feed", comfy("float8_e4m3fn"))
    single_file = {"weights": [save(stored, folder / "dit.safetensors")], "quantization": "int8"}
    # Version 2.0 runs its blocks through the pipeline twice. The middle rank gets none of them.
    tiny_pipelines.z_image_controlnet(controlnet := folder / "controlnet", "2.0", control_layers_places=[0, 3])

    def requests(model, **fields):
        """Return two requests that share passes, and of which the second finds its prefix in the cache."""
        return [small_request(model, **fields | {"seed": seed}) for seed in (1, 2)]

    return {
        "hunyuan": (hunyuan, {}, THREE, [small_request("tiny", n=2), small_request("tiny", lora=lora)]),
        "glm_image": (glm, DUMMY, GUESSING, [small_request("glm_image", images=image, height=32, width=32, n=2)]),
        "qwen_image21": (qwen, {}, THREE, requests("qwen_image21", images=image, output_resolution=64)),
        "krea2": (krea, DUMMY, UNEVEN, requests("krea2", **REWRITES)),
        "single file": (z_image, single_file, UNEVEN, [small_request("z_image")]),
        "residual": (z_image, RESIDUAL, UNEVEN, [small_request("z_image", num_inference_steps=12)]),
        "ControlNet": (z_image, {"controlnet": controlnet}, UNEVEN, [small_request("z_image", control_image=image[0])]),
    }


@pytest.fixture(scope="module")
def results(jobs, tmp_path_factory):
    on_ranks = {
        name: ("generate_latents", model, options | layout | {"device": "cpu"}, requests)
        for name, (model, options, layout, requests) in jobs.items()
    }
    return run_on_ranks(3, on_ranks, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", JOBS)
def test_every_rank_gets_the_result_of_one_device(name, jobs, results, monkeypatch):
    model, options, _, requests = jobs[name]
    with Engine(model, device="cpu", **options) as engine:
        skip_vae_decoding(engine, monkeypatch)
        expected = engine.generate(requests)
    for on_rank in results[name]:
        for result, alone in zip(on_rank, expected, strict=True):
            assert isinstance(result, Result), result
            assert difference(result.latents, alone.latents) <= FINAL_LATENTS
            assert (result.token_ids, result.warnings) == (alone.token_ids, alone.warnings)
            assert result.timings.get("cached_steps") == alone.timings.get("cached_steps") != 0


@pytest.mark.parametrize(
    ("layers", "shares", "counts"),
    [(32, (1, 1, 1), [11, 11, 10]), (32, (12, 10, 10), [12, 10, 10]), (30, (2, 1), [20, 10]), (3, (99, 1), [2, 1])],
)
def test_layers_are_divided_in_proportion(layers, shares, counts):
    ranges = split_layers(layers, shares)
    assert [len(own) for own in ranges] == counts
    assert [number for own in ranges for number in own] == list(range(layers))


def rank_of(model, rank, ranks, **options):
    """Return one pipeline rank's model, without storage."""
    layout, ar_layout = World(Degrees(pipeline_parallel_size=ranks), rank).layouts()
    return build_on_meta(open_family(model, Options(**options))[1], BuildConfig(layout=layout, ar_layout=ar_layout))


def test_more_ranks_than_layers_are_refused(models):
    with pytest.raises(InputError, match="only 3 layers"):
        rank_of(models("tiny-instruct"), 0, ranks=4)


@pytest.mark.parametrize("name", ["hunyuan", "glm_image", "qwen_image21", "krea2", "ControlNet"])
def test_every_rank_checks_all_tensors_and_one_reads_each_layer(name, jobs):
    model, options, *_ = jobs[name]
    whole = rank_of(model, 0, ranks=1, **options).weight_loaders()
    on_ranks = [rank_of(model, rank, ranks=2, **options).weight_loaders() for rank in range(2)]
    for loaders in on_ranks:
        assert {key: (own.shape, own.is_used) for key, own in loaders.items()} == {
            key: (own.shape, own.is_used) for key, own in whole.items()
        }
    readers = {key: sum(loaders[key].load is not None for loaders in on_ranks) for key in whole if whole[key].load}
    split = r"(model|language_model|text_encoder|transformer)\.(layers|transformer_blocks)\.|control_layers"
    assert readers == {key: 1 if re.search(split, key) else 2 for key in readers}


def test_a_rank_knows_what_a_lora_for_other_ranks_layers_targets(jobs):
    """Otherwise it would group a decode step's requests differently, or capture what the others cannot."""
    model, _, _, (*_, request) = jobs["hunyuan"]
    first = rank_of(model, 0, ranks=3)
    job = Job(None, print, True, World(), 0)
    next(LoRAManager(first, BuildConfig()).wrap(lambda job: iter([None]), request)(job))
    assert job.lora.applies_to(first.ar_model)
    assert job.lora.has_experts
    assert not any(job.lora.weights.values())


def test_a_middle_rank_passes_each_micro_batch_on_before_it_runs_the_next():
    events = []

    class Recorder(Communicator):
        def send(self, x, target):
            events.append(f"send {len(x)} to {target}")
            return super().send(x, target)

        def receive(self, output, source):
            events.append(f"receive {len(output)} from {source}")
            return super().receive(output, source)

    def run(index, numbers, states):
        events.append(f"run {len(states[0])} through {list(numbers)}")
        return states

    group = Group(1, 3, Recorder(1, 3, Traffic()))
    run_pipeline(group, split_layers(6, (1, 1, 1)), [(torch.zeros(5, 2),), (torch.zeros(7, 2),)], run)
    assert events == [
        "receive 5 from 0",
        "run 5 through [2]",
        "receive 7 from 0",
        "run 5 through [3]",
        "send 5 to 2",
        "run 7 through [2, 3]",
        "send 7 to 2",
    ]


class HandsOver(TwoStageProgram):
    """Its AR phase caches `kv`, which is `[layers, tokens, 2, heads, head_dim]`. Its result is the KV that arrives."""

    def __init__(self, kv=None):
        self.kv = kv

    def run_ar_phase(self, job):
        lease = job.lease()
        lease.import_kv(torch.arange(self.kv.shape[1]).numpy(), self.kv.unbind(3))
        yield from ()
        return Handoff({}, lease=lease)

    def run_denoise_phase(self, job, handoff):
        yield from handoff.wait_for_transfer(job, 99)
        self.kv = handoff.lease.export_kv()
        yield None


def test_a_handoff_reaches_a_stage_that_divides_the_layers_and_heads_differently():
    kv, handoffs = torch.randn(5, 4, 2, 2, 8, generator=torch.manual_seed(0)), []

    def start_rank(layers, heads, emit):
        pool = PagePool(PageShape(len(layers), len(heads), 8, kv.dtype, layers.start), 8, CPU)
        transfer = KVTransfer(SharedMemory(CPU, {}, 30), World(), PrefixCache(pool, 0), heads)
        return transfer, Job(pool, emit, True, World(), 0)

    def run_transfers(steps):
        work = next(steps)
        while isinstance(work, Transfer):
            work = steps.send(work.run(NO_LORA))

    with ExitStack() as running:
        for layers, head in itertools.product([range(2), range(2, 5)], range(2)):
            transfer, job = start_rank(layers, [head], handoffs.append)
            steps = transfer.send(HandsOver(kv[layers, :, :, head, None]), job)
            run_transfers(running.enter_context(closing(steps)))
        transfer, job = start_rank(range(1, 4), [0, 1], lambda event: None)
        run_transfers(transfer.receive(program := HandsOver(), handoffs, job))
    assert torch.equal(program.kv, kv[1:4])
