"""Parses a request for HunyuanImage-3.0: fills in defaults, reads images, tokenizes, and checks whatever it can."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from PIL import Image

from diptych.errors import ContextLengthError, InputError
from diptych.family import no_effect
from diptych.kernels.sampling import SamplingParams
from diptych.models.common.controls import Controls
from diptych.models.common.request_parser import or_default
from diptych.models.hunyuan_image3 import FAMILY
from diptych.models.hunyuan_image3.buckets import Bucket, nearest_bucket, shape_mismatch
from diptych.models.hunyuan_image3.config import DYNAMIC_SYSTEM_PROMPTS, Config, GenerationConfig
from diptych.models.hunyuan_image3.preprocess import InputImage, Letterbox, ResizeMode
from diptych.models.hunyuan_image3.sequence import TokenSequence
from diptych.models.hunyuan_image3.template import ChatTemplate, MessagePart
from diptych.request import Request, Tag, fields_in_use, fields_tagged, parse_aspect_ratio, with_images
from diptych.utils.images import ImageSource, open_image, original_size

REASONING_TASKS = ("think", "recaption", "think_recaption")

_REASONING_MARGIN = 16  # tokens kept free for the reasoning's tags, and in case it grows when tokenized again
_THIN_EDGE = 0.075  # the share of an input image's side that may be cropped by default; a 21:9 photo loses 7.2%


@dataclass(frozen=True)
class ParsedRequest:
    """A checked request, with every default filled in."""

    request: Request
    seed: int
    task: str  # `bot_task`
    system_mode: str  # `use_system_prompt`
    prompt: TokenSequence
    drop_think_prompt: TokenSequence | None  # the prompt for denoising with `drop_think`, which swaps the system prompt
    input_images: list[InputImage]
    max_new_tokens: int  # 0 if no text is generated
    fills_context: bool  # whether the context's length has lowered max_new_tokens
    sampling: SamplingParams
    bucket: Bucket | None  # None leaves the size to the model
    letterbox: Letterbox | None  # of the first input image, if it is padded and the result may have its shape
    controls: Controls
    guidance: float
    guided: bool  # whether an unconditional branch runs
    flow_shift: float
    warnings: list[str]

    def letterbox_in(self, bucket: Bucket) -> Letterbox | None:
        """Return the part of an image generated in `bucket` that is the result, or None if all of it is."""
        return self.letterbox if self.letterbox and self.letterbox.bucket == bucket else None

    def settings(self) -> dict[str, Any]:
        """Return the request fields that had an effect in the AR phase."""
        request = self.request
        used: dict[str, Any] = {"output": request.output, "seed": self.seed, "bot_task": self.task}
        used |= {"use_system_prompt": self.system_mode, "system_prompt": request.system_prompt}
        if self.input_images:
            used |= {"infer_align_image_size": bool(request.infer_align_image_size)}
            used |= {"resize_mode": None if request.infer_align_image_size else request.resize_mode}
            used |= {"alpha_mode": request.alpha_mode}
        if self.max_new_tokens:
            used |= {"max_new_tokens": self.max_new_tokens, **self.sampling._asdict()}
        if request.stop and request.output == "text":
            used |= {"stop": list(request.stop)}
        return {name: value for name, value in used.items() if value is not None}


class HunyuanRequestParser:
    """Parses requests for one checkpoint."""

    def __init__(
        self, config: Config, defaults: GenerationConfig, template: ChatTemplate, system_prompts: Mapping[str, str]
    ) -> None:
        self._config, self._defaults, self._template = config, defaults, template
        self._system_prompts = system_prompts
        self.max_length = min(config.max_position_embeddings, defaults.max_length or config.max_position_embeddings)

    def uses_cfg(self, scale: float) -> bool:
        """Return whether denoising runs an unconditional branch. A distilled model embeds the scale instead."""
        return scale > 1 and not self._config.cfg_distilled

    def parse(self, request: Request) -> ParsedRequest:
        """Return the parsed request, or raise `InputError` if the model cannot run it."""
        defaults, template = self._defaults, self._template
        warnings: list[str] = []
        generates_image = request.output == "image"
        task = or_default(request.bot_task, defaults.bot_task if generates_image else "auto")
        if task == "image" and not generates_image:
            raise InputError("bot_task is 'image' but output is 'text'; leave one of them out.")
        generates_text = request.reasoning is None and (task in REASONING_TASKS or not generates_image)

        parts = self._message_parts(request, warnings)
        input_images = [part.content for part in parts if isinstance(part.content, InputImage)]
        self._warn_if_out_of_scope(request, parts, len(input_images), warnings)
        system_mode, system_prompt = self._system_prompt(request, task, warnings)
        if system_prompt:
            parts.insert(0, MessagePart("system", system_prompt, is_public=request.system_prompt is None))
        prompt = template.encode_prompt(parts)
        drop_think_prompt = None
        if generates_image and or_default(request.drop_think, defaults.drop_think):
            drop_think_prompt = self._drop_think_prompt(parts)
            has_system_turn = not system_prompt and any(part.role == "system" for part in parts)
            if request.system_prompt or has_system_turn:
                warnings.append("With drop_think, your system prompt guides the reasoning, and en_recaption the image.")

        controls = self._controls(request, warnings)
        first = input_images[0] if input_images else None
        letterbox = first.letterbox if first and self._allows_shape(request, (first.width, first.height)) else None
        bucket = self._bucket(request, controls, first, letterbox, warnings) if generates_image else None
        input_length = max(len(prompt), len(drop_think_prompt or ())) + len(template.reasoning(request.reasoning or ""))
        output_length = template.image_length(bucket or template.square) if generates_image else 0
        if generates_text:
            output_length += 1  # at least one token is generated
            output_length += 1 if task in REASONING_TASKS else 0  # the opening tag
            output_length += _REASONING_MARGIN if generates_image else 0
        most_that_fit = self.check_length(input_length, output_length) + 1
        default_max_new_tokens = defaults.max_new_tokens or (2048 if defaults.instruct else 8192)
        max_new_tokens = or_default(request.max_new_tokens, default_max_new_tokens)
        if generates_text and request.max_new_tokens is not None and max_new_tokens > most_that_fit:
            warnings.append(
                f"max_new_tokens is lowered to {most_that_fit}, which is what the model's context has left."
            )

        guidance = or_default(request.guidance_scale, defaults.diff_guidance_scale)
        if generates_image and request.cfg_truncation is not None and not self.uses_cfg(guidance):
            warnings.append(no_effect(["cfg_truncation"], "there is no unconditional guidance branch"))
        self._warn_of_ignored_fields(request, task, generates_text, bool(input_images), warnings)
        return ParsedRequest(
            request=request,
            seed=or_default(request.seed, secrets.randbits(32)),
            task=task,
            system_mode=system_mode,
            prompt=prompt,
            drop_think_prompt=drop_think_prompt,
            input_images=input_images,
            max_new_tokens=min(max_new_tokens, most_that_fit) if generates_text else 0,
            fills_context=max_new_tokens >= most_that_fit,
            sampling=SamplingParams(
                or_default(request.temperature, defaults.temperature if defaults.do_sample else 0.0),
                or_default(request.top_k, defaults.top_k),
                or_default(request.top_p, defaults.top_p),
                or_default(request.repetition_penalty, defaults.repetition_penalty),
                or_default(request.min_p, defaults.min_p),
            ),
            bucket=bucket,
            letterbox=letterbox,
            controls=controls,
            guidance=guidance,
            guided=generates_image and self.uses_cfg(guidance),
            flow_shift=or_default(request.flow_shift, defaults.flow_shift),
            warnings=warnings,
        )

    def check_length(self, input_length: int, output_length: int) -> int:
        """Return how many more tokens would fit in the context, or raise `InputError` if these do not."""
        room = self.max_length - input_length - output_length
        if room < 0:
            raise ContextLengthError(
                f"The input is too long: the prompt, images and reasoning take {input_length} tokens, the output at "
                f"least {output_length}, and the model's context holds {self.max_length}. "
                f"Shorten the input by {-room} tokens."
            )
        return room

    def _message_parts(self, request: Request, warnings: list[str]) -> list[MessagePart]:
        """Return the conversation's texts and images in order. `request.images` come first in the last turn."""
        messages = list(request.messages or [{"role": "user", "content": [{"type": "text", "text": request.prompt}]}])
        attached = [{"type": "image", "image": source} for source in request.images]
        messages[-1] = {"role": "user", "content": [*attached, *messages[-1]["content"]]}
        items = [(message["role"], item) for message in messages for item in message["content"]]
        texts = [request.system_prompt, request.reasoning, *(item.get("text") for _, item in items)]
        characters = sum(len(text) for text in texts if text)
        if characters > 64 * self.max_length:  # it cannot fit, and tokenizing it would take long
            raise InputError(
                f"The input is too long: it has {characters} characters, and the model's context holds "
                f"{self.max_length} tokens. Shorten it."
            )

        parts = []
        image_number = 0
        for role, item in items:
            if item["type"] == "image":
                image_number += 1
                image = open_image(item["image"], image_number, warnings.append)
                parts.append(MessagePart(role, self._input_image(request, image, is_first=image_number == 1)))
            elif item["text"] or role != "system":
                parts.append(MessagePart(role, item["text"]))
        return parts

    def _input_image(self, request: Request, image: Image.Image, is_first: bool) -> InputImage:
        """Fit an input image to the bucket that is nearest in shape.

        By default it is cropped, as in the publisher's code, if that trims only a thin edge, and otherwise padded. The
        image that denoising starts from is never cropped, and is fitted as its latents are, so that the two line up.
        """
        width, height = size = original_size(image)
        bucket = nearest_bucket(self._template.buckets, height, width)
        is_source = is_first and request.output == "image" and (request.mask, request.strength) != (None, None)
        mode: ResizeMode
        if request.infer_align_image_size:
            mode = "stretch"
        elif request.resize_mode is not None:
            mode = request.resize_mode
        elif shape_mismatch(size, bucket.size) <= _THIN_EDGE:
            mode = "stretch" if is_source else "crop"
        else:
            mode = "pad"
        if mode == "pad" and is_source and not self._allows_shape(request, size):
            mode = "stretch"  # as it is to the result's size
        return InputImage.prepare(image, bucket, self._config.vit_processor.max_num_patches, mode)

    def _allows_shape(self, request: Request, size: tuple[int, int]) -> bool:
        """Return whether the request asks for no shape, or for this size's rather than its bucket's."""
        if (shape := _requested_shape(request)) is None:
            return True
        bucket = nearest_bucket(self._template.buckets, size[1], size[0])
        box = Letterbox.fit(size[1], size[0], bucket)
        is_nearer = shape_mismatch(shape, (box.width, box.height)) <= shape_mismatch(shape, bucket.size)
        return is_nearer and nearest_bucket(self._template.buckets, shape[1], shape[0]) == bucket

    def _warn_if_out_of_scope(
        self, request: Request, parts: list[MessagePart], images: int, warnings: list[str]
    ) -> None:
        scope = self._defaults.scope
        if scope is None:
            return
        text = " ".join(part.content for part in parts if part.role == "user" and isinstance(part.content, str))
        user_turns = sum(message["role"] == "user" for message in request.messages or ())
        if violations := scope.violations(text, images, user_turns):
            warnings.append(" ".join([*violations, scope.note]))

    def _drop_think_prompt(self, parts: list[MessagePart]) -> TokenSequence:
        """Return the prompt with its system prompt, if it has one, replaced by `en_recaption`."""
        kept = [part for part in parts if part.role != "system"]
        if len(kept) < len(parts):
            kept.insert(0, MessagePart("system", self._named_system_prompt("en_recaption"), is_public=True))
        return self._template.encode_prompt(kept)

    def _system_prompt(self, request: Request, task: str, warnings: list[str]) -> tuple[str, str]:
        """Return the effective `use_system_prompt`, and the text to put before the messages."""
        custom = request.system_prompt
        if any(message["role"] == "system" for message in request.messages or ()):
            if custom is not None or request.use_system_prompt not in (None, "None"):
                raise InputError("The messages have a system turn; leave out system_prompt and use_system_prompt.")
            return "None", ""
        mode = or_default(request.use_system_prompt, self._defaults.use_system_prompt if custom is None else "custom")
        if mode == "custom" and custom is None:
            raise InputError("use_system_prompt is 'custom'; give the text as system_prompt.")
        name = DYNAMIC_SYSTEM_PROMPTS.get(task, "custom") if mode == "dynamic" else mode
        if custom is not None and name != "custom":
            warnings.append(f"system_prompt is not used, since use_system_prompt selects {name!r}; 'custom' uses it.")
        if name == "None":
            text = ""
        elif name == "custom":
            text = custom or ""
        else:
            text = self._named_system_prompt(name)
        # The publisher's code strips white space in just these cases.
        if self._defaults.instruct:
            text = text.strip()
        elif (mode, name) == ("dynamic", "en_vanilla"):
            text = text.strip("\n")
        return mode, text

    def _named_system_prompt(self, name: str) -> str:
        if not self._system_prompts:
            raise InputError(
                f"The checkpoint has no system_prompt.py, which holds {name}. Copy that file from the published model, "
                "such as tencent/HunyuanImage-3.0-Instruct, or pass use_system_prompt='None'."
            )
        if name not in self._system_prompts:
            choices = ", ".join([*self._system_prompts, "custom", "None"])
            raise InputError(f"The checkpoint's system_prompt.py has no {name}; use_system_prompt can be {choices}.")
        return self._system_prompts[name]

    def _controls(self, request: Request, warnings: list[str]) -> Controls:
        steps = self._defaults.diff_infer_steps
        if request.output == "text":
            return Controls(request, steps, 1.0, None, None)
        if self._config.use_meanflow and request.sampler not in (None, "euler"):
            warnings.append(
                f"This model predicts the mean velocity over a step, which only euler uses as it was trained to; "
                f"{request.sampler} is likely to give a worse image."
            )
        sources: list[ImageSource] = []
        with_images(dict(request), sources.append)
        # The warnings from opening the first image are there already.
        return Controls.parse(request, sources, steps, lambda text: None if text in warnings else warnings.append(text))

    def _bucket(
        self,
        request: Request,
        controls: Controls,
        first: InputImage | None,
        letterbox: Letterbox | None,
        warnings: list[str],
    ) -> Bucket | None:
        """Return the bucket to denoise in, or None if the model is to choose."""
        bucket = None if controls.keeps_source_size else self._requested_bucket(request, letterbox, warnings)
        if controls.source is not None and first is not None:
            bucket = bucket or first.bucket
            if letterbox is None:
                _warn_of_distortion(controls, first, bucket, warnings)
        if bucket is not None:
            controls.check_latents(self._config.vae.latent_channels, *bucket.grid)
        elif controls.latents is not None:
            raise InputError("latents fix the image's size; give its height and width too.")
        return bucket

    def _requested_bucket(self, request: Request, letterbox: Letterbox | None, warnings: list[str]) -> Bucket | None:
        """Return the bucket that is nearest to the requested size, or None if there is no such request."""
        if (shape := _requested_shape(request)) is None:
            return None
        bucket = nearest_bucket(self._template.buckets, shape[1], shape[0])
        result = letterbox or bucket
        size = result.width, result.height
        is_exact = shape_mismatch(shape, size) < 0.01 if request.aspect_ratio else shape == size
        if not is_exact:
            requested = request.aspect_ratio or f"{request.width} x {request.height}"
            warnings.append(
                f"The model generates a fixed set of sizes; the nearest in shape to {requested} is "
                f"{result.width} x {result.height} (width x height)."
            )
        return bucket

    def _warn_of_ignored_fields(
        self, request: Request, task: str, generates_text: bool, has_images: bool, warnings: list[str]
    ) -> None:
        def warn_if_any(names: list[str], reason: str) -> None:
            if names:
                warnings.append(no_effect(names, reason))

        if not has_images:
            warn_if_any(fields_in_use(request, ["infer_align_image_size", "resize_mode"]), "there is no image")
        elif request.infer_align_image_size and request.resize_mode not in (None, "stretch"):
            warn_if_any(["resize_mode"], "infer_align_image_size stretches the images")
        if request.stop and request.output == "image":
            warn_if_any(["stop"], "it ends only a text answer")
        # Without text, any max_new_tokens is honored, and so is greedy sampling, which is how the size is picked.
        if not generates_text and request.temperature != 0:
            named = [name for name in SamplingParams._fields if getattr(request, name) is not None]
            warn_if_any(named, "this request generates no text")
        if request.output == "text":
            supported = [name for name in (*fields_tagged(Tag.IMAGE_ONLY), "latents") if name in FAMILY.request_fields]
            warn_if_any(fields_in_use(request, supported), "this request generates no image")
        elif request.guidance_scale is not None and request.guidance_scale < 1 and not self._config.cfg_distilled:
            warnings.append(f"guidance_scale {request.guidance_scale:g} turns guidance off, as any value up to 1 does.")
        if not self._defaults.instruct and (has_images or task in REASONING_TASKS):
            warnings.append("The base model was not tuned to reason or to read images; Instruct was.")


def _requested_shape(request: Request) -> tuple[float, float] | None:
    """Return the width and height that the request gives, in pixels or as a ratio."""
    if request.width is not None and request.height is not None:
        return request.width, request.height
    return None if request.aspect_ratio is None else parse_aspect_ratio(request.aspect_ratio)


def _warn_of_distortion(controls: Controls, source: InputImage, bucket: Bucket, warnings: list[str]) -> None:
    """Say so if the image that denoising starts from is stretched for good, or does not match its cropped condition."""
    request, size = controls.request, (source.width, source.height)
    is_realigned = request.infer_align_image_size and request.mask is None and bucket == source.bucket
    if not controls.keeps_source_size and not is_realigned and shape_mismatch(size, bucket.size) >= 0.01:
        warnings.append(f"Image 1 is {size[0]} x {size[1]}, and is stretched to {bucket.width} x {bucket.height}.")
    is_cropped = request.resize_mode == "crop" and not request.infer_align_image_size
    if is_cropped and shape_mismatch(size, source.bucket.size) >= 0.01:
        warnings.append(
            "With resize_mode 'crop', the model reads a crop of image 1 but repaints all of it, so things may be "
            "displaced. Leave resize_mode out."
        )
