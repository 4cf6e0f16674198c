"""The scheduler's costs follow the model, its precision and what the memory plan streams."""

import functools

import torch

from diptych.config.options import Options
from diptych.engine.planning.costs import estimate_costs
from diptych.engine.planning.hardware import Machine, requested_build_config
from diptych.engine.planning.memory import plan_memory
from diptych.engine.planning.memory_plan import GIB
from diptych.models.registry import open_family
from diptych.parallel.world import World
from diptych.runtime.work import DECODE, DENOISE

DISTIL, TURBO = "tencent/HunyuanImage-3.0-Instruct-Distil", "Tongyi-MAI/Z-Image-Turbo"
IMAGE = 4200  # tokens, at 1024 x 1024


@functools.cache
def costs_of(model, gib, quantization):
    options = Options(load_format="dummy", quantization=quantization)
    machine = Machine(torch.device("cuda"), gib * GIB, 128 * GIB, (9, 0), 1)
    config = requested_build_config(options, machine)
    plan = plan_memory(open_family(model, options)[1], config, options, machine, World(), machine.bytes, announce=False)
    return estimate_costs(plan, World())


def test_costs_follow_the_model_and_its_precision():
    bf16, fp8 = (costs_of(TURBO, 80, quantization).of(DENOISE, IMAGE) for quantization in ("none", "fp8"))
    assert 1.85 < bf16 / fp8 < 1.95
    assert 2.05 < bf16 / costs_of(TURBO, 80, "int8").of(DENOISE, IMAGE) < 2.15
    assert costs_of(DISTIL, 140, "w4a8").of(DENOISE, IMAGE) > 1.5 * fp8


def test_large_images_share_a_pass_only_while_weights_stream():
    resident, streamed = costs_of(DISTIL, 140, "w4a8"), costs_of(DISTIL, 24, "w4a8")
    assert (resident.batch_tokens // IMAGE, resident.time_slice) == (1, 0)
    assert (streamed.batch_tokens // IMAGE >= 4, streamed.time_slice > 0) == (True, True)
    assert streamed.of(DECODE) > 10 * resident.of(DECODE)
    assert streamed.of(DENOISE, 4 * IMAGE) == streamed.of(DENOISE, IMAGE)
