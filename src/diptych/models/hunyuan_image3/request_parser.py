"""A request with every default filled in, its images read, and everything checked that can be."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from diptych.errors import InputError
from diptych.models.common.diffusion import given
from diptych.models.hunyuan_image3.capabilities import CAPABILITIES
from diptych.models.hunyuan_image3.config import Config, Defaults
from diptych.models.hunyuan_image3.preprocess import InputImage
from diptych.models.hunyuan_image3.sequence import Tokens
from diptych.models.hunyuan_image3.sizes import Bucket, nearest_bucket
from diptych.models.hunyuan_image3.template import MessagePart, Template
from diptych.request import Request, Tag, fields_in_use, fields_tagged, parse_aspect_ratio
from diptych.runtime.capabilities import no_effect
from diptych.runtime.sampler import SamplingParams
from diptych.utils.images import open_image

MAX_IMAGES = 3
REASONING_TASKS = ("think", "recaption", "think_recaption")

_DYNAMIC = {"think": "en_think_recaption", "recaption": "en_recaption", "image": "en_vanilla"}
_HANDOVER_TOKENS = 16  # kept free for the tags around the reasoning, and for its being encoded afresh


@dataclass(frozen=True)
class ParsedRequest:
    request: Request
    seed: int
    task: str
    system_mode: str
    head: Tokens
    head_without_thought: Tokens | None  # with `drop_think`, which also swaps the system prompt
    inputs: list[InputImage]
    budget: int  # of new tokens; 0 if nothing is written
    fills_context: bool  # whether the context, not max_new_tokens, set the budget
    sampling: SamplingParams
    bucket: Bucket | None  # None leaves the size to the model
    steps: int
    guidance: float
    guided: bool  # whether an unconditional branch runs
    flow_shift: float
    warnings: list[str]

    def settings(self, bucket: Bucket | None) -> dict[str, Any]:
        """The request fields that had an effect, given the bucket that was painted."""
        request = self.request
        used: dict[str, Any] = {"output": request.output, "seed": self.seed, "bot_task": self.task}
        used |= {"use_system_prompt": self.system_mode, "system_prompt": request.system_prompt}
        if self.inputs:
            used |= {"infer_align_image_size": bool(request.infer_align_image_size)}
        if self.budget:
            used |= {"max_new_tokens": self.budget, **self.sampling._asdict()}
        if bucket is not None:
            used |= {"height": bucket.height, "width": bucket.width, "n": request.n}
            used |= {"num_inference_steps": self.steps, "guidance_scale": self.guidance}
            used |= {"flow_shift": self.flow_shift, "drop_think": self.head_without_thought is not None}
        return {name: value for name, value in used.items() if value is not None}


class HunyuanRequestParser:
    def __init__(
        self, config: Config, defaults: Defaults, template: Template, system_prompts: Mapping[str, str]
    ) -> None:
        self._config, self._defaults, self._template, self._system_prompts = config, defaults, template, system_prompts
        self.max_length = min(config.max_position_embeddings, defaults.max_length or config.max_position_embeddings)

    def guides(self, scale: float) -> bool:
        return scale > 1 and not self._config.cfg_distilled

    def parse(self, request: Request) -> ParsedRequest:
        defaults, template, paints = self._defaults, self._template, request.output == "image"
        warnings: list[str] = []
        task = given(request.bot_task, defaults.bot_task if paints else "auto")
        if task == "image" and not paints:
            raise InputError("bot_task is 'image' but output is 'text'; leave one of them out.")
        writes = request.reasoning is None and (task in REASONING_TASKS or not paints)

        turns = self._turns(request, warnings)
        inputs = [part.content for part in turns if isinstance(part.content, InputImage)]
        if defaults.scope is not None:
            said = " ".join(part.content for part in turns if part.role == "user" and isinstance(part.content, str))
            asked = sum(message["role"] == "user" for message in request.messages or ())
            if beyond := defaults.scope.exceeded_by(said, len(inputs), asked):
                warnings.append(" ".join([*beyond, defaults.scope.note]))
        mode, system = self._system_prompt(request, task, warnings)
        head = template.head([*[MessagePart("system", system)] * bool(system), *turns])
        head_without_thought = None
        if paints and given(request.drop_think, defaults.drop_think):
            others = [part for part in turns if part.role != "system"]
            own = request.system_prompt or len(others) < len(turns)
            swapped = [MessagePart("system", self._named("en_recaption"))] if system or len(others) < len(turns) else []
            head_without_thought = template.head([*swapped, *others])
            if own:
                warnings.append(
                    "With drop_think, your system prompt guides the reasoning, and en_recaption the picture."
                )

        bucket = self._bucket(request, warnings) if paints else None
        fixed = max(len(head), len(head_without_thought or ())) + len(template.reasoning(request.reasoning or ""))
        picture = template.picture_length(bucket or template.square) if paints else 0
        room = self.check_length(fixed, picture, writes * (1 + paints * _HANDOVER_TOKENS + (task in REASONING_TASKS)))
        budget = given(request.max_new_tokens, defaults.max_new_tokens or (2048 if defaults.instruct else 8192))
        if writes and request.max_new_tokens is not None and budget > room + 1:
            warnings.append(f"max_new_tokens is cut to {room + 1}, which is what the model's context has left.")

        guidance = given(request.guidance_scale, defaults.diff_guidance_scale)
        self._warn_of_unused(request, task, writes, bool(inputs), warnings)
        return ParsedRequest(
            request=request,
            seed=given(request.seed, secrets.randbits(32)),
            task=task,
            system_mode=mode,
            head=head,
            head_without_thought=head_without_thought,
            inputs=inputs,
            budget=min(budget, room + 1) if writes else 0,
            fills_context=budget > room,
            sampling=SamplingParams(
                given(request.temperature, defaults.temperature if defaults.do_sample else 0.0),
                given(request.top_k, defaults.top_k),
                given(request.top_p, defaults.top_p),
                given(request.repetition_penalty, defaults.repetition_penalty),
            ),
            bucket=bucket,
            steps=given(request.num_inference_steps, defaults.diff_infer_steps),
            guidance=guidance,
            guided=paints and self.guides(guidance),
            flow_shift=given(request.flow_shift, defaults.flow_shift),
            warnings=warnings,
        )

    def check_length(self, text: int, picture: int, to_write: int = 0) -> int:
        """Return how many more tokens would fit."""
        room = self.max_length - text - picture - to_write
        if room < 0:
            raise InputError(
                f"The input is too long: the prompt, images and reasoning take {text} tokens, the output at least "
                f"{picture + to_write}, and the model's context holds {self.max_length}. "
                f"Shorten the input by {-room} tokens."
            )
        return room

    def _turns(self, request: Request, warnings: list[str]) -> list[MessagePart]:
        messages = list(request.messages or [{"role": "user", "content": [{"type": "text", "text": request.prompt}]}])
        attached = [{"type": "image", "image": source} for source in request.images]
        messages[-1] = {"role": "user", "content": [*attached, *messages[-1]["content"]]}
        parts = [(message["role"], part) for message in messages for part in message["content"]]
        if (count := sum(part["type"] == "image" for _, part in parts)) > MAX_IMAGES:
            raise InputError(f"The request has {count} images, and HunyuanImage-3.0 takes at most {MAX_IMAGES}.")
        texts = [request.system_prompt, request.reasoning, *(part.get("text") for _, part in parts)]
        if (characters := sum(map(len, filter(None, texts)))) > 64 * self.max_length:  # too long even to count
            raise InputError(
                f"The input is too long: it has {characters} characters, and the model's context holds "
                f"{self.max_length} tokens. Shorten it."
            )

        turns, number = [], 0
        patches, stretch = self._config.vit_processor.max_num_patches, bool(request.infer_align_image_size)
        for role, part in parts:
            if part["type"] == "text":
                turns += [MessagePart(role, part["text"])] * bool(part["text"] or role != "system")
            else:
                photo = open_image(part["image"], number := number + 1, warnings.append)
                turns.append(MessagePart(role, InputImage.prepare(photo, self._template.buckets, patches, stretch)))
        return turns

    def _system_prompt(self, request: Request, task: str, warnings: list[str]) -> tuple[str, str]:
        """The mode and the text."""
        own = request.system_prompt
        if any(message["role"] == "system" for message in request.messages or ()):
            if own is not None or request.use_system_prompt not in (None, "None"):
                raise InputError("The messages have a system turn; leave out system_prompt and use_system_prompt.")
            return "None", ""
        mode = given(request.use_system_prompt, self._defaults.use_system_prompt if own is None else "custom")
        if mode == "custom" and own is None:
            raise InputError("use_system_prompt is 'custom'; give the text as system_prompt.")
        name = _DYNAMIC.get(task, "custom") if mode == "dynamic" else mode
        if own is not None and name != "custom":
            warnings.append(f"system_prompt is not used, since use_system_prompt selects {name!r}; 'custom' uses it.")
        text = "" if name == "None" else (own or "") if name == "custom" else self._named(name)
        if self._defaults.instruct:
            return mode, text.strip()
        return mode, text.strip("\n") if (mode, name) == ("dynamic", "en_vanilla") else text

    def _named(self, name: str) -> str:
        if name not in self._system_prompts:
            choices = ", ".join([*self._system_prompts, "custom", "None"])
            raise InputError(f"The checkpoint's system_prompt.py has no {name}; use_system_prompt can be {choices}.")
        return self._system_prompts[name]

    def _bucket(self, request: Request, warnings: list[str]) -> Bucket | None:
        if request.height is not None and request.width is not None:
            bucket = nearest_bucket(self._template.buckets, request.height, request.width)
            asked, exact = f"{request.width} x {request.height}", bucket[1:] == (request.height, request.width)
        elif request.aspect_ratio is not None:
            width, height = parse_aspect_ratio(request.aspect_ratio)
            bucket = nearest_bucket(self._template.buckets, height, width)
            asked, exact = request.aspect_ratio, abs(bucket.height * width / (bucket.width * height) - 1) < 0.01
        else:
            return None
        if not exact:
            warnings.append(
                f"The model paints a fixed set of sizes; the nearest in shape to {asked} is "
                f"{bucket.width} x {bucket.height} (width x height)."
            )
        return bucket

    def _warn_of_unused(self, request: Request, task: str, writes: bool, has_images: bool, warnings: list[str]) -> None:
        def unused(names: list[str], reason: str) -> None:
            if names:
                warnings.append(no_effect(names, reason))

        if request.infer_align_image_size and not has_images:
            unused(["infer_align_image_size"], "there is no image")
        if not writes and request.temperature != 0:  # it keeps any budget, and picks a size greedily
            named = [name for name in SamplingParams._fields if getattr(request, name) is not None]
            unused(named, "this request writes no text")
        if request.output == "text":
            supported = [name for name in fields_tagged(Tag.IMAGE_ONLY) if name in CAPABILITIES.request_fields]
            unused(fields_in_use(request, supported), "this request generates no image")
        elif request.guidance_scale is not None and request.guidance_scale < 1 and not self._config.cfg_distilled:
            warnings.append(f"guidance_scale {request.guidance_scale:g} turns guidance off, as any value up to 1 does.")
        if not self._defaults.instruct and (has_images or task in REASONING_TASKS):
            warnings.append("The base model was not tuned to reason or to read images; Instruct was.")
