"""Choosing the next token, on the device and with fixed shapes, so that a graph can hold it."""

from typing import NamedTuple

import torch
from torch import Tensor

NOT_FINITE = -2  # in place of a token, for a row whose logits hold NaN or infinity

_UNIT = 2**36  # odds are summed as integers: exact, so the same in any order and any batch


class SamplingParams(NamedTuple):
    """The default is greedy."""

    temperature: float = 0.0
    top_k: int = 0  # all, if not positive
    top_p: float = 1.0
    repetition_penalty: float = 1.0

    def as_row(self, vocab_size: int) -> tuple[float, ...]:
        top_k = min(self.top_k, vocab_size) if self.top_k > 0 else vocab_size
        return max(self.temperature, 1e-6), 1 if self.temperature == 0 else top_k, self.top_p, self.repetition_penalty


def sample(logits: Tensor, settings: Tensor, draws: Tensor, seen: Tensor, banned: Tensor) -> Tensor:
    """One token a row: penalty, bans, temperature, top-k, top-p, then the quantile `draws`.

    `settings` holds `Sampling.as_row` for each row; `seen` and `banned` are masks like `logits`.
    """
    temperature, top_k, top_p, penalty = settings.split(1, 1)
    logits = logits.float()
    finite = logits.sum(1).isfinite()
    logits = torch.where(seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits)
    ranked, tokens = logits.masked_fill(banned, -torch.inf).sort(dim=1, descending=True, stable=True)
    odds = (((ranked - ranked[:, :1]) / temperature).exp().nan_to_num(0.0) * _UNIT).long()

    # One scan over all rows is far quicker than a scan of each.
    running = odds.flatten().cumsum(0).view_as(odds)
    running = running - (running[:, :1] - odds[:, :1])
    last = torch.searchsorted(running, (running.gather(1, top_k.long() - 1) * top_p.double()).long())
    choice = torch.searchsorted(running, (running.gather(1, last) * draws[:, None].double()).long(), right=True)
    return torch.where(finite, tokens.gather(1, choice.minimum(last))[:, 0], NOT_FINITE)
