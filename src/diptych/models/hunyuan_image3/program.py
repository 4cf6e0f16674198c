"""One HunyuanImage-3.0 request from end to end.

The AR phase encodes the input images, prefills the prompt and decodes the reasoning. `denoise_phase.py` then prefills
whatever KV is still missing, denoises, and decodes the latents.
"""

import dataclasses
from dataclasses import dataclass

from diptych.models.common.diffusion import DiffusionParams
from diptych.models.hunyuan_image3.ar_phase import AROutput, ARPhase
from diptych.models.hunyuan_image3.buckets import Bucket
from diptych.models.hunyuan_image3.conditioning import Conditioning, as_tensors, encode_images
from diptych.models.hunyuan_image3.config import PIXELS_PER_TOKEN
from diptych.models.hunyuan_image3.denoise_phase import DenoisePhase, pages_needed
from diptych.models.hunyuan_image3.networks import Networks
from diptych.models.hunyuan_image3.request_parser import HunyuanRequestParser, ParsedRequest
from diptych.models.hunyuan_image3.sequence import TokenSequence
from diptych.models.hunyuan_image3.template import ChatTemplate, first_complete_tag, without_thought
from diptych.result import Result, TextDelta
from diptych.runtime.handoff import Handoff, TwoStageProgram
from diptych.runtime.job import Job
from diptych.runtime.work import Steps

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
        yield from self._reserve(job, max_length)
        job.timings["prompt_tokens"] = len(parsed.prompt) + len(supplied_reasoning)
        job.timings["input_image_tokens"] = sum(stop - start for start, stop in parsed.prompt.spans)
        input_images = yield from encode_images(job, self.networks, parsed.input_images)
        noise_source = parsed.controls.noise_source(parsed.seed, self.networks.device)
        conditioning = Conditioning(self.networks, input_images, noise_source)
        lease = job.lease()
        ar_phase = ARPhase(parsed, self.template, self.request_parser.max_length, conditioning, lease)
        output = yield from self._generate_text(job, ar_phase)
        if request.output == "text":
            if output.stopped:
                job.timings["stopped"] = 1
            return Result(
                images=[],
                text=output.text,
                token_ids=output.ids,
                latents=None,
                seed=parsed.seed,
                settings=parsed.settings(),
                timings=job.timings,
                warnings=parsed.warnings,
            )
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
        result = yield from self._denoise_phase(bucket).run(job, handoff, prefix)
        return dataclasses.replace(result, text=payload["text"], token_ids=payload["ids"])

    def _denoise_phase(self, bucket: Bucket) -> DenoisePhase:
        parsed = self.parsed
        params = DiffusionParams(
            request=parsed.request,
            controls=parsed.controls,
            seed=parsed.seed,
            height=bucket.height,
            width=bucket.width,
            channels=self.networks.backbone.config.vae.latent_channels,
            guidance=parsed.guidance,
            shift=parsed.flow_shift,
            warnings=parsed.warnings,
            pixels_per_latent=PIXELS_PER_TOKEN,
        )
        return DenoisePhase(params, parsed, self.networks, self.template, bucket)

    def _reserve(self, job: Job, length: int) -> Steps[None]:
        """Reserve memory for the prompt as it grows to `length` tokens, and for the denoising that follows here."""
        parsed, networks = self.parsed, self.networks
        pages = pages_needed(job, parsed.prompt, length, parsed.guided)
        if parsed.request.output == "text":
            return job.reserve(pages, text_only=True)
        if networks.build_config.phase == "ar":  # a copy of the KV waits for the denoising stage to fetch it
            return job.reserve(pages, length * networks.handoff_bytes_per_token())
        bucket = parsed.bucket or max(self.template.buckets, key=lambda each: each.tokens)
        return self._denoise_phase(bucket).reserve(job, pages)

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
        token = yield from ar_phase.choose_size(reasoning, is_output=not output.ids)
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
