"""Makes HunyuanImage-3.0 requests of exact lengths, for timing."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from diptych.bench.timing import filler, token_ms
from diptych.engine.core import EngineCore
from diptych.kernels.moe import route
from diptych.kernels.norm import normalize
from diptych.layers.moe import MoE
from diptych.models.hunyuan_image3.model import HunyuanImage3
from diptych.request import Request, ScriptedRequest
from diptych.runtime.cuda_graph import without_cuda_graphs
from diptych.runtime.model import Model


class Workload:
    """Makes requests of the suite's `lengths`. Random weights never close a tag, so each request follows a script."""

    def __init__(self, model: Model, lengths: Mapping[str, int]) -> None:
        assert isinstance(model, HunyuanImage3)
        self.model, self.lengths = model, lengths
        self.side = model.config.image_base_size
        self._random = random.Random(0)

    def whole_request(self, **fields: Any) -> Request:
        """Return a request that thinks, recaptions, chooses the square size and denoises."""
        template = self.model.template
        ending = template.tokenizer.decode(template.image_header(template.square).ids)
        words = self.lengths["reasoning"] - len(template.ratio_prompt) - 4
        script = f"{self._text(words - words // 3)}</think><recaption>{self._text(words // 3)}</recaption>{ending}"
        return self._request(self.lengths["prompt"] - 1, script=script, bot_task="think_recaption", **fields)

    def text_request(self) -> Request:
        """Return a request for text whose context, averaged over its decode steps, is the context length."""
        count = self.lengths["reasoning"] // 2
        return self._request(
            self.lengths["context"] - count // 2, script=self._text(count), output="text", max_new_tokens=count
        )

    def image_request(self, steps: int | None = None, n: int = 1) -> Request:
        """Return a request without reasoning whose prefix before the image is the context length."""
        length = self.lengths["context"] - len(self.model.template.ratio_prompt) - 1
        size = {"height": self.side, "width": self.side}
        return self._request(length, script="", bot_task="image", num_inference_steps=steps, n=n, **size)

    def token_ms(self, engine: EngineCore, batch: int) -> float:
        """Return the milliseconds of one decode step for `batch` requests with different texts."""
        return max(map(token_ms, engine.generate([self.text_request() for _ in range(batch)])))

    @contextmanager
    def expert_loads(self) -> Iterator[list[Tensor]]:
        """Collect how many tokens each routed expert gets, layer by layer, in the denoising passes of the block."""
        loads: list[Tensor] = []

        def count(experts: MoE, arguments: tuple[Any, ...]) -> None:
            x, norm, *_ = arguments
            if len(x) % len(self.model.template.image_tokens(self.model.template.square)) == 0:
                choices, _ = route(normalize(x, norm), experts.weights)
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
