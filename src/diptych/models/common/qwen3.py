"""The decoder of Qwen3 and Qwen3-VL, as a text encoder and as a language model."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from diptych.errors import CheckpointError
from diptych.kernels.attention import RopeAngles, Segment
from diptych.kernels.matrix import Matrix
from diptych.kv.pool import Integers
from diptych.layers.batch import Batch, SpanBatch
from diptych.layers.block_stack import BlockStack
from diptych.layers.build_config import BuildConfig
from diptych.layers.embedding import Embedding
from diptych.layers.lora import LoRA
from diptych.layers.mlp import MLPNames, SwiGLU
from diptych.layers.norm import RMSNorm
from diptych.layers.rope import grid_positions, interleaved_rope
from diptych.layers.self_attention import UnpackedAttention
from diptych.layers.weight_loader import LoadableModule, WeightLoader, child_weight_loaders, unused
from diptych.models.common.qwen3_config import Qwen3Config, Qwen3VisionConfig
from diptych.models.common.qwen3_vision import ImageFeatures, Qwen3VisionTower
from diptych.runtime.cuda_graph import CudaGraphRunner
from diptych.runtime.offload.policy import OffloadUnit
from diptych.runtime.work import DECODE, ENCODE, PREFILL

_PAD_MULTIPLE = 128  # up to here a pass is bound by reading the weights
_MLP_NAMES = MLPNames("gate_proj", "up_proj", "down_proj")

PlacedImage = tuple[int, ImageFeatures]
"""The index of an image's first token in a prompt, and the vision tower's features of it."""


class DecoderLayer(nn.Module):
    """Causal attention and a SwiGLU MLP, each with a norm before it and a residual connection."""

    def __init__(self, config: Qwen3Config, index: int, build_config: BuildConfig) -> None:
        super().__init__()
        width, eps, prefix = config.hidden_size, config.rms_norm_eps, f"text_encoder.layers.{index}"
        heads = config.num_attention_heads, config.num_key_value_heads, config.head_dim
        self.input_layernorm, self.post_attention_layernorm = (RMSNorm(width, eps, build_config) for _ in range(2))
        self.self_attn = UnpackedAttention(index, width, heads, "rms_rope", eps, build_config, f"{prefix}.self_attn")
        self.mlp = SwiGLU(width, config.intermediate_size, _MLP_NAMES, build_config, f"{prefix}.mlp")

    def forward(self, x: Tensor, rope_angles: RopeAngles, batch: Batch, lora: LoRA) -> Tensor:
        x = self.self_attn(x, self.input_layernorm.fused(lora), rope_angles, batch, lora, x)
        return self.mlp(x, self.post_attention_layernorm.fused(lora), lora, batch.seq_shard, x)


class Qwen3Encoder(LoadableModule):
    """Encodes a prompt as the outputs of `output_layers`, which count from 1. With `vision`, it also reads images.

    It stays unquantized: it takes little of the time, and the whole image depends on it.
    """

    _GENERATES = False  # otherwise the layers after the last output, and the final norm, are not loaded

    def __init__(
        self,
        config: Qwen3Config,
        build_config: BuildConfig,
        output_layers: Sequence[int],
        vision: Qwen3VisionConfig | None = None,
    ) -> None:
        super().__init__()
        if max(output_layers) > config.num_hidden_layers:
            raise CheckpointError(
                f"The model reads the output of its text encoder's layer {max(output_layers)}, but that has only "
                f"{config.num_hidden_layers} layers. Use the unmodified files of one published model."
            )
        build_config = dataclasses.replace(build_config, quant=build_config.quant.without_roles())
        self.config, self.output_layers = config, tuple(output_layers)
        self.graph_runner = CudaGraphRunner(build_config)
        if vision is not None:
            self.visual = Qwen3VisionTower(vision).to(build_config.dtype)
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size, build_config.dtype)
        layers = [DecoderLayer(config, index, build_config) for index in range(config.num_hidden_layers)]
        norm = RMSNorm(config.hidden_size, config.rms_norm_eps, build_config)
        count = len(layers) if self._GENERATES else max(output_layers)
        layout = build_config.layout
        self.layers = BlockStack(layers[:count], layout, replicated=count < layout.pipeline.size)
        if self._GENERATES:
            self.norm = norm
            self._unused_loaders = {}
        else:
            dropped = {f"layers.{index}": layers[index] for index in range(count, len(layers))}
            self._unused_loaders = unused({**dropped, "norm": norm})

    def weight_loaders(self) -> dict[str, WeightLoader]:
        return child_weight_loaders(self) | self._unused_loaders

    def offload_units(self) -> list[OffloadUnit]:
        """Return the modules that may be offloaded, in the order in which they run."""
        units = [OffloadUnit(self.visual, (ENCODE,))] if hasattr(self, "visual") else []
        units += [OffloadUnit(layer, (ENCODE,), streams=True) for layer in self.layers]
        return [*units, OffloadUnit(self.embed_tokens, ())]  # only a few rows are read

    def activation_bytes(self, tokens: int) -> int:
        """Return a bound on the memory that `encode` needs for a prompt, or the vision tower for an image in it."""
        config = self.config
        # Besides those of a layer, there are the outputs before and after stacking, and two copies of image features.
        hidden_states = 16 + 2 * len(self.output_layers)
        values = 3 * config.intermediate_size + hidden_states * config.hidden_size
        return (tokens + _PAD_MULTIPLE) * values * self.embed_tokens.weight.itemsize

    def embed(self, ids: Tensor) -> Tensor:
        return self.embed_tokens.weight[ids]

    def encode(self, ids: Sequence[int], lora: LoRA, images: Sequence[PlacedImage] = ()) -> Tensor:
        """Return the prompt's features, `[tokens, output layers, width]`. No norm is applied to them.

        The ids are padded at the end, so that a few CUDA graphs serve all lengths. Attention is causal, so no real
        token sees the padding.
        """
        padded = torch.tensor([*ids, *[0] * (-len(ids) % _PAD_MULTIPLE)], device=self.embed_tokens.weight.device)
        if images:  # they have tokens enough to keep the GPU busy without a graph
            return self._encode(padded, lora, images)[: len(ids)]
        return self.graph_runner(self._encode, padded, lora=lora, tokens=len(padded))[: len(ids)]

    def _encode(self, ids: Tensor, lora: LoRA, images: Sequence[PlacedImage] = ()) -> Tensor:
        # The batch is built on the device, so that a CUDA graph can hold it. No KV is kept.
        indices, all_tokens = torch.arange(len(ids), device=ids.device), slice(len(ids))
        positions = indices[:, None]
        if images:
            positions = torch.from_numpy(self._mrope_positions(len(ids), images)).to(ids.device)
        batch = SpanBatch(positions, [Segment(all_tokens, all_tokens, causal=True)], indices, indices, None, None)
        rope_angles = interleaved_rope(positions, self.config.head_dim, self.config.rope_base)

        x = self.embed(ids)
        image_tokens = [(start, features.flatten(1, 2)) for start, features in images]
        for start, levels in image_tokens:
            x[start : start + levels.shape[1]] = levels[0]
        outputs = {0: x}
        for number in range(1, max(self.output_layers) + 1):
            (x,) = self.layers.run((x,), rope_angles, batch, lora, batch=batch, blocks=slice(number - 1, number))
            for start, levels in image_tokens:
                if number < len(levels):  # DeepStack
                    x[start : start + levels.shape[1]] += levels[number]
            if number in self.output_layers:
                outputs[number] = x
        return torch.stack([outputs[number] for number in self.output_layers], 1)

    def _mrope_positions(self, length: int, images: Sequence[PlacedImage]) -> Integers:
        """Return the position by which each token's channel pairs rotate, as `[length, pairs]`.

        Text advances time, row and column together. An image holds time still, and then advances all three by its
        longer side. The pairs take turns among the axes, and those that remain belong to time.
        """
        positions = np.arange(length)[:, None].repeat(3, 1)
        for start, features in images:
            _, rows, columns, _ = features.shape
            stop = start + rows * columns
            positions[start:stop] = positions[start] + np.pad(grid_positions(rows, columns), ((0, 0), (1, 0)))
            positions[stop:] -= rows * columns - max(rows, columns)
        turns, axes = np.divmod(np.arange(self.config.head_dim // 2), 3)
        axes[turns >= np.array(self.config.rope.mrope_section)[axes]] = 0
        return np.ascontiguousarray(positions[:, axes])


class Qwen3LanguageModel(Qwen3Encoder):
    """An encoder that also generates text, as a `runtime.model.ARModel`. Its LM head is its embedding table."""

    _GENERATES = True
    position_axes = 1  # for text, Qwen3-VL's three axes are equal

    def __init__(self, config: Qwen3Config, build_config: BuildConfig, output_layers: Sequence[int]) -> None:
        super().__init__(config, build_config, output_layers)
        self.vocab_size, self.kernels, self.group = config.vocab_size, build_config.kernels, build_config.layout.tensor
        self.kv_head_numbers: Sequence[int] = next(iter(self.layers)).self_attn.kv_head_numbers
        self.page_shape = self.layers.page_shape(len(self.kv_head_numbers), config.head_dim, build_config.dtype)

    def offload_units(self) -> list[OffloadUnit]:
        units = []
        for number in self.layers.held:
            work_kinds = (ENCODE, PREFILL, DECODE) if number < max(self.output_layers) else (PREFILL, DECODE)
            units.append(OffloadUnit(self.layers[number], work_kinds, streams=True))
        return [*units, OffloadUnit(self.embed_tokens, (DECODE,))]  # as the LM head, all of it is read

    def forward(self, x: Tensor, batch: Batch, lora: LoRA) -> Tensor:
        rope_angles = interleaved_rope(batch.positions, self.config.head_dim, self.config.rope_base)
        return self.layers(x, rope_angles, batch, lora, batch=batch)

    def logits(self, hidden: Tensor, lora: LoRA) -> Tensor:
        """Every rank holds the whole table, and computes the logits of its share of the vocabulary."""
        own = self.group.span(self.vocab_size)
        head = Matrix(self.embed_tokens.weight[own.start : own.stop])
        logits = self.kernels.linear(hidden, head, self.norm.fused(lora), None, None, None, False)
        return self.group.all_gather_columns(logits, self.vocab_size)
