"""One GLM-Image request from end to end: encode the input images, generate the codes, and denoise each image."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from diptych.kv.pool import NULL_PAGE, Integers
from diptych.models.common.diffusion import DiffusionParams, draw_noise, generate_images
from diptych.models.glm_image.config import Config
from diptych.models.glm_image.dit import DenoiseInputs, GuidanceBranch
from diptych.models.glm_image.networks import Networks
from diptych.models.glm_image.preprocess import InputImage
from diptych.models.glm_image.prompt import ARPrompt, glyph_ids
from diptych.result import Result
from diptych.runtime.flow_matching import VelocityFn, apply_cfg, shift_sigmas
from diptych.runtime.handoff import Handoff, TwoStageProgram
from diptych.runtime.job import Job
from diptych.runtime.sampler import SamplingParams
from diptych.runtime.step_cache import make_step_cache, step_cache_bytes
from diptych.runtime.work import Decode, Encode, Prefill, Prefix, Steps

_TOKENS_PER_CODE = 4  # a code covers 2 x 2 of the DiT's tokens


def is_guided(scale: float) -> bool:
    """Return whether denoising runs an unconditional branch at this guidance scale."""
    return scale > 1


@dataclass(frozen=True)
class GlmImageProgram(TwoStageProgram):
    """The program of one request. Its two phases use different networks, so they share codes but no KV."""

    config: Config
    networks: Networks
    params: DiffusionParams
    input_images: Sequence[InputImage]
    prior: ARPrompt | list[int]  # the prompt to generate the codes from, or the request's `prior_token_ids`
    sampling: SamplingParams
    glyphs: list[list[int]] | Tensor  # the ids of the quoted texts, or the request's `prompt_embeds`

    def run_ar_phase(self, job: Job) -> Steps[Handoff]:
        pages = len(self.prior.positions) if isinstance(self.prior, ARPrompt) else 0
        yield from job.reserve(pages, self._denoising_bytes())
        input_codes = []
        for image in self.input_images:
            encode = functools.partial(self.networks.code_encoder, image.vision_pixels)
            input_codes.append((yield Encode(encode, math.prod(image.grid))))
        if isinstance(self.prior, ARPrompt):
            token_ids = yield from self._generate_codes(job, self.prior, input_codes)
        else:
            token_ids = self.prior
        return Handoff({"token_ids": token_ids, "input_codes": [codes.tolist() for codes in input_codes]})

    def run_denoise_phase(self, job: Job, handoff: Handoff) -> Steps[Result]:
        params, dit = self.params, self.networks.dit
        token_ids = handoff.payload["token_ids"]
        input_codes = [torch.tensor(codes) for codes in handoff.payload["input_codes"]]
        yield from job.reserve(0, self._denoising_bytes())
        yield from handoff.wait_for_transfer(job, 0)
        kv_cache, input_pages = yield from self._cache_input_images(input_codes)
        rows, columns = params.grid
        num_codes = rows * columns // _TOKENS_PER_CODE
        codes = torch.tensor(token_ids[-num_codes:]).view(rows // 2, columns // 2)  # without the preview
        inputs = yield Encode(functools.partial(self._denoise_inputs, codes, kv_cache, input_pages), num_codes)

        # The DiT is given the unshifted timesteps. Only the sigmas of the Euler steps are shifted.
        train_steps = self.config.scheduler.num_train_timesteps
        timesteps = np.linspace(train_steps, 1, params.steps + 1)[:-1].astype(np.int64)
        sigmas = shift_sigmas(torch.tensor([*timesteps, 0], dtype=torch.float32) / train_steps, params.shift)

        def make_velocity_fn() -> VelocityFn:
            cache = make_step_cache(dit.build_config, params.steps, job.timings)
            return lambda x, step: apply_cfg(dit(x, float(timesteps[step] - 1), inputs, cache), params.guidance)

        result = yield from generate_images(
            job,
            params,
            noise_fn=functools.partial(draw_noise, dit.config.in_channels, dit.dtype, dit.device),
            sigmas=sigmas,
            make_velocity_fn=make_velocity_fn,
            step_tokens=inputs.total_branches * rows * columns,
            decode=self.networks.decode_latents,
            family_settings=self.sampling._asdict() if isinstance(self.prior, ARPrompt) else {},
        )
        return dataclasses.replace(result, token_ids=token_ids)

    def _denoising_bytes(self) -> int:
        """Return the device memory that is held between denoising steps: the input images' KV, and any step cache."""
        dit = getattr(self.networks, "dit", None)
        if dit is None:  # this stage runs only the AR phase
            return 0
        input_tokens = sum(_TOKENS_PER_CODE * math.prod(image.grid) for image in self.input_images)
        cache_bytes = step_cache_bytes(dit.build_config, 2 * math.prod(self.params.grid), dit.proj_out.in_features)
        return dit.kv_cache_bytes(input_tokens) + cache_bytes

    def _generate_codes(self, job: Job, prompt: ARPrompt, input_codes: Sequence[Tensor]) -> Steps[list[int]]:
        """Prefill and decode. The number of tokens is fixed, and only codes that the DiT knows may be sampled."""
        ar_model, lease = self.networks.ar_model, job.lease()
        ids = prompt.ids.copy()
        ids[prompt.code_indices] = [code for codes in input_codes for code in codes.flatten().tolist()]
        length = len(ids) - 1  # the prompt's last token is the input of the first decode step

        def embed() -> Tensor:
            return ar_model.embed(torch.from_numpy(ids[:length]).to(lease.pool.storage.device))

        yield Prefill(lease, Prefix(prompt.token_keys(ids[:length]), prompt.positions[:length], (), embed))
        token_ids = yield Decode(
            lease,
            history=ids.tolist(),
            sampling=self.sampling,
            draws=np.random.default_rng(self.params.seed).random(prompt.num_to_generate).tolist(),
            stop=(),
            allowed=range(self.config.transformer.prior_vq_quantizer_codebook_size),
            positions=prompt.positions[length:-1],
        )
        job.release()
        return token_ids

    def _cache_input_images(self, input_codes: Sequence[Tensor]) -> Steps[tuple[Tensor | None, Integers | None]]:
        """Run each input image through the DiT once, alone and without text. Return their KV and its pages."""
        if not input_codes:
            return None, None
        networks, dit = self.networks, self.networks.dit
        lengths = [_TOKENS_PER_CODE * codes.numel() for codes in input_codes]
        all_pages = NULL_PAGE + 1 + np.arange(sum(lengths))
        kv_cache = yield Encode(functools.partial(dit.new_kv_cache, len(all_pages)), 0)

        def store_kv(image: InputImage, codes: Tensor, pages: Integers) -> None:
            branch = GuidanceBranch(torch.empty(0, dit.config.text_embed_dim), codes)
            inputs = dit.denoise_inputs([branch], (2 * codes.shape[0], 2 * codes.shape[1]), kv_cache, pages)
            dit(networks.encode_pixels(image.pixels), 0.0, inputs)

        pages_by_image = np.split(all_pages, np.cumsum(lengths)[:-1])
        for image, codes, pages in zip(self.input_images, input_codes, pages_by_image, strict=True):
            yield Encode(functools.partial(store_kv, image, codes, pages), 2 * len(pages))
        return kv_cache, all_pages

    def _denoise_inputs(self, codes: Tensor, kv_cache: Tensor | None, input_pages: Integers | None) -> DenoiseInputs:
        """Encode the glyphs, and prepare the guidance branches. Only the conditional one sees the input images."""
        glyph_encoder = self.networks.glyph_encoder
        glyphs = self.glyphs if isinstance(self.glyphs, Tensor) else glyph_encoder(self.glyphs)
        branches = [GuidanceBranch(glyphs, codes, input_pages)]
        if is_guided(self.params.guidance):
            branches.append(GuidanceBranch(glyph_encoder(glyph_ids("", [])), None))
        return self.networks.dit.denoise_inputs(branches, self.params.grid, kv_cache)
