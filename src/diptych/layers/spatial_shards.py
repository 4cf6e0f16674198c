"""A picture cut into strips of rows, for a convolutional network to work on exactly as on the whole.

Ranks hold a strip each. With tiling a rank has several and works on them in turn, and most of a large
tensor waits in pinned host memory. On one device without tiling there is one strip, and nothing is copied.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from diptych.layers.build_config import BuildConfig
from diptych.parallel.group import Group, part

Step = Callable[[Tensor], Tensor]

TILE_PIXELS = 2**17  # of the full-size picture, in one strip
RESIDENT_BYTES = 2**29  # of one tiled tensor, on the device
_TILED_PEAK = 7 * RESIDENT_BYTES


def strip_bytes(whole: int, build_config: BuildConfig) -> int:
    """A rank's activations in a VAE that needs `whole` on one device."""
    share = whole // build_config.layout.patches.size
    return min(share, _TILED_PEAK) if build_config.vae_tiling else share


def _rows(x: Tensor, start: int | None, stop: int | None) -> Tensor:
    return x[..., start:stop, :]


def _join(parts: Iterable[Tensor | None]) -> Tensor:
    """With channels last in memory."""
    return torch.cat([x.movedim(1, -1) for x in parts if x is not None], -3).movedim(-1, 1)


@dataclass(frozen=True)
class SpatialShards:
    """Each part is `[N, C, ..., rows, columns]`. Cuts fall between rows of latents, of which there are `cells`."""

    parts: Sequence[Tensor]
    device: torch.device
    group: Group = Group()
    cells: int = 1

    @classmethod
    def among(cls, x: Tensor, group: Group, cells: int, tiles: float = 1) -> "SpatialShards":
        """`x` is the whole at any resolution, on every rank. It is cut into at least `tiles`, if it has the rows."""
        group = group if cells >= group.size else Group()
        mine, unit = group.span(cells), x.shape[-2] // cells
        count = min(math.ceil(tiles / group.size), len(mine))
        runs = (part(mine, count, number) for number in range(count))
        return cls([_rows(x, run.start * unit, run.stop * unit) for run in runs], x.device, group, cells)

    @classmethod
    def cut(cls, x: Tensor, build_config: BuildConfig, cells: int, pixels: int) -> "SpatialShards":
        """For a VAE, whose full-size picture has so many `pixels`."""
        return cls.among(x, build_config.layout.patches, cells, pixels / TILE_PIXELS if build_config.vae_tiling else 1)

    @property
    def positions(self) -> int:
        """In one channel of the whole."""
        return sum(x.shape[2:].numel() for x in self.parts) // len(self.group.span(self.cells)) * self.cells

    def whole(self) -> Tensor:
        mine = self.parts[0] if len(self.parts) == 1 else _join(x.to(self.device) for x in self.parts)
        return self.group.all_gather(mine.movedim(1, -1), -3, self.cells).movedim(-1, 1)

    def like(self, whole: Tensor) -> "SpatialShards":
        """Cut another tensor of this resolution in the same places."""
        mine, unit = self.group.span(self.cells), whole.shape[-2] // self.cells
        parts = _rows(whole, mine.start * unit, mine.stop * unit).split([x.shape[-2] for x in self.parts], -2)
        return replace(self, parts=parts)

    def sum(self, measure: Step) -> Tensor:
        """Over the strips of all ranks."""
        first, *others = (measure(x.to(self.device)) for x in self.parts)
        return self.group.all_reduce(sum(others, first))

    def map(self, change: Callable[..., Tensor], *others: "SpatialShards") -> "SpatialShards":
        """For what needs no row of another strip."""
        each = zip(self.parts, *(other.parts for other in others), strict=True)
        return self._made_of(change(*(x.to(self.device) for x in parts)) for parts in each)

    def convolve(self, *steps: Step, reach: int = 1) -> "SpatialShards":
        """Apply `steps` in turn, which together look `reach` rows up and down, and stride by at most as many.

        A strip is worked on alone, and its first and last rows again with their neighbours: to join the
        neighbours to the strip itself would copy it.
        """

        def run(x: Tensor) -> Tensor:
            for step in steps:
                x = step(x)
            return x

        if len(self.parts) == self.group.size == 1:
            return replace(self, parts=[run(self.parts[0])])

        def one(x: Tensor, above: Tensor | None, below: Tensor | None) -> Tensor:
            short = x.shape[-2] <= 4 * reach
            edges = _join([above, *([x] if short else [_rows(x, None, 2 * reach), _rows(x, -2 * reach, None)]), below])
            exact = run(edges)
            unit = exact.shape[-2] * reach // edges.shape[-2]
            exact = _rows(exact, None if above is None else unit, None if below is None else -unit)
            if short:
                return _join([exact])
            y = run(x)
            _rows(y, None, unit).copy_(_rows(exact, None, unit))
            _rows(y, -unit, None).copy_(_rows(exact, -unit, None))
            return y

        firsts, lasts = ([_rows(x, *at).to(self.device) for x in self.parts] for at in ((None, reach), (-reach, None)))
        above, below = self.group.exchange_halos(firsts[0], lasts[-1])
        each = zip(self.parts, [above, *lasts[:-1]], [*firsts[1:], below], strict=True)
        return self._made_of(one(x.to(self.device), *halos) for x, *halos in each)

    def _made_of(self, results: Iterable[Tensor]) -> "SpatialShards":
        parts, held = [], 0
        for x in results:
            held += x.nbytes
            waits = x.is_cuda and len(self.parts) > 1 and held > RESIDENT_BYTES
            parts.append(torch.empty_like(x, device="cpu", pin_memory=True).copy_(x) if waits else x)
        return replace(self, parts=parts)
