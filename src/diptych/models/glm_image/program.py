"""One GLM-Image request from end to end: encode the input images, generate the codes, and denoise each image."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diptych.kernels.sampling import SamplingParams, token_seeds
from diptych.kv.pool import NULL_PAGE, Integers
from diptych.layers.lora import LoRA
from diptych.models.common.controls import NoiseSource
from diptych.models.common.diffusion import DiffusionProgram, ImageTask
from diptych.models.glm_image.config import Config
from diptych.models.glm_image.dit import GlmDiT, GuidanceBranch
from diptych.models.glm_image.networks import Networks
from diptych.models.glm_image.preprocess import InputImage
from diptych.models.glm_image.prompt import ARPrompt
from diptych.request import ScriptedRequest
from diptych.result import Result
from diptych.runtime.encoder_cache import content_hash
from diptych.runtime.handoff import Handoff, TwoStageProgram
from diptych.runtime.job import Job
from diptych.runtime.work import DENOISE, Decode, Encode, Prefill, Prefix, Steps

_TOKENS_PER_CODE = 4  # a code covers 2 x 2 of the DiT's tokens


def is_guided(scale: float) -> bool:
    """Return whether denoising runs an unconditional branch at this guidance scale."""
    return scale > 1


@dataclass(frozen=True)
class GlmImageProgram(DiffusionProgram, TwoStageProgram):
    """The program of one request. Its two phases use different networks, so they share codes but no KV."""

    config: Config
    networks: Networks
    input_images: Sequence[InputImage]
    prior: ARPrompt | list[int]  # the prompt to generate the codes from, or the request's `prior_token_ids`
    sampling: SamplingParams
    glyphs: Sequence[Any]  # for each guidance branch: the quoted texts' ids, or a tensor of their embeddings

    @property
    def denoiser(self) -> GlmDiT:
        return self.networks.dit

    @property
    def num_branches(self) -> int:
        return len(self.glyphs)

    @property
    def branch_tokens(self) -> int:
        """The tokens of the longer guidance branch in the DiT: the image's, and those of the quoted text."""
        return math.prod(self.params.grid) + self._glyph_tokens

    @property
    def _glyph_tokens(self) -> int:
        return max(len(given) if isinstance(given, Tensor) else sum(map(len, given)) for given in self.glyphs)

    def run_ar_phase(self, job: Job) -> Steps[Handoff]:
        pages = len(self.prior.positions) if isinstance(self.prior, ARPrompt) else 0
        also_denoises = hasattr(self.networks, "dit")
        yield from self.reserve(job, pages) if also_denoises else job.reserve(pages)
        job.timings["input_image_tokens"] = sum(math.prod(image.grid) for image in self.input_images)
        job.timings["prompt_tokens"] = (
            len(self.prior.ids) if isinstance(self.prior, ARPrompt) else job.timings["input_image_tokens"]
        )
        input_codes = []
        for image in self.input_images:
            encode = functools.partial(self.networks.code_encoder, image.vision_pixels)
            key = content_hash("codes", image.vision_pixels)
            input_codes.append((yield Encode(encode, math.prod(image.grid), key)))
        if isinstance(self.prior, ARPrompt):
            token_ids = yield from self._generate_codes(job, self.prior, input_codes)
        else:
            token_ids = self.prior
        return Handoff({"token_ids": token_ids, "input_codes": [codes.tolist() for codes in input_codes]})

    def run_denoise_phase(self, job: Job, handoff: Handoff) -> Steps[Result]:
        token_ids = handoff.payload["token_ids"]
        input_codes = [torch.tensor(codes) for codes in handoff.payload["input_codes"]]
        yield from self.begin(job, handoff=handoff)
        kv_cache, input_pages = yield from self._cache_input_images(input_codes)
        rows, columns = self.params.grid
        num_codes = rows * columns // _TOKENS_PER_CODE
        codes = torch.tensor(token_ids[-num_codes:]).view(rows // 2, columns // 2)  # without the preview
        glyphs, *negative = yield Encode(self._encode_glyphs, self._glyph_tokens, content_hash("glyphs", self.glyphs))
        # Only the conditional branch sees the codes and the input images.
        branches = [GuidanceBranch(glyphs, self.params.grid, codes, kv_cache, input_pages)]
        branches += [GuidanceBranch(own, self.params.grid, None, kv_cache) for own in negative]
        source = yield from self.encode_source(job)

        def make_task(noise_source: NoiseSource) -> ImageTask:
            return ImageTask(branches, noise_source.draw(self.params.latent_shape, self.denoiser.dtype), source)

        result = yield from self.denoise(job, make_task)
        return dataclasses.replace(result, token_ids=token_ids)

    def held_bytes(self, pages: int) -> int:
        """The input images' KV is held between steps."""
        input_tokens = sum(_TOKENS_PER_CODE * math.prod(image.grid) for image in self.input_images)
        return self.denoiser.kv_cache_bytes(input_tokens)

    def batch_key(self) -> Hashable:
        """Input images bring a KV cache of their own, and a pass reads only one."""
        return object() if self.input_images else None

    def default_sigmas(self) -> Tensor:
        return torch.tensor([*self._timesteps(), 0], dtype=torch.float32) / self.config.scheduler.num_train_timesteps

    def scalars(self, sigmas: Tensor) -> Sequence[Sequence[float]]:
        """The DiT is given the unshifted timesteps. Only the sigmas of the solver's steps are shifted."""
        return [[timestep - 1] for timestep in self._timesteps()]

    def encode(self, pixels: Tensor, lora: LoRA) -> Tensor:
        return self.networks.encode_pixels(pixels, lora)

    def decode(self, latents: Tensor, lora: LoRA) -> Tensor:
        return self.networks.decode_latents(latents, lora)

    def settings(self) -> dict[str, Any]:
        settings = super().settings()
        if isinstance(self.prior, ARPrompt):
            settings |= self.sampling._asdict()
        return settings | self.params.request.model_dump(include={"max_sequence_length"}, exclude_none=True)

    def _timesteps(self) -> list[int]:
        train_steps, sigmas = self.config.scheduler.num_train_timesteps, self.params.controls.sigmas
        if sigmas is None:
            return np.linspace(train_steps, 1, self.params.steps + 1)[:-1].astype(np.int64).tolist()
        return [max(round(sigma * train_steps), 1) for sigma in sigmas]

    def _generate_codes(self, job: Job, prompt: ARPrompt, input_codes: Sequence[Tensor]) -> Steps[list[int]]:
        """Prefill and decode. The number of tokens is fixed, and only codes that the DiT knows may be sampled."""
        ar_model, lease, request = self.networks.ar_model, job.lease(), self.params.request
        ids = prompt.ids.copy()
        ids[prompt.code_indices] = [code for codes in input_codes for code in codes.flatten().tolist()]
        length = len(ids) - 1  # the prompt's last token is the input of the first decode step

        def embed(lora: LoRA) -> Tensor:
            return ar_model.embed(torch.from_numpy(ids[:length]).to(lease.pool.storage.device))

        yield Prefill(lease, Prefix(prompt.token_keys(ids[:length]), prompt.positions[:length], (), embed))
        token_ids = yield Decode(
            lease,
            history=ids.tolist(),
            sampling=self.sampling,
            seeds=token_seeds(self.params.seed, prompt.num_to_generate),
            stop=(),
            allowed=range(self.config.transformer.prior_vq_quantizer_codebook_size),
            positions=prompt.positions[length:-1],
            forced_tokens_per_pass=request.tokens_per_pass if isinstance(request, ScriptedRequest) else None,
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
        all_latents = []
        for image, length in zip(self.input_images, lengths, strict=True):
            encode = functools.partial(networks.encode_pixels, image.pixels)
            all_latents.append((yield Encode(encode, length, content_hash("latents", image.pixels))))
        kv_cache = yield Encode(lambda _: dit.new_kv_cache(len(all_pages)), 0, uses=DENOISE)

        def store_kv(latents: Tensor, codes: Tensor, pages: Integers, lora: LoRA) -> None:
            grid = 2 * codes.shape[0], 2 * codes.shape[1]
            branch = GuidanceBranch(torch.empty(0, dit.config.text_embed_dim), grid, codes, kv_cache)
            timestep = torch.zeros(1, 1, device=dit.device)
            dit.predict([latents], timestep, dit.denoise_inputs([[branch]], lora, pages), None, lora)

        pages_by_image = np.split(all_pages, np.cumsum(lengths)[:-1])
        for latents, codes, pages in zip(all_latents, input_codes, pages_by_image, strict=True):
            yield Encode(functools.partial(store_kv, latents, codes, pages), len(pages), uses=DENOISE)
        return kv_cache, all_pages

    def _encode_glyphs(self, lora: LoRA) -> list[Tensor]:
        encoder = self.networks.glyph_encoder
        return [given if isinstance(given, Tensor) else encoder(given, lora) for given in self.glyphs]
