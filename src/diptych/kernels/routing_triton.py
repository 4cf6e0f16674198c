"""`moe.route` in Triton, and the sort by expert that the grouped GEMM needs."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from diptych.kernels import MANY_TOKENS
from diptych.kernels.gemm_triton import TILE_ROWS, SortedTokens
from diptych.kernels.launch_triton import launch, pdl_options, pdl_wait, prefetch_lines
from diptych.kernels.moe import ExpertWeights

_CHOOSING_TOKENS = 32  # of one program, beyond decoding


class Routing(NamedTuple):
    """The experts that the router chose. Each tensor is `[tokens, top_k + shared]`."""

    choices: Tensor
    gates: Tensor
    rows: Tensor | None = None  # each (token, expert) pair's row in the sorted order; None if they are not sorted
    groups: SortedTokens | None = None


@triton.jit(do_not_specialize=["count"])
def _logits(
    x: tl.tensor, router: tl.tensor, parts: tl.tensor, count: int, E: tl.constexpr, K: tl.constexpr,
    SPAN: tl.constexpr, BT: tl.constexpr, BE: tl.constexpr, BK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Compute the router's logits as partial sums, each over `SPAN` input channels."""
    if PDL and SPAN == BK:  # while decoding, each program's share of the router is small
        sectors = tl.minimum(tl.program_id(1) * SPAN + 8 * tl.arange(0, SPAN // 8), K - 1)
        prefetch_lines(router + tl.minimum(tl.arange(0, BE), E - 1)[:, None] * K + sectors[None, :])
    pdl_wait(PDL)
    tokens = (tl.program_id(0) * BT + tl.arange(0, BT))[:, None].to(tl.int64)
    experts = tl.arange(0, BE)
    total = tl.zeros((BT, BE), tl.float32)
    for k in range(0, SPAN, BK):
        columns = tl.program_id(1) * SPAN + k + tl.arange(0, BK)[None, :]
        left = tl.load(x + tokens * K + columns, (tokens < count) & (columns < K), 0.0)
        right = tl.load(router + experts[:, None] * K + columns, (experts < E)[:, None] & (columns < K), 0.0)
        # Two 16-bit halves carry the float32 weights through the tensor cores.
        high = right.to(left.dtype)
        low = (right - high.to(tl.float32)).to(left.dtype)
        total = tl.dot(left, high.T, tl.dot(left, low.T, total))
    at = (tl.program_id(1) * count + tokens) * E + experts[None, :]
    tl.store(parts + at, total, (tokens < count) & (experts < E)[None, :])


@triton.jit(do_not_specialize=["count", "ep_rank"])
def _choose(
    parts: tl.tensor, choices: tl.tensor, gates: tl.tensor, ranks: tl.tensor, loads: tl.tensor, count: int,
    ep_rank: int, EP_SIZE: tl.constexpr, PARTS: tl.constexpr, E: tl.constexpr, TOP_K: tl.constexpr,
    SHARED: tl.constexpr, BT: tl.constexpr, BE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Add up the partial logits, and store each token's top-k experts with their softmax weights.

    With `ranks`, also count each expert's tokens in `loads`, and store each token's position among them.
    """
    pdl_wait(PDL, LAUNCH_FIRST=True)
    tokens = (tl.program_id(0) * BT + tl.arange(0, BT))[:, None]
    experts = tl.arange(0, BE)[None, :]
    inside = (tokens < count) & (experts < E)
    logits = tl.zeros((BT, BE), tl.float32)
    for part in tl.static_range(PARTS):
        logits += tl.load(parts + (part * count + tokens) * E + experts, inside, 0.0)
    # A token whose logits are NaN must still name real experts, or it would harm its neighbors.
    logits = tl.where(experts < E, tl.where(logits > -1e30, logits, -1e30), -float("inf"))

    left, place = logits, tl.full((BT, BE), -1, tl.int32)
    for turn in tl.static_range(TOP_K):
        best = experts == tl.argmax(left, 1)[:, None]
        left, place = tl.where(best, -float("inf"), left), tl.where(best, turn, place)
    share = tl.where(place >= 0, tl.exp(logits - tl.max(logits, 1)[:, None]), 0.0)
    share /= tl.sum(share, 1)[:, None]
    _assign(place, share, tokens, choices, gates, ranks, loads, count, ep_rank, EP_SIZE, E, TOP_K, SHARED, BE)


@triton.jit(do_not_specialize=["count", "ep_rank"])
def _adopt(
    top_experts: tl.tensor, top_gates: tl.tensor, choices: tl.tensor, gates: tl.tensor, ranks: tl.tensor,
    loads: tl.tensor, count: int, ep_rank: int, EP_SIZE: tl.constexpr, E: tl.constexpr, TOP_K: tl.constexpr,
    SHARED: tl.constexpr, BT: tl.constexpr, BE: tl.constexpr,
) -> None:  # fmt: skip
    """Do what `_choose` does, for tokens whose top-k experts and their weights are already known."""
    tokens = (tl.program_id(0) * BT + tl.arange(0, BT))[:, None]
    place, share = tl.full((BT, BE), -1, tl.int32), tl.zeros((BT, BE), tl.float32)
    for turn in tl.static_range(TOP_K):
        at = tokens * TOP_K + turn
        best = tl.arange(0, BE)[None, :] == tl.load(top_experts + at, tokens < count, -1)
        place, share = tl.where(best, turn, place), tl.where(best, tl.load(top_gates + at, tokens < count, 0.0), share)
    _assign(place, share, tokens, choices, gates, ranks, loads, count, ep_rank, EP_SIZE, E, TOP_K, SHARED, BE)


@triton.jit
def _assign(
    place: tl.tensor, share: tl.tensor, tokens: tl.tensor, choices: tl.tensor, gates: tl.tensor, ranks: tl.tensor,
    loads: tl.tensor, count: int, ep_rank: int, EP_SIZE: tl.constexpr, E: tl.constexpr, TOP_K: tl.constexpr,
    SHARED: tl.constexpr, BE: tl.constexpr,
) -> None:  # fmt: skip
    """Store a block of tokens' choices. `place` is each expert's place in a token's top k, or -1."""
    experts = tl.arange(0, BE)[None, :]
    chosen = (tokens < count) & (experts < E) & (place >= 0)
    HELD: tl.constexpr = E // EP_SIZE
    pairs, here = tokens * (TOP_K + SHARED), experts // HELD == ep_rank
    tl.store(choices + pairs + place, tl.where(here, experts % HELD, -1), chosen)
    tl.store(gates + pairs + place, share, chosen)
    for shared in tl.static_range(SHARED):
        mine = tl.where(tokens % EP_SIZE == ep_rank, HELD + shared, -1)
        tl.store(choices + pairs + TOP_K + shared, mine, tokens < count)
        tl.store(gates + pairs + TOP_K + shared, 1.0, tokens < count)
        if ranks is not None:
            tl.store(ranks + pairs + TOP_K + shared, tokens // EP_SIZE, tokens < count)
    if ranks is not None:
        # The order within an expert varies from run to run. No row's result depends on it.
        taken = chosen.to(tl.int32)
        before = tl.atomic_add(loads + tl.arange(0, BE), tl.sum(taken, 0), tl.arange(0, BE) < E, sem="relaxed")
        tl.store(ranks + pairs + place, before[None, :] + tl.cumsum(taken, 0) - 1, chosen)


@triton.jit(do_not_specialize=["count", "shared_load", "first", "most_tiles"])
def _place(
    choices: tl.tensor, rows: tl.tensor, loads: tl.tensor, sources: tl.tensor, tile_experts: tl.tensor,
    tile_count: tl.tensor, offsets: tl.tensor, count: int, shared_load: int, first: int, most_tiles: int,
    E: tl.constexpr, SHARED: tl.constexpr, CHOICES: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr,
    BE: tl.constexpr,
) -> None:  # fmt: skip
    """Give each (token, expert) pair its row in the sorted order. Store each row's token and each tile's expert."""
    experts = tl.arange(0, BE)
    load = tl.load(loads + first + experts, experts < E, 0)
    load = tl.where((experts >= E) & (experts < E + SHARED), shared_load, load)
    tiles = tl.cdiv(load, TILE)
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)

    choice = tl.load(choices + index, index < count * CHOICES, -1)
    live, earlier = choice >= 0, experts[None, :] < choice[:, None]
    row = tl.sum(tl.where(earlier, tiles[None, :], 0), 1) * TILE + tl.load(rows + index, live, 0)
    tl.store(rows + index, row, live)
    tl.store(sources + row, index // CHOICES, live)

    if tl.program_id(0) * BLOCK < most_tiles:
        finished = tl.cumsum(tiles, 0)[None, :] <= index[:, None]
        tl.store(tile_experts + index, tl.sum(finished.to(tl.int32), 1), index < most_tiles)
        tl.store(tile_count, tl.sum(tiles))
        tl.store(offsets + experts, tl.cumsum(tiles, 0) - tiles, experts < E + SHARED)
        tl.store(offsets + E + SHARED, tl.sum(tiles))


def route(x: Tensor, weights: ExpertWeights) -> Routing:
    """Route `x [tokens, width]`. If there are too many tokens for the GEMV, also sort them by expert."""
    if len(x) < MANY_TOKENS:
        choices, gates = _new_choices(x, weights.top_k + weights.shared)
        _launch_choose(x, weights, choices, gates)
        return Routing(choices, gates)
    return _sort(x, weights, functools.partial(_launch_choose, x, weights))


def top_experts(x: Tensor, weights: ExpertWeights) -> tuple[Tensor, Tensor]:
    """Return each token's `top_k` experts, numbered over all ranks, and their routing weights."""
    experts, gates = _new_choices(x, weights.top_k)
    _launch_choose(x, weights._replace(ep_rank=0, ep_size=1), experts, gates)
    return experts, gates


def sort_by_expert(experts: Tensor, gates: Tensor, weights: ExpertWeights) -> Routing:
    """Finish `route`, given the tokens' `top_experts`."""
    count, routed = len(experts), len(weights.router)

    def adopt(*outputs: Tensor) -> None:
        launch(_adopt, (triton.cdiv(count, _CHOOSING_TOKENS),))(
            experts, gates, *outputs, count, weights.ep_rank, weights.ep_size, routed, weights.top_k, weights.shared,
            _CHOOSING_TOKENS, _block_experts(routed),
        )  # fmt: skip

    return _sort(experts, weights, adopt)


def _block_experts(routed: int) -> int:
    return max(triton.next_power_of_2(routed), 16)


def _new_choices(x: Tensor, per_token: int) -> tuple[Tensor, Tensor]:
    return x.new_empty(len(x), per_token, dtype=torch.int32), x.new_empty(len(x), per_token, dtype=torch.float32)


def _launch_choose(
    x: Tensor,
    weights: ExpertWeights,
    choices: Tensor,
    gates: Tensor,
    rows: Tensor | None = None,
    loads: Tensor | None = None,
) -> None:
    """Fill `choices` and `gates`, whose columns after the first `top_k` are those of shared experts."""
    count, width = x.shape
    routed, shared, few = len(weights.router), choices.shape[1] - weights.top_k, count < MANY_TOKENS
    block_experts = _block_experts(routed)

    # The width is split among programs, or a few tokens would leave one to read the whole router.
    span, block_tokens = (128, 16) if few else (1024, 128)
    parts = x.new_empty(triton.cdiv(width, span), count, routed, dtype=torch.float32)
    launch(_logits, (triton.cdiv(count, block_tokens), len(parts)))(
        x, weights.router, parts, count, routed, width, span, block_tokens, block_experts, 128 if few else 64,
        **pdl_options(x.device),
    )  # fmt: skip

    block_tokens = 1 if few else _CHOOSING_TOKENS
    launch(_choose, (triton.cdiv(count, block_tokens),))(
        parts, choices, gates, rows, loads, count, weights.ep_rank, weights.ep_size, len(parts), routed,
        weights.top_k, shared, block_tokens, block_experts, num_warps=1 if few else 4, **pdl_options(x.device),
    )  # fmt: skip


def _sort(x: Tensor, weights: ExpertWeights, choose: Callable[[Tensor, Tensor, Tensor, Tensor], None]) -> Routing:
    """Sort the tokens `x` by expert. `choose` fills the choices, the gates, the rows within an expert and the loads."""
    count, shared, per_token = len(x), weights.shared, weights.top_k + weights.shared
    choices, gates = _new_choices(x, per_token)
    rows, loads = torch.empty_like(choices), choices.new_zeros(len(weights.router))
    choose(choices, gates, rows, loads)

    most_tiles = count * per_token // TILE_ROWS + weights.held + shared
    groups = SortedTokens(
        choices.new_full((most_tiles * TILE_ROWS,), -1),
        choices.new_empty(most_tiles),
        choices.new_empty(1),
        choices.new_empty(weights.held + shared + 1),
    )
    launch(_place, (triton.cdiv(max(count * per_token, most_tiles), 128),))(
        choices, rows, loads, *groups, count, len(range(weights.ep_rank, count, weights.ep_size)),
        weights.ep_rank * weights.held, most_tiles, weights.held, shared, per_token, TILE_ROWS, 128,
        triton.next_power_of_2(weights.held + shared),
    )  # fmt: skip
    return Routing(choices, gates, rows, groups)
