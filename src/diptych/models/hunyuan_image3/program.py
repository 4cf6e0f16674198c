"""One HunyuanImage-3.0 request from end to end.

The AR phase encodes the input images, prefills the prompt and decodes the reasoning. For each image, the denoising
phase then prefills whatever KV is still missing, denoises, and decodes the latents.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor

from diptych.kv.pool import Lease
from diptych.layers.batch import Row
from diptych.models.hunyuan_image3.ar_phase import AROutput, ARPhase
from diptych.models.hunyuan_image3.buckets import Bucket
from diptych.models.hunyuan_image3.conditioning import Conditioning, as_tensors, encode_images
from diptych.models.hunyuan_image3.networks import Networks
from diptych.models.hunyuan_image3.preprocess import restore_aspect_ratio
from diptych.models.hunyuan_image3.request_parser import HunyuanRequestParser, ParsedRequest
from diptych.models.hunyuan_image3.sequence import TokenSequence
from diptych.models.hunyuan_image3.template import ChatTemplate, first_complete_tag, without_thought
from diptych.result import Result, TextDelta
from diptych.runtime.flow_matching import ImageTask, apply_cfg, denoise_image, shifted_sigmas, to_image
from diptych.runtime.handoff import Handoff, TwoStageProgram
from diptych.runtime.job import Job
from diptych.runtime.step_cache import make_step_cache, step_cache_bytes
from diptych.runtime.work import Denoise, Prefill, Steps

_TAG_ROOM = 8  # pages for the tags that open a reasoning, wrap it, and lead up to the image


@dataclass(frozen=True)
class HunyuanProgram(TwoStageProgram):
    """The program of one request. Both phases run the same backbone, so denoising reuses the AR phase's KV."""

    networks: Networks
    template: ChatTemplate
    request_parser: HunyuanRequestParser
    parsed: ParsedRequest

    def run_ar_phase(self, job: Job) -> Steps[Handoff | Result]:
        parsed, request = self.parsed, self.parsed.request
        supplied_reasoning = self.template.reasoning(request.reasoning or "")
        max_length = len(parsed.prompt) + len(supplied_reasoning) + parsed.max_new_tokens + _TAG_ROOM
        yield from self._reserve(job, parsed.prompt, max_length)
        input_images = yield from encode_images(self.networks, parsed.input_images)
        conditioning = Conditioning(self.networks, input_images, parsed.seed)
        lease = job.lease()
        ar_phase = ARPhase(parsed, self.template, self.request_parser.max_length, conditioning, lease)
        output = yield from self._generate_text(job, ar_phase)
        if request.output == "text":
            return self._result(job, output, [], [])
        reasoning = self._truncate_to_fit(output)
        if output.bucket is None:
            output = yield from self._choose_size(job, ar_phase, output, reasoning)
        payload = output._asdict() | {"reasoning": reasoning, "warnings": list(parsed.warnings)}
        return Handoff(payload, as_tensors(input_images), lease)

    def run_denoise_phase(self, job: Job, handoff: Handoff) -> Steps[Result]:
        parsed, payload = self.parsed, handoff.payload
        parsed.warnings[:] = payload["warnings"]
        bucket = Bucket(*payload["bucket"])
        prefix = self._denoising_prefix(payload["reasoning"], bucket)
        yield from self._reserve(job, prefix, len(prefix))
        yield from handoff.wait_for_transfer(job, len(prefix))
        input_images = yield from encode_images(self.networks, parsed.input_images, handoff.tensors)
        lease = job.lease() if handoff.lease is None else handoff.lease
        all_latents, images = [], []
        for index in range(parsed.request.n):
            conditioning = Conditioning(self.networks, input_images, parsed.seed + index)
            latents, image = yield from self._generate_image(job, prefix, bucket, conditioning, lease, index)
            all_latents.append(latents)
            images.append(image)
        return self._result(job, AROutput(payload["text"], payload["ids"], bucket), all_latents, images)

    def _reserve(self, job: Job, tokens: TokenSequence, length: int) -> Steps[None]:
        """Reserve memory for a sequence that starts with `tokens` and grows to `length`, in every guidance branch."""
        parsed, networks = self.parsed, self.networks
        pages, image_tokens = length, self.template.square.tokens
        if parsed.guided:
            shared = tokens.shared_prefix_length if job.kv_reuse else 0
            pages += length - shared
            image_tokens *= 2
        if parsed.request.output == "text":
            return job.reserve(pages, text_only=True)
        if networks.build_config.phase == "ar":  # a copy of the KV waits for the denoising stage to fetch it
            return job.reserve(pages, length * networks.handoff_bytes_per_token())
        cache_bytes = step_cache_bytes(networks.build_config, image_tokens, networks.backbone.config.hidden_size)
        return job.reserve(pages, networks.resharded_kv_bytes(pages) + cache_bytes)

    def _generate_text(self, job: Job, ar_phase: ARPhase) -> Steps[AROutput]:
        """Decode the answer or the reasoning. If there is none to decode, pass on the request's own reasoning."""
        parsed = self.parsed
        if parsed.max_new_tokens:
            return (yield from ar_phase.generate(lambda text: job.emit(TextDelta(text))))
        if parsed.request.reasoning:
            job.emit(TextDelta(parsed.request.reasoning))
        return AROutput(parsed.request.reasoning or "", [], parsed.bucket)

    def _choose_size(self, job: Job, ar_phase: ARPhase, output: AROutput, reasoning: str) -> Steps[AROutput]:
        """Return `output` with the bucket that the model chooses after `reasoning`."""
        yield from job.reserve(len(self.parsed.prompt) + len(self.template.reasoning(reasoning)) + _TAG_ROOM)
        token = yield from ar_phase.choose_size(reasoning)
        return AROutput(output.text, output.ids or [token], self.template.bucket_by_token[token])

    def _truncate_to_fit(self, output: AROutput) -> str:
        """Return as much of the reasoning as leaves room for the image.

        The text is tokenized again for denoising, so a reasoning that used all of its tokens can outgrow the context.
        """
        template, text = self.template, output.text
        image_length = template.image_length(output.bucket or template.square)
        room = self.request_parser.max_length - len(self.parsed.prompt) - image_length
        while text and (excess := len(template.reasoning(text)) - room) > 0:
            text = text[: -max(excess // 4, 1)]
        if text != output.text:
            self.parsed.warnings.append("The end of the reasoning was dropped, so that the image fits in the context.")
        return text

    def _denoising_prefix(self, reasoning: str, bucket: Bucket) -> TokenSequence:
        """Return all tokens before the generated image's `<timestep>` token.

        As in the publisher's code, the reasoning is tokenized again from its text, and may split differently.
        """
        parsed, prompt = self.parsed, self.parsed.prompt
        if reasoning and first_complete_tag(reasoning) is None:
            parsed.warnings.append("The reasoning has no complete pair of tags, so the model reads it as an answer.")
        if parsed.drop_think_prompt is not None:
            recaption = without_thought(reasoning)
            if recaption is None:
                parsed.warnings.append("drop_think has no effect: it needs both a thought and a recaption.")
            else:
                prompt, reasoning = parsed.drop_think_prompt, recaption
        tokens = prompt + self.template.reasoning(reasoning)
        self.request_parser.check_length(len(tokens), self.template.image_length(bucket))
        return tokens + self.template.image_header(bucket)

    def _generate_image(
        self, job: Job, prefix: TokenSequence, bucket: Bucket, conditioning: Conditioning, lease: Lease, index: int
    ) -> Steps[tuple[Tensor, Image.Image]]:
        """Prefill each guidance branch, and denoise the request's image number `index`. Return its latents too."""
        parsed, networks = self.parsed, self.networks
        branches = [lease]
        yield Prefill(lease, conditioning.prefix(prefix))
        if parsed.guided:
            branches.append(job.lease())
            yield Prefill(
                branches[1], conditioning.prefix(prefix.unconditional(self.template.cfg_token)), sibling=lease
            )

        sequence = prefix + self.template.image_tokens(bucket)
        rows = [Row(sequence.positions()[len(prefix) :], sequence.spans, branch.pages) for branch in branches]
        inputs = yield Denoise(functools.partial(networks.denoise_inputs, rows, lease.pool.storage), 0)
        sigmas = shifted_sigmas(parsed.steps, parsed.flow_shift)
        cache = make_step_cache(networks.build_config, parsed.steps, job.timings)

        def velocity(x: Tensor, step: int) -> Tensor:
            velocities = networks.velocities(x, sigmas[step : step + 2], parsed.guidance, inputs, cache)
            return apply_cfg(velocities, parsed.guidance)

        step_tokens = sum(len(row.positions) for row in rows)
        decode = functools.partial(self._decode_latents, bucket=bucket)
        task = ImageTask(parsed.request, index, step_tokens, bucket.height * bucket.width, decode)
        latents, image = yield from denoise_image(job, task, conditioning.initial_noise(bucket.grid), sigmas, velocity)
        for branch in branches[1:]:
            branch.release()
        return latents, image

    def _decode_latents(self, latents: Tensor, bucket: Bucket) -> Image.Image:
        image = to_image(self.networks.vae.decode(latents)[0])
        if self.parsed.request.infer_align_image_size:
            base_size = self.networks.backbone.config.image_base_size
            return restore_aspect_ratio(image, bucket, self.parsed.input_images, base_size)
        return image

    def _result(self, job: Job, output: AROutput, latents: Sequence[Tensor], images: Sequence[Image.Image]) -> Result:
        parsed = self.parsed
        return Result(
            images=list(images),
            text=output.text,
            token_ids=output.ids,
            latents=torch.cat(list(latents)).contiguous().cpu() if latents and parsed.request.return_latents else None,
            seed=parsed.seed,
            settings=parsed.settings(output.bucket),
            timings=job.timings,
            warnings=parsed.warnings,
        )
