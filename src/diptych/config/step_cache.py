"""What `cache_config` holds for each `cache_backend`, also under other engines' names."""

from collections.abc import Callable, Mapping
from typing import Any

from pydantic import Field

from diptych.errors import InputError
from diptych.utils.validation import Checked


class TaylorConfig(Checked):
    """The names and defaults are the publisher's."""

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
        low, high = (self.order if own is None else own for own in (self.low_freqs_order, self.high_freqs_order))
        return low, high

    @property
    def tensors(self) -> int:
        """Of a pass's size and in 16 bits, that a request holds."""
        return 2 * (max(self.orders) + 1)


class ResidualConfig(Checked):
    threshold: float = Field(default=0.12, ge=0)
    max_warmup_steps: int = Field(default=4, ge=0)
    max_continuous_cached_steps: int = Field(default=3, ge=-1)  # -1 is no limit
    max_cached_steps: int = Field(default=-1, ge=-1)

    @property
    def tensors(self) -> int:
        return 2


StepCacheConfig = TaylorConfig | ResidualConfig

_ALIASES = dict.fromkeys(("rel_l1_thresh", "residual_diff_threshold"), "threshold")
_AS_WE_DO: dict[str, Any] = {
    "Fn_compute_blocks": 1,
    "Bn_compute_blocks": 0,
    "enable_taylorseer": False,
    "taylorseer_order": 1,
}
_AS_WE_DO |= {"coefficients": None, "scm_steps_mask_policy": None, "scm_steps_policy": "dynamic"}


def parse_cache_config(backend: str, config: Mapping[str, Any], warn: Callable[[str], None]) -> StepCacheConfig | None:
    if backend == "none":
        if config:
            warn("cache_config has no effect without a cache_backend.")
        return None
    if idle := [name for name, ours in _AS_WE_DO.items() if config.get(name) not in (None, ours)]:
        warn(f"In cache_config, {' and '.join(idle)} will have no effect: the cache {backend!r} has no such setting.")
    names = {name: _ALIASES.get(name, name.removeprefix("taylor_cache_")) for name in config if name not in _AS_WE_DO}
    if len(set(names.values())) < len(names):
        raise InputError(f"cache_config gives one setting under two names; keep one of each in {', '.join(names)}.")
    try:
        settings = (TaylorConfig if backend == "taylor" else ResidualConfig)(
            **{ours: config[name] for name, ours in names.items()}
        )
    except InputError as error:
        raise InputError(f"Invalid cache_config for {backend!r}:{str(error).partition(':')[2]}") from None
    for end in ("first", "tailing"):
        if f"{end}_enhance_steps" in names.values() and f"enable_{end}_enhance" not in names.values():
            warn(f"In cache_config, {end}_enhance_steps has no effect without enable_{end}_enhance.")
    return settings
