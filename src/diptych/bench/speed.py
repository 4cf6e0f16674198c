"""The benchmark that suits a model."""

from collections.abc import Mapping
from typing import Any

from diptych.bench.hunyuan.suite import HunyuanSuite
from diptych.bench.pipelines.suite import PipelineSuite
from diptych.bench.suite import Suite
from diptych.config.options import Options
from diptych.models import open_family
from diptych.models.glm_image.model import GlmImage
from diptych.models.z_image.model import ZImage
from diptych.runtime.model import build_on_meta


def open_suite(model: str | None, options: Mapping[str, Any], lengths: Mapping[str, int], repeats: int) -> Suite:
    if model is not None and isinstance(
        plan := build_on_meta(open_family(model, Options(**options))[1]), GlmImage | ZImage
    ):
        return PipelineSuite(model, plan, options, lengths, repeats)
    return HunyuanSuite(model, options, lengths, repeats)
