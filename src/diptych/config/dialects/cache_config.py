"""The keys of `cache_config` as TeaCache, Cache-DiT and LightX2V name them."""

from collections.abc import Callable, Mapping
from typing import Any

from diptych.errors import InputError

_ALIASES = dict.fromkeys(("rel_l1_thresh", "residual_diff_threshold"), "threshold")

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


def translate_cache_config(backend: str, config: Mapping[str, Any], warn: Callable[[str], None]) -> dict[str, Any]:
    """Return `config` under our names, and warn of the keys that have no effect."""
    ignored = " and ".join(name for name, fixed in _FIXED.items() if config.get(name) not in (None, fixed))
    if ignored:
        warn(f"In cache_config, {ignored} will have no effect: the cache {backend!r} has no such setting.")
    names = {name: _ALIASES.get(name, name.removeprefix("taylor_cache_")) for name in config if name not in _FIXED}
    if len(set(names.values())) < len(names):
        raise InputError(f"cache_config gives one setting under two names; keep one of each in {', '.join(names)}.")
    return {ours: config[name] for name, ours in names.items()}
