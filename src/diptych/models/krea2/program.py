"""One Krea 2 request from end to end: rewrite the prompt if asked, encode it, and denoise and decode each image."""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from diptych.layers.lora import LoRA
from diptych.models.common.controls import NoiseSource
from diptych.models.common.diffusion import DiffusionProgram, ImageTask
from diptych.models.krea2.dit import GuidanceBranch, Krea2DiT
from diptych.models.krea2.networks import Networks
from diptych.models.krea2.rewriting import Rewriting, Rewritten
from diptych.models.krea2.template import MAX_TEXT_TOKENS, PREFIX_TOKENS, Template
from diptych.result import Result, TextDelta
from diptych.runtime.encoder_cache import content_hash
from diptych.runtime.flow_matching import apply_cfg
from diptych.runtime.handoff import Handoff, TwoStageProgram
from diptych.runtime.job import Job
from diptych.runtime.work import Encode, Steps

Prompt = list[int] | Tensor  # its ids in the template, or the text encoder's features


@dataclass(frozen=True)
class Krea2Program(DiffusionProgram, TwoStageProgram):
    """The program of one request. Its two phases share the rewritten prompt's text, but no KV."""

    networks: Networks
    template: Template
    prompts: list[Any]  # each a `Prompt`, a union that msgspec cannot decode; any negative prompt comes second
    rewriting: Rewriting | None

    @property
    def denoiser(self) -> Krea2DiT:
        return self.networks.transformer

    @property
    def num_branches(self) -> int:
        return len(self.prompts)

    @property
    def branch_tokens(self) -> int:
        """The tokens of the longer guidance branch in the DiT: the text's, and the image's."""
        lengths = [
            len(prompt) if isinstance(prompt, Tensor) else len(prompt) - PREFIX_TOKENS for prompt in self.prompts
        ]
        return max(lengths) + math.prod(self.params.grid)

    def run_ar_phase(self, job: Job) -> Steps[Handoff]:
        rewriting = self.rewriting
        pages = rewriting.pages if rewriting else 0
        yield from self.reserve(job, pages) if self.networks.denoises else job.reserve(pages)
        if rewriting is not None:
            job.timings["prompt_tokens"] = len(rewriting.ids)
            rewritten = yield from rewriting.run(job, self.networks.text_encoder, self.template, self.params.seed)
        else:
            is_replaced = isinstance(self.prompts[0], Tensor)
            rewritten = Rewritten("" if is_replaced else self.params.request.reasoning or "", [], [])
            if rewritten.text:
                job.emit(TextDelta(rewritten.text))
        return Handoff(rewritten._asdict())

    def run_denoise_phase(self, job: Job, handoff: Handoff) -> Steps[Result]:
        rewritten = Rewritten(**handoff.payload)
        self.params.warnings.extend(rewritten.warnings)
        program = self._with_prompt(rewritten.text.strip() or self.rewriting.prompt) if self.rewriting else self
        result = yield from program._draw(job, handoff)
        return dataclasses.replace(result, text=rewritten.text, token_ids=rewritten.token_ids)

    def guide(self, velocities: Tensor) -> Tensor:
        """Apply Krea's classifier-free guidance, whose scale is one less than the usual."""
        return apply_cfg(velocities, self.params.guidance + 1)

    def encode(self, pixels: Tensor, lora: LoRA) -> Tensor:
        mean, _ = self.networks.vae.encode(pixels, lora)
        return mean

    def decode(self, latents: Tensor, lora: LoRA) -> Tensor:
        return self.networks.vae.decode(latents, lora)

    def settings(self) -> dict[str, Any]:
        request = self.params.request
        settings = super().settings() | request.model_dump(include={"max_sequence_length"}, exclude_none=True)
        if self.rewriting is not None:
            settings |= self.rewriting.settings() | request.model_dump(include={"system_prompt"}, exclude_none=True)
        if self.num_branches > 1:
            settings["negative_prompt"] = request.negative_prompt or ""
        return settings

    def _with_prompt(self, rewritten: str) -> "Krea2Program":
        """Return this program with the rewritten prompt in place of the user's."""
        limit = self.params.request.max_sequence_length or MAX_TEXT_TOKENS
        if (tokens := self.template.dit_tokens(rewritten)) > limit:
            self.params.warnings.append(
                f"The rewritten prompt is truncated: with its template it has {tokens} tokens, and {limit} are read."
            )
        return dataclasses.replace(self, prompts=[self.template.for_encoding(rewritten, limit), *self.prompts[1:]])

    def _draw(self, job: Job, handoff: Handoff) -> Steps[Result]:
        params = self.params
        yield from self.begin(job, handoff=handoff)
        job.timings["prompt_tokens"] += sum(map(len, self.prompts))
        branches = []
        for prompt in self.prompts:
            if isinstance(prompt, Tensor):
                text = yield Encode(functools.partial(self.denoiser.embed_text, prompt), len(prompt))
            else:
                encode = functools.partial(self.networks.encode_text, prompt)
                text = yield Encode(encode, len(prompt), cache_key=content_hash("prompt", prompt))
            branches.append(GuidanceBranch(text, params.grid))
        source = yield from self.encode_source(job)
        if source is not None:
            job.timings["prompt_tokens"] += math.prod(params.grid)
            job.timings["input_image_tokens"] += math.prod(params.grid)

        def make_task(noise_source: NoiseSource) -> ImageTask:
            return ImageTask(branches, noise_source.draw(params.latent_shape, self.denoiser.build_config.dtype), source)

        return (yield from self.denoise(job, make_task))
