"""The padding that lets a few CUDA graphs serve all of Qwen-Image-2.1's prefills of text."""

import numpy as np
import pytest
import torch

from diptych.kernels.attention import HeadNorm
from diptych.kv.pool import NULL_PAGE
from diptych.layers.attention import Attention
from diptych.layers.batch import Row, SpanBatch
from diptych.layers.build_config import BuildConfig
from diptych.layers.rope import axial_rope
from diptych.models.qwen_image21.padding import pad_text_prefill
from support import difference


def prefill(cached, new):
    """Return the packed queries, keys and values of `new` tokens, and their batch after `cached` ones."""
    torch.manual_seed(0)
    pool, pages = torch.randn(1, 1 + cached + new, 2, 1, 4), np.arange(cached + new, 0, -1)
    pool[:, NULL_PAGE] = torch.nan
    row = Row(np.arange(cached, cached + new)[:, None], past=pages[:cached])
    return torch.randn(new, 12), SpanBatch.pack([row], pool.device, pool, pages[cached:])


def attend(qkv, batch):
    return Attention(0, 1, BuildConfig())(qkv, HeadNorm("rope"), axial_rope(batch.positions, [2], 100.0), batch)


@pytest.mark.parametrize(("cached", "new"), [(0, 1), (0, 128), (3, 125), (3, 126), (127, 1), (128, 5), (300, 200)])
def test_padding_changes_neither_the_outputs_nor_the_pool(cached, new):
    qkv, batch = prefill(cached, new)
    padded_qkv, padded = pad_text_prefill(*prefill(cached, new))
    assert difference(attend(padded_qkv, padded)[cached % 128 :][:new], attend(qkv, batch)) < 1e-5
    assert torch.equal(padded.pool[:, 1:], batch.pool[:, 1:])


def test_all_short_prompts_have_one_shape_whatever_is_cached():
    padded = [pad_text_prefill(*prefill(cached, new)) for cached, new in [(0, 9), (3, 20), (50, 78), (127, 1)]]
    assert len({(x.shape, batch.context.shape, repr(batch.segments), batch.cached_stop) for x, batch in padded}) == 1
