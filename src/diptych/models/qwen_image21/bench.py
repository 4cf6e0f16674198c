"""The speed benchmarks of Qwen-Image-2.1, and diffusers' pipeline as their baseline."""

import functools
from collections.abc import Iterator
from typing import Any

from PIL import Image

from diptych.bench.diffusers_suite import BYTE_TOKENS, DiffusersSuite, with_random_weights
from diptych.bench.figures import Figure, import_baseline, time_calls
from diptych.bench.timing import time_requests
from diptych.models.qwen_image21.config import Config
from diptych.models.qwen_image21.prompt import SPECIAL_TOKENS

_TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content[0].text }}<|im_end|>\n{% endfor %}"


class QwenImageSuite(DiffusersSuite):
    DEFAULT = ("request", "reference", *DiffusersSuite.DEFAULT[1:])
    OPTIONAL = (*DiffusersSuite.OPTIONAL, "reference_int8", "reference_baseline")
    MAIN_BLOCKS = "transformer.transformer_blocks"

    def reference(self) -> Iterator[Figure]:
        """Time a request with one reference image. Each has an image of its own, so nothing is reused."""
        return self._with_reference("")

    def reference_int8(self) -> Iterator[Figure]:
        """Measure the same as `reference`, in INT8."""
        return self._with_reference("INT8 ", quantization="int8")

    def reference_baseline(self) -> Iterator[Figure]:
        """Time diffusers on a request with one reference image."""
        pipeline = self.diffusers_pipeline()
        pipeline.set_progress_bar_config(disable=True)
        side, arguments = self.lengths["side"], self.diffusers_arguments()
        call = functools.partial(pipeline, **arguments, image=self._new_image(), output_resolution=side)
        yield Figure("diffusers, eager: with one reference", "s", time_calls(call, self.repeats, self.device))

    def _with_reference(self, prefix: str, **options: Any) -> Iterator[Figure]:
        side = self.lengths["side"]
        first, *requests = (
            self.make_request(images=[self._new_image()], output_resolution=side) for _ in range(self.repeats + 1)
        )
        with self.open(**options) as engine:
            engine.generate(first)  # compiles the kernels
            yield from time_requests(engine, f"{prefix}with one reference", requests)
            yield from self.peak_memory(f"{prefix}peak memory with one reference", engine)

    def _new_image(self) -> Image.Image:
        side = self.lengths["side"]
        return Image.frombytes("RGB", (side, side), self.random.randbytes(3 * side * side))

    def diffusers_arguments(self) -> dict[str, Any]:
        arguments = super().diffusers_arguments()
        arguments["true_cfg_scale"] = arguments.pop("guidance_scale")
        return arguments

    def diffusers_pipeline(self) -> Any:
        config = self.meta_model.config
        return pipeline_of(config, with_random_weights(lambda: networks(config), self.device))


def _tokenizer() -> Any:
    """Return a Qwen tokenizer that has one token for each byte."""
    special = [*SPECIAL_TOKENS, "<|video_pad|>"]
    vocabulary = {token: number for number, token in enumerate([*BYTE_TOKENS, *special, "<|endoftext|>"])}
    return import_baseline("transformers").Qwen2Tokenizer(vocabulary, [], extra_special_tokens=special)


def networks(config: Config) -> dict[str, Any]:
    """Return the pipeline's networks, by the names of its components."""
    transformers = import_baseline("transformers")
    diffusers, values, tokenizer = import_baseline("diffusers"), config.model_dump(exclude_none=True), _tokenizer()
    encoder, text_config = values["text_encoder"], config.text_encoder.text_config
    rope = {
        "rope_type": "default",
        "rope_theta": text_config.rope_base,
        "mrope_section": text_config.rope.mrope_section,
    }
    encoder["text_config"] = text_config.model_dump(exclude={"rope_theta", "rope_scaling"}) | {"rope_parameters": rope}
    encoder["image_token_id"] = tokenizer.convert_tokens_to_ids("<|image_pad|>")
    return {
        "transformer": diffusers.QwenImage21Transformer2DModel(**{"out_channels": None} | values["transformer"]),
        "text_encoder": transformers.Qwen3VLForConditionalGeneration(transformers.Qwen3VLConfig(**encoder)),
        "vae": diffusers.AutoencoderKLQwenImage21(**values["vae"]),
    }


def pipeline_of(config: Config, components: dict[str, Any]) -> Any:
    """Return diffusers' pipeline around these networks, with a stand-in tokenizer."""
    diffusers, transformers = import_baseline("diffusers"), import_baseline("transformers")

    class ProcessorWithoutVideo(transformers.Qwen3VLProcessor):  # type: ignore[misc, name-defined]
        """Qwen3-VL's processor without its part for video, which would need torchvision."""

        def __init__(self, image_processor: Any, tokenizer: Any, chat_template: str) -> None:
            super().__init__(image_processor, tokenizer, chat_template=chat_template)

    image_processor = transformers.Qwen2VLImageProcessorPil(
        patch_size=16,
        size={"shortest_edge": 32**2, "longest_edge": 4096**2},
        image_mean=[0.5] * 3,
        image_std=[0.5] * 3,
    )
    return diffusers.QwenImage21Pipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(**config.scheduler.model_dump(exclude={"kind"})),
        processor=ProcessorWithoutVideo(image_processor, _tokenizer(), _TEMPLATE),
        sample_sigmas=config.sample_sigmas,
        **components,
    )
