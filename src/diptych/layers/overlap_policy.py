"""`OverlapPolicy`: which ways of hiding a pass's collectives are worth their cost.

Every cut makes kernels smaller, and a running collective takes multiprocessors from them. Over PCIe that is a small
price, but over NVLink it often exceeds what is hidden. The limits come from simulated links on an H200.
"""

from dataclasses import dataclass

import torch

from diptych.parallel import Layout

_MIN_TOKENS = 1024  # with fewer, matmuls are bound by reading their weights, which each micro-batch repeats
_MIN_TOKENS_OVER_NVLINK = 4096
_MIN_QUERIES = 16384  # tokens times heads: about one tile of attention for each multiprocessor
_MIN_QUERIES_OVER_NVLINK = 24576


@dataclass(frozen=True)
class OverlapPolicy:
    """Decides from numbers on which all ranks agree. Tokens are counted on one sequence-parallel rank.

    The default hides nothing. Only a GPU has limits on the sizes.
    """

    tensor_parallel_size: int = 1
    ulysses_degree: int = 1
    on_gpu: bool = True
    has_nvlink: bool = False
    has_experts: bool = False

    @classmethod
    def of(cls, layout: Layout, device: torch.device, has_experts: bool = False) -> "OverlapPolicy":
        if not layout.overlaps:
            return cls()
        has_nvlink = all(group.communicator.has_nvlink for group in (layout.tensor, layout.ulysses) if group.size > 1)
        return cls(layout.tensor.size, layout.ulysses.size, device.type == "cuda", has_nvlink, has_experts)

    def scatters(self, tokens: int) -> bool:
        """Return whether a reduce-scatter and an all-gather replace each all-reduce."""
        return self.tensor_parallel_size > 1 and self._reaches(tokens, _MIN_TOKENS)

    def cuts_rows(self, tokens: int) -> bool:
        """Return whether a pass is cut by rows into two micro-batches, the smaller of which has so many tokens."""
        if not self.has_nvlink:
            return self.tensor_parallel_size * self.ulysses_degree > 1 and self._reaches(tokens, _MIN_TOKENS)
        least_ranks = 4 if self.has_experts else 2  # each micro-batch pads every expert's tokens to whole tiles
        return self.tensor_parallel_size >= least_ranks and self._reaches(tokens, _MIN_TOKENS_OVER_NVLINK)

    def cuts_tokens(self, tokens: int) -> bool:
        """Return whether a pass that is not cut by rows is cut into two halves of its tokens."""
        return not self.has_nvlink and self.scatters(tokens // 2)

    def cuts_heads(self, queries: int, has_cached_kv: bool) -> bool:
        """Return whether Ulysses exchanges its heads in two chunks, the smaller of which has so many queries."""
        if self.ulysses_degree == 1:
            return False
        if self.has_nvlink:  # each chunk would gather the cached KV by itself
            return not has_cached_kv and self._reaches(queries, _MIN_QUERIES_OVER_NVLINK)
        return self._reaches(queries, _MIN_QUERIES)

    def _reaches(self, size: int, limit: int) -> bool:
        return size >= (limit if self.on_gpu else 1)
