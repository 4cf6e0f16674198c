"""What the user is told of the memory plan: what it chose for them, or why nothing fits."""

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

from diptych.config.options import Options
from diptych.engine.planning.hardware import Machine
from diptych.engine.planning.memory_plan import GIB, MemoryPlan
from diptych.errors import OutOfMemoryError
from diptych.layers.build_config import BuildConfig
from diptych.quant import SMALLEST, QuantConfig, QuantMethod, UnquantizedMethod

log = logging.getLogger("diptych")


class Need(NamedTuple):
    """What a plan that does not fit would take."""

    precision: str
    device: int | None  # None if the device has enough, and only the host is short
    host: int = 0  # for offloaded weights, and for the processes and the system beside them

    def describe(self, machine: Machine) -> str:
        """Return words such as "81 GiB of host memory in INT8"."""
        sizes = []
        if self.device is not None:
            sizes.append(f"{math.ceil(10 * self.device / GIB) / 10:.1f} GiB of {machine.memory_name}")
        if self.host:
            sizes.append(f"{math.ceil(self.host / GIB)} GiB of host memory")
        return f"{' and '.join(sizes)} {self.precision}"


def precision_of(quant: QuantConfig | QuantMethod) -> str:
    """Return the words that follow a size in a message, such as "in FP8"."""
    return quant.label if quant.name == UnquantizedMethod.name else f"in {quant.label}"


def refusal(needs: Sequence[Need], available: int, options: Options, machine: Machine) -> OutOfMemoryError:
    """Return the error for a model that fits in no way. It says which memory is short for the smallest plan."""
    least = needs[-1]
    advice = ["more GPUs (gpus), which split the weights" if machine.on_gpu else "a GPU"]
    if options.quantization != SMALLEST and (options.quantization or not machine.on_gpu):
        advice.append(f"quantization={SMALLEST!r}")
    short = []
    if least.device is not None:
        short.append(f"{machine.device} has only {available / GIB:.1f} GiB available")
    if least.host > machine.host_bytes:
        short.append(f"the host has only {machine.host_bytes / GIB:.0f} GiB of memory")
    return OutOfMemoryError(
        f"The model does not fit. It needs at least {least.describe(machine)}, but {' and '.join(short)}. "
        f"That counts weights, activations and the KV pool. Use more memory, or {', or '.join(advice)}."
    )


def announce_plan(
    plan: MemoryPlan, needs: Sequence[Need], asked: BuildConfig, machine: Machine, options: Options
) -> None:
    """Tell the user what the plan chose for them. `needs` says what each plan that did not fit would have taken."""
    offloaded, quant = plan.offloaded_bytes, plan.build_config.quant
    choices, advice = [], ""
    if quant.is_quantized and options.quantization is None:
        choices.append(f"using {quant.label}")
        advice = f" Pass quantization={quant.name!r} to choose it yourself."
    if offloaded:
        choices.append(f"keeping {offloaded / GIB:.1f} GiB of weights on the host")
    if plan.build_config.vae_tiling and not asked.vae_tiling:
        choices.append("tiling the VAE")
    if plan.pages and plan.pages < plan.model.max_length and not options.kv_cache_memory_bytes:
        choices.append(f"limiting the KV cache to {plan.pages} tokens")
    if needs:
        # A rejected precision is quoted with its smallest need. The chosen one is quoted with its first, which says
        # why weights are offloaded.
        quoted = {need.precision: need for need in needs}
        quoted |= {need.precision: need for need in reversed(needs) if need.precision == precision_of(plan.quant)}
        available = f"{plan.available / GIB:.1f} GiB of {machine.memory_name}"
        if any(need.host for need in quoted.values()):
            available += f" and {machine.host_bytes / GIB:.0f} GiB of host memory"
        needed = "; or ".join(need.describe(machine) for need in quoted.values())
        log.warning(
            "The model fits by %s. It has %s, and would otherwise need %s.%s",
            " and ".join(choices), available, needed, advice,
        )  # fmt: skip
    elif offloaded:
        log.info("Offloading: %s.", " and ".join(choices))
    if options.kv_cache_memory_bytes and not plan.pages:
        log.warning("kv_cache_memory_bytes has no effect: this stage keeps no KV cache.")
