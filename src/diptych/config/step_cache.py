"""The settings that `cache_config` holds for each `cache_backend`."""

from collections.abc import Callable, Mapping
from typing import Any

from pydantic import Field

from diptych.config.dialects.cache_config import translate_cache_config
from diptych.errors import InputError
from diptych.utils.validation import Checked, InvalidFieldsError


class TaylorConfig(Checked):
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

    @property
    def tensors(self) -> int:
        """The memory that the cache holds for a request, counted in 16-bit tensors of one pass's size."""
        return 2 * (max(self.orders) + 1)


class ResidualConfig(Checked):
    """The settings of the residual cache, which reuses an earlier step's residual while the input changes little."""

    threshold: float = Field(default=0.12, ge=0)
    max_warmup_steps: int = Field(default=4, ge=0)
    max_continuous_cached_steps: int = Field(default=3, ge=-1)  # -1 is no limit
    max_cached_steps: int = Field(default=-1, ge=-1)

    @property
    def tensors(self) -> int:
        """The memory that the cache holds for a request, counted in 16-bit tensors of one pass's size."""
        return 2


StepCacheConfig = TaylorConfig | ResidualConfig


def parse_cache_config(backend: str, config: Mapping[str, Any], warn: Callable[[str], None]) -> StepCacheConfig | None:
    """Return the checked settings of the step cache `backend`, or None if it is "none"."""
    if backend == "none":
        if config:
            warn("cache_config has no effect without a cache_backend.")
        return None
    values = translate_cache_config(backend, config, warn)
    try:
        settings = TaylorConfig(**values) if backend == "taylor" else ResidualConfig(**values)
    except InvalidFieldsError as error:
        raise InputError(f"Invalid cache_config for {backend!r}: {error.details()}") from None
    for end in ("first", "tailing"):
        if f"{end}_enhance_steps" in values and f"enable_{end}_enhance" not in values:
            warn(f"In cache_config, {end}_enhance_steps has no effect without enable_{end}_enhance.")
    return settings
