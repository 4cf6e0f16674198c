"""Krea 2's AR phase, in which the text encoder decodes a detailed prompt from the user's."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from diptych.kernels.sampling import SamplingParams, token_seeds
from diptych.layers.lora import LoRA
from diptych.models.common.tokenizer import IncrementalDetokenizer
from diptych.models.krea2.template import Template
from diptych.result import TextDelta
from diptych.runtime.job import Job
from diptych.runtime.model import ARModel
from diptych.runtime.work import Decode, Prefill, Prefix, Steps

# The publisher gives no settings for rewriting. These are those of ComfyUI's templates.
DEFAULT_SAMPLING = SamplingParams(temperature=0.7, top_k=64, top_p=0.95, repetition_penalty=1.05, min_p=0.05)
DEFAULT_MAX_NEW_TOKENS = 512


class Rewritten(NamedTuple):
    """What the AR phase produced."""

    text: str
    token_ids: list[int]
    warnings: list[str]


@dataclass(frozen=True)
class Rewriting:
    """What a request asks of the AR phase."""

    prompt: str  # the user's
    ids: list[int]  # the chat so far, which ends with the assistant's header
    public_length: int  # of its system turn if that is our own, so that all requests may share its KV
    sampling: SamplingParams
    max_new_tokens: int

    @property
    def pages(self) -> int:
        return len(self.ids) + self.max_new_tokens

    def settings(self) -> dict[str, Any]:
        return {"rewrite_prompt": True, "max_new_tokens": self.max_new_tokens, **self.sampling._asdict()}

    def run(self, job: Job, ar_model: ARModel, template: Template, seed: int) -> Steps[Rewritten]:
        """Prefill and decode, and stream the text. Its KV is of no use to the DiT, which needs another template."""
        lease, stop = job.lease(), template.stop_tokens
        detokenizer = IncrementalDetokenizer(template.tokenizer, lambda text: job.emit(TextDelta(text)))
        prefilled = np.array(self.ids[:-1])  # the last token is the input of the first decode step
        positions = np.arange(len(prefilled))[:, None].repeat(ar_model.position_axes, 1)

        def embed(lora: LoRA) -> Tensor:
            return ar_model.embed(torch.from_numpy(prefilled).to(lease.pool.storage.device))

        def on_token(token: int) -> bool:
            if token not in stop and token != template.start_token:
                detokenizer.add(token)
            return False

        yield Prefill(lease, Prefix(prefilled, positions, (), embed, self.public_length))
        seeds = token_seeds(seed, self.max_new_tokens)
        token_ids = yield Decode(lease, self.ids, self.sampling, seeds, stop, on_token=on_token)
        job.release()

        text, warnings = detokenizer.finish(), []
        if not text.strip():
            warnings.append("The rewritten prompt is empty, so the image follows the prompt as it was given.")
        elif token_ids[-1] not in stop:
            warnings.append(
                f"The rewritten prompt was cut off after {len(token_ids)} tokens; max_new_tokens sets that limit."
            )
        return Rewritten(text, token_ids, warnings)
