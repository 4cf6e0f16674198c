"""Estimates a layout's step, token and throughput from the model's load, the cards and their links.

Nothing is timed, because every rank must arrive at the same numbers. The constants are fitted to one H200, and
docs/parallelism.md compares the estimates with its measurements. Encoders, prefills and the VAE are left out.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from diptych.config.interconnect import LINKS
from diptych.engine.planning.cards import Card
from diptych.engine.planning.costs import useful_pass_tokens
from diptych.engine.planning.loads import Load
from diptych.engine.planning.memory_plan import MemoryPlan
from diptych.engine.planning.topology import Topology
from diptych.engine.planning.workload import Workload
from diptych.layers.overlap_policy import OverlapPolicy
from diptych.parallel import Degrees, Layout
from diptych.parallel.world import World
from diptych.runtime.work import DECODE, DENOISE

# The memory traffic of a layer beside its matmuls and attention, in bytes for each value of the hidden states.
_TOKENWISE_BYTES = 70  # norms, RoPE, activations and quantization
_BYTES_PER_EXPERT = 17  # gathering a token's rows for its experts, and summing their results
_TENSOR_PARALLEL_BYTES = 24  # what every TP rank repeats, unless the tokens are scattered
_RING_BYTES = 28  # merging one block's attention into the total, in float32

_DENOISING_LAYER_SECONDS = 100e-6  # however few tokens there are
_DECODING_LAYER_SECONDS = 30e-6
_SINGLE_TOKEN_LAYER_SECONDS = 16e-6  # in 8 bits
_CUSTOM_ALL_REDUCE_SECONDS = 10e-6  # of decoding over NVLink

# The share that is hidden of the shorter of a layer's arithmetic and its communication.
_HIDDEN_BY_ROWS = 0.85
_HIDDEN_BY_ROWS_OVER_NVLINK = 0.55  # where a collective takes many more multiprocessors
_HIDDEN_BY_ROWS_OF_EXPERTS_OVER_NVLINK = 0.25  # since each micro-batch also pads the experts' tokens
_HIDDEN_BY_TOKENS = 0.5
_HIDDEN_BY_HEADS = 0.2


class Estimate(NamedTuple):
    """How fast a layout is expected to be. A time is None if the stage has no such work."""

    step_seconds: float | None  # of one request alone
    token_seconds: float | None
    request_seconds: float
    images_per_second: float  # with `max_num_seqs` requests at once


class Offloading(NamedTuple):
    """The bytes that cross the bus to one pipeline rank's GPU."""

    in_a_step: float = 0
    in_a_token: float = 0  # if the token used all weights
    in_a_request: float = 0  # networks that move there for their phase

    @classmethod
    def of(cls, plan: MemoryPlan) -> "Offloading":
        step, token = (plan.streamed_bytes.get(work, 0) for work in (DENOISE, DECODE))
        used = sum(unit.bytes for unit in plan.offloaded_units if unit.work_kinds)
        return cls(step, token, max(used - max(step, token), 0))


@dataclass(frozen=True)
class Estimator:
    """The time of one model, in one precision and one layout. The loads are those of the whole networks."""

    workload: Workload
    denoiser: Load
    ar_model: Load
    degrees: Degrees
    topology: Topology
    offloading: Sequence[Offloading]  # by pipeline rank

    def estimate(self, max_num_seqs: int, most_tokens: float = math.inf) -> Estimate:
        """Return all figures. `most_tokens` is the size up to which images may share a denoising pass."""
        work = self.workload
        moving = max(each.in_a_request for each in self.offloading) / self.topology.host_bytes_per_second
        pass_tokens = min(useful_pass_tokens(self._layout), most_tokens)
        images = min(max(int(pass_tokens) // (work.branches * work.branch_tokens), 1), max_num_seqs)
        step, token = self.step_seconds(), self.token_seconds()
        under_load = work.steps * self.step_seconds(images) / images
        under_load += (work.new_tokens * self.token_seconds(max_num_seqs) + moving) / max_num_seqs
        return Estimate(
            step_seconds=step if work.steps else None,
            token_seconds=token if self.ar_model.layers else None,
            request_seconds=work.steps * step + work.new_tokens * token + moving,
            images_per_second=1 / max(under_load, 1e-6),
        )

    def step_seconds(self, images: int = 1) -> float:
        """Return the time of a denoising pass that so many images share.

        In a pipeline each row is a micro-batch. The first passes through all ranks, and the others follow it at the
        pace of the slowest rank.
        """
        degrees, load = self.degrees, self.denoiser
        rows = images * math.ceil(self.workload.branches / degrees.cfg_parallel_size)
        micro_batches = rows if degrees.pipeline_parallel_size > 1 else 1
        rank_seconds = []
        for card, layers, offloading in self._pipeline_ranks(load):
            computing = layers * self._layer_seconds(card, rows // micro_batches)
            rank_seconds.append(max(computing, offloading.in_a_step / self.topology.host_bytes_per_second))
        seconds = sum(rank_seconds) + (micro_batches - 1) * max(rank_seconds)
        if degrees.pipeline_parallel_size > 1:
            hop = self.topology.link_across(degrees.ranks).seconds(2 * self._own_tokens * load.width)
            seconds += degrees.pipeline_parallel_size * hop  # the last rank sends its result back to the others
        return seconds

    def token_seconds(self, sequences: int = 1) -> float:
        """Return the time of a decode step, which is that of reading the weights that its tokens use."""
        degrees, load, tensor = self.degrees, self.ar_model, self.degrees.ar_tensor_parallel_size
        if not load.layers:
            return 0
        used_share = 1 - (1 - load.active_bytes / load.bytes) ** sequences
        link, layer_latency = self.topology.link_across(tensor), _DECODING_LAYER_SECONDS
        if sequences == tensor == 1 and load.has_8_bit_inputs:
            layer_latency = _SINGLE_TOKEN_LAYER_SECONDS
        if tensor > 1:
            is_nvlink = link.bytes_per_second >= LINKS["nvlink"].bytes_per_second
            sent = 2 * (tensor - 1) / tensor * 2 * sequences * load.width
            all_reduce = _CUSTOM_ALL_REDUCE_SECONDS if is_nvlink else link.seconds(sent)
            layer_latency += 2 * all_reduce
        seconds = 0.0
        for card, layers, offloading in self._pipeline_ranks(load):
            layer_bytes = used_share * load.bytes / load.layers / tensor
            seconds += layers * (layer_bytes / card.memory_bytes_per_second + layer_latency)
            seconds += used_share * offloading.in_a_token / self.topology.host_bytes_per_second
        if degrees.pipeline_parallel_size > 1:
            seconds += self.topology.link_across(degrees.ranks).seconds(0, calls=degrees.pipeline_parallel_size)
        return seconds

    @property
    def _own_tokens(self) -> float:
        """The tokens of one row that a rank computes."""
        return self.workload.branch_tokens / (self.degrees.ulysses_degree * self.degrees.ring_degree)

    def _pipeline_ranks(self, load: Load) -> list[tuple[Card, int, Offloading]]:
        """Return each pipeline rank's card, its number of layers, and what it offloads."""
        ranges = self._layout.layer_ranges(max(load.layers, self.degrees.pipeline_parallel_size))
        return list(zip(self.topology.pipeline_cards(self.degrees), map(len, ranges), self.offloading, strict=True))

    @functools.cached_property
    def _layout(self) -> Layout:
        return World(self.degrees).layouts()[0]

    def _layer_seconds(self, card: Card, rows: int) -> float:
        """Return the time of one layer for so many rows, with the communication that its arithmetic does not hide."""
        tokens = rows * self._own_tokens
        policy = self._overlap_policy
        scatters, share, micro_batches = policy.scatters(int(tokens)), 0.0, 1
        chunk_queries = tokens * (
            self.denoiser.query_heads // (2 * policy.tensor_parallel_size * policy.ulysses_degree)
        )
        if rows > 1 and policy.cuts_rows(int(rows // 2 * self._own_tokens)):
            over_nvlink = _HIDDEN_BY_ROWS_OF_EXPERTS_OVER_NVLINK if policy.has_experts else _HIDDEN_BY_ROWS_OVER_NVLINK
            share, micro_batches = over_nvlink if policy.has_nvlink else _HIDDEN_BY_ROWS, 2
        elif policy.cuts_tokens(int(tokens)):
            share, micro_batches = _HIDDEN_BY_TOKENS, 2
        elif not policy.has_nvlink and policy.cuts_heads(int(chunk_queries), has_cached_kv=False):
            share = _HIDDEN_BY_HEADS
        collectives, ring = self._collective_seconds(tokens, scatters, micro_batches), self._ring_seconds(tokens)
        arithmetic = rows * self._arithmetic_seconds(card, scatters) + _DENOISING_LAYER_SECONDS
        # A block of the ring travels while the one before it is attended to.
        hidden = min(rows * self._attention_flops / card.flops * (1 - 1 / self.degrees.ring_degree), ring)
        hidden = max(hidden, share * min(arithmetic, collectives))
        return arithmetic + collectives + ring - hidden

    @property
    def _overlap_policy(self) -> OverlapPolicy:
        if any(map(any, self.offloading)):
            return OverlapPolicy()
        tensor, ulysses = self.degrees.tensor_parallel_size, self.degrees.ulysses_degree
        has_nvlink = self.topology.link_across(tensor * ulysses).bytes_per_second >= LINKS["nvlink"].bytes_per_second
        return OverlapPolicy(tensor, ulysses, has_nvlink=has_nvlink, has_experts=self.denoiser.experts_per_token > 0)

    def _arithmetic_seconds(self, card: Card, scatters: bool) -> float:
        """Return the time that a rank computes for one row in one layer."""
        degrees, load, tokens = self.degrees, self.denoiser, self._own_tokens
        tensor, ring = degrees.tensor_parallel_size, degrees.ring_degree
        flops = tokens * load.token_flops / max(load.layers, 1) / tensor + self._attention_flops
        traffic = (_TOKENWISE_BYTES + _BYTES_PER_EXPERT * load.experts_per_token) / tensor
        if tensor > 1 and not scatters:
            traffic += _TENSOR_PARALLEL_BYTES
        if ring > 1:
            traffic += _RING_BYTES * ring / tensor
        return flops / card.flops + traffic * tokens * load.width / card.memory_bytes_per_second

    @property
    def _attention_flops(self) -> float:
        """The attention of one row in one layer, on the rank with the most heads."""
        degrees, load = self.degrees, self.denoiser
        heads = math.ceil(load.query_heads / (degrees.tensor_parallel_size * degrees.ulysses_degree))
        return 4 * self.workload.branch_tokens**2 / degrees.ring_degree * heads * load.head_dim

    @property
    def _kv_bytes(self) -> float:
        """The size of one token's keys and values in one layer, on a tensor-parallel rank."""
        tensor, load = self.degrees.tensor_parallel_size, self.denoiser
        return 2 * 2 * max(load.kv_heads, tensor * self.degrees.ulysses_degree) * load.head_dim / tensor

    def _collective_seconds(self, tokens: float, scatters: bool, micro_batches: int) -> float:
        """Return the time that tensor parallelism and Ulysses keep a rank's links busy in one layer."""
        load, link_across = self.denoiser, self.topology.link_across
        tensor, ulysses = self.degrees.tensor_parallel_size, self.degrees.ulysses_degree
        seconds = 0.0
        if tensor > 1:  # attention and the MLP each have an all-reduce, or a reduce-scatter and an all-gather
            gathered_bytes = 1 if scatters and load.has_8_bit_inputs else 2
            sent = 2 * (tensor - 1) / tensor * tokens * load.width * (2 + gathered_bytes)
            seconds += link_across(tensor).seconds(sent, calls=4 * micro_batches if scatters else 2)
        if ulysses > 1:  # queries, keys and values go out, and the results come back
            query_bytes = 2 * load.query_heads * load.head_dim / tensor
            sent = (ulysses - 1) / ulysses * tokens * (2 * query_bytes + self._kv_bytes)
            seconds += link_across(tensor * ulysses).seconds(sent, calls=2 * micro_batches)
        return seconds

    def _ring_seconds(self, tokens: float) -> float:
        """Return the time that one layer's keys and values take to visit the other ranks of a ring."""
        degrees = self.degrees
        link = self.topology.link_across(degrees.tensor_parallel_size * degrees.ulysses_degree * degrees.ring_degree)
        return (degrees.ring_degree - 1) * link.seconds(tokens * self._kv_bytes)
