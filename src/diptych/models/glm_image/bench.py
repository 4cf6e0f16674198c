"""The speed benchmarks of GLM-Image, and diffusers' pipeline as their baseline."""

import math
from collections.abc import Iterator
from statistics import median
from typing import Any

import tokenizers
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from diptych.bench.diffusers_suite import (
    BYTE_TOKENS,
    DiffusersSuite,
    autoencoder,
    with_random_weights,
)
from diptych.bench.figures import Figure, import_baseline
from diptych.bench.suite import weight_shapes
from diptych.bench.timing import first_image, token_ms
from diptych.engine.core import EngineCore
from diptych.models.glm_image.config import Config
from diptych.quant import select_config
from diptych.request import Request, ScriptedRequest
from diptych.result import Result

_FORCED_RATES = (1, 1.5, 2.5, 4)  # in tokens a pass
_BATCH_SIZES = (1, 8, 32)
_TEMPLATE = (
    "{% for part in messages[0].content %}"
    "{{ '<start><|image|><end>' if part.type == 'image' else part.text }}"
    "{% endfor %}"
)


class GlmImageSuite(DiffusersSuite):
    MAIN_BLOCKS = "transformer.transformer_blocks"
    DEFAULT = ("request", "speculation", "concurrent", "thumbnails", "baseline", "startup")
    OPTIONAL = (*DiffusersSuite.OPTIONAL, "decoding")

    def make_request(self, **fields: Any) -> Request:
        """By default no guess is accepted, since the rate that random weights give says nothing of trained ones."""
        usual = super().make_request().model_dump(exclude_unset=True)
        return ScriptedRequest.model_validate(usual | {"tokens_per_pass": 1} | fields)

    def speculation(self) -> Iterator[Figure]:
        """Time the AR phase with plain decoding, and with speculative decoding at forced rates of acceptance."""
        with self.open(num_speculative_tokens=0) as engine:
            plain, _ = self._time_ar_phase(engine, 1)
        yield Figure("AR phase, plain decoding", "s", plain)
        with self.open() as engine:
            for rate in _FORCED_RATES:
                name = f"AR phase, forced acceptance of {rate:g} tokens a pass"
                if rate == 1:
                    name = "AR phase, forced rejection of every guess"
                seconds, reached = self._time_ar_phase(engine, rate)
                yield Figure(name, "s", seconds)
                yield Figure(f"{name}: over plain decoding", "times", [each / median(plain) for each in seconds])
                yield Figure(f"{name}: reached", "tokens a pass", reached)

    def decoding(self) -> Iterator[Figure]:
        """Time a plain decode step at several batch sizes. The requests' denoising has one step."""
        with self.open(num_speculative_tokens=0, max_num_seqs=max(_BATCH_SIZES)) as engine:
            for size in _BATCH_SIZES:
                batches = [[self.make_request(num_inference_steps=1) for _ in range(size)] for _ in range(2)]
                _, timed = map(engine.generate, batches)  # the first captures the CUDA graphs
                yield Figure(f"AR step, batch {size}", "ms", [*map(token_ms, timed)])

    def startup(self) -> Iterator[Figure]:
        """Time a fresh process up to its first image. Random weights would accept guesses at a false rate."""
        return first_image(self.model, {"num_speculative_tokens": 0, **self.options}, self.size, self.device)

    def _time_ar_phase(self, engine: EngineCore, rate: float) -> tuple[list[float], list[float]]:
        """Return the seconds and the tokens a pass of each repeat. A request before those captures the CUDA graphs."""
        requests = [self.make_request(num_inference_steps=1, tokens_per_pass=rate) for _ in range(self.repeats + 1)]
        _, *runs = (engine.generate(request).timings for request in requests)
        seconds = [run["prefill_seconds"] + run["decode_seconds"] for run in runs]
        return seconds, [run["tokens_per_pass"] for run in runs]

    def token_floor(self, result: Result) -> float | None:
        ar_model = self.meta_model.networks.ar_model
        method = select_config(result.settings["quantization"]).method_for("dense_mlp")
        read = sum(method.nbytes(shape, torch.bfloat16) for shape in weight_shapes([ar_model.layers]))
        read += 2 * math.prod(ar_model.lm_head.weight.shape)
        return self.ceilings.read_ms(read) if self.ceilings else None

    def diffusers_pipeline(self) -> Any:
        diffusers, config = import_baseline("diffusers"), self.meta_model.config
        components = with_random_weights(lambda: networks(config), self.device)
        language_model = components["vision_language_encoder"].model.language_model
        language_model(torch.zeros(1, 1, dtype=torch.int64, device=self.device))  # loads its kernels before the timing
        codes = config.vision_language_encoder.image_start_token_id
        return diffusers.GlmImagePipeline(
            scheduler=diffusers.FlowMatchEulerDiscreteScheduler(**config.scheduler.model_dump(exclude={"kind"})),
            tokenizer=import_baseline("transformers").ByT5Tokenizer(),
            processor=glm_processor(codes, **config.processor.model_dump()),
            **components,
        )

    def diffusers_ar_phase(self, pipeline: Any, arguments: dict[str, Any]) -> dict[str, Any]:
        # cuDNN would build a new plan for each sequence length, a cost that only a first request pays.
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            codes, _, _ = pipeline.generate_prior_tokens(arguments["prompt"], arguments["height"], arguments["width"])
        return {"prior_token_ids": codes}


def glm_processor(codes: int, **settings: Any) -> Any:
    """Return a GLM-Image processor whose ids are the image codes, an image's start and end, and one for each byte."""
    transformers = import_baseline("transformers")
    names = {"grid_bos_token": "<sop>", "grid_eos_token": "<eop>", "image_token": "<|image|>"}
    tokens = [*(f"<{code}>" for code in range(codes)), "<start>", "<end>", *BYTE_TOKENS, *names.values()]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({token: number for number, token in enumerate(tokens)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<start>", eos_token="<end>", pad_token="<end>", extra_special_tokens=names
    )
    image_processor = transformers.GlmImageImageProcessorPil(**settings)
    return transformers.GlmImageProcessor(image_processor, tokenizer, chat_template=_TEMPLATE)


def networks(config: Config) -> dict[str, Any]:
    """Return the pipeline's networks, by the names of its components."""
    transformers = import_baseline("transformers")
    values = config.model_dump(exclude_none=True)
    settings, codes = values["vision_language_encoder"], config.transformer.prior_vq_quantizer_codebook_size
    settings["text_config"] |= dict.fromkeys(("eos_token_id", "pad_token_id"), settings["image_end_token_id"])
    ar_model = transformers.GlmImageForConditionalGeneration(transformers.GlmImageConfig(**settings))
    # Random weights would sample ids that are not image codes.
    invalid = list(range(codes, settings["text_config"]["vision_vocab_size"]))
    ar_model.generation_config.update(do_sample=True, suppress_tokens=invalid or None, **values["generation"])
    return {
        "transformer": import_baseline("diffusers").GlmImageTransformer2DModel(**values["transformer"]),
        "text_encoder": transformers.T5EncoderModel(transformers.T5Config(**values["text_encoder"])),
        "vision_language_encoder": ar_model,
        "vae": autoencoder(config.vae),
    }
