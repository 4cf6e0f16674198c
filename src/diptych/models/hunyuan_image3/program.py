"""One request from end to end: encode, write, then for each picture prefill, denoise and decode."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor

from diptych.kv.pool import Lease
from diptych.layers.batch import Row
from diptych.models.hunyuan_image3.ar_phase import AROutput, ARPhase
from diptych.models.hunyuan_image3.conditioning import Conditioning, as_tensors, encode_images
from diptych.models.hunyuan_image3.networks import Networks
from diptych.models.hunyuan_image3.preprocess import align
from diptych.models.hunyuan_image3.request_parser import HunyuanRequestParser, ParsedRequest
from diptych.models.hunyuan_image3.sequence import Tokens
from diptych.models.hunyuan_image3.sizes import Bucket
from diptych.models.hunyuan_image3.template import Template, complete_pair, recaption_alone
from diptych.result import Result, TextDelta
from diptych.runtime import flow_matching
from diptych.runtime.handoff import Handoff, TwoStageProgram
from diptych.runtime.job import Job
from diptych.runtime.step_cache import cache_bytes, open_cache
from diptych.runtime.work import Denoise, Prefill, Steps

_TAG_ROOM = 8  # for the tags that open a reasoning, wrap it, and lead to the picture


@dataclass(frozen=True)
class DenoisePrompt:
    prefix: Tokens  # everything before the picture's <timestep> token
    bucket: Bucket


@dataclass(frozen=True)
class HunyuanProgram(TwoStageProgram):
    networks: Networks
    template: Template
    request_parser: HunyuanRequestParser
    plan: ParsedRequest

    def write(self, job: Job) -> Steps[Handoff | Result]:
        plan, request = self.plan, self.plan.request
        given = len(self.template.reasoning(request.reasoning or ""))
        yield from self._reserve(job, plan.head, len(plan.head) + given + plan.budget + _TAG_ROOM)
        inputs = yield from encode_images(self.networks, plan.inputs)
        conditioning, lease = Conditioning(self.networks, inputs, plan.seed), job.lease()
        writer = ARPhase(plan, self.template, self.request_parser.max_length, conditioning, lease)
        written = yield from self._write(job, writer)
        if request.output == "text":
            return self._result(job, written, [], [])
        reasoning = self._leave_room(written)
        if written.bucket is None:
            written = yield from self._choose_size(job, writer, written, reasoning)
        facts = written._asdict() | {"reasoning": reasoning, "warnings": list(plan.warnings)}
        return Handoff(facts, as_tensors(inputs), lease)

    def paint(self, job: Job, handoff: Handoff) -> Steps[Result]:
        plan, facts = self.plan, handoff.facts
        plan.warnings[:] = facts["warnings"]
        setting = self._set_up(facts["reasoning"], Bucket(*facts["bucket"]))
        yield from self._reserve(job, setting.prefix, len(setting.prefix))
        yield from handoff.collect(job, len(setting.prefix))
        inputs = yield from encode_images(self.networks, plan.inputs, handoff.tensors)
        lease, painted = job.lease() if handoff.lease is None else handoff.lease, []
        for number in range(plan.request.n):
            conditioning = Conditioning(self.networks, inputs, plan.seed + number)
            painted.append((yield from self._paint(job, setting, conditioning, lease, number)))
        return self._result(job, AROutput(facts["text"], facts["ids"], setting.bucket), *zip(*painted, strict=True))

    def _result(
        self, job: Job, written: AROutput, latents: Sequence[Tensor], pictures: Sequence[Image.Image]
    ) -> Result:
        plan = self.plan
        return Result(
            images=list(pictures),
            text=written.text,
            token_ids=written.ids,
            latents=torch.cat(list(latents)).contiguous().cpu() if latents and plan.request.return_latents else None,
            seed=plan.seed,
            settings=plan.settings(written.bucket),
            timings=job.timings,
            warnings=plan.warnings,
        )

    def _reserve(self, job: Job, tokens: Tokens, length: int) -> Steps[None]:
        """For a sequence that starts with `tokens` and grows to `length`, in every branch."""
        pages = length + self.plan.guided * (length - job.kv_reuse * tokens.shared_by_branches)
        paints = self.plan.request.output == "image"
        cells, networks = (1 + self.plan.guided) * self.template.square.tokens, self.networks
        held = networks.carried_bytes(pages) + cache_bytes(
            networks.build_config, cells, networks.backbone.config.hidden_size
        )
        if networks.build_config.phase == "ar":  # the copy of its keys and values that waits for the other stage
            held = length * networks.offered_bytes()
        return job.reserve(pages, paints * held, text_only=not paints)

    def _write(self, job: Job, writer: ARPhase) -> Steps[AROutput]:
        plan = self.plan
        if plan.budget:
            written = yield from writer.write(lambda text: job.emit(TextDelta(text)))
        else:
            written = AROutput(plan.request.reasoning or "", [], plan.bucket)
            if written.text:
                job.emit(TextDelta(written.text))
        return written

    def _choose_size(self, job: Job, writer: ARPhase, written: AROutput, reasoning: str) -> Steps[AROutput]:
        yield from job.reserve(len(self.plan.head) + len(self.template.reasoning(reasoning)) + _TAG_ROOM)
        token = yield from writer.choose_size(reasoning)
        return AROutput(written.text, written.ids or [token], self.template.by_ratio_token[token])

    def _leave_room(self, written: AROutput) -> str:
        """Encoded afresh, a reasoning that filled its budget can outgrow the context. Cut it to fit."""
        template, text = self.template, written.text
        picture = template.picture_length(written.bucket or template.square)
        room = self.request_parser.max_length - len(self.plan.head) - picture
        while text and (excess := len(template.reasoning(text)) - room) > 0:
            text = text[: -max(excess // 4, 1)]
        if text != written.text:
            self.plan.warnings.append("The end of the reasoning was dropped, to leave the picture room in the context.")
        return text

    def _set_up(self, reasoning: str, bucket: Bucket) -> DenoisePrompt:
        """By text, as the publisher does: the reasoning is encoded afresh, and may split differently."""
        plan, head = self.plan, self.plan.head
        if reasoning and complete_pair(reasoning) is None:
            plan.warnings.append("The reasoning has no complete pair of tags, so the model reads it as an answer.")
        if plan.head_without_thought is not None:
            if (recaption := recaption_alone(reasoning)) is not None:
                head, reasoning = plan.head_without_thought, recaption
            else:
                plan.warnings.append("drop_think has no effect: it needs both a thought and a recaption.")
        tokens = head + self.template.reasoning(reasoning)
        self.request_parser.check_length(len(tokens), self.template.picture_length(bucket))
        return DenoisePrompt(tokens + self.template.before_picture(bucket), bucket)

    def _paint(
        self, job: Job, setting: DenoisePrompt, conditioning: Conditioning, lease: Lease, number: int
    ) -> Steps[tuple[Tensor, Image.Image]]:
        plan, prefix = self.plan, setting.prefix
        branches = [lease]
        yield Prefill(lease, conditioning.prefix(prefix))
        if plan.guided:
            branches.append(job.lease())
            yield Prefill(branches[1], conditioning.prefix(prefix.unconditional(self.template.blank)), sibling=lease)

        whole = prefix + self.template.picture(setting.bucket)
        rows = [Row(whole.positions()[len(prefix) :], whole.spans, branch.pages) for branch in branches]
        scene = yield Denoise(functools.partial(self.networks.denoise_inputs, rows, lease.pool.storage), 0)
        sigmas = flow_matching.shifted_sigmas(plan.steps, plan.flow_shift)
        cache = open_cache(self.networks.build_config, plan.steps, job.timings)

        def velocity(x: Tensor, step: int) -> Tensor:
            each = self.networks.velocities(x, sigmas[step : step + 2], plan.guidance, scene, cache)
            return flow_matching.guide(each, plan.guidance)

        tokens, decode = sum(len(row.positions) for row in rows), functools.partial(self._decode, bucket=setting.bucket)
        noise = conditioning.picture_noise(setting.bucket.grid)
        picture = flow_matching.ImageSpec(
            plan.request, number, tokens, setting.bucket.height * setting.bucket.width, decode
        )
        painted = yield from flow_matching.denoise_image(job, picture, noise, sigmas, velocity)
        for branch in branches[1:]:
            branch.release()
        return painted

    def _decode(self, latents: Tensor, bucket: Bucket) -> Image.Image:
        picture = flow_matching.to_image(self.networks.vae.decode(latents)[0])
        if self.plan.request.infer_align_image_size:
            return align(picture, bucket, self.plan.inputs, self.networks.backbone.config.image_base_size)
        return picture
