"""HunyuanImage-3.0 without storage, for its dimensions and for loading it piece by piece."""

from collections.abc import Callable

from diptych.errors import InputError
from diptych.layers.backend import Backend
from diptych.models.hunyuan_image3.model import HunyuanImage3
from diptych.runtime.model import Model, blueprint


def hunyuan_blueprint(build: Callable[[Backend], Model], backend: Backend | None = None) -> HunyuanImage3:
    if not isinstance(model := blueprint(build, backend), HunyuanImage3):
        raise InputError("--check is for HunyuanImage-3.0 only; --quality works for any model.")
    return model
