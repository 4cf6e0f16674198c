"""Samples the next token, in plain PyTorch. It stays on the device with fixed shapes, as a CUDA graph needs."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

NOT_FINITE = -2  # returned in place of a token for a row whose logits hold NaN or infinity

# Unnormalized probabilities are summed as integers. That is exact, so it gives the same result in any batch.
FIXED_POINT_ONE = 2**36

# The noise comes from SplitMix64, whose n-th number can be computed directly, and is the same on every device.
SPLITMIX_STEP, SPLITMIX_FIRST, SPLITMIX_SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


class SamplingParams(NamedTuple):
    """How a request's tokens are sampled. The default is greedy."""

    temperature: float = 0.0
    top_k: int = 0  # 0 or less keeps all tokens
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    min_p: float = 0.0  # drops the tokens whose probability is below this fraction of the likeliest one's

    def as_row(self, vocab_size: int) -> tuple[float, ...]:
        """Return the values as `sample` takes them. Greedy sampling becomes `top_k=1`."""
        top_k = min(self.top_k, vocab_size) if self.top_k > 0 else vocab_size
        if self.temperature == 0:
            top_k = 1
        return max(self.temperature, 1e-6), top_k, self.top_p, self.repetition_penalty, self.min_p


def token_seeds(seed: int, count: int) -> list[int]:
    """Return the seeds of a request's first `count` tokens. Each depends only on `seed` and on the token's number."""
    return np.random.SeedSequence(seed).generate_state(count, np.uint64).view(np.int64).tolist()


def exponential_noise(seeds: Tensor, tokens: Tensor) -> Tensor:
    """Return an exponentially distributed number for each token id, which depends only on the id and on its seed."""

    def shift_right(x: Tensor, bits: int) -> Tensor:
        return (x >> bits) & (2 ** (64 - bits) - 1)  # as for unsigned integers, which torch cannot shift

    x = seeds + tokens * (SPLITMIX_STEP - 2**64)
    x = (x ^ shift_right(x, 30)) * (SPLITMIX_FIRST - 2**64)
    x = (x ^ shift_right(x, 27)) * (SPLITMIX_SECOND - 2**64)
    uniform = (shift_right(x, 24).float() + 0.5) * 2.0**-40
    return -torch.log1p(-uniform)


def score_tokens(logits: Tensor, tokens: Tensor, top: int) -> Tensor:
    """Return, for each row, its token's log-probability, the `top` highest ones, and then the ids of those.

    The result is float32 `[rows, 1 + 2 * top]`, which holds any vocabulary's ids exactly.
    """
    log_total = logits.float().logsumexp(1, keepdim=True)
    own = logits.gather(1, tokens[:, None]) - log_total
    if not top:
        return own
    highest, ids = logits.sort(dim=1, descending=True, stable=True)  # unlike topk, it always breaks ties alike
    return torch.cat([own, highest[:, :top] - log_total, ids[:, :top].float()], 1)


def sample(logits: Tensor, params: Tensor, seeds: Tensor, seen: Tensor, banned: Tensor) -> Tensor:
    """Return a token for each row of `logits`.

    The order is vLLM's: the repetition penalty, bans, temperature, min-p, top-k and top-p.

    `params` holds each row's `SamplingParams.as_row`, and `seeds` an int64 for each row. `seen` (penalized) and
    `banned` are masks of the shape of `logits`.

    The token with the largest ratio of its probability to its `exponential_noise` wins, which is the Gumbel-max trick.
    With the same seed, similar distributions therefore tend to give the same token. Speculative decoding relies on it.
    """
    temperature, top_k, top_p, penalty, min_p = params.split(1, 1)
    logits = logits.float()
    finite = logits.sum(1).isfinite()
    logits = torch.where(seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits)
    sorted_logits, tokens = logits.masked_fill(banned, -torch.inf).sort(dim=1, descending=True, stable=True)
    weights = (((sorted_logits - sorted_logits[:, :1]) / temperature).exp().nan_to_num(0.0) * FIXED_POINT_ONE).long()
    weights = torch.where(weights >= (min_p * FIXED_POINT_ONE).long(), weights, 0)

    # One scan over all rows is far faster than a scan of each. The earlier rows' total is then subtracted.
    cumulative = weights.flatten().cumsum(0).view_as(weights)
    cumulative = cumulative - (cumulative[:, :1] - weights[:, :1])
    top_k_mass = cumulative.gather(1, top_k.long() - 1)
    last_kept = torch.searchsorted(cumulative, (top_k_mass * top_p.double()).long())
    kept = torch.arange(logits.shape[1], device=logits.device) <= last_kept
    scores = torch.where(kept, weights / exponential_noise(seeds[:, None], tokens), 0)
    return torch.where(finite, tokens.gather(1, scores.argmax(1, keepdim=True))[:, 0], NOT_FINITE)
