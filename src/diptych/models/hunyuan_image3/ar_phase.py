"""HunyuanImage-3.0's AR phase, which generates a text answer, or the reasoning and the size for an image."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from diptych.kernels.sampling import SamplingParams, token_seeds
from diptych.kv.pool import Lease
from diptych.models.common.tokenizer import IncrementalDetokenizer
from diptych.models.hunyuan_image3.buckets import Bucket
from diptych.models.hunyuan_image3.conditioning import Conditioning
from diptych.models.hunyuan_image3.request_parser import REASONING_TASKS, ParsedRequest
from diptych.models.hunyuan_image3.template import ChatTemplate
from diptych.request import ScriptedRequest
from diptych.runtime.work import Decode, Prefill, Steps


class AROutput(NamedTuple):
    """What the AR phase produced."""

    text: str
    ids: list[int]
    bucket: Bucket | None  # None if the image's size has not been chosen yet
    stopped: bool = False  # whether one of the request's `stop` strings ended the text


@dataclass(frozen=True)
class _TaskRules:
    """How decoding starts, continues and ends for one `bot_task`."""

    opening_tag: str  # it ends the prompt and begins the text; empty for a plain answer
    closing_token: int  # its first occurrence ends the text, though decoding may go on to choose the size
    stop_tokens: frozenset[int]  # any of these ends decoding
    forced_after: dict[int, Sequence[int]] = field(default_factory=dict)  # what follows a token's first occurrence
    hidden_tokens: frozenset[int] = frozenset()  # these are left out of the text


def _task_rules(task: str, template: ChatTemplate, chooses_size: bool) -> _TaskRules:
    tokenizer = template.tokenizer
    if task not in REASONING_TASKS:
        end = tokenizer["<|endoftext|>"]
        hidden = frozenset([end, tokenizer["<answer>"], tokenizer["</answer>"]])
        return _TaskRules("", end, frozenset([end]), hidden_tokens=hidden)
    opening = "<recaption>" if task == "recaption" else "<think>"
    closing = tokenizer["</think>" if task == "think" else "</recaption>"]
    forced_after: dict[int, Sequence[int]] = {}
    if task == "think_recaption":
        forced_after[tokenizer["</think>"]] = [tokenizer["<recaption>"]]
    if chooses_size:
        forced_after[closing] = template.ratio_prompt.ids
        return _TaskRules(opening, closing, frozenset(template.bucket_by_token), forced_after)
    return _TaskRules(opening, closing, frozenset([closing, tokenizer["</recaption>"]]), forced_after)


@dataclass(frozen=True)
class ARPhase:
    """The prefill and decode work of one request. It leaves the KV in `lease`, for denoising to reuse."""

    parsed: ParsedRequest
    template: ChatTemplate
    max_length: int
    conditioning: Conditioning
    lease: Lease

    def generate(self, on_text: Callable[[str], None]) -> Steps[AROutput]:
        """Prefill the prompt, and decode until the task ends or `max_new_tokens` is reached.

        Each `Decode` stops at the next token that needs a decision here: one after which tags are forced, or the one
        before the image's ratio.
        """
        parsed, template = self.parsed, self.template
        chooses_size = parsed.request.output == "image" and parsed.bucket is None
        rules = _task_rules(parsed.task, template, chooses_size)
        prompt = parsed.prompt
        if rules.opening_tag:
            prompt += template.tags(rules.opening_tag)
        script: list[int] = []  # benchmarks and tests dictate the tokens in place of sampling
        if isinstance(parsed.request, ScriptedRequest):
            script = template.tokenizer.encode(parsed.request.script)
        seeds = token_seeds(parsed.seed, parsed.max_new_tokens)
        before_ratio = {template.ratio_prompt.ids[-1]} if chooses_size else set()
        stop = parsed.request.stop if parsed.request.output == "text" else ()
        detokenizer = IncrementalDetokenizer(template.tokenizer, on_text, rules.opening_tag, stop)
        text_ended = False

        def on_token(token: int) -> bool:
            nonlocal text_ended
            if not text_ended and token not in rules.hidden_tokens:
                detokenizer.add(token)
            text_ended = text_ended or token == rules.closing_token or detokenizer.stopped
            return detokenizer.stopped

        # The prompt's last token is the input of the first decode step.
        yield Prefill(self.lease, self.conditioning.prefix(prompt, len(prompt) - 1))
        ids: list[int] = []
        while len(ids) < parsed.max_new_tokens and not detokenizer.stopped:
            if ids and ids[-1] in rules.stop_tokens:
                break
            history = [*prompt.ids, *ids]
            if ids and ids[-1] in before_ratio:
                ids += yield replace(self._decode_ratio(history), forced=script[len(ids) :], on_token=on_token)
            else:
                tags = rules.forced_after.pop(ids[-1], ()) if ids else ()
                ids += yield Decode(
                    self.lease,
                    history,
                    parsed.sampling,
                    seeds=seeds[len(ids) :],
                    stop={*rules.stop_tokens, *rules.forced_after, *before_ratio},
                    forced=[*tags, *script[len(ids) + len(tags) :]],
                    on_token=on_token,
                )

        if not text_ended and len(ids) == parsed.max_new_tokens:
            what = "reasoning" if rules.opening_tag else "answer"
            cause = "the model's context is full" if parsed.fills_context else "max_new_tokens sets that limit"
            parsed.warnings.append(f"The {what} was cut off after {parsed.max_new_tokens} tokens; {cause}.")
        bucket = template.bucket_by_token.get(ids[-1]) if chooses_size else parsed.bucket
        return AROutput(detokenizer.finish(), ids, bucket, detokenizer.stopped)

    def choose_size(self, reasoning: str, is_output: bool) -> Steps[int]:
        """Decode only the ratio token, after a reasoning that is empty, supplied by the request, or cut off."""
        prompt = self.parsed.prompt + self.template.reasoning(reasoning) + self.template.ratio_prompt
        yield Prefill(self.lease, self.conditioning.prefix(prompt, len(prompt) - 1))
        (token,) = yield replace(self._decode_ratio(prompt.ids), is_output=is_output)
        return token

    def _decode_ratio(self, history: Sequence[int]) -> Decode:
        """Return the work that picks a ratio token: always greedily, among those whose image fits in the context."""
        buckets = self.template.bucket_by_token
        room = self.max_length - len(history) + len(self.template.ratio_prompt)
        fitting = [token for token, bucket in buckets.items() if self.template.image_length(bucket) <= room]
        return Decode(self.lease, history, SamplingParams(), [0], stop=(), allowed=fitting or list(buckets))
