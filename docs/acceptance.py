"""Measures the tokens a pass that speculative decoding gives with trained weights, for coupled and uncoupled guesses.

Both models run through Diptych's own decode runner. Uncoupled guesses get new noise in every pass, in place of that
of their position. It takes a few minutes on a CPU, and downloads 270 MB.
"""

from collections.abc import Iterator
from unittest import mock

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from diptych import Engine, Request
from diptych.kernels import Kernels
from diptych.kernels.sampling import SamplingParams, sample, token_seeds
from diptych.kv.pool import PagePool, PageShape
from diptych.kv.prefix_cache import PrefixCache
from diptych.layers.batch import PagedBatch
from diptych.layers.lora import LoRA
from diptych.parallel.group import Group
from diptych.parallel.world import World
from diptych.runtime.decode_runner import DecodeRunner
from diptych.runtime.job import Job
from diptych.runtime.work import Decode

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOWS = (3, 15)
SAMPLING = SamplingParams(temperature=0.9, top_p=0.75)  # GLM-Image's
SCENES = ("a fox in the snow", "a harbor at night", "an old library", "a bowl of fruit")
SHAPES = ("a red circle", "a blue square left of a green triangle", "two small circles", "a sun above the sea")
TOKENS, MAX_LENGTH = 64, 256


class SmolLM:
    """transformers' model as an `ARModel` for one sequence. It keeps its KV by itself, and not in the pool."""

    kernels, position_axes = Kernels(), 1

    def __init__(self) -> None:
        self.model, self.cache = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), DynamicCache()
        self.vocab_size = self.model.config.vocab_size

    def prefill(self, ids: list[int]) -> None:
        self.cache = self.model.model(torch.tensor([ids]), use_cache=True).past_key_values

    def embed(self, ids: Tensor) -> Tensor:
        return ids

    def __call__(self, ids: Tensor, batch: PagedBatch, lora: LoRA) -> Tensor:
        if rejected := self.cache.get_seq_length() - (int(batch.tables.lengths[0]) - 1):
            self.cache.crop(-rejected)
        return self.model(ids[None], past_key_values=self.cache).logits[0]

    def logits(self, hidden: Tensor, lora: LoRA) -> Tensor:
        return hidden


@torch.no_grad()
def descriptions(window: int) -> Iterator[tuple[int, float]]:
    """Yield the tokens and the passes of SmolLM2's description of each scene."""
    model, tokenizer = SmolLM(), AutoTokenizer.from_pretrained(MODEL)
    for seed, scene in enumerate(SCENES):
        chat = [{"role": "user", "content": f"Describe a picture of {scene} in detail."}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        pool = PagePool(PageShape(0, 0, 0, torch.float32), MAX_LENGTH, torch.device("cpu"))
        runner = DecodeRunner(model, pool, PrefixCache(pool, 0), 1, MAX_LENGTH, False, Group(), window)
        job = Job(pool, print, kv_reuse=False, world=World(), batch_tokens=0)
        lease = job.lease()
        model.prefill(ids[:-1])
        lease.grow(len(ids) - 1)
        lease.commit(ids[:-1])
        work = Decode(lease, ids, SAMPLING, token_seeds(seed, TOKENS), stop={tokenizer.eos_token_id})
        while not (finished := runner.step({work: job})):
            pass
        yield len(finished[work]), job.timings["decode_passes"]


def reasonings(window: int) -> Iterator[tuple[int, float]]:
    """Yield the tokens and the passes of the built-in model's reasoning about each prompt, with its own sampling."""
    requests = [Request(prompt=prompt, seed=seed, num_inference_steps=1) for prompt in SHAPES for seed in range(3)]
    with Engine(device="cpu", num_speculative_tokens=window) as engine:
        for result in map(engine.generate, requests):
            yield len(result.token_ids), result.timings["decode_passes"]


def sample_with_new_noise(logits: Tensor, params: Tensor, seeds: Tensor, seen: Tensor, banned: Tensor) -> Tensor:
    return sample(logits, params, torch.randint_like(seeds, 2**62), seen, banned)


if __name__ == "__main__":
    torch.manual_seed(0)
    for name, run in (("the built-in model", reasonings), ("SmolLM2-135M", descriptions)):
        for window in WINDOWS:
            for guesses, sampler in (("coupled", sample), ("uncoupled", sample_with_new_noise)):
                with mock.patch.object(Kernels, "sample", staticmethod(sampler)):
                    tokens, passes = map(sum, zip(*run(window), strict=True))
                print(f"{name}, window {window}, {guesses}: {tokens / passes:.2f} tokens a pass over {tokens} tokens")
