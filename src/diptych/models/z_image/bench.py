"""The speed benchmarks of Z-Image, and diffusers' pipelines as their baseline."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from PIL import Image
from torch import nn

from diptych.bench.diffusers_suite import (
    BYTE_TOKENS,
    DiffusersSuite,
    autoencoder,
    with_random_weights,
)
from diptych.bench.figures import Figure, import_baseline, time_calls
from diptych.bench.timing import noise_image, time_requests
from diptych.models.z_image.config import Config

_CONTROLNET = "alibaba-pai/Z-Image-Turbo-Fun-Controlnet-Union-2.1"
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


class ZImageSuite(DiffusersSuite):
    OPTIONAL = (*DiffusersSuite.OPTIONAL, "controls")
    MAIN_BLOCKS = "transformer.layers"

    def denoising_blocks(self) -> Sequence[nn.Module]:
        """Leave out a ControlNet's blocks, since the timed step has no control image."""
        dit = self.meta_model.networks.transformer
        return [dit.noise_refiner, dit.layers]

    def diffusers_pipeline(self) -> Any:
        diffusers, config = import_baseline("diffusers"), self.meta_model.config
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler(**config.scheduler.model_dump(exclude={"kind"}))
        components = with_random_weights(lambda: networks(config), self.device)
        return diffusers.ZImagePipeline(scheduler=scheduler, tokenizer=qwen_tokenizer(), **components)

    def controls(self) -> Iterator[Figure]:
        """Time image to image, inpainting of the left half and the ControlNet, and diffusers' pipelines for them."""
        diffusers, arguments = import_baseline("diffusers"), self.diffusers_arguments()
        image = noise_image(self.lengths["side"])
        mask = Image.new("L", image.size)
        mask.paste(255, (0, 0, image.width // 2, image.height))
        ours: dict[str, dict[str, Any]] = {
            "image to image": {"images": [image]},
            "inpainting": {"images": [image], "mask": mask, "control_scale": 0},  # as diffusers runs no ControlNet
            "ControlNet": {"control_image": image},
        }
        with self.open(controlnet=self.options.get("controlnet", _CONTROLNET)) as engine:
            controlnet: Any = engine.model.networks.get_submodule("controlnet").config
            for name, fields in ours.items():
                fields["num_inference_steps"] = arguments["num_inference_steps"]
                engine.generate(self.make_request(**fields))
                yield from time_requests(engine, name, [self.make_request(**fields) for _ in range(self.repeats)])

        dit = self.meta_model.config.transformer
        settings = controlnet.model_dump() | {"dim": dit.dim, "n_heads": dit.n_heads, "n_kv_heads": dit.n_heads}
        shared = self.diffusers_pipeline().components
        added = with_random_weights(lambda: {"controlnet": diffusers.ZImageControlNetModel(**settings)}, self.device)
        theirs = {
            "image to image": (diffusers.ZImageImg2ImgPipeline(**shared), {"image": image}),
            "inpainting": (diffusers.ZImageInpaintPipeline(**shared), {"image": image, "mask_image": mask}),
            "ControlNet": (diffusers.ZImageControlNetPipeline(**shared, **added), {"control_image": image}),
        }
        for name, (pipeline, inputs) in theirs.items():
            pipeline.set_progress_bar_config(disable=True)
            call = functools.partial(pipeline, **arguments, **inputs)
            yield Figure(f"diffusers, eager: {name}", "s", time_calls(call, self.repeats, self.device))


def qwen_tokenizer() -> Any:
    """Return a Qwen tokenizer that has one token for each byte."""
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    vocabulary = {token: number for number, token in enumerate(BYTE_TOKENS + special)}
    tokenizer = import_baseline("transformers").Qwen2Tokenizer(vocabulary, [], extra_special_tokens=special[1:])
    tokenizer.chat_template = _TEMPLATE
    return tokenizer


def networks(config: Config) -> dict[str, Any]:
    """Return the pipeline's networks, by the names of its components."""
    transformers = import_baseline("transformers")
    values = config.model_dump(exclude_none=True)
    return {
        "transformer": import_baseline("diffusers").ZImageTransformer2DModel(**values["transformer"]),
        "text_encoder": transformers.Qwen3Model(transformers.Qwen3Config(**values["text_encoder"])),
        "vae": autoencoder(config.vae),
    }
