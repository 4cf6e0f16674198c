"""The family as the engine sees it; `diptych.runtime.model.Model` describes each member."""

import functools
import math
from typing import Any

import torch
from torch import nn

from diptych.errors import InputError
from diptych.layers.build_config import BuildConfig
from diptych.layers.weight_loader import WeightLoader
from diptych.models.common.diffusers import random_weight
from diptych.models.common.diffusion import SIDE, DiffusionParams, RequestParser, activation_bytes, as_tensor, given
from diptych.models.common.tokenizer import Tokenizer
from diptych.models.glm_image.capabilities import CAPABILITIES
from diptych.models.glm_image.config import Config
from diptych.models.glm_image.networks import Networks
from diptych.models.glm_image.program import GlmImageProgram, is_guided
from diptych.models.glm_image.prompt import Grid, PromptLayout, glyph_ids, lay_out, preview_grid
from diptych.models.glm_image.sources import PIXELS_PER_CODE, Source
from diptych.request import Request
from diptych.runtime.offload.policy import OffloadUnit
from diptych.runtime.sampler import SamplingParams
from diptych.runtime.work import PREFILL
from diptych.utils.images import open_image

_CONTEXT = 20480  # three sources and a picture, all 2048 x 2048, and a long prompt
_MOST_GLYPHS = 16384
_GUIDANCE = 1.5


class GlmImage:
    capabilities = CAPABILITIES
    usual_pages = 1536  # a prompt, and the 1,280 codes of 1024 x 1024
    random_weight = staticmethod(random_weight)

    def __init__(self, config: Config, tokenizer: Tokenizer, build_config: BuildConfig) -> None:
        ar_model = config.vision_language_encoder.text_config
        tokenizer.check_fits(ar_model.vocab_size)
        self.config, self.tokenizer = config, tokenizer
        self.networks = Networks(config, build_config)
        self.transformer = None if build_config.phase == "denoise" else self.networks.ar_model
        self.max_length = min(ar_model.max_position_embeddings, _CONTEXT)
        width = config.transformer.num_attention_heads * config.transformer.attention_head_dim
        self._activation_bytes = functools.partial(activation_bytes, self.networks.vae, width)
        self.networks.keep_for(build_config.phase)

    def activation_bytes(self, work: str, tokens: int = 0) -> int:
        return self._activation_bytes(work if hasattr(self.networks, "vae") else PREFILL, tokens)

    def offload_units(self) -> list[OffloadUnit]:
        return self.networks.offload_units()

    def weight_loaders(self) -> dict[str, WeightLoader]:
        return self.networks.by_checkpoint_name()

    def weight_views(self) -> list[tuple[nn.Module, nn.Module]]:
        return []

    def view_weight_loaders(self) -> list[dict[str, WeightLoader]]:
        return []

    def guides(self, scale: float | None = None) -> bool:
        return is_guided(given(scale, _GUIDANCE))

    def program(self, request: Request) -> GlmImageProgram:
        config, reading = self.config, RequestParser(request, CAPABILITIES.family)
        warn, sources = reading.warnings.append, []
        for number, image in enumerate(reading.images, 1):
            sources.append(Source.prepare(open_image(image, number, warn), number, config.processor, warn))
            self._check_length(sum(math.prod(source.grid) for source in sources))
        rows, columns = sources[0].grid if sources else (SIDE // PIXELS_PER_CODE,) * 2
        height, width = reading.size(PIXELS_PER_CODE, (rows * PIXELS_PER_CODE, columns * PIXELS_PER_CODE))
        grid, scheduler = (height // PIXELS_PER_CODE, width // PIXELS_PER_CODE), config.scheduler
        mu = scheduler.base_shift + scheduler.max_shift * math.sqrt(height * width / 256 / scheduler.base_image_seq_len)
        params = DiffusionParams.of(reading, (height, width), 50, _GUIDANCE, scheduler.shift_for(mu))
        if params.guidance < 1:
            warn(f"guidance_scale {params.guidance:g} turns guidance off, as any value up to 1 does in GLM-Image.")

        features = reading.embeds(config.transformer.text_embed_dim, _MOST_GLYPHS)
        prior: PromptLayout | list[int]
        if request.prior_token_ids is not None:
            prior = self._given_codes(request.prior_token_ids, grid)
            reading.unused(SamplingParams._fields, "prior_token_ids takes the place of the AR phase")
            if features is not None:
                reading.unused(["prompt", "messages"], "prior_token_ids and prompt_embeds take its place")
        elif reading.prompt is None:
            raise InputError("For GLM-Image, prompt_embeds is only the quoted text; add a prompt, or prior_token_ids.")
        else:
            grids = [source.grid for source in sources]
            prior = lay_out(config.vision_language_encoder, self.tokenizer, reading.prompt, grids, grid)
            self._check_length(len(prior.positions))
        glyphs = glyph_ids(reading.prompt or "", reading.warnings) if features is None else features
        if isinstance(glyphs, list) and (count := sum(map(len, glyphs))) > _MOST_GLYPHS:
            raise InputError(f"The prompt's quoted texts take {count} bytes, and at most {_MOST_GLYPHS} can be read.")
        sampling = SamplingParams(
            *(given(getattr(request, name), getattr(config.generation, name)) for name in SamplingParams._fields)
        )
        return GlmImageProgram(config, self.networks, params, sources, prior, sampling, glyphs)

    def _check_length(self, tokens: int) -> None:
        if tokens > self.max_length:
            raise InputError(
                f"The prompt, the images and the picture take at least {tokens} tokens, one for each 32 x 32 pixels, "
                f"and the context holds {self.max_length}. Use a shorter prompt, or fewer or smaller images."
            )

    def _given_codes(self, values: Any, grid: Grid) -> list[int]:
        """An earlier result's `token_ids`, the main grid alone, or diffusers' form, which has each code 2 x 2 times."""
        whole, (rows, columns) = as_tensor(values, "prior_token_ids").squeeze(), grid
        if whole.ndim > 1 and whole.shape not in (grid, (2 * rows, 2 * columns)):
            raise InputError(
                f"prior_token_ids has the shape {list(whole.shape)}, but a picture of {32 * columns} x {32 * rows} "
                f"has {rows} rows and {columns} columns of codes. Give the size that they had."
            )
        ids = whole.flatten()
        codes, known = rows * columns, self.config.transformer.prior_vq_quantizer_codebook_size
        counts = codes, codes + math.prod(preview_grid(*grid)), 4 * codes
        if len(ids) not in counts:
            raise InputError(
                f"prior_token_ids has {len(ids)} ids, but a picture of {32 * columns} x {32 * rows} takes {counts[0]}, "
                f"or {counts[1]} with the preview, or {counts[2]} as diffusers gives them. Give the size that they had."
            )
        if ids.is_floating_point() or ids.dtype == torch.bool or not ((ids.long() >= 0) & (ids.long() < known)).all():
            raise InputError(f"prior_token_ids should be whole numbers from 0 to {known - 1}.")
        if len(ids) == 4 * codes:
            blocks = ids.view(rows, 2, columns, 2)
            if not torch.equal(blocks, (ids := blocks[:, :1, :, :1]).expand_as(blocks)):
                raise InputError(
                    f"prior_token_ids does not repeat each code 2 x 2 times in a grid of {2 * rows} rows and "
                    f"{2 * columns} columns, as diffusers' do. Give the size that they had."
                )
        return ids.long().flatten().tolist()
