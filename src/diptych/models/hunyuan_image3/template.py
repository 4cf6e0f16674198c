"""The publisher's prompt layout. Each piece is encoded by itself, so no two ever merge.

    head     <|startoftext|> [system "\\n\\n"] "User: " input... prompt "\\n\\n" "Assistant: "
    input    <boi> <img_size_B> <img_ratio_i> <timestep> <img>... <joint_img_sep> <img>... <eoi>
    writing  head <think>          or  head <recaption>          or  head
    sizing   head reasoning <answer> <boi> <img_size_B>
    painting sizing <img_ratio_i> <timestep> [<guidance> <timestep_r>] <img>... <eoi> </answer> "\\n\\n"

The base model's template has no roles, no "\\n\\n" and no answer tags.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from diptych.models.common.tokenizer import Tokenizer
from diptych.models.hunyuan_image3.config import Config, Defaults
from diptych.models.hunyuan_image3.preprocess import InputImage
from diptych.models.hunyuan_image3.sequence import Tokens
from diptych.models.hunyuan_image3.sizes import Bucket, make_buckets, nearest_bucket

_ROLES = {"system": "", "user": "User: ", "assistant": "Assistant: "}


class MessagePart(NamedTuple):
    role: str
    content: str | InputImage


def complete_pair(text: str) -> str | None:
    """The first of think and recaption whose opening and closing tags are both in `text`."""
    return next((tag for tag in ("think", "recaption") if f"<{tag}>" in text and f"</{tag}>" in text), None)


def recaption_alone(reasoning: str) -> str | None:
    """What `drop_think` keeps; None unless there are both a thought and a recaption."""
    if "<think>" in reasoning and "<recaption>" in reasoning:
        return f"<recaption>{_body(reasoning, 'recaption')}</recaption>"
    return None


def _body(text: str, tag: str) -> str:
    return text.split(f"<{tag}>")[1].split(f"</{tag}>")[0]


class Template:
    def __init__(self, config: Config, tokenizer: Tokenizer, defaults: Defaults) -> None:
        self.tokenizer, self._instruct = tokenizer, defaults.instruct
        self._vision_rows = config.vit_processor.max_num_patches
        self._size = f"<img_size_{config.image_base_size}>"
        self.buckets = make_buckets(config.image_base_size, extended="<img_ratio_36>" in tokenizer)
        if defaults.scope is not None:
            self.buckets = [bucket for bucket in self.buckets if bucket.ratio in defaults.scope.ratios]
        self.square = nearest_bucket(self.buckets, 1, 1)
        self.by_ratio_token = {tokenizer[f"<img_ratio_{bucket.ratio}>"]: bucket for bucket in self.buckets}
        self.blank = tokenizer["<cfg>"]
        self.sizing = self._if_instruct("<answer>") + self.tags("<boi>", self._size)
        self.step = self.tags(
            "<timestep>", *["<guidance>"] * config.cfg_distilled, *["<timestep_r>"] * config.use_meanflow
        )
        # No image token sees these, so they are never run. They do count against the length limit.
        self.ending = self.tags("<eoi>") + self._if_instruct("</answer>") + self._if_instruct("\n\n")

    def tags(self, *names: str) -> Tokens:
        return Tokens(tuple(self.tokenizer[name] for name in names))

    def head(self, parts: Sequence[MessagePart]) -> Tokens:
        tokens = self.tags("<|startoftext|>")
        for role, turn in itertools.groupby(parts, key=lambda part: part.role):
            tokens += self._if_instruct(_ROLES[role])
            for _, content in turn:
                if isinstance(content, InputImage):
                    tokens += self._input(content)
                elif role == "system":
                    tokens += Tokens(tuple(self.tokenizer.encode(content)))
                elif role == "user":
                    tokens += Tokens.conditioning(self.tokenizer.encode_literally(content))
                else:
                    tokens += self.reasoning(content)
            tokens += self._if_instruct("\n\n")
        return tokens + self._if_instruct(_ROLES["assistant"])

    def reasoning(self, text: str) -> Tokens:
        """What the assistant wrote. Without a complete pair of tags it counts as an answer."""
        if text and self._instruct and complete_pair(text) is None:
            text = f"<answer>{text}</answer>"
        return self._pairs(text)

    def before_picture(self, bucket: Bucket) -> Tokens:
        return self.sizing + self.tags(f"<img_ratio_{bucket.ratio}>")

    def picture(self, bucket: Bucket) -> Tokens:
        """What each denoising step runs."""
        return self.step + dataclasses.replace(self._grid(bucket.grid, bucket.tokens), spans=((0, bucket.tokens),))

    def picture_length(self, bucket: Bucket) -> int:
        """Of all that follows the reasoning."""
        return len(self.sizing) + 1 + len(self.step) + bucket.tokens + len(self.ending)

    def _pairs(self, text: str) -> Tokens:
        """Tags stay in both branches. As in the publisher's code, a repeated tag cuts the text short."""
        if (tag := complete_pair(text)) is None:
            return Tokens.conditioning(self.tokenizer.encode(text))
        before, after = text.split(f"<{tag}>")[0], text.split(f"</{tag}>")[1]
        body = Tokens.conditioning(self.tokenizer.encode(_body(text, tag)))
        return self._pairs(before) + self.tags(f"<{tag}>") + body + self.tags(f"</{tag}>") + self._pairs(after)

    def _input(self, image: InputImage) -> Tokens:
        bucket = image.bucket
        views = self._grid(bucket.grid, bucket.tokens) + self.tags("<joint_img_sep>")
        views += self._grid(image.vision_grid, self._vision_rows)
        opening = self.tags("<boi>", self._size, f"<img_ratio_{bucket.ratio}>", "<timestep>")
        return opening + dataclasses.replace(views, spans=((0, len(views)),)) + self.tags("<eoi>")

    def _grid(self, grid: tuple[int, int], length: int) -> Tokens:
        return Tokens((self.tokenizer["<img>"],) * length, grids=((0, *grid),))

    def _if_instruct(self, text: str) -> Tokens:
        return Tokens(tuple(self.tokenizer.encode(text)) if self._instruct else ())
