"""The AR phase: an answer, or the reasoning and the size of a picture."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from diptych.kv.pool import Lease
from diptych.models.common.tokenizer import IncrementalDetokenizer
from diptych.models.hunyuan_image3.conditioning import Conditioning
from diptych.models.hunyuan_image3.request_parser import REASONING_TASKS, ParsedRequest
from diptych.models.hunyuan_image3.sizes import Bucket
from diptych.models.hunyuan_image3.template import Template
from diptych.request import ScriptedRequest
from diptych.runtime.sampler import SamplingParams
from diptych.runtime.work import Decode, Prefill, Steps


class AROutput(NamedTuple):
    text: str
    ids: list[int]
    bucket: Bucket | None  # None if the size is still open


@dataclass(frozen=True)
class _Rules:
    opening: str  # the tag that the prompt ends with, and the text begins with
    closing: int  # the text ends with the first of these
    final: frozenset[int]  # writing ends on any of these
    forcings: dict[int, Sequence[int]]  # what follows the first occurrence of a token
    hidden: frozenset[int] = frozenset()  # left out of the text


def _rules(plan: ParsedRequest, template: Template, sizes: bool) -> _Rules:
    tokenizer = template.tokenizer
    if plan.task not in REASONING_TASKS:
        end = tokenizer["<|endoftext|>"]
        return _Rules("", end, frozenset([end]), {}, frozenset([end, tokenizer["<answer>"], tokenizer["</answer>"]]))
    opening = "<recaption>" if plan.task == "recaption" else "<think>"
    closing = tokenizer["</think>" if plan.task == "think" else "</recaption>"]
    forcings: dict[int, Sequence[int]] = {}
    if plan.task == "think_recaption":
        forcings[tokenizer["</think>"]] = [tokenizer["<recaption>"]]
    if sizes:
        return _Rules(opening, closing, frozenset(template.by_ratio_token), forcings | {closing: template.sizing.ids})
    return _Rules(opening, closing, frozenset([closing, tokenizer["</recaption>"]]), forcings)


@dataclass(frozen=True)
class ARPhase:
    plan: ParsedRequest
    template: Template
    max_length: int
    conditioning: Conditioning
    lease: Lease

    def write(self, report: Callable[[str], None]) -> Steps[AROutput]:
        plan, template = self.plan, self.template
        sizes = plan.request.output == "image" and plan.bucket is None
        rules = _rules(plan, template, sizes)
        prompt = plan.head + template.tags(*filter(None, [rules.opening]))
        script = template.tokenizer.encode(plan.request.script) if isinstance(plan.request, ScriptedRequest) else []
        generator = random.Random(plan.seed)
        draws = [generator.random() for _ in range(plan.budget)]
        size_token = template.sizing.ids[-1] if sizes else None
        transcript, ids, closed = IncrementalDetokenizer(template.tokenizer, report, rules.opening), list[int](), False

        def on_token(token: int) -> None:
            nonlocal closed
            if not closed and token not in rules.hidden:
                transcript.add(token)
            closed = closed or token == rules.closing

        yield Prefill(self.lease, self.conditioning.prefix(prompt, len(prompt) - 1))
        while len(ids) < plan.budget and not rules.final.intersection(ids[-1:]):
            history = [*prompt.ids, *ids]
            if ids and ids[-1] == size_token:
                ids += yield replace(self._ratio(history), forced=script[len(ids) :], on_token=on_token)
            else:
                forced = rules.forcings.pop(ids[-1], ()) if ids else ()
                forced = [*forced, *script[len(ids) + len(forced) :]]
                stop = {*rules.final, *rules.forcings, *([] if size_token is None else [size_token])}
                ids += yield Decode(self.lease, history, plan.sampling, draws[len(ids) :], stop, forced, None, on_token)

        if not closed and len(ids) == plan.budget:
            what = "reasoning" if rules.opening else "answer"
            cause = "the model's context is full" if plan.fills_context else "max_new_tokens sets that budget"
            plan.warnings.append(f"The {what} was cut off after {plan.budget} tokens; {cause}.")
        return AROutput(transcript.finish(), ids, template.by_ratio_token.get(ids[-1]) if sizes else plan.bucket)

    def choose_size(self, reasoning: str) -> Steps[int]:
        """Ask for the ratio token alone, after a reasoning that is empty, given, or cut off."""
        prompt = self.plan.head + self.template.reasoning(reasoning) + self.template.sizing
        yield Prefill(self.lease, self.conditioning.prefix(prompt, len(prompt) - 1))
        (token,) = yield self._ratio(prompt.ids)
        return token

    def _ratio(self, history: Sequence[int]) -> Decode:
        """The likeliest ratio, even when sampling, among those that the context has room for."""
        buckets, room = self.template.by_ratio_token, self.max_length - len(history) + len(self.template.sizing)
        fitting = [token for token, bucket in buckets.items() if self.template.picture_length(bucket) <= room]
        return Decode(self.lease, history, SamplingParams(), [0.0], stop=(), allowed=fitting or list(buckets))
