"""The speed benchmarks of a family that diffusers runs too, and the parts from which its pipeline is built."""

import logging
import re
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar

import tokenizers
import torch
from safetensors.torch import save_file
from torch import nn

from diptych.bench.ceilings import default_eight_bits
from diptych.bench.figures import Figure, import_baseline, peak_memory, reset_peak_memory, synchronized_time
from diptych.bench.suite import Suite
from diptych.bench.timing import CONCURRENT, filler, time_burst, time_requests
from diptych.engine.core import EngineCore
from diptych.models.common.vae import AutoencoderConfig
from diptych.request import Request
from diptych.result import Result
from diptych.runtime.model import Model

log = logging.getLogger("diptych")

BYTE_TOKENS = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())  # for stand-in tokenizers
_QUOTATION = ' "Open all night"'  # work for a glyph encoder
_TEMPLATE = 40  # the most tokens that the quotation and a family's chat template add to a prompt
_LORA_RANK = 32


class DiffusersSuite(Suite, ABC):
    """Adds diffusers' pipeline as a baseline, and benchmarks for a DiT that takes images of any size and LoRAs."""

    DEFAULT: ClassVar[tuple[str, ...]] = ("request", "concurrent", "thumbnails", "baseline", "startup")
    PARALLEL = ("request", "concurrent", "thumbnails")
    OPTIONAL: ClassVar[tuple[str, ...]] = (*Suite.OPTIONAL, "lora")
    LAYOUTS = ({}, {"gpus": 2}, {"gpus": 4}, {"gpus": 8})
    LENGTHS = {"prompt": 128, "side": 1024}  # noqa: RUF012

    MAIN_BLOCKS: ClassVar[str]  # the checkpoint's name for the DiT's list of main blocks

    meta_model: Any  # it has a `config` and a `tokenizer`, and its programs have `params`

    def default_benchmarks(self) -> list[str]:
        """Beside the default precision, time the 8-bit format that the engine would fall back to on this device."""
        names = super().default_benchmarks()
        if not self.options.keys() & {"quantization", "dtype"}:
            names[1:1] = default_eight_bits(self.device).values()
        return names

    def thumbnails(self) -> Iterator[Figure]:
        """Time several requests that are submitted together, with a quarter of the usual side."""
        side = max(self.lengths["side"] // 128, 1) * 32

        def burst() -> list[Request]:
            return [self.make_request(height=side, width=side) for _ in range(CONCURRENT)]

        with self.open() as engine:
            engine.generate(burst())
            name = f"{CONCURRENT} requests of {side} x {side} at once"
            yield from time_burst(engine, name, [burst() for _ in range(self.repeats)])

    def lora(self) -> Iterator[Figure]:
        """Time a request with and without a random LoRA on the attention and the MLP of the DiT's main blocks."""
        tensors = {}
        for name, loader in self.meta_model.weight_loaders().items():
            layer = re.fullmatch(rf"({self.MAIN_BLOCKS}\.\d+\.(?:att|f).*)\.weight", name)
            if layer and len(loader.shape) == 2:
                outputs, inputs = loader.shape
                tensors[f"{layer[1]}.lora_A.weight"] = (torch.randn(_LORA_RANK, inputs) * inputs**-0.5).bfloat16()
                tensors[f"{layer[1]}.lora_B.weight"] = (torch.randn(outputs, _LORA_RANK) * 0.01).bfloat16()
        with self.open() as engine, tempfile.TemporaryDirectory() as folder:
            save_file(tensors, path := Path(folder, "lora.safetensors"))
            for name, lora in (("without a LoRA", None), (f"with a LoRA of rank {_LORA_RANK}", path)):
                first = engine.generate(self.make_request(lora=lora))  # compiles the kernels, and reads the file
                fields = {"lora": lora, **engine.family.replay_fields(first)}
                yield from time_requests(engine, name, [self.make_request(**fields) for _ in range(self.repeats)])

    @torch.no_grad()
    def baseline(self) -> Iterator[Figure]:
        """Time diffusers on the same request, eager and compiled. Its AR phase is never compiled, and is timed once."""
        arguments, pipeline, device = self.diffusers_arguments(), self.diffusers_pipeline(), self.device
        pipeline.set_progress_bar_config(disable=True)
        reset_peak_memory(device)
        began = synchronized_time(device)
        ar_output = self.diffusers_ar_phase(pipeline, arguments)
        ar_seconds = synchronized_time(device) - began
        arguments |= ar_output

        def time_pipeline(mode: str) -> Iterator[Figure]:
            def on_step_end(*_: object) -> dict[str, Any]:
                timestamps.append(synchronized_time(device))
                return {}

            pipeline(**arguments | {"num_inference_steps": 2})
            seconds, steps = [], []
            for _ in range(self.repeats):
                timestamps: list[float] = []
                began = synchronized_time(device)
                pipeline(**arguments, callback_on_step_end=on_step_end)
                seconds.append(ar_seconds + synchronized_time(device) - began)
                steps += [1e3 * (later - earlier) for earlier, later in pairwise(timestamps)]
            yield Figure(f"diffusers, {mode}: whole request", "s", seconds)
            yield Figure(f"diffusers, {mode}: denoising step", "ms", steps)

        if ar_output:
            yield Figure("diffusers: AR phase", "s", [ar_seconds])
        yield from time_pipeline("eager")
        yield from peak_memory("diffusers: peak memory", device)
        if device.type == "cuda":
            pipeline.transformer.compile_repeated_blocks(dynamic=False)
            yield from time_pipeline("compiled")
        else:
            log.warning("diffusers is compiled only on a GPU.")

    @abstractmethod
    def diffusers_pipeline(self) -> Any:
        """Return diffusers' pipeline at the model's dimensions, with random weights and a stand-in tokenizer."""

    def diffusers_ar_phase(self, pipeline: Any, arguments: dict[str, Any]) -> dict[str, Any]:
        """Run the pipeline's AR phase, if it has one. Return the arguments that make a call of it skip that phase."""
        return {}

    def diffusers_arguments(self) -> dict[str, Any]:
        """Return the arguments with which diffusers' pipeline runs the same request."""
        params = self.meta_model.program(self.make_request()).params
        prompt = "a" * (self.lengths["prompt"] - _TEMPLATE) + _QUOTATION  # its tokenizer has one token for each byte
        arguments = {"prompt": prompt, "num_inference_steps": params.steps, "guidance_scale": params.guidance}
        return arguments | {"height": params.height, "width": params.width}

    def first_run_overheads(self, engine: EngineCore) -> Iterator[float]:
        unit = max(self.lengths["side"] // 256, 1) * 32
        for tokens, (rows, columns) in [(1, (3, 5)), (400, (5, 2))]:
            prompt = filler(self.meta_model.tokenizer, tokens, self.random)
            request = Request(prompt=prompt, height=rows * unit, width=columns * unit, num_inference_steps=1)
            first, second = (engine.generate(request).timings["total_seconds"] for _ in range(2))
            yield first - second

    def make_prompt(self) -> str:
        return filler(self.meta_model.tokenizer, self.lengths["prompt"] - _TEMPLATE, self.random) + _QUOTATION

    def branch_tokens(self, result: Result) -> int:
        """Count only the image's tokens, of which there is one for each 16 x 16 pixels."""
        return result.settings["height"] * result.settings["width"] // 256


def autoencoder(config: AutoencoderConfig) -> Any:
    """Return diffusers' VAE of these dimensions."""
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    return import_baseline("diffusers").AutoencoderKL(**blocks, **config.model_dump())


def with_random_weights(build: Callable[[], dict[str, Any]], device: torch.device) -> dict[str, Any]:
    """Build a pipeline's networks on the device."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.bfloat16 if device.type == "cuda" else torch.float32)
    try:
        with device:
            components = build()
    finally:
        torch.set_default_dtype(before)
    for name, weight in nn.ModuleDict(components).eval().requires_grad_(False).named_parameters():
        Model.random_weight(name, weight.normal_())
    return components
