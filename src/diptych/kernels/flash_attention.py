"""The attention backends for GPUs: FlashAttention 3, also in FP8, and cuDNN. None builds a dense mask."""

import functools
import importlib
import logging
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from diptych.kernels.attention import HeadNorm, RopeAngles, Segment, sdpa
from diptych.kernels.attention_backends import AttentionBackend, FP8Attention
from diptych.kernels.fp8_attention_triton import HEAD_DIMS, FP8Operands, quantize_operands
from diptych.kernels.launch_triton import PORTABLE, portable_only

log = logging.getLogger("diptych")

_SDPA_PRIORITY = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]


class CudnnAttention(AttentionBackend):
    """cuDNN's attention, through PyTorch. What cuDNN cannot do runs on PyTorch's own FlashAttention 2."""

    name, label = "cudnn", "cuDNN attention"

    def in_fp8(self) -> AttentionBackend | None:
        return None

    def attend(self, q: Tensor, kv: Tensor, segments: Sequence[Segment]) -> Tensor:
        out = torch.empty_like(q)
        for causal, (q_batch, out_batch), (kv_batch,) in _batches(segments, [q, out], [kv]):
            if causal:  # cuDNN aligns causal runs at their start; this bias selects PyTorch's flash kernel
                from torch.nn.attention.bias import causal_lower_right  # it imports torch's compiler, which is slow

                out_batch.copy_(sdpa(q_batch, kv_batch, causal_lower_right(q_batch.shape[1], kv_batch.shape[1])))
            else:
                with sdpa_kernel(_SDPA_PRIORITY, set_priority=True):
                    out_batch.copy_(sdpa(q_batch, kv_batch))
        return out

    def attend_with_lse(self, q: Tensor, kv: Tensor) -> tuple[Tensor, Tensor]:
        if not _has_flash_kernels(q) or (flash := _torch_flash_attention()) is None:
            return super().attend_with_lse(q, kv)
        mixed, lse, *_ = flash(*(x[None].transpose(1, 2) for x in (q, *kv.unbind(1))))
        return mixed[0].transpose(0, 1), lse[0].T


class FlashAttention3(CudnnAttention):
    """FlashAttention 3. It calls the operator itself, since the package's functions cannot write into a slice."""

    name, label = "fa3", "FlashAttention 3"

    def why_unavailable(self, device: torch.device) -> str | None:
        if portable_only():
            return f"{PORTABLE} is set"
        if torch.cuda.get_device_capability(device)[0] > 9:
            return "FlashAttention 3 has no kernels for this GPU"
        try:
            importlib.import_module("fa3_fwd_interface")  # registers torch.ops.fa3_fwd
        except ModuleNotFoundError:
            return "the `fa3` extra, FlashAttention 3, is faster but not installed"
        except (ImportError, OSError) as error:  # its wheel needs the libstdc++ of GCC 13
            return f"FlashAttention 3 is installed but does not import: {error}"
        return None

    def in_fp8(self) -> AttentionBackend | None:
        return FlashAttention3FP8()

    def attend(self, q: Tensor, kv: Tensor, segments: Sequence[Segment]) -> Tensor:
        if not _has_flash_kernels(q):
            return super().attend(q, kv, segments)
        out = torch.empty_like(q)
        for causal, (q_batch, out_batch), (kv_batch,) in _batches(segments, [q, out], [kv]):
            torch.ops.fa3_fwd.fwd(q_batch, *kv_batch.unbind(2), out=out_batch, is_causal=causal)
        return out

    def attend_with_lse(self, q: Tensor, kv: Tensor) -> tuple[Tensor, Tensor]:
        if not _has_flash_kernels(q):
            return super().attend_with_lse(q, kv)
        mixed, lse, *_ = torch.ops.fa3_fwd.fwd(q[None], *kv[None].unbind(2))
        return mixed[0], lse[0].T


class FlashAttention3FP8(FlashAttention3):
    """`FP8Attention` on FlashAttention 3's FP8 kernel, which also rounds the probabilities."""

    label = "FlashAttention 3 in FP8"

    def why_unavailable(self, device: torch.device) -> str | None:
        if torch.cuda.get_device_capability(device)[0] != 9:
            return "it needs a Hopper GPU"
        return super().why_unavailable(device)

    @property
    def exact(self) -> AttentionBackend:
        return FlashAttention3()

    def attend(self, q: Tensor, kv: Tensor, segments: Sequence[Segment]) -> Tensor:
        if all(segment.causal for segment in segments):
            return super().attend(q, kv, segments)
        if q.shape[-1] not in HEAD_DIMS:
            return FP8Attention().attend(q, kv, segments)
        out = torch.empty_like(q)
        for causal, (q_batch, out_batch), (kv_batch,) in _batches(segments, [q, out], [kv]):
            if causal:
                torch.ops.fa3_fwd.fwd(q_batch, *kv_batch.unbind(2), out=out_batch, is_causal=True)
            else:
                k, v = kv_batch.unbind(2)
                _attend_in_fp8(quantize_operands(q_batch.unflatten(2, (kv.shape[2], -1)), k, v), out_batch)
        return out

    def fuses_rope(self, head_dim: int, segments: Sequence[Segment]) -> bool:
        return head_dim in HEAD_DIMS and all(queries == keys and not causal for queries, keys, causal in segments)

    def rope_and_attend(
        self, qkv: Tensor, rotation: RopeAngles, norm: HeadNorm, kv_heads: int, segments: Sequence[Segment]
    ) -> Tensor:
        heads = qkv.view(len(qkv), kv_heads, -1, 2 * rotation.cos.shape[1])
        q, k, v = heads[:, :, :-2], heads[:, :, -2], heads[:, :, -1]
        out = qkv.new_empty(q.shape).flatten(1, 2)
        for _, (q_batch, cos, sin, out_batch), (k_batch, v_batch) in _batches(segments, [q, *rotation, out], [k, v]):
            _attend_in_fp8(quantize_operands(q_batch, k_batch, v_batch, rope=(RopeAngles(cos, sin), norm)), out_batch)
        return out


def _attend_in_fp8(operands: FP8Operands, out: Tensor) -> None:
    q, k, v, qk_scale, v_scale = operands
    torch.ops.fa3_fwd.fwd(q, k, v, out=out, q_descale=qk_scale, k_descale=qk_scale, v_descale=v_scale)


def _batches(
    segments: Sequence[Segment], by_query: Sequence[Tensor], by_key: Sequence[Tensor]
) -> Iterator[tuple[bool, list[Tensor], list[Tensor]]]:
    """Join adjacent segments of one shape into batches.

    Yield whether each batch is causal, and its rows of `by_query` and `by_key` as `[segments, tokens, ...]`.
    """
    runs: list[list[Segment]] = []
    for segment in segments:
        if runs and segment == _following(runs[-1][-1]):
            runs[-1].append(segment)
        else:
            runs.append([segment])
    for run in runs:
        first, last = run[0], run[-1]
        queries = [x[first.queries.start : last.queries.stop].unflatten(0, (len(run), -1)) for x in by_query]
        keys = [x[first.keys.start : last.keys.stop].unflatten(0, (len(run), -1)) for x in by_key]
        yield first.causal, queries, keys


def _following(segment: Segment) -> Segment:
    """Return the segment of the same shape that begins where this one ends."""

    def after(part: slice) -> slice:
        length = part.stop - (part.start or 0)
        return slice(part.stop, part.stop + length)

    return Segment(after(segment.queries), after(segment.keys), segment.causal)


@functools.cache
def _torch_flash_attention() -> Callable[..., Sequence[Tensor]] | None:
    """Return torch's private FlashAttention 2 operator, if it exists. The public function hides the log-sum-exp."""
    operator: Callable[..., Sequence[Tensor]] | None
    if (operator := getattr(torch.ops.aten, "_scaled_dot_product_flash_attention", None)) is None:
        log.warning(
            "Ring attention runs in plain PyTorch, which is much slower: torch %s lacks the operator that it needs. "
            "Install the `fa3` extra, or use ulysses_degree.", torch.__version__,
        )  # fmt: skip
    return operator


def _has_flash_kernels(q: Tensor) -> bool:
    """Return whether the flash kernels support this head size."""
    return q.shape[-1] % 8 == 0 and q.shape[-1] <= 256
