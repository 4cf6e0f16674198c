"""The mixture-of-experts (MoE) feed-forward layer."""

import math
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from diptych.kernels.linear import LoRAWeights
from diptych.kernels.matrix import Matrix
from diptych.kernels.moe import ExpertWeights, fused_moe
from diptych.kernels.norm import Norm
from diptych.layers.build_config import BuildConfig
from diptych.layers.linear import scaled
from diptych.layers.lora import LoRA
from diptych.layers.mlp import MLPNames, SwiGLU
from diptych.layers.sequence_parallel import SequenceShard
from diptych.layers.weight import Weight
from diptych.layers.weight_loader import LoadableModule, LoRAShard, ShardSpec, Source, WeightLoader, nest
from diptych.parallel import Group


class MoENames(NamedTuple):
    """A checkpoint's names for the parts of an MoE layer."""

    router: str
    experts: str  # followed by each routed expert's number
    shared: str
    mlp: MLPNames  # the layers of an expert; one matrix must hold its gate and up projections


class MoE(LoadableModule):
    """Top-k routed SwiGLU experts, plus a shared expert that is `shared` times as wide as a routed one.

    All experts lie in one stack, so that one grouped GEMM runs them. A feed-forward network is a sum over its inner
    units, so the shared expert is simply `shared` more experts of the stack, which every token visits. Only if its
    `QuantMethod` differs from that of the routed experts does it run apart, as a dense MLP.

    With tensor parallelism each rank holds a slice of every expert's inner units. With expert parallelism it holds
    some of the routed experts whole.
    """

    def __init__(
        self,
        width: int,
        inner: int,
        routed: int,
        top_k: int,
        shared: int,
        names: MoENames,
        build_config: BuildConfig,
        prefix: str,
    ) -> None:
        super().__init__()
        assert names.mlp.gate == names.mlp.up
        self.width, self.inner, self.routed, self.top_k, self.shared = width, inner, routed, top_k, shared
        self.names, self.group, self.kernels = names, build_config.layout.tensor, build_config.kernels
        ep_size, self._offloaded = build_config.layout.ep_size, build_config.offloads
        ep_rank, tp_rank = divmod(self.group.rank, self.group.size // ep_size)
        self.ep_group = Group(ep_rank, ep_size)
        self.held = self.ep_group.even_span(routed, "experts")
        self.units = Group(tp_rank, self.group.size // ep_size).even_span(inner, "inner units of an expert")
        self._unit_group = self.group if ep_size == 1 else Group()  # the ranks that split one expert's units

        quant, layers = build_config.quant, (names.mlp.up, names.mlp.down)
        routed_names = [f"{prefix}.{names.experts}.{expert}" for expert in range(routed)]
        shared_name = f"{prefix}.{names.shared}"
        routed_methods = [
            quant.method_for("routed_expert", *(f"{name}.{layer}" for name in routed_names)) for layer in layers
        ]
        shared_methods = [quant.method_for("shared_expert", f"{shared_name}.{layer}") for layer in layers]
        self.shared_mlp: SwiGLU | None = None
        if shared and shared_methods != routed_methods:
            self.shared_mlp = SwiGLU(width, shared * inner, names.mlp, build_config, shared_name, "shared_expert")

        stacked, dtype = len(self.held) + (shared if self.shared_mlp is None else 0), build_config.dtype
        up_method = routed_methods[0].for_shards(width)
        # Quantization blocks must fit every shard of an expert, in the layout that splits it most finely.
        finest = Group(0, self.group.size * build_config.view_split // ep_size)
        shard_widths = [len(finest.span(inner, rank)) for rank in range(finest.size)]
        down_method = routed_methods[1].for_shards(math.gcd(*shard_widths))
        # The fused kernels cannot pad a shard to whole blocks, as a dense layer does.
        self.rotation_depends_on_layout = down_method != routed_methods[1].for_shards(inner)
        self.router = nn.Parameter(torch.empty(routed, width, dtype=torch.float32))
        self.up = Weight((stacked, 2 * inner, width), -2, scaled(self.units, 2), up_method, dtype)
        self.down = Weight((stacked, width, inner), -1, self.units, down_method, dtype)

    @property
    def weights(self) -> ExpertWeights:
        """The router and the stack, as the kernels take them."""
        ep = self.ep_group
        return ExpertWeights(
            self.router, self.up.matrix, self.down.matrix, self.top_k, ep.rank, ep.size, self._offloaded
        )

    def forward(self, x: Tensor, norm: Norm, lora: LoRA, shard: SequenceShard) -> Tensor:
        """Return `x + experts(norm(x))`.

        A LoRA must be added before the activation, which is inside the fused kernel. So it runs experts one by one.
        """
        updates, gather = lora.of(self), shard.gather()

        def multiply(rows: Tensor, matrix: Matrix, key: Hashable) -> Tensor:
            y = self.kernels.linear(rows, matrix)
            return updates[key].add_to(y, rows) if key in updates else y

        def local_term(onto: Tensor | None) -> Tensor:
            if self.shared_mlp is not None:
                inner = self.shared_mlp.up(x, norm, lora, gather, gated=True)
                onto = self.shared_mlp.down.local_term(inner, lora, onto)
            if self in lora.weights:  # on all ranks alike, even if only another rank's experts have updates
                return fused_moe(x, self.weights, norm, onto, gather, multiply)
            return self.kernels.fused_moe(x, self.weights, norm, onto, gather)

        return shard.reduce_onto(x, local_term, self.group)

    def weight_loaders(self) -> dict[str, WeightLoader]:
        names = self.names
        experts = {f"{names.experts}.{expert}": self._stack_loaders(expert, 1) for expert in range(self.routed)}
        if self.shared_mlp is not None:
            experts[names.shared] = self.shared_mlp.weight_loaders()
        elif self.shared:
            experts[names.shared] = self._stack_loaders(self.routed, self.shared)
        return {f"{names.router}.weight": WeightLoader.of(self.router)} | nest(experts)

    def _stack_loaders(self, first: int, count: int) -> dict[str, WeightLoader]:
        """Return the loaders of one of the checkpoint's experts, which becomes `count` experts of the stack.

        `first` counts all ranks' routed experts, and then the shared ones.
        """
        names = self.names.mlp
        up_name, down_name = f"{names.up}.weight", f"{names.down}.weight"
        up_shape, down_shape = (2 * count * self.inner, self.width), (self.width, count * self.inner)
        if first < self.routed and first not in self.held:  # another rank holds it

            def held_elsewhere(lora: LoRAWeights) -> list[LoRAShard]:
                return [(self, first, None)]

            shapes = {up_name: up_shape, down_name: down_shape}
            return {name: WeightLoader(shape, None, shard_lora=held_elsewhere) for name, shape in shapes.items()}
        first = first - self.held.start if first < self.routed else first - self.routed + len(self.held)
        experts, units = slice(first, first + count), self.units
        runs = tuple(range(n * self.inner + units.start, n * self.inner + units.stop) for n in range(2 * count))
        up_shard, down_shard = ShardSpec(runs), ShardSpec(runs[:count], 1)

        def interleave(rows: Tensor) -> Tensor:
            """Turn the matrix's two halves into `[count, 2 * units, ...]`, with up and gate rows in turn."""
            halves = rows.unflatten(0, (2, count, len(units)))
            up_and_gate = torch.stack([halves[1], halves[0]]) if names.gate_first else halves
            return up_and_gate.movedim(0, 2).flatten(1, 2)

        def load_up(rows: Source) -> None:
            self.up.store(self.up.encode(rows), experts, interleave)

        def load_down(columns: Source) -> None:
            tensors = self.down.encode(columns, self._unit_group)
            for n in range(count):
                self.down.store(self.down.method.narrow(tensors, -1, n * len(units), len(units)), first + n)

        def shard_up_lora(lora: LoRAWeights) -> list[LoRAShard]:
            ups = interleave(up_shard.of(lora.up).contiguous())
            return [(self, ("up", n), lora._replace(up=up)) for n, up in enumerate(ups, first)]

        def shard_down_lora(lora: LoRAWeights) -> list[LoRAShard]:
            parts = [ShardSpec((run,), 1) for run in down_shard.runs]
            return [(self, ("down", n), lora.with_columns(part.of)) for n, part in enumerate(parts, first)]

        return {
            up_name: WeightLoader(up_shape, load_up, up_shard, shard_up_lora, self.up.method),
            down_name: WeightLoader(down_shape, load_down, down_shard, shard_down_lora, self.down.method),
        }
