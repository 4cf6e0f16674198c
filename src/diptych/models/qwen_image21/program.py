"""One Qwen-Image-2.1 request from end to end: encode its inputs, prefill them, and denoise and decode each image."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from diptych.kv.pool import Lease
from diptych.layers.batch import Row
from diptych.layers.lora import LoRA
from diptych.models.common.controls import NoiseSource
from diptych.models.common.diffusion import DiffusionProgram, ImageTask
from diptych.models.common.source_image import to_pixels
from diptych.models.qwen_image21.config import Config
from diptych.models.qwen_image21.dit import GuidanceBranch, QwenImageDiT
from diptych.models.qwen_image21.networks import Networks
from diptych.models.qwen_image21.prompt import PrefixLayout, Prompt, Reference, image_positions
from diptych.result import Result
from diptych.runtime.encoder_cache import content_hash
from diptych.runtime.job import Job
from diptych.runtime.work import PIXELS_PER_COST, Encode, Prefill, Prefix, Steps


class EncodedReference(NamedTuple):
    """A reference image as the two networks take it."""

    features: Tensor  # from the vision tower, for the text encoder
    latents: Tensor  # from the VAE, for the DiT


@dataclass(frozen=True)
class QwenImageProgram(DiffusionProgram):
    """The program of one request."""

    config: Config
    networks: Networks
    system_ids: list[int]  # the text encoder reads them before each prompt
    image_pad: int  # the id of the tokens that the vision tower's features replace
    references: list[Reference]
    prompts: list[Prompt]  # with guidance, the negative prompt comes second

    @property
    def denoiser(self) -> QwenImageDiT:
        return self.networks.transformer

    @property
    def num_branches(self) -> int:
        return len(self.prompts)

    @property
    def branch_tokens(self) -> int:
        return math.prod(self.params.grid)

    def __call__(self, job: Job) -> Steps[Result]:
        layouts = [PrefixLayout.of(prompt.runs, self.references) for prompt in self.prompts]
        yield from self.begin(job, _pages_needed(layouts, job.kv_reuse))
        image_tokens = sum(math.prod(reference.grid) for reference in self.references)
        job.timings["input_image_tokens"] = image_tokens
        job.timings["prompt_tokens"] = image_tokens + sum(len(run) for each in self.prompts for run in each.runs)
        source = yield from self.encode_source(job)
        branches = yield from self._prefill(job, layouts)

        def make_task(noise: NoiseSource) -> ImageTask:
            return ImageTask(branches, noise.draw(self.params.latent_shape, self.denoiser.dtype), source)

        return (yield from self.denoise(job, make_task))

    def default_sigmas(self) -> Tensor:
        steps = self.params.steps
        return torch.tensor([*(self.config.sample_sigmas or np.linspace(1, 1 / steps, steps)), 0], dtype=torch.float32)

    def shifted(self, sigmas: Tensor) -> Tensor:
        """After the shift, stretch the schedule so that the last step starts at `shift_terminal`."""
        sigmas, terminal = super().shifted(sigmas), self.config.scheduler.shift_terminal
        if not terminal or len(sigmas) == 2:  # a single step must start where it does
            return sigmas
        progress = 1 - sigmas[:-1]
        return F.pad(1 - progress * (1 - terminal) / progress[-1], (0, 1))

    def encode(self, pixels: Tensor, lora: LoRA) -> Tensor:
        mean, _ = self.networks.vae.encode(pixels, lora)
        return mean

    def decode(self, latents: Tensor, lora: LoRA) -> Tensor:
        return self.networks.vae.decode(latents, lora)

    def settings(self) -> dict[str, Any]:
        request = self.params.request
        settings = super().settings() | request.model_dump(include={"output_resolution"}, exclude_none=True)
        if len(self.prompts) > 1:
            settings["negative_prompt"] = request.negative_prompt or ""
        return settings

    def _prefill(self, job: Job, layouts: Sequence[PrefixLayout]) -> Steps[list[GuidanceBranch]]:
        """Put each guidance branch's prefix into the pool, and return the branches.

        All encoding comes first, so that offloaded weights change places only once.
        """
        images = []
        for reference in self.references:
            encode = functools.partial(self._encode_reference, reference.image)
            cost = math.prod(reference.image.size) // PIXELS_PER_COST
            images.append((yield Encode(encode, cost, cache_key=content_hash("reference", reference.key))))
            job.require_finite(images[-1].latents, "The latents of an input image")
        texts = []
        for prompt in self.prompts:
            texts.append((yield from self._encode_prompt(prompt, images)))

        branches: list[GuidanceBranch] = []
        sibling: Lease | None = None
        for prompt, features, layout in zip(self.prompts, texts, layouts, strict=True):
            lease, embed = job.lease(), functools.partial(self._embed, prompt, features, images)
            yield Prefill(
                lease, Prefix(layout.token_keys, layout.positions, layout.spans, embed), sibling, chunked=True
            )
            positions = image_positions(self.params.grid, layout.next_position)
            row = Row(positions, spans=[(len(lease), len(lease) + len(positions))], past=lease.pages)
            branches.append(GuidanceBranch(row, lease.pool.storage))
            sibling = lease
        return branches

    def _encode_reference(self, image: Image.Image, lora: LoRA) -> EncodedReference:
        latents = self.encode(to_pixels(image, image.height, image.width).to(self.denoiser.device), lora)
        return EncodedReference(self.networks.text_encoder.visual(image, lora), latents)

    def _encode_prompt(self, prompt: Prompt, images: Sequence[EncodedReference]) -> Steps[Tensor]:
        """Return the features of the prompt's runs. The DiT sees neither those of the images nor the system turn's."""
        if prompt.embeddings is not None:
            return prompt.embeddings
        ids, placed = list(self.system_ids), []
        text_indices: list[int] = []
        for run, image in zip(prompt.runs, [*images, None], strict=True):
            text_indices += range(len(ids), len(ids) + len(run))
            ids += run
            if image is not None:
                placed.append((len(ids), image.features))
                ids += [self.image_pad] * math.prod(image.features.shape[1:3])

        def encode(lora: LoRA) -> Tensor:
            return self.networks.text_encoder.encode(ids, lora, placed)[text_indices, 0]

        key = content_hash("prompt", prompt.runs, [reference.key for reference in self.references])
        return (yield Encode(encode, len(ids), cache_key=key))

    def _embed(self, prompt: Prompt, features: Tensor, images: Sequence[EncodedReference], lora: LoRA) -> Tensor:
        """Return the DiT's tokens of a prefix: the runs of text, with the references' latents between them."""
        first, *later = self.denoiser.embed_text(features, lora).split([len(run) for run in prompt.runs])
        parts = [first]
        for image, text in zip(images, later, strict=True):
            parts += [self.denoiser.embed_latents(image.latents, lora), text]
        return torch.cat(parts)


def _pages_needed(layouts: Sequence[PrefixLayout], kv_reuse: bool) -> int:
    """Return the KV pages of all guidance branches, which share those up to the end of the last reference."""
    shared = layouts[0].spans[-1][1] if kv_reuse and layouts[0].spans else 0
    return shared + sum(len(layout.token_keys) - shared for layout in layouts)
