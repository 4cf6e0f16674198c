"""One request from end to end: encode the sources, write the codes, then denoise and decode each picture."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from diptych.kv.pool import SPARE_PAGE, Integers
from diptych.models.common.diffusion import DiffusionParams, draw_noise
from diptych.models.glm_image.config import Config
from diptych.models.glm_image.dit import Branch, DenoiseInputs
from diptych.models.glm_image.networks import Networks
from diptych.models.glm_image.prompt import PromptLayout, glyph_ids
from diptych.models.glm_image.sources import Source
from diptych.result import Result
from diptych.runtime import flow_matching
from diptych.runtime.handoff import Handoff, TwoStageProgram
from diptych.runtime.job import Job
from diptych.runtime.sampler import SamplingParams
from diptych.runtime.step_cache import cache_bytes, open_cache
from diptych.runtime.work import Decode, Encode, Prefill, Prefix, Steps


def is_guided(scale: float) -> bool:
    return scale > 1


@dataclass(frozen=True)
class GlmImageProgram(TwoStageProgram):
    config: Config
    networks: Networks
    params: DiffusionParams
    sources: Sequence[Source]
    prior: PromptLayout | list[int]  # what to write the codes from, or the codes themselves
    sampling: SamplingParams
    glyphs: list[list[int]] | Tensor  # ids or features

    def write(self, job: Job) -> Steps[Handoff]:
        prior, source_codes = self.prior, []
        yield from job.reserve(len(prior.positions) if isinstance(prior, PromptLayout) else 0, self._held_bytes())
        for source in self.sources:
            encode = functools.partial(self.networks.code_encoder, source.view)
            source_codes.append((yield Encode(encode, source.grid[0] * source.grid[1])))
        written = (yield from self._write(job, prior, source_codes)) if isinstance(prior, PromptLayout) else prior
        return Handoff({"written": written, "sources": [codes.tolist() for codes in source_codes]})

    def paint(self, job: Job, handoff: Handoff) -> Steps[Result]:
        params, dit, prior = self.params, self.networks.dit, self.prior
        written, source_codes = handoff.facts["written"], [torch.tensor(codes) for codes in handoff.facts["sources"]]
        yield from job.reserve(0, self._held_bytes())
        yield from handoff.collect(job, 0)
        pool, past = yield from self._read_sources(source_codes)
        rows, columns = params.grid
        codes = torch.tensor(written[-(rows * columns // 4) :]).view(rows // 2, columns // 2)
        scene = yield Encode(functools.partial(self._scene, codes, pool, past), codes.numel())

        # The network is told the time before the shift; only the steps between are shifted.
        total = self.config.scheduler.num_train_timesteps
        timesteps = np.linspace(total, 1, params.steps + 1)[:-1].astype(np.int64)
        sigmas = flow_matching.shifted(torch.tensor([*timesteps, 0], dtype=torch.float32) / total, params.shift)

        def follow() -> Callable[[Tensor, int], Tensor]:
            cache = open_cache(dit.build_config, params.steps, job.timings)
            return lambda x, step: flow_matching.guide(
                dit(x, float(timesteps[step] - 1), scene, cache), params.guidance
            )

        draw = functools.partial(draw_noise, dit.config.in_channels, dit.dtype, dit.device)
        settings = self.sampling._asdict() if isinstance(prior, PromptLayout) else {}
        tokens = scene.branches * rows * columns
        result = yield from params.paint(job, draw, sigmas, follow, tokens, self.networks.decode, settings)
        return dataclasses.replace(result, token_ids=written)

    def _held_bytes(self) -> int:
        """While it paints: the sources' keys and values, and any step cache."""
        if (dit := getattr(self.networks, "dit", None)) is None:
            return 0
        held = dit.pool_bytes(sum(4 * math.prod(source.grid) for source in self.sources))
        return held + cache_bytes(dit.build_config, 2 * math.prod(self.params.grid), dit.proj_out.in_features)

    def _write(self, job: Job, layout: PromptLayout, source_codes: Sequence[Tensor]) -> Steps[list[int]]:
        """The length is fixed, and only codes that the DiT knows can be drawn."""
        ar_model, lease, ids = self.networks.ar_model, job.lease(), layout.ids.copy()
        ids[layout.codes] = [code for codes in source_codes for code in codes.flatten().tolist()]
        held = len(ids) - 1

        def embed() -> Tensor:
            return ar_model.embed(torch.from_numpy(ids[:held]).to(lease.pool.storage.device))

        yield Prefill(lease, Prefix(layout.token_keys(ids[:held]), layout.positions[:held], (), embed))
        draws = np.random.default_rng(self.params.seed).random(layout.to_write).tolist()
        allowed = range(self.config.transformer.prior_vq_quantizer_codebook_size)
        written = yield Decode(
            lease, ids.tolist(), self.sampling, draws, (), allowed=allowed, positions=layout.positions[held:-1]
        )
        job.release()
        return written

    def _read_sources(self, source_codes: Sequence[Tensor]) -> Steps[tuple[Tensor | None, Integers | None]]:
        """Each goes through the DiT once, alone and without text, for its keys and values."""
        if not source_codes:
            return None, None
        networks, counts = self.networks, [4 * codes.numel() for codes in source_codes]
        pages = SPARE_PAGE + 1 + np.arange(sum(counts))
        pool = yield Encode(functools.partial(networks.dit.new_pool, len(pages)), 0)

        def read(source: Source, codes: Tensor, own: Integers) -> None:
            branch = Branch(torch.empty(0, networks.dit.config.text_embed_dim), codes)
            scene = networks.dit.denoise_inputs([branch], (2 * codes.shape[0], 2 * codes.shape[1]), pool, own)
            networks.dit(networks.encode(source.pixels), 0.0, scene)

        for source, codes, own in zip(self.sources, source_codes, np.split(pages, np.cumsum(counts)), strict=False):
            yield Encode(functools.partial(read, source, codes, own), 2 * len(own))
        return pool, pages

    def _scene(self, codes: Tensor, pool: Tensor | None, past: Integers | None) -> DenoiseInputs:
        """Only the conditional branch sees the sources."""
        encode = self.networks.glyph_encoder
        branches = [Branch(self.glyphs if isinstance(self.glyphs, Tensor) else encode(self.glyphs), codes, past)]
        if is_guided(self.params.guidance):
            branches.append(Branch(encode(glyph_ids("", [])), None))
        return self.networks.dit.denoise_inputs(branches, self.params.grid, pool)
