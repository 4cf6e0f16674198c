"""Micro-batches and scattered tokens, without processes. `tests/distributed` compares whole layouts."""

import threading

import numpy as np
import pytest
import torch

from diptych.config.interconnect import link_of
from diptych.kernels.attention import HeadNorm, RopeAngles
from diptych.kernels.matrix import quantize_int8
from diptych.kernels.norm import Norm
from diptych.layers.attention import Attention
from diptych.layers.batch import CutBatch, Row, shard_rows
from diptych.layers.build_config import BuildConfig
from diptych.layers.lanes import run_in_lanes
from diptych.layers.micro_batches import MicroBatch, join, run_overlapped, split
from diptych.layers.overlap_policy import OverlapPolicy
from diptych.layers.rope import axial_rope
from diptych.layers.sequence_parallel import SequenceShard
from diptych.parallel import Degrees, Layout
from diptych.parallel.simulation import SimulatedWorld
from diptych.parallel.world import World

CPU = torch.device("cpu")
TP2 = Degrees(tensor_parallel_size=2, ar_tensor_parallel_size=2)


def rows_of(*lengths):
    return [Row(np.arange(length)[:, None], [(0, length)]) for length in lengths]


def test_each_part_gets_its_own_tokens_and_positions():
    layout, _ = World(Degrees(ulysses_degree=2), rank=1).layouts()
    batch = shard_rows(rows_of(2, 3, 7), layout, CPU)
    numbers = batch.seq_shard.split(torch.arange(12))
    assert numbers.tolist() == [3, 4, 4, 9, 10, 11, 11]  # the second half of each part, padded
    norm, angles = Norm(torch.ones(7), token_types=numbers), RopeAngles(batch.positions, batch.positions)
    parts = split(MicroBatch((numbers,), (norm, angles, batch), batch))
    assert [part.batch.seq_shard.tokens for part in parts] == [5, 7]
    for (own,), (own_norm, own_angles, own_batch), expected_batch in parts:
        assert torch.equal(own_norm.token_types, own)
        assert own_norm.weight is norm.weight
        assert own_batch is expected_batch
        assert torch.equal(own_angles.cos, own_batch.positions)
    assert torch.equal(join([part.states for part in parts])[0], numbers)


@pytest.mark.parametrize(
    ("lengths", "link", "offloads", "own_tokens"),
    [
        ((5, 8), "pcie4", False, [3, 4]),
        ((13,), "pcie4", False, [4, 4]),
        ((13,), "nvlink", False, [7]),
        ((5, 8), "pcie4", True, [13]),
    ],
)
def test_the_link_and_offloading_decide_which_tokens_a_block_gets(lengths, link, offloads, own_tokens):
    layout = BuildConfig(layout=SimulatedWorld(TP2, link_of(link)).layouts()[0], offloads=offloads).layout
    batch, seen = shard_rows(rows_of(*lengths), layout, CPU), []

    def run(states, batch):
        assert not isinstance(batch, CutBatch)
        seen.append(len(states[0]))
        return states

    (output,) = run_overlapped(run, MicroBatch((torch.ones(13, 4),), (batch,), batch), layout)
    assert (seen, len(output)) == (own_tokens, 13)


def test_attention_outside_a_block_stack_takes_a_cut_batch():
    qkv, attention = torch.randn(12, 2 * 3 * 8, generator=torch.manual_seed(0)), Attention(0, 2, BuildConfig())
    cut, whole = (shard_rows(rows_of(5, 7), layout, CPU) for layout in (World(TP2).layouts()[0], Layout()))
    angles = axial_rope(whole.positions, [4], 100.0)
    assert isinstance(cut, CutBatch)
    torch.testing.assert_close(*(attention(qkv, HeadNorm("rope"), angles, batch) for batch in (cut, whole)))


def test_a_gpu_is_given_only_the_cuts_that_were_measured_to_pay():
    pcie, nvlink = (OverlapPolicy(2, has_nvlink=has_nvlink, has_experts=True) for has_nvlink in (False, True))
    assert [pcie.cuts_rows(tokens) for tokens in (257, 4097)] == [False, True]
    assert [nvlink.scatters(tokens) for tokens in (257, 4097)] == [False, True]
    assert not nvlink.cuts_rows(4097)
    assert OverlapPolicy(4, has_nvlink=True, has_experts=True).cuts_rows(4097)
    assert not OverlapPolicy().cuts_rows(4097)


def test_matmuls_with_one_input_share_one_call_that_sends_8_bits_and_the_scales():
    world, operand = World(TP2), quantize_int8(torch.arange(48.0).view(3, 16), rotation=4)
    gather = SequenceShard(0, tensor=world.layouts()[0].tensor).gather()
    (first, _), (second, _) = gather(operand), gather(operand)
    assert first is second
    assert torch.equal(first.dequantize(), operand.dequantize().repeat(2, 1))  # no peers, so its own rows twice
    assert (world.traffic.calls, world.traffic.bytes) == (1, 3 * (16 + 4))


def test_lanes_take_turns_in_a_fixed_order_under_the_callers_mode():
    order = []

    def work(name, turns):
        def run(lane):
            for _ in range(turns):
                order.append(name)
                lane.pass_turn()
            return name, torch.is_inference_mode_enabled()

        return run

    with torch.inference_mode():
        assert run_in_lanes(work("a", 2), work("b", 4), CPU) == [("a", True), ("b", True)]
    assert "".join(order) == "ababbb"


@pytest.mark.parametrize("failing", [0, 1])
def test_an_error_in_either_lane_is_raised_and_ends_both(failing):
    def endless(lane):
        while True:
            lane.pass_turn()

    def fail(lane):
        lane.pass_turn()
        raise MemoryError("full")

    threads = threading.active_count()
    with pytest.raises(MemoryError, match="full"):
        run_in_lanes(*((fail, endless) if failing == 0 else (endless, fail)), CPU)
    assert threading.active_count() == threads
