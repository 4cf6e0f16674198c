"""`sampling.sample` in Triton: one kernel before a sort and one after it, in place of some forty."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from diptych.kernels import sampling
from diptych.kernels.launch_triton import launch
from diptych.kernels.sort_triton import sort_descending

_BLOCK = tl.constexpr(4096)
_SETTINGS = tl.constexpr(len(sampling.SamplingParams._fields))  # in each row
_NOT_FINITE, _ONE = tl.constexpr(sampling.NOT_FINITE), tl.constexpr(float(sampling.FIXED_POINT_ONE))
_STEP = tl.constexpr(sampling.SPLITMIX_STEP)
_FIRST, _SECOND = tl.constexpr(sampling.SPLITMIX_FIRST), tl.constexpr(sampling.SPLITMIX_SECOND)


@triton.jit
def _penalize(
    logits: tl.tensor, settings: tl.tensor, seen: tl.tensor, banned: tl.tensor, out: tl.tensor, VOCAB: tl.constexpr
) -> None:
    """Apply the penalty and the bans. A logit that is not finite becomes infinity, which the sort puts first."""
    tokens = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    at, inside = tl.program_id(0) * VOCAB + tokens, tokens < VOCAB
    logit = tl.load(logits + at, inside).to(tl.float32)
    penalty = tl.load(settings + tl.program_id(0) * _SETTINGS + 3)
    value = tl.where(tl.load(seen + at, inside), tl.where(logit < 0, logit * penalty, tl.div_rn(logit, penalty)), logit)
    value = tl.where(tl.load(banned + at, inside), -float("inf"), tl.minimum(value, 3e38))
    tl.store(out + at, tl.where(tl.abs(logit) < float("inf"), value, float("inf")), inside)


@triton.jit
def _weights(row: tl.tensor, start: tl.tensor, top_k: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """Return a block of a sorted row's unnormalized probabilities, in fixed point. Beyond `top_k` they are 0."""
    places = start + tl.arange(0, _BLOCK)
    weights = tl.exp((tl.load(row + places, places < top_k, -float("inf")) - tl.load(row)) / temperature)
    return (tl.where(weights > 0, weights, 0.0) * _ONE).to(tl.int64)


@triton.jit
def _search(row: tl.tensor, mass: tl.tensor, top_k: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """Return the first place at which the cumulative weight reaches `mass`."""
    start, before = tl.zeros((), tl.int32), tl.zeros((), tl.int64)
    weights = _weights(row, start, top_k, temperature)
    through = tl.sum(weights)
    while (through < mass) & (start + _BLOCK < top_k):
        start, before = start + _BLOCK, through
        weights = _weights(row, start, top_k, temperature)
        through += tl.sum(weights)
    cumulative = before + tl.cumsum(weights, 0)
    return tl.minimum(start + tl.sum((cumulative < mass).to(tl.int32)), top_k - 1)


@triton.jit
def _exponential_noise(seed: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    x = seed.to(tl.uint64, bitcast=True) + tokens.to(tl.uint64) * _STEP
    x = (x ^ (x >> 30)) * _FIRST
    x = (x ^ (x >> 27)) * _SECOND
    uniform = ((x >> 24).to(tl.float32) + 0.5) * 2.0**-40
    # Small numbers decide the winner, and 1 - uniform would lose their digits. So they take the logarithm's series.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform / 4)))
    return tl.where(uniform < 1 / 32, series, -tl.log(1 - uniform))


@triton.jit
def _pick(
    logits: tl.tensor, tokens: tl.tensor, settings: tl.tensor, seeds: tl.tensor, out: tl.tensor, VOCAB: tl.constexpr
) -> None:
    """Apply the temperature, min-p, top-k and top-p to a row of sorted logits, and pick a token among the rest."""
    number = tl.program_id(0)
    row, own = logits + number * VOCAB, settings + number * _SETTINGS
    temperature, top_k, top_p = tl.load(own), tl.load(own + 1).to(tl.int32), tl.load(own + 2)
    least = (tl.load(own + 4) * _ONE).to(tl.int64)
    weights = tl.zeros((_BLOCK,), tl.int64)
    for start in range(0, top_k, _BLOCK):
        block = _weights(row, start, top_k, temperature)
        weights += tl.where(block >= least, block, 0)  # the search below then ends before any that is dropped
    nucleus = (tl.sum(weights).to(tl.float64) * top_p.to(tl.float64)).to(tl.int64)
    kept = _search(row, nucleus, top_k, temperature) + 1
    ids, seed = tokens + number * VOCAB, tl.load(seeds + number)
    best_score, choice = tl.zeros((), tl.float32), tl.zeros((), tl.int32)
    for start in range(0, kept, _BLOCK):
        places = start + tl.arange(0, _BLOCK)
        noise = _exponential_noise(seed, tl.load(ids + places, places < kept, 0))
        score, place = tl.max(_weights(row, start, kept, temperature).to(tl.float32) / noise, 0, return_indices=True)
        choice = tl.where(score > best_score, start + place, choice)
        best_score = tl.maximum(score, best_score)
    token = tl.load(ids + choice)
    tl.store(out + number, tl.where(tl.load(row) < float("inf"), token, _NOT_FINITE))


def sample(logits: Tensor, params: Tensor, seeds: Tensor, seen: Tensor, banned: Tensor) -> Tensor:
    rows, vocab_size = logits.shape
    penalized, out = logits.new_empty(rows, vocab_size, dtype=torch.float32), logits.new_empty(rows, dtype=torch.int64)
    blocks = triton.cdiv(vocab_size, _BLOCK.value)
    launch(_penalize, (rows, blocks))(logits.contiguous(), params, seen, banned, penalized, vocab_size, num_warps=16)
    scores, ids = sort_descending(penalized)
    launch(_pick, (rows,))(scores, ids, params, seeds, out, vocab_size, num_warps=16)
    return out
