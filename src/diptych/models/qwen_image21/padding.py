"""Pads a prefill of text, so that a few CUDA graphs serve prompts of any length after a cached prefix of any length."""

import torch
import torch.nn.functional as F
from torch import Tensor

from diptych.kernels.attention import Segment
from diptych.kv.pool import NULL_PAGE
from diptych.layers.batch import SpanBatch

_PAD_MULTIPLE = 128  # the rows of a GEMM's tile, so the padding adds almost no work


def pad_text_prefill(x: Tensor, batch: SpanBatch) -> tuple[Tensor, SpanBatch]:
    """Return the tokens and the batch of one causal segment, with its queries and its keys padded to round numbers.

    The padding after the text is hidden from it by causality. The padding before it only adds queries, which line up
    with the last cached keys: their own KV goes to a spare slot that no query reads. No padding's KV is kept.
    """
    assert batch.store_pages is not None
    keys = len(batch.context)
    before, after = (keys - len(x)) % _PAD_MULTIPLE, -keys % _PAD_MULTIPLE
    spare_slot = keys + after
    slot_mapping = F.pad(batch.slot_mapping, (before, after), value=spare_slot)
    slot_mapping[before + len(x) :] = torch.arange(keys, spare_slot, device=x.device)
    padded = SpanBatch(
        positions=F.pad(batch.positions, (0, 0, before, after)),
        segments=[Segment(slice(0, len(slot_mapping)), slice(0, spare_slot), causal=True)],
        context=F.pad(batch.context, (0, after + 1), value=NULL_PAGE),
        slot_mapping=slot_mapping,
        pool=batch.pool,
        store_pages=F.pad(batch.store_pages, (before, after), value=NULL_PAGE),
    )
    return F.pad(x, (0, 0, before, after)), padded
