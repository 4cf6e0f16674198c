"""The settings that `cache_config` holds for each `cache_backend`, also under other engines' names."""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

from pydantic import Field

from diptych.errors import InputError
from diptych.utils.validation import Checked, InvalidFieldsError

# The keys as TeaCache, Cache-DiT, Spectrum and FastVideo name them. LightX2V's have a prefix.
_ALIASES = {
    "rel_l1_thresh": "threshold",
    "residual_diff_threshold": "threshold",
    "m": "degree",
    "lam": "ridge",
    "w": "blend",
    "cfg_gate_step": "cfg_gate",
}

# Keys that cannot be changed here, each with the value that describes what our caches do.
_FIXED: dict[str, Any] = {
    "Fn_compute_blocks": 1,
    "Bn_compute_blocks": 0,
    "enable_taylorseer": False,
    "taylorseer_order": 1,
    "coefficients": None,
    "scm_steps_mask_policy": None,
    "scm_steps_policy": "dynamic",
}


FEW_STEPS = 12  # up to here, a step cache draws a warning


class Schedule(NamedTuple):
    """Which steps a cache may skip. It knows only step numbers, so it is the same on every rank."""

    warmup: int  # the steps before this one are computed
    end: float = math.inf  # and so are this step and the later ones
    interval: float = math.inf  # the distance between computed steps after the warm-up, rounded down
    growth: float = 0  # what each of those steps adds to the interval
    most_skipped: float = math.inf

    def may_skip(self, step: int, distance: int, skipped: int) -> bool:
        """`distance` is that to the last computed step, and `skipped` counts the steps skipped so far."""
        if not self.warmup <= step < self.end or skipped >= self.most_skipped:
            return False
        computed = step - self.warmup - skipped
        return distance + 1 <= round(self.interval + self.growth * computed, 6)


class _CommonConfig(Checked):
    """What the settings of every `cache_backend` have."""

    # Whether the network applies the cache during its pass. Such a pass serves one image, and cannot be repeated.
    in_network: ClassVar[bool] = True

    cfg_gate: float = Field(default=1.0, ge=0, le=1)
    """The share of the steps that run both guidance branches. Later steps reuse the difference between them."""

    def guidance_schedule(self, steps: int) -> Schedule:
        """Return the schedule of the unconditional branch."""
        return Schedule(warmup=int(self.cfg_gate * steps))


class SpectrumConfig(_CommonConfig):
    """The settings of the Spectrum cache, which forecasts the velocities with Chebyshev polynomials."""

    in_network = False

    warmup_steps: int = Field(default=2, ge=1)
    tail_steps: int = Field(default=1, ge=0)
    window_size: float = Field(default=3.0, ge=1)
    flex_window: float = Field(default=0.25, ge=0)
    degree: int = Field(default=4, ge=0, le=8)
    ridge: float = Field(default=0.01, ge=1e-3, le=1e3)  # with less, the fit would magnify float32's rounding
    blend: float = Field(default=0.25, ge=0, le=1)

    def schedule(self, steps: int) -> Schedule:
        return Schedule(self.warmup_steps, steps - self.tail_steps, interval=self.window_size, growth=self.flex_window)

    def held_bytes(self, hidden_values: int, velocity_values: int) -> int:
        """Return the memory that an image's cache holds, given the sizes of its hidden states and its velocities."""
        tensors = (self.degree + 1) + 2 + 1  # for the fit, the straight line and the difference between the branches
        return 4 * tensors * velocity_values


class TaylorConfig(_CommonConfig):
    """The settings of the Taylor cache, which extrapolates skipped steps. Names and defaults are the publisher's."""

    interval: int = Field(default=5, ge=1)
    order: int = Field(default=2, ge=0, le=4)
    low_freqs_order: int | None = Field(default=None, ge=0, le=4)
    high_freqs_order: int | None = Field(default=None, ge=0, le=4)
    enable_first_enhance: bool = False
    first_enhance_steps: int = Field(default=3, ge=1)
    enable_tailing_enhance: bool = False
    tailing_enhance_steps: int = Field(default=1, ge=1)

    @property
    def orders(self) -> tuple[int, int]:
        """The orders of the extrapolation for low and for high frequencies."""
        low, high = (self.order if own is None else own for own in (self.low_freqs_order, self.high_freqs_order))
        return low, high

    def schedule(self, steps: int) -> Schedule:
        warmup = self.first_enhance_steps if self.enable_first_enhance else 1
        end = steps - self.tailing_enhance_steps if self.enable_tailing_enhance else steps
        return Schedule(warmup, end, self.interval)

    def held_bytes(self, hidden_values: int, velocity_values: int) -> int:
        return 4 * ((max(self.orders) + 1) * hidden_values + velocity_values)


class ResidualConfig(_CommonConfig):
    """The settings of the residual cache, which reuses an earlier step's residual while the input changes little."""

    threshold: float = Field(default=0.12, ge=0)
    max_warmup_steps: int = Field(default=4, ge=0)
    max_continuous_cached_steps: int = Field(default=3, ge=-1)  # -1 is no limit
    max_cached_steps: int = Field(default=-1, ge=-1)

    def schedule(self, steps: int) -> Schedule:
        """Return the steps that may be skipped. The first block's residual decides which of them are."""
        in_a_row = math.inf if self.max_continuous_cached_steps == -1 else self.max_continuous_cached_steps
        in_all = math.inf if self.max_cached_steps == -1 else self.max_cached_steps
        return Schedule(self.max_warmup_steps, interval=in_a_row + 1, most_skipped=in_all)

    def held_bytes(self, hidden_values: int, velocity_values: int) -> int:
        return 4 * (hidden_values + velocity_values)  # two residuals of 16 bits


StepCacheConfig = SpectrumConfig | TaylorConfig | ResidualConfig
_BACKENDS: Mapping[str, type[StepCacheConfig]] = {
    "spectrum": SpectrumConfig,
    "taylor": TaylorConfig,
    "residual": ResidualConfig,
}


def parse_cache_config(backend: str, config: Mapping[str, Any], warn: Callable[[str], None]) -> StepCacheConfig | None:
    """Return the checked settings of the step cache `backend`, or None if it is "none"."""
    if backend == "none":
        if config:
            warn("cache_config has no effect without a cache_backend.")
        return None
    values = _translate_keys(backend, config, warn)
    try:
        settings = _BACKENDS[backend](**values)
    except InvalidFieldsError as error:
        raise InputError(f"Invalid cache_config for {backend!r}: {error.details()}") from None
    for end in ("first", "tailing"):
        if f"{end}_enhance_steps" in values and f"enable_{end}_enhance" not in values:
            warn(f"In cache_config, {end}_enhance_steps has no effect without enable_{end}_enhance.")
    return settings


def _translate_keys(backend: str, config: Mapping[str, Any], warn: Callable[[str], None]) -> dict[str, Any]:
    """Return `config` under our names, and warn of the keys that have no effect."""
    ignored = " and ".join(name for name, fixed in _FIXED.items() if config.get(name) not in (None, fixed))
    if ignored:
        warn(f"In cache_config, {ignored} will have no effect: the cache {backend!r} has no such setting.")
    names = {name: _ALIASES.get(name, name.removeprefix("taylor_cache_")) for name in config if name not in _FIXED}
    if len(set(names.values())) < len(names):
        raise InputError(f"cache_config gives one setting under two names; keep one of each in {', '.join(names)}.")
    return {ours: config[name] for name, ours in names.items()}
