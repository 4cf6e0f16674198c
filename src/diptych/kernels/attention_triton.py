"""`attention.rope`, `rope_and_cache` and `attend_paged` in Triton.

Paged attention splits the keys, as in flash-decoding.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from diptych.kernels.attention import BlockTables, HeadNorm, RopeAngles
from diptych.kernels.launch_triton import launch, pdl_options, pdl_wait

# The programs that share one row's keys. Up to `_MOST_FINELY_SPLIT` rows, a batch cannot change a row's sum. More rows
# fill the GPU anyway, and would spend their time on storing and merging the splits.
_SPLITS, _COARSE_SPLITS = 32, 8
_MOST_FINELY_SPLIT = 32
_BLOCK_KEYS = 64
_MERGED_VALUES = 1024  # that one program of the merge reads, which is one warp


@triton.jit
def _rope(
    qkv: tl.tensor, cos: tl.tensor, sin: tl.tensor, q_weight: tl.tensor, k_weight: tl.tensor, q: tl.tensor,
    kv: tl.tensor, slot_mapping: tl.tensor, eps: float, STYLE: tl.constexpr, KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr, HALF: tl.constexpr, BH: tl.constexpr, BD: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Apply QK-norm and RoPE to one token, and write its queries to `q` and its keys and values to `kv`.

    If `kv` is None, the keys are overwritten in `qkv`, and the values stay where they are.
    """
    pdl_wait(PDL, LAUNCH_FIRST=True)
    VISITED: tl.constexpr = GROUP + (1 if kv is None else 2)
    token = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * BH + tl.arange(0, BH))[:, None]
    group, head_in_group = heads // VISITED, heads % VISITED
    is_query, is_value = head_in_group < GROUP, head_in_group > GROUP
    channels = tl.arange(0, BD)[None, :]
    paired = channels < HALF
    inside = (group < KV_HEADS) & paired

    head_starts = qkv + ((token * KV_HEADS + group) * (GROUP + 2) + head_in_group) * 2 * HALF
    source = head_starts + channels
    a, b = tl.load(source, inside, 0.0).to(tl.float32), tl.load(source + HALF, inside, 0.0).to(tl.float32)
    c, s = tl.load(cos + token * HALF + channels, paired, 0.0), tl.load(sin + token * HALF + channels, paired, 0.0)
    original = (a, b)
    if STYLE == "rope_rms":
        a, b = a * c - b * s, b * c + a * s
    if STYLE == "layer_rope":
        mean = tl.sum(a + b, 1)[:, None] / (2 * HALF)
        a, b = tl.where(paired, a - mean, 0.0), tl.where(paired, b - mean, 0.0)
    if STYLE != "rope":
        inverse = tl.rsqrt(tl.sum(a * a + b * b, 1)[:, None] / (2 * HALF) + eps)
        a, b = a * inverse, b * inverse
    if q_weight is not None:
        a *= tl.where(is_query, tl.load(q_weight + channels, paired), tl.load(k_weight + channels, paired))
        at = HALF + channels
        b *= tl.where(is_query, tl.load(q_weight + at, paired), tl.load(k_weight + at, paired))
    if STYLE != "rope_rms":
        a, b = a * c - b * s, b * c + a * s
    rotated = (a, b)

    to_q = q + ((token * KV_HEADS + group) * GROUP + head_in_group) * 2 * HALF
    if kv is None:
        to_kv = head_starts
    else:
        slot = tl.load(slot_mapping + token).to(tl.int64)
        to_kv = kv + ((slot * 2 + head_in_group - GROUP) * KV_HEADS + group) * 2 * HALF
    for half in tl.static_range(2):
        at = half * HALF + channels
        value = tl.where(is_value, original[half], rotated[half])
        tl.store(to_q + at, value, inside & is_query)
        tl.store(to_kv + at, value, inside & ~is_query)


def _launch_rope(
    qkv: Tensor, rotation: RopeAngles, norm: HeadNorm, kv_heads: int, kv: Tensor | None, slot_mapping: Tensor | None
) -> Tensor:
    pairs = rotation.cos.shape[1]
    queries = qkv.shape[1] // (2 * pairs) - 2 * kv_heads
    q, visited = qkv.new_empty(len(qkv), queries, 2 * pairs), queries + kv_heads * (1 if kv is None else 2)
    launch(_rope, (len(qkv), triton.cdiv(visited, 16)))(
        qkv, *rotation, norm.q_weight, norm.k_weight, q, kv, slot_mapping, norm.eps, norm.style, kv_heads,
        queries // kv_heads, pairs, 16, triton.next_power_of_2(pairs), **pdl_options(q.device),
    )  # fmt: skip
    return q


def rope(qkv: Tensor, rotation: RopeAngles, norm: HeadNorm, kv_heads: int) -> tuple[Tensor, Tensor]:
    q = _launch_rope(qkv, rotation, norm, kv_heads, None, None)
    return q, qkv.view(len(qkv), kv_heads, -1, q.shape[2])[:, :, -2:].transpose(1, 2)


def rope_and_cache(qkv: Tensor, rotation: RopeAngles, norm: HeadNorm, kv: Tensor, slot_mapping: Tensor) -> Tensor:
    return _launch_rope(qkv, rotation, norm, kv.shape[2], kv, slot_mapping)


@triton.jit
def _split_length(length: tl.tensor, SPLITS: tl.constexpr, BN: tl.constexpr) -> tl.tensor:
    """Return the number of keys in each split of a sequence, which is a whole number of blocks."""
    return tl.cdiv(length, SPLITS * BN) * BN


@triton.jit
def _load_block(
    head: tl.tensor, pages: tl.tensor, live: tl.tensor, KV_HEADS: tl.constexpr, D: tl.constexpr, BD: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Load one head's keys and values from `pages`. They bypass L1, which could hold what was read before the wait."""
    channels = tl.arange(0, BD)[None, :]
    at, inside = head + pages[:, None].to(tl.int64) * 2 * KV_HEADS * D + channels, live[:, None] & (channels < D)
    return tl.load(at, inside, 0.0, cache_modifier=".cg"), tl.load(at + KV_HEADS * D, inside, 0.0, cache_modifier=".cg")


@triton.jit
def _attend_block(
    query: tl.tensor, block: tl.tuple, live: tl.tensor, state: tl.tuple, scale: float
) -> tuple[tl.tensor, ...]:
    """Add a block of keys and values to the state of an online softmax."""
    keys, values = block
    running_max, denominator, total = state
    scores = tl.where(live[None, :], tl.dot(query, keys.T) * scale, -float("inf"))
    new_max = tl.maximum(running_max, tl.max(scores, 1))
    decay, probabilities = tl.exp(running_max - new_max), tl.exp(scores - new_max[:, None])
    total = tl.dot(probabilities.to(values.dtype), values, total * decay[:, None])
    return new_max, denominator * decay + tl.sum(probabilities, 1), total


@triton.jit(do_not_specialize=["table_width"])
def _attend_split(
    q: tl.tensor, kv: tl.tensor, pages: tl.tensor, rows: tl.tensor, lengths: tl.tensor, sums: tl.tensor,
    weights: tl.tensor, table_width: int, scale: float, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr,
    SPLITS: tl.constexpr, BG: tl.constexpr, BD: tl.constexpr, BN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Attend to one split of a sequence's keys. Store the result in `sums`, and its log-sum-exp in `weights`.

    The tables and the KV of earlier steps are older than the QKV matmul, so they can be read before the wait.
    """
    split, kv_head, row = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    length, table = tl.load(lengths + row).to(tl.int32), pages + tl.load(rows + row) * table_width
    first = split * _split_length(length, SPLITS, BN)
    if first >= length:
        return
    head, places = kv + kv_head * D, tl.arange(0, BN)
    first_live = first + places < length
    first_pages = tl.load(table + first + places, first_live, 0)
    block = _load_block(head, first_pages, first_live, KV_HEADS, D, BD)
    pdl_wait(PDL)

    members, channels = tl.arange(0, BG), tl.arange(0, BD)[None, :]
    heads = (row * KV_HEADS + kv_head) * GROUP + members
    inside = (members < GROUP)[:, None] & (channels < D)
    query = tl.load(q + heads[:, None] * D + channels, inside, 0.0)
    if PDL:  # noqa: SIM102
        if first + BN > length - tl.num_programs(2):  # every token of this step may belong to this sequence
            block = _load_block(head, first_pages, first_live, KV_HEADS, D, BD)
    state = tl.full((BG,), -float("inf"), tl.float32), tl.zeros((BG,), tl.float32), tl.zeros((BG, BD), tl.float32)
    state = _attend_block(query, block, first_live, state, scale)
    for start in range(first + BN, tl.minimum(first + _split_length(length, SPLITS, BN), length), BN):
        live = start + places < length
        later = _load_block(head, tl.load(table + start + places, live, 0), live, KV_HEADS, D, BD)
        state = _attend_block(query, later, live, state, scale)

    running_max, denominator, total = state
    tl.store(sums + (heads[:, None] * SPLITS + split) * D + channels, total * (1 / denominator)[:, None], inside)
    tl.store(weights + heads * SPLITS + split, running_max + tl.log(denominator), members < GROUP)


@triton.jit
def _merge_splits(
    sums: tl.tensor, weights: tl.tensor, lengths: tl.tensor, out: tl.tensor, HEADS: tl.constexpr, D: tl.constexpr,
    SPLITS: tl.constexpr, BD: tl.constexpr, BN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Merge the splits' results for part of a head by their log-sum-exps. A split without keys has stored nothing."""
    head, channels = tl.program_id(0), tl.program_id(1) * BD + tl.arange(0, BD)
    length, splits = tl.load(lengths + head // HEADS).to(tl.int32), head * SPLITS + tl.arange(0, SPLITS)
    used = tl.arange(0, SPLITS) * _split_length(length, SPLITS, BN) < length
    pdl_wait(PDL, LAUNCH_FIRST=True)
    weight = tl.load(weights + splits, used, -float("inf"))
    parts = tl.load(sums + splits[:, None] * D + channels[None, :], used[:, None] & (channels < D)[None, :], 0.0)
    weight = tl.exp(weight - tl.max(weight))
    tl.store(out + head * D + channels, tl.sum(parts * weight[:, None], 0) / tl.sum(weight), channels < D)


def attend_paged(q: Tensor, kv: Tensor, tables: BlockTables) -> Tensor:
    count, heads, head_dim = q.shape
    kv_heads = kv.shape[2]
    group, block_dim = heads // kv_heads, max(triton.next_power_of_2(head_dim), 16)
    splits = _SPLITS if count <= _MOST_FINELY_SPLIT else _COARSE_SPLITS
    sums = q.new_empty(count, heads, splits, head_dim, dtype=torch.float32)
    weights = q.new_empty(count, heads, splits, dtype=torch.float32)
    launch(_attend_split, (splits, kv_heads, count))(
        q, kv, *tables, sums, weights, tables.pages.shape[1], head_dim**-0.5, kv_heads, group, head_dim,
        splits, max(triton.next_power_of_2(group), 16), block_dim, _BLOCK_KEYS, num_stages=2,
        **pdl_options(q.device),
    )  # fmt: skip
    out = torch.empty_like(q)
    merged_dim = _MERGED_VALUES // splits
    launch(_merge_splits, (count * heads, triton.cdiv(head_dim, merged_dim)))(
        sums, weights, tables.lengths, out, heads, head_dim, splits, merged_dim, _BLOCK_KEYS, num_warps=1,
        **pdl_options(q.device),
    )  # fmt: skip
    return out
