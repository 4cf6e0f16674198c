"""The speed benchmarks of Krea 2, and diffusers' pipeline as their baseline."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from diptych.bench.diffusers_suite import DiffusersSuite, with_random_weights
from diptych.bench.figures import Figure, import_baseline
from diptych.bench.suite import weight_shapes
from diptych.bench.timing import CONCURRENT, token_ms
from diptych.models.krea2.config import Config
from diptych.models.krea2.template import END_OF_TEXT, PREFIX_TOKENS, stand_in_tokenizer
from diptych.request import Request
from diptych.result import Result

_REWRITTEN_TOKENS = 200


class Krea2Suite(DiffusersSuite):
    DEFAULT = ("request", "rewriting", "concurrent", "thumbnails", "baseline", "startup")
    MAIN_BLOCKS = "transformer.transformer_blocks"

    def rewriting(self) -> Iterator[Figure]:
        """Time a token of rewriting, for one request and for several at once. Their images are as small as can be."""

        def request() -> Request:
            tiny_image = {"height": 16, "width": 16, "num_inference_steps": 1}
            return self.make_request(rewrite_prompt=True, max_new_tokens=_REWRITTEN_TOKENS, **tiny_image)

        with self.open(num_speculative_tokens=0) as engine:  # random weights would accept guesses at a false rate
            first = engine.generate(request())  # compiles the kernels
            alone = [token_ms(engine.generate(request())) for _ in range(self.repeats)]
            yield Figure("a token of rewriting", "ms", alone, self.token_floor(first))
            together = engine.generate([request() for _ in range(CONCURRENT)])
            yield Figure(f"a token of rewriting, {CONCURRENT} requests at once", "ms", [*map(token_ms, together)])

    def token_floor(self, result: Result) -> float | None:
        """The text encoder stays in bfloat16, and its embedding table is read whole as the LM head."""
        encoder = self.meta_model.networks.text_encoder
        weights = sum(map(math.prod, weight_shapes([encoder]))) + encoder.embed_tokens.weight.numel()
        return self.ceilings.read_ms(weights * torch.bfloat16.itemsize) if self.ceilings else None

    def diffusers_pipeline(self) -> Any:
        config = self.meta_model.config
        scheduler = config.scheduler.model_dump(exclude={"kind"})
        diffusers = import_baseline("diffusers")
        return diffusers.Krea2Pipeline(
            scheduler=diffusers.FlowMatchEulerDiscreteScheduler(**scheduler),
            tokenizer=qwen_tokenizer(),
            text_encoder_select_layers=config.text_encoder_select_layers,
            is_distilled=config.is_distilled,
            **with_random_weights(lambda: networks(config), self.device),
        )

    def diffusers_arguments(self) -> dict[str, Any]:
        """diffusers pads every prompt to `max_sequence_length`. Give it as many text tokens as we have, not 512."""
        text_tokens = len(self.meta_model.program(self.make_request()).prompts[0]) - PREFIX_TOKENS
        return super().diffusers_arguments() | {"max_sequence_length": text_tokens}


def qwen_tokenizer() -> Any:
    """Return the stand-in tokenizer as transformers takes it."""
    return import_baseline("transformers").PreTrainedTokenizerFast(
        tokenizer_object=stand_in_tokenizer(), pad_token=END_OF_TEXT
    )


def networks(config: Config) -> dict[str, Any]:
    """Return the pipeline's networks, by the names of its components."""
    transformers = import_baseline("transformers")
    diffusers, values = import_baseline("diffusers"), config.model_dump(mode="json", exclude_none=True)
    vae_names = (
        "base_dim",
        "z_dim",
        "dim_mult",
        "num_res_blocks",
        "temperal_downsample",
        "latents_mean",
        "latents_std",
    )
    return {
        "transformer": diffusers.Krea2Transformer2DModel(**values["transformer"]),
        "text_encoder": transformers.Qwen3VLModel(transformers.Qwen3VLConfig(**values["text_encoder"])),
        "vae": diffusers.AutoencoderKLQwenImage(**{name: values["vae"][name] for name in vae_names}),
    }
