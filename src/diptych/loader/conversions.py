"""Tells the user what their quantized files were, and what became of them."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from torch import nn

from diptych.layers.moe import MoE
from diptych.layers.weight_loader import WeightLoader
from diptych.loader.stored import StoredWeight
from diptych.quant import QuantMethod, UnquantizedMethod, select_config

log = logging.getLogger("diptych")


def log_conversions(
    weight_loaders: Mapping[str, WeightLoader], stored: Iterable[StoredWeight], dtype: str, asked: str | None
) -> None:
    """Log a line for each quantized file, or each folder of shards. `asked` is the option `quantization`.

    A second rounding is a warning, and so is an option that did not apply to every layer.
    """
    outcomes: dict[Path, Counter[str]] = defaultdict(Counter)
    rounded_twice, overruled = set[Path](), set[str]()
    for weight in stored:
        loader = weight_loaders[weight.name]
        if weight.format is None or not loader.is_used:
            continue
        source = weight.path.parent if "-of-" in weight.path.name else weight.path
        method = loader.quant_method
        if method == UnquantizedMethod():
            outcome = f"decoded to {dtype}"
        elif method.can_adopt(weight.method):
            outcome = f"used as stored, as {method.label}"
            if asked and not _follows(method, asked):
                overruled.add(method.label)
        else:
            outcome = f"rounded again to {method.label}"
            rounded_twice.add(source)
        outcomes[source][f"{weight.format} {outcome}"] += 1
    for source, counts in outcomes.items():
        summary = "; ".join(f"{count} tensors in {what}" for what, count in counts.most_common())
        if source in rounded_twice:
            log.warning(
                "%s: %s. The errors of both formats add up; the unquantized weights avoid that.", source, summary
            )
        else:
            log.info("%s: %s.", source, summary)
    if overruled:
        log.warning(
            "quantization=%r has no effect on the layers that stay in %s, as they are stored. "
            "quantization='none' would decode them.", asked, " or ".join(sorted(overruled)),
        )  # fmt: skip


def layout_warnings(networks: nn.Module) -> list[str]:
    """Return what every result must say if the parallel layout has changed how the weights are rounded."""
    for module in networks.modules():
        if isinstance(module, MoE) and module.rotation_depends_on_layout:
            method = module.down.method
            return [
                f"This parallel layout cuts the experts so finely that their {method.label} weights have a smaller "
                "rotation, and are rounded differently than on one device. Expert parallelism, or fewer "
                "tensor-parallel ranks, would give the same weights."
            ]
    return []


def _follows(method: QuantMethod, asked: str) -> bool:
    """Return whether `quantization=asked` may itself give a layer this method."""
    config = select_config(asked)
    expected = {*config.by_role.values(), *config.for_moe_model().by_role.values()}
    return any(type(other) is type(method) or other.can_adopt(method) for other in expected)
