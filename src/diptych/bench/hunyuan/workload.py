"""Makes HunyuanImage-3.0 requests of exact lengths, for timing."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from diptych.bench.suite import filler
from diptych.engine.api import Engine, core_of
from diptych.engine.core import EngineCore
from diptych.kernels.moe import route
from diptych.kernels.norm import normalize
from diptych.layers.moe import MoE
from diptych.layers.norm import RMSNorm
from diptych.models.hunyuan_image3.model import HunyuanImage3
from diptych.quant import select_config
from diptych.request import Request, ScriptedRequest
from diptych.runtime.cuda_graph import without_cuda_graphs


@dataclass(frozen=True)
class Lengths:
    """The lengths of the benchmark's requests, in tokens."""

    prompt: int = 1250  # of a whole request, with its template
    reasoning: int = 400
    context: int = 1600  # before a timed step or token


class Workload:
    """Makes requests for one engine. Random weights never close a tag, so each request follows a script."""

    def __init__(self, engine: Engine | EngineCore, lengths: Lengths) -> None:
        loaded = core_of(engine).executor
        assert isinstance(loaded.model, HunyuanImage3)
        self.engine, self.lengths, self.model = engine, lengths, loaded.model
        self.quant = select_config(loaded.settings["quantization"]).for_moe_model()
        self.side = loaded.model.config.image_base_size
        self._random = random.Random(0)

    def whole_request(self, **fields: Any) -> Request:
        """Return a request that thinks, recaptions, chooses the square size and denoises."""
        template = self.model.template
        ending = template.tokenizer.decode(template.image_header(template.square).ids)
        words = self.lengths.reasoning - len(template.ratio_prompt) - 4
        script = f"{self._text(words - words // 3)}</think><recaption>{self._text(words // 3)}</recaption>{ending}"
        return self._request(self.lengths.prompt - 1, script=script, bot_task="think_recaption", **fields)

    def edit_request(self) -> Request:
        """Return a whole request with one input image."""
        noise = np.random.default_rng(0).integers(0, 256, (self.side, self.side, 3), dtype=np.uint8)
        return self.whole_request().model_copy(update={"images": [Image.fromarray(noise)]})

    def text_request(self) -> Request:
        """Return a request for text whose context, averaged over its decode steps, is `lengths.context`."""
        count = self.lengths.reasoning // 2
        return self._request(
            self.lengths.context - count // 2, script=self._text(count), output="text", max_new_tokens=count
        )

    def image_request(self, steps: int | None = None, n: int = 1) -> Request:
        """Return a request without reasoning whose prefix before the image is `lengths.context`."""
        length = self.lengths.context - len(self.model.template.ratio_prompt) - 1
        size = {"height": self.side, "width": self.side}
        return self._request(length, script="", bot_task="image", num_inference_steps=steps, n=n, **size)

    def token_ms(self, batch: int) -> float:
        """Return the milliseconds of one decode step for `batch` requests with different texts."""
        results = self.engine.generate([self.text_request() for _ in range(batch)])
        return max(1e3 * result.timings["decode_seconds"] / len(result.token_ids) for result in results)

    @contextmanager
    def expert_loads(self) -> Iterator[list[Tensor]]:
        """Collect how many tokens each routed expert gets, layer by layer, in the denoising passes of the block."""
        loads: list[Tensor] = []

        def count(experts: MoE, arguments: tuple[Tensor, RMSNorm]) -> None:
            x, norm = arguments
            if len(x) % len(self.model.template.image_tokens(self.model.template.square)) == 0:
                choices, _ = route(normalize(x, norm.fused), experts.weights)
                loads.append(torch.bincount(choices[:, : experts.top_k].flatten(), minlength=experts.routed))

        hooks = [m.register_forward_pre_hook(count) for m in self.model.networks.modules() if isinstance(m, MoE)]
        try:
            with without_cuda_graphs(self.model.networks):
                yield loads
        finally:
            for hook in hooks:
                hook.remove()

    def _request(self, head: int, **fields: Any) -> Request:
        """Return a request with `head` tokens before the assistant's turn, most of them in the system prompt."""
        fields |= {"prompt": self._text(8), "seed": self._random.getrandbits(32)}
        shortest = len(self.model.request_parser.parse(ScriptedRequest(system_prompt="a", **fields)).prompt)
        return ScriptedRequest(system_prompt=self._text(head - shortest + 1), **fields)

    def _text(self, tokens: int) -> str:
        return filler(self.model.template.tokenizer, tokens, self._random)
