"""GLM-Image as the engine sees it, and the parsing of its requests."""

import functools
import math
from typing import Any

import torch

from diptych.errors import ContextLengthError, InputError
from diptych.kernels.sampling import SamplingParams
from diptych.layers.build_config import BuildConfig
from diptych.layers.rope import Grid
from diptych.models.common.controls import Controls
from diptych.models.common.diffusion import DiffusionParams
from diptych.models.common.request_parser import DEFAULT_SIDE, RequestParser, as_tensor, or_default
from diptych.models.common.tokenizer import Tokenizer
from diptych.models.common.vae import activation_bytes
from diptych.models.glm_image import FAMILY
from diptych.models.glm_image.config import Config
from diptych.models.glm_image.networks import Networks
from diptych.models.glm_image.preprocess import PIXELS_PER_CODE, InputImage
from diptych.models.glm_image.program import GlmImageProgram, is_guided
from diptych.models.glm_image.prompt import ARPrompt, build_ar_prompt, glyph_ids, preview_grid, quotations
from diptych.request import Request
from diptych.runtime.model import Model
from diptych.runtime.offload.policy import OffloadUnit
from diptych.runtime.work import DECODE, DECODE_IMAGE, DENOISE, ENCODE, PREFILL
from diptych.utils.images import open_image

_MAX_LENGTH = 20480  # three input images and the output, all 2048 x 2048, and a long prompt
_MAX_GLYPH_TOKENS = 16384  # of all quotations together
_MAX_QUOTE_TOKENS = 4096  # of one quotation; the memory of ByT5's attention grows with the square of it
_DEFAULT_GUIDANCE = 1.5
_DEFAULT_STEPS = 50


def _cut(quotes: list[bytes], max_tokens: int | None) -> list[bytes]:
    """Apply `max_sequence_length` as diffusers does: to each quotation, with its end token counting as one."""
    return quotes if max_tokens is None else [quote[: max_tokens - 1] for quote in quotes]


def _glyphs_fit(quotes: list[bytes]) -> bool:
    if any(len(quote) >= _MAX_QUOTE_TOKENS for quote in quotes):
        return False
    return sum(map(len, glyph_ids(quotes))) <= _MAX_GLYPH_TOKENS


class GlmImage(Model):
    """GLM-Image's two phases run different networks, so a stage holds only those of its own."""

    family = FAMILY
    default_pages_per_seq = 1536  # a prompt, and the 1,280 codes of 1024 x 1024
    usual_new_tokens = 1280
    networks: Networks

    def __init__(self, config: Config, tokenizer: Tokenizer, build_config: BuildConfig) -> None:
        ar_config = config.vision_language_encoder.text_config
        tokenizer.check_fits(ar_config.vocab_size)
        self.config, self.tokenizer = config, tokenizer
        self.networks = Networks(config, build_config)
        self.ar_model = None if build_config.phase == "denoise" else self.networks.ar_model
        self.max_length = min(ar_config.max_position_embeddings, _MAX_LENGTH)
        self._activation_bytes = functools.partial(activation_bytes, self.networks.vae, self.networks.dit.width)
        self.networks.keep_only_phase(build_config.phase)

    def activation_bytes(self, work: str, tokens: int = 0) -> int:
        # A stage that runs only the AR phase has no VAE, so it need not leave room for one.
        return self._activation_bytes(work if hasattr(self.networks, "vae") else DENOISE, tokens)

    def step_tokens(self, request: Request) -> int:
        return 2 * self.program(request).branch_tokens  # as with guidance

    def offload_units(self) -> list[OffloadUnit]:
        """Return what may be offloaded. The AR model's layers do not stream, since every token would fetch them all."""
        networks, units = self.networks, []
        if hasattr(networks, "dit"):
            units += [OffloadUnit(block, (DENOISE,), streams=True) for block in networks.dit.transformer_blocks]
            units += [OffloadUnit(networks.glyph_encoder, (ENCODE,)), OffloadUnit(networks.vae.encoder, (ENCODE,))]
            units += [OffloadUnit(networks.vae.decoder, (DECODE_IMAGE,))]
        if hasattr(networks, "ar_model"):
            units += [OffloadUnit(networks.ar_model.layers, (PREFILL, DECODE))]
            units += [OffloadUnit(networks.code_encoder, (ENCODE,))]
            units += [OffloadUnit(networks.ar_model.embed_tokens, ())]  # only a few rows are read
        return units

    def uses_cfg(self, scale: float | None = None) -> bool:
        return is_guided(or_default(scale, _DEFAULT_GUIDANCE))

    def program(self, request: Request) -> GlmImageProgram:
        config = self.config
        parser = RequestParser(request, FAMILY.name)
        images = self._parse_images(parser)
        default_size = (DEFAULT_SIDE, DEFAULT_SIDE)
        if images:  # an edit keeps the size of its first input image
            default_size = images[0].pixels.shape[2], images[0].pixels.shape[3]
        controls = Controls.parse(request, parser.images, _DEFAULT_STEPS, parser.warnings.append)
        height, width = default_size if controls.keeps_source_size else parser.size(PIXELS_PER_CODE, default_size)
        shift = self._default_shift(height * width / 256)
        channels = config.transformer.in_channels
        params = DiffusionParams.resolve(parser, controls, (height, width), channels, _DEFAULT_GUIDANCE, shift)
        if not is_guided(params.guidance):
            parser.warn_if_set(["negative_prompt_embeds", "cfg_truncation"], "guidance is off")
        if params.guidance < 1:
            parser.warnings.append(
                f"guidance_scale {params.guidance:g} turns guidance off, as any value up to 1 does in GLM-Image."
            )

        embeds, negative_embeds = (
            parser.embeds(name, (config.transformer.text_embed_dim,), _MAX_GLYPH_TOKENS)
            for name in ("prompt_embeds", "negative_prompt_embeds")
        )
        grid = height // PIXELS_PER_CODE, width // PIXELS_PER_CODE
        prompt = parser.prompt(functools.partial(self._fits, request, images, grid))
        prior = self._parse_prior(parser, prompt, images, grid)
        if embeds is not None:
            parser.warn_if_set(["max_sequence_length"], "prompt_embeds takes the place of the quoted text")
        glyphs = self._parse_glyphs(parser, prompt or "") if embeds is None else embeds
        sampling = SamplingParams(
            *(or_default(getattr(request, name), getattr(config.generation, name)) for name in SamplingParams._fields)
        )
        negative_glyphs = glyph_ids([]) if negative_embeds is None else negative_embeds
        all_glyphs = [glyphs, negative_glyphs] if is_guided(params.guidance) else [glyphs]
        return GlmImageProgram(params, config, self.networks, images, prior, sampling, all_glyphs)

    def _default_shift(self, image_tokens: float) -> float:
        """Return the timestep shift, which grows with the square root of the image's area."""
        scheduler = self.config.scheduler
        mu = scheduler.base_shift + scheduler.max_shift * math.sqrt(image_tokens / scheduler.base_image_seq_len)
        return scheduler.shift_for(mu)

    def _parse_images(self, parser: RequestParser) -> list[InputImage]:
        """Read the input images. The length is checked after each, so that an excess of them is never read."""
        warn = parser.warnings.append
        images = []
        for number, source in enumerate(parser.images, 1):
            images.append(InputImage.prepare(open_image(source, number, warn), number, self.config.processor, warn))
            self._check_length(sum(math.prod(image.grid) for image in images))
        return images

    def _fits(self, request: Request, images: list[InputImage], grid: Grid, prompt: str) -> bool:
        """Return whether the AR model and the glyph encoder both have room for a prompt."""
        if request.prior_token_ids is None and len(self._ar_prompt(prompt, images, grid).positions) > self.max_length:
            return False
        return request.prompt_embeds is not None or _glyphs_fit(_cut(quotations(prompt), request.max_sequence_length))

    def _ar_prompt(self, prompt: str, images: list[InputImage], grid: Grid) -> ARPrompt:
        input_grids = [image.grid for image in images]
        return build_ar_prompt(self.config.vision_language_encoder, self.tokenizer, prompt, input_grids, grid)

    def _parse_prior(
        self, parser: RequestParser, prompt: str | None, images: list[InputImage], grid: Grid
    ) -> ARPrompt | list[int]:
        """Return the request's own codes if it has any, and otherwise the prompt to generate them from."""
        request = parser.request
        if request.prior_token_ids is not None:
            codes = self._parse_prior_token_ids(request.prior_token_ids, grid)
            parser.warn_if_set(SamplingParams._fields, "prior_token_ids takes the place of the AR phase")
            if request.prompt_embeds is not None:
                parser.warn_if_set(["prompt", "messages"], "prior_token_ids and prompt_embeds take its place")
            return codes
        if prompt is None:
            raise InputError("For GLM-Image, prompt_embeds is only the quoted text; add a prompt, or prior_token_ids.")
        ar_prompt = self._ar_prompt(prompt, images, grid)
        self._check_length(len(ar_prompt.positions))
        return ar_prompt

    def _parse_glyphs(self, parser: RequestParser, prompt: str) -> list[list[int]]:
        """Return the ids of the prompt's quotations, which are whole unless `max_sequence_length` asks for a cut."""
        whole = quotations(prompt)
        quotes = _cut(whole, parser.request.max_sequence_length)
        if not _glyphs_fit(quotes):
            raise InputError(
                f"The prompt's quoted texts have {sum(map(len, quotes))} bytes, and the longest has "
                f"{max(map(len, quotes))}. GLM-Image reads {_MAX_QUOTE_TOKENS - 1} bytes of one, and "
                f"{_MAX_GLYPH_TOKENS} tokens of all, which are their bytes and up to two more for each. Shorten them, "
                "or set max_sequence_length to cut each. The text between two apostrophes counts as quoted."
            )
        if quotes != whole:
            parser.warnings.append(
                f"A quoted text is truncated: it has {max(map(len, whole))} bytes, and max_sequence_length leaves "
                f"room for {max(map(len, quotes))}."
            )
        return glyph_ids(quotes)

    def _check_length(self, tokens: int) -> None:
        if tokens > self.max_length:
            raise ContextLengthError(
                f"The prompt, input images and output take at least {tokens} tokens, one for each 32 x 32 pixels, "
                f"and the context holds {self.max_length}. Use a shorter prompt, or fewer or smaller images."
            )

    def _parse_prior_token_ids(self, values: Any, grid: Grid) -> list[int]:
        """Check `prior_token_ids`, and return them as a flat list that ends with the image's codes.

        Three forms are accepted: an earlier result's `token_ids`, the image's codes alone, and the form of diffusers,
        which repeats each code 2 x 2 times.
        """
        rows, columns = grid
        size = f"{PIXELS_PER_CODE * columns} x {PIXELS_PER_CODE * rows}"
        advice = "Request the size that the ids were generated for."
        ids = as_tensor(values, "prior_token_ids").squeeze()
        if ids.ndim > 1 and ids.shape not in (grid, (2 * rows, 2 * columns)):
            raise InputError(
                f"prior_token_ids has the shape {list(ids.shape)}, but an image of {size} "
                f"has {rows} rows and {columns} columns of codes. {advice}"
            )
        ids = ids.flatten()
        plain = rows * columns
        with_preview = plain + math.prod(preview_grid(*grid))
        repeated = 4 * plain
        if len(ids) not in (plain, with_preview, repeated):
            raise InputError(
                f"prior_token_ids has {len(ids)} ids, but an image of {size} takes {plain}, "
                f"or {with_preview} with the preview, or {repeated} as diffusers gives them. {advice}"
            )
        codebook_size = self.config.transformer.prior_vq_quantizer_codebook_size
        is_integer = not ids.is_floating_point() and ids.dtype != torch.bool
        if not is_integer or not ((ids.long() >= 0) & (ids.long() < codebook_size)).all():
            raise InputError(f"prior_token_ids should be whole numbers from 0 to {codebook_size - 1}.")
        if len(ids) == repeated:
            blocks = ids.view(rows, 2, columns, 2)
            ids = blocks[:, :1, :, :1]
            if not torch.equal(blocks, ids.expand_as(blocks)):
                raise InputError(
                    f"prior_token_ids does not repeat each code 2 x 2 times in a grid of {2 * rows} rows and "
                    f"{2 * columns} columns, as those of diffusers do. {advice}"
                )
        return ids.long().flatten().tolist()
