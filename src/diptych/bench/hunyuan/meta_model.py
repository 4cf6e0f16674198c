"""Builds HunyuanImage-3.0 on the meta device, for its dimensions and for loading it module by module."""

from collections.abc import Callable

from diptych.errors import InputError
from diptych.layers.build_config import BuildConfig
from diptych.models.hunyuan_image3.model import HunyuanImage3
from diptych.runtime.model import Model, build_on_meta


def hunyuan_on_meta(build: Callable[[BuildConfig], Model], build_config: BuildConfig | None = None) -> HunyuanImage3:
    """Return the model without storage, or raise an error if it is of another family."""
    if not isinstance(model := build_on_meta(build, build_config), HunyuanImage3):
        raise InputError("--check is for HunyuanImage-3.0 only; --quality works for any model.")
    return model
