"""The dense feed-forward network of a transformer block."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from diptych.kernels.norm import InputNorm
from diptych.layers.build_config import BuildConfig
from diptych.layers.linear import ColumnParallelLinear, RowParallelLinear
from diptych.layers.lora import LoRA
from diptych.layers.sequence_parallel import SequenceShard
from diptych.layers.weight_loader import LoadableModule, WeightLoader, nest
from diptych.quant import Role


class MLPNames(NamedTuple):
    """A checkpoint's names for the layers of a SwiGLU network. If `gate` equals `up`, one matrix holds both."""

    gate: str  # the branch that goes through SiLU
    up: str  # the linear branch
    down: str
    gate_first: bool = True  # the order of the halves, if one matrix holds both


class SwiGLU(LoadableModule):
    """Computes `down(up(x) * silu(gate(x)))`. The gate and up projections run as one matmul, with alternating rows."""

    def __init__(
        self, width: int, inner: int, names: MLPNames, build_config: BuildConfig, prefix: str, role: Role = "dense_mlp"
    ) -> None:
        super().__init__()
        self.inner, self.names = inner, names
        self.units = build_config.layout.tensor.even_span(inner, "inner units of a feed-forward network")
        up_method = build_config.quant.method_for(role, f"{prefix}.{names.gate}", f"{prefix}.{names.up}")
        down_method = build_config.quant.method_for(role, f"{prefix}.{names.down}")
        self.up = ColumnParallelLinear(width, 2 * inner, build_config, up_method)
        self.down = RowParallelLinear(inner, width, build_config, down_method)

    def forward(
        self, x: Tensor, norm: InputNorm, lora: LoRA, shard: SequenceShard, residual: Tensor | None = None
    ) -> Tensor:
        """Return `residual + mlp(norm(x))` for the tokens of `shard`."""
        return self.down(self.up(x, norm, lora, shard.gather(), gated=True), lora, shard, residual)

    def weight_loaders(self) -> dict[str, WeightLoader]:
        names, units = self.names, np.array(self.units)
        up_rows, gate_rows = np.arange(2 * len(units)).reshape(-1, 2).T
        if names.gate == names.up:
            ours = np.stack([gate_rows, up_rows] if names.gate_first else [up_rows, gate_rows])
            theirs = np.stack([units, self.inner + units])
            loaders = {names.gate: self.up.fused_weight_loaders(2 * self.inner, theirs, ours)}
        else:
            loaders = {
                names.up: self.up.fused_weight_loaders(self.inner, units, up_rows),
                names.gate: self.up.fused_weight_loaders(self.inner, units, gate_rows),
            }
        return nest(loaders | {names.down: self.down.weight_loaders()})
