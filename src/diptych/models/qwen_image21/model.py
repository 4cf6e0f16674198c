"""Qwen-Image-2.1 as the engine sees it, and the parsing of its requests."""

import dataclasses
import math
from collections.abc import Sequence

from diptych.errors import ContextLengthError, InputError
from diptych.layers.build_config import BuildConfig
from diptych.models.common.controls import Controls
from diptych.models.common.diffusion import DiffusionParams
from diptych.models.common.request_parser import DEFAULT_SIDE, RequestParser, or_default
from diptych.models.common.tokenizer import Tokenizer
from diptych.models.common.vae import activation_bytes
from diptych.models.qwen_image21 import FAMILY, QwenImageFields
from diptych.models.qwen_image21.config import Config
from diptych.models.qwen_image21.dit import QwenImageDiT
from diptych.models.qwen_image21.networks import Networks
from diptych.models.qwen_image21.program import QwenImageProgram
from diptych.models.qwen_image21.prompt import (
    PIXELS_PER_TOKEN,
    SIDE_MULTIPLE,
    PrefixLayout,
    Prompt,
    Reference,
    size_with_area,
    system_turn,
    text_runs,
)
from diptych.request import MAX_SIDE, Request
from diptych.runtime.model import Model
from diptych.runtime.offload.policy import OffloadUnit
from diptych.runtime.work import DECODE_IMAGE, DENOISE, ENCODE, PREFILL
from diptych.utils.images import open_rgba

_DEFAULT_STEPS = 40
_MAX_POSITION = 8191  # on RoPE's first axis, where the table of diffusers ends
_MAX_AREA = 4096**2  # four times the most that was trained on; beyond it, the shift leaves no steps at low noise


class QwenImage(Model):
    """Qwen-Image-2.1 has no AR phase, but its DiT prefills the text and the references into the KV pool."""

    family = FAMILY
    networks: Networks
    max_length = 49152  # ten references of the default area, in any shape, and a long prompt
    min_pool_tokens = 5120  # one reference, and the prompts of both guidance branches

    def __init__(self, config: Config, tokenizer: Tokenizer, build_config: BuildConfig) -> None:
        tokenizer.check_fits(config.text_encoder.text_config.vocab_size)
        self.config, self.tokenizer = config, tokenizer
        self._system_ids, self._image_pad = system_turn(tokenizer), tokenizer["<|image_pad|>"]
        self.networks = Networks(config, build_config)

    @property
    def prefill_model(self) -> QwenImageDiT:
        return self.networks.transformer

    def activation_bytes(self, work: str, tokens: int = 0) -> int:
        if work == PREFILL:  # a pass has one reference, so most of a long prefix is only embedded and attended to
            tokens = max(tokens // 4, self.min_pool_tokens)
        return activation_bytes(self.networks.vae, self.config.transformer.width, work, tokens)

    def step_tokens(self, request: Request) -> int:
        return 2 * self.program(request).branch_tokens  # as with guidance

    def offload_units(self) -> list[OffloadUnit]:
        networks = self.networks
        return [
            *networks.text_encoder.offload_units(),
            *(
                OffloadUnit(block, (PREFILL, DENOISE), streams=True)
                for block in networks.transformer.transformer_blocks
            ),
            OffloadUnit(networks.vae.encoder, (ENCODE,)),
            OffloadUnit(networks.vae.decoder, (DECODE_IMAGE,)),
        ]

    def uses_cfg(self, scale: float | None = None) -> bool:
        return scale is not None and scale > 1

    def program(self, request: Request) -> QwenImageProgram:
        config, parser = self.config, RequestParser(request, FAMILY.name)
        resolution = or_default(QwenImageFields.of(request).output_resolution, DEFAULT_SIDE)
        controls = self._parse_controls(parser)
        references = self._parse_references(parser, resolution)
        height, width = self._parse_size(parser, controls, references, resolution)
        shift = config.scheduler.shift_for_tokens(height * width // PIXELS_PER_TOKEN**2)
        params = DiffusionParams.resolve(
            parser, controls, (height, width), config.vae.z_dim, 1.0, shift, pixels_per_latent=PIXELS_PER_TOKEN
        )
        params = dataclasses.replace(params, guidance=self._parse_guidance(parser))

        text = parser.prompt(lambda text: self._length_error(self._prompt(text, references), references) is None)
        prompts = [self._parse_prompt(parser, text, "prompt_embeds", ["prompt", "messages"], references)]
        if self.uses_cfg(params.guidance):
            negative = request.negative_prompt
            prompts.append(
                self._parse_prompt(parser, negative, "negative_prompt_embeds", ["negative_prompt"], references)
            )
        return QwenImageProgram(params, config, self.networks, self._system_ids, self._image_pad, references, prompts)

    def _parse_controls(self, parser: RequestParser) -> Controls:
        """As in diffusers, a checkpoint's own schedule overrides the number of steps, unless the request has one."""
        request, sigmas = parser.request, self.config.sample_sigmas
        warn = parser.warnings.append
        steps = len(sigmas) if sigmas and request.scheduler else _DEFAULT_STEPS
        controls = Controls.parse(request, parser.images, steps, warn, has_alpha=FAMILY.has_alpha)
        if sigmas is None or controls.sigmas is not None:
            return controls
        if request.num_inference_steps != len(sigmas):
            reason = f"this checkpoint has its own schedule of {len(sigmas)} steps, unless sigmas or scheduler is set"
            parser.warn_if_set(["num_inference_steps"], reason)
        return dataclasses.replace(controls, steps=len(sigmas))

    def _parse_guidance(self, parser: RequestParser) -> float:
        """Return the scale of guidance, which is 1 unless there is a larger one and a negative prompt."""
        request, name = parser.request, "true_cfg_scale"
        scale = QwenImageFields.of(request).true_cfg_scale
        if scale is None:
            name, scale = "guidance_scale", or_default(request.guidance_scale, 1.0)
        elif request.guidance_scale != scale:
            parser.warn_if_set(["guidance_scale"], "true_cfg_scale takes its place")
        if scale > 1 and (request.negative_prompt is not None or request.negative_prompt_embeds is not None):
            return scale
        if scale > 1:
            parser.warn_if_set([name], "guidance also needs a negative_prompt, which may be a space")
        reason = "guidance needs a true_cfg_scale above 1, and a negative prompt"
        parser.warn_if_set(["negative_prompt", "negative_prompt_embeds", "cfg_truncation"], reason)
        return 1.0

    def _parse_references(self, parser: RequestParser, resolution: int) -> list[Reference]:
        """Read and resize the input images. The length is checked before each, so that an excess is never resized."""
        references, tokens = [], 0
        for number, source in enumerate(parser.images, 1):
            image = open_rgba(source, number, parser.warnings.append)
            height, width = size_with_area(image, resolution)
            tokens += height * width // PIXELS_PER_TOKEN**2
            if tokens >= self.max_length or max(height, width) > MAX_SIDE:
                raise ContextLengthError(
                    f"At output_resolution {resolution}, image {number} becomes {width} x {height}, and the images up "
                    f"to it take {tokens} tokens. {FAMILY.name} reads sides of up to {MAX_SIDE}, and {self.max_length} "
                    "tokens with the prompt. Lower output_resolution, or give fewer images."
                )
            references.append(Reference.resized(image, (height, width)))
        return references

    def _parse_size(
        self, parser: RequestParser, controls: Controls, references: Sequence[Reference], resolution: int
    ) -> tuple[int, int]:
        """Return the height and width to denoise at.

        By default they are those of the image that denoising starts from, or else of the last reference. An
        inpainting that keeps its source's size is denoised at the size at which it reads that source.
        """
        request = parser.request
        if controls.keeps_source_size:
            return references[0].image.height, references[0].image.width
        if request.height is None or request.width is None:
            side = resolution - resolution % SIDE_MULTIPLE
            if not references:
                return parser.size(SIDE_MULTIPLE, (side, side), resolution)
            image = references[0 if controls.source else -1].image
            if controls.source is not None and request.aspect_ratio is None:
                parser.warn_if_stretched("The input image", controls.source.image, (image.height, image.width))
            return parser.size(SIDE_MULTIPLE, (image.height, image.width), resolution)

        requested = f"{request.width} x {request.height}"
        height, width = (side - side % SIDE_MULTIPLE for side in (request.height, request.width))
        if not 0 < height * width <= _MAX_AREA:
            largest = math.isqrt(_MAX_AREA)
            raise InputError(
                f"The size is {requested}, but {FAMILY.name} needs sides of at least {SIDE_MULTIPLE}, and an area of "
                f"at most {largest} x {largest}. It was trained for areas up to about 2048 x 2048."
            )
        if (height, width) != (request.height, request.width):
            parser.warnings.append(
                f"{FAMILY.name} generates images whose sides are multiples of {SIDE_MULTIPLE}; "
                f"{requested} becomes {width} x {height} (width x height)."
            )
        return height, width

    def _parse_prompt(
        self, parser: RequestParser, text: str | None, embeds_name: str, names: list[str], references: list[Reference]
    ) -> Prompt:
        """Return the request's embeddings of a prompt if it has any, and otherwise `text`, which is never cut."""
        width = self.config.transformer.context_in_dim
        if (embeds := parser.embeds(embeds_name, (width,), _MAX_POSITION)) is not None:
            if references:
                raise InputError(
                    f"{embeds_name} cannot be used with images, since {FAMILY.name}'s text encoder reads them together "
                    f"with the text; give {names[0]} instead."
                )
            parser.warn_if_set(names, f"{embeds_name} takes its place")
            return Prompt.of_embeddings(embeds)
        prompt = self._prompt(text or "", references)
        if error := self._length_error(prompt, references):
            raise ContextLengthError(f"The {names[0].replace('_', ' ')} {error}. Shorten it.")
        return prompt

    def _prompt(self, text: str, references: Sequence[Reference]) -> Prompt:
        return Prompt(text_runs(self.tokenizer, text, len(references)))

    def _length_error(self, prompt: Prompt, references: Sequence[Reference]) -> str | None:
        """Return by how much a prompt is too long, in words, or None if it fits."""
        tokens, layout = sum(map(len, prompt.runs)), PrefixLayout.of(prompt.runs, references)
        excess = max(layout.next_position - _MAX_POSITION, len(layout.token_keys) - self.max_length)
        if excess <= 0:
            return None
        beside = " beside these images" if references else ""
        return (
            f"has {tokens} tokens with its template, and {FAMILY.name} reads at most {max(tokens - excess, 0)}{beside}"
        )
