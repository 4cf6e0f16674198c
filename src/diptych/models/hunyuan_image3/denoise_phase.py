"""HunyuanImage-3.0's denoising phase, whose image tokens attend to the KV of the prompt and the reasoning."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from diptych.kv.pool import Lease
from diptych.layers.batch import Row
from diptych.layers.lora import LoRA
from diptych.models.common.controls import NoiseSource
from diptych.models.common.diffusion import DiffusionProgram, ImageTask
from diptych.models.common.source_image import cell_levels
from diptych.models.hunyuan_image3.buckets import Bucket
from diptych.models.hunyuan_image3.conditioning import Conditioning, encode_images
from diptych.models.hunyuan_image3.config import PIXELS_PER_TOKEN
from diptych.models.hunyuan_image3.networks import GuidanceBranch, Networks
from diptych.models.hunyuan_image3.preprocess import restore_aspect_ratio
from diptych.models.hunyuan_image3.request_parser import ParsedRequest
from diptych.models.hunyuan_image3.sequence import TokenSequence
from diptych.models.hunyuan_image3.template import ChatTemplate
from diptych.result import Result
from diptych.runtime.handoff import Handoff
from diptych.runtime.job import Job
from diptych.runtime.work import DeferredPrefill, Prefill, Steps


def pages_needed(job: Job, start: TokenSequence, length: int, guided: bool) -> int:
    """Return the KV pages of a sequence that begins with `start` and grows to `length`, in every guidance branch."""
    if not guided:
        return length
    shared = start.shared_prefix_length if job.kv_reuse else 0
    return 2 * length - shared


@dataclass(frozen=True)
class DenoisePhase(DiffusionProgram):
    """The denoising of one request's images, once their bucket is known."""

    parsed: ParsedRequest
    networks: Networks
    template: ChatTemplate
    bucket: Bucket

    @property
    def denoiser(self) -> Networks:
        return self.networks

    @property
    def num_branches(self) -> int:
        return 2 if self.parsed.guided else 1

    @property
    def branch_tokens(self) -> int:
        return len(self.template.timestep_tokens) + self.bucket.tokens

    def run(self, job: Job, handoff: Handoff, prefix: TokenSequence) -> Steps[Result]:
        """Generate the images that follow `prefix`, which is all tokens before an image's `<timestep>` token."""
        networks = self.networks
        pages = pages_needed(job, prefix, len(prefix), self.parsed.guided)
        yield from self.begin(job, pages, handoff, handoff_tokens=len(prefix))
        leases = [job.lease() if handoff.lease is None else handoff.lease]
        leases[0].truncate(len(prefix))  # what lies beyond cannot be reused, and the reservation has shrunk
        if self.parsed.guided:
            leases.append(job.lease())
        input_images = yield from encode_images(job, networks, self.parsed.input_images, handoff.tensors)
        source = yield from self.encode_source(job)
        branches: list[GuidanceBranch] = []

        def prefill(number: int) -> Steps[list[DeferredPrefill]]:
            nonlocal branches
            if branches and not input_images:
                return []
            conditioning = Conditioning(networks, input_images, self.noise_source(number))
            deferred = yield from self._prefill_branches(job, prefix, conditioning, leases)
            branches = self._branches(prefix, leases)
            return deferred

        def make_task(noise_source: NoiseSource) -> ImageTask:
            noise = Conditioning(networks, input_images, noise_source).initial_noise(self.bucket.grid)
            return ImageTask(branches, noise, source)

        return (yield from self.denoise(job, make_task, prefill))

    def held_bytes(self, pages: int) -> int:
        return self.networks.resharded_kv_bytes(pages)

    def most_images_together(self) -> int:
        """Each seed samples the input images anew, and so has a prefix of its own. Without any, all share one."""
        return 1 if self.parsed.input_images else self.params.request.n

    def scalars(self, sigmas: Tensor) -> Sequence[Sequence[float]]:
        return [(*timesteps, 1000 * self.params.guidance) for timesteps in pairwise((1000 * sigmas).tolist())]

    def prepare_source(self, image: Image.Image) -> Image.Image:
        letterbox = self.parsed.letterbox_in(self.bucket)
        return letterbox.pad(image) if letterbox else image

    def encode(self, pixels: Tensor, lora: LoRA) -> Tensor:
        mean, _ = self.networks.vae.encode(pixels)
        return mean * self.networks.vae.scaling_factor

    def decode(self, latents: Tensor, lora: LoRA) -> Tensor:
        return self.networks.vae.decode(latents)  # it has no layer that a LoRA can target

    def latent_mask(self) -> Tensor | None:
        source, letterbox = self.params.controls.source, self.parsed.letterbox_in(self.bucket)
        if letterbox and source and source.mask:
            return letterbox.latent_mask(source.mask).to(self.networks.device)
        return super().latent_mask()

    def latent_levels(self, soft_mask: Image.Image) -> Tensor:
        if not (box := self.parsed.letterbox_in(self.bucket)):
            return super().latent_levels(soft_mask)
        right, bottom = self.bucket.width - box.left - box.width, self.bucket.height - box.top - box.height
        padded = F.pad(cell_levels(soft_mask, box.height, box.width), (box.left, right, box.top, bottom))
        return F.max_pool2d(padded, PIXELS_PER_TOKEN)

    def finish(self, image: Image.Image) -> Image.Image:
        if letterbox := self.parsed.letterbox_in(self.bucket):
            image = letterbox.trim(image)
        if self.params.request.infer_align_image_size and self.params.request.mask is None:
            base_size = self.networks.backbone.config.image_base_size
            return restore_aspect_ratio(image, self.bucket, self.parsed.input_images, base_size)
        return super().finish(image)

    def settings(self) -> dict[str, Any]:
        settings = self.parsed.settings() | super().settings()
        letterbox = self.parsed.letterbox_in(self.bucket)
        if letterbox and not self.params.controls.keeps_source_size:
            settings |= {"height": letterbox.height, "width": letterbox.width}
        return settings | {"drop_think": self.parsed.drop_think_prompt is not None}

    def _prefill_branches(
        self, job: Job, prefix: TokenSequence, conditioning: Conditioning, leases: Sequence[Lease]
    ) -> Steps[list[DeferredPrefill]]:
        """Make each guidance branch's lease hold the KV of its prefix. Return the prefills that were deferred."""
        for lease in leases[1:]:
            lease.release()
        conditional = conditioning.prefix(prefix)
        missing = len(leases) * len(prefix)
        if job.kv_reuse:
            missing -= leases[0].common_prefix_length(conditional.token_keys)
            missing -= prefix.shared_prefix_length if self.parsed.guided else 0
        deferred = self.networks.defers_prefills and job.fits_in_pass(missing)
        prefills = [(yield Prefill(leases[0], conditional, deferred=deferred))]
        for lease in leases[1:]:
            unconditional = conditioning.prefix(prefix.unconditional(self.template.cfg_token))
            prefills.append((yield Prefill(lease, unconditional, sibling=leases[0], deferred=deferred)))
        return [prefill for prefill in prefills if prefill is not None]

    def _branches(self, prefix: TokenSequence, leases: Sequence[Lease]) -> list[GuidanceBranch]:
        """Return the guidance branches, given the leases that hold their prefixes."""
        sequence = prefix + self.template.image_tokens(self.bucket)
        positions = sequence.positions()[len(prefix) :]
        return [GuidanceBranch(Row(positions, sequence.spans, lease.pages), lease.pool.storage) for lease in leases]
