"""What a denoising step costs besides its arithmetic: waiting for the host, for other ranks and for a link."""

from unittest.mock import Mock

import pytest
import torch
from torch.overrides import TorchFunctionMode

from diptych.bench.shares import SimulatedRank
from diptych.config.interconnect import Link
from diptych.engine.executor import heartbeat
from diptych.engine.executor.health import Watchdog
from diptych.engine.executor.messages import WorkerStatus
from diptych.layers.lanes import run_in_lanes
from diptych.parallel import Degrees, simulation
from support import small_request

LINK = Link("slow", bytes_per_second=1000, call_seconds=0.5)


class Clock:
    """Stands in for the module `time`. It moves only when it is told to sleep."""

    now = 0.0

    def perf_counter(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(simulation, "time", clock)
    monkeypatch.setattr("diptych.bench.shares.time", clock)
    return clock


def test_simulated_calls_take_turns_on_the_link_and_overlap_with_arithmetic(clock):
    layout, _ = simulation.SimulatedWorld(Degrees(4, 2), LINK).layouts()
    x = torch.ones(1000)
    layout.tensor.all_reduce(x)
    assert clock.now == 0.5 + 6  # twice three quarters of 4000 bytes
    clock.now = 10
    scattered, gathered = layout.tensor.start_reduce_scatter(x), layout.ulysses.start_all_gather(x, 2000)
    clock.sleep(5)
    assert (scattered().shape, clock.now) == ((250,), 15)  # hidden
    assert (gathered().shape, clock.now) == ((2000,), 10 + 3.5 + 4.5)


def test_a_pipelines_fill_and_drain_are_added_to_its_first_stage(models, clock):
    options = {"device": "cpu", "pipeline_parallel_size": 2, "max_num_seqs": 2}
    with SimulatedRank(str(models("z_image")), options) as rank:
        rank.use(LINK)
        step = rank.eager_step([small_request("z_image", height=32, width=32, seed=seed) for seed in range(2)])
        assert step.images == 2
        assert step.messages
        # Four micro-batches take 4 s on a stage and 1 s on the link. Alone, the first stage ends after 16 s, and four
        # returns. Really the last micro-batch then needs a hop, the second stage and its own return.
        pass_ms = rank.with_fill_and_drain(20_000 / 2, step._replace(messages=[500] * 4)) * 2
        assert pass_ms == 16_000 + 1000 + 4000 + 1000


class HostReads(TorchFunctionMode):
    """Counts the calls that would wait for a GPU to read a tensor."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("__bool__", "item", "tolist", "cpu", "numpy"):
            self.count += 1
        return function(*args, **kwargs or {})


def test_a_step_waits_once_for_the_device_and_once_for_the_ranks_however_many_images_it_has(models):
    request = small_request("z_image", height=32, width=32, num_inference_steps=5, n=2, sampler="unipc")
    with SimulatedRank(str(models("z_image")), {"device": "cpu", "tensor_parallel_size": 2, "max_num_seqs": 3}) as rank:
        rank.world.all_reduce_min = exchanges = Mock(wraps=rank.world.all_reduce_min)
        counts = []
        with HostReads() as reads:
            for tick in rank.ticks([request] * 3):
                if tick.images == 6:
                    counts.append((reads.count, exchanges.call_count))
                reads.count = exchanges.call_count = 0
    assert counts[1:] == [(1, 1)] * (len(counts) - 1) != []  # the first also prepares the pass


def test_pipeline_ranks_at_different_calls_of_a_long_pass_do_not_hang():
    def first_error(*progress):
        watchdog = Watchdog(timeout=6, ranks_per_layer=2)
        for second in range(1, 100):
            statuses = [WorkerStatus(state="running", heartbeat=second, progress=each) for each in progress]
            if watchdog.check(dict(enumerate(statuses)), elapsed=1):
                return second
        return None

    assert first_error((1, 4), (1, 4), (1, 8), (1, 8)) == 61  # as when all ranks are in the same operation
    assert first_error((1, 4), (1, 4), (1, 8), (1, 7)) == 7
    assert first_error((1, 4), (1, 4), (2, 0), (2, 0)) == 7


def test_a_rank_whose_second_micro_batch_runs_is_not_asleep(monkeypatch):
    statuses = []
    monkeypatch.setattr(heartbeat.time, "clock_gettime", lambda clock: 0.0)  # the loop's thread uses no CPU

    def send(status):
        statuses.append(status)
        raise InterruptedError

    def observe(lane=None):
        with pytest.raises(InterruptedError):
            beat.run()

    beat = heartbeat.Heartbeat(0, "cpu", send)
    observe()
    run_in_lanes(lambda lane: lane.pass_turn(), observe, torch.device("cpu"))
    assert [status.asleep for status in statuses] == [True, False]
