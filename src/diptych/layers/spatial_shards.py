"""Patch parallelism and tiling for VAEs: an image is split into strips of rows, with halo exchange between them.

The result is exactly that of the whole image. Each rank holds one strip. With tiling it has several and works on them
in turn, while most of a large tensor waits in pinned host memory. On one device without tiling there is one strip, and
nothing is copied.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from diptych.layers.build_config import BuildConfig
from diptych.parallel.group import Group, split_range

Step = Callable[[Tensor], Tensor]

TILE_PIXELS = 2**17  # in one strip, at the image's full resolution
RESIDENT_BYTES = 2**29  # the most that one tiled tensor keeps on the device
_SHORT_STRIP = 32  # rows
_TILED_PEAK = 7 * RESIDENT_BYTES


def strip_bytes(whole: int, build_config: BuildConfig) -> int:
    """Return one rank's activation memory in a VAE that needs `whole` bytes on a single device."""
    share = whole // build_config.layout.vae_patches.size
    return min(share, _TILED_PEAK) if build_config.vae_tiling else share


def _rows(x: Tensor, start: int | None, stop: int | None) -> Tensor:
    return x[..., start:stop, :]


def _join(strips: Iterable[Tensor | None]) -> Tensor:
    """Concatenate strips from top to bottom, in channels-last memory."""
    return torch.cat([x.movedim(1, -1) for x in strips if x is not None], -3).movedim(-1, 1)


@dataclass(frozen=True)
class SpatialShards:
    """This rank's strips of a tensor `[N, C, ..., rows, columns]`.

    Strips end between rows of latents, at any resolution. `latent_rows` is the number of those rows in the whole image.
    """

    strips: Sequence[Tensor]
    device: torch.device
    group: Group = Group()
    latent_rows: int = 1

    @classmethod
    def split(cls, x: Tensor, group: Group, latent_rows: int, tiles: float = 1) -> "SpatialShards":
        """Split `x`, which every rank has whole, into at least `tiles` strips, as far as it has rows for them."""
        group = group if latent_rows >= group.size else Group()
        own, unit = group.span(latent_rows), x.shape[-2] // latent_rows
        count = min(math.ceil(tiles / group.size), len(own))
        runs = (split_range(own, count, number) for number in range(count))
        return cls([_rows(x, run.start * unit, run.stop * unit) for run in runs], x.device, group, latent_rows)

    @classmethod
    def for_vae(cls, x: Tensor, build_config: BuildConfig, latent_rows: int, pixels: int) -> "SpatialShards":
        """Split a VAE's input as the layout and the tiling option ask. The full-size image has so many `pixels`."""
        tiles = pixels / TILE_PIXELS if build_config.vae_tiling else 1
        return cls.split(x, build_config.layout.vae_patches, latent_rows, tiles)

    @property
    def positions(self) -> int:
        """The number of values in one channel of the whole tensor."""
        own = sum(x.shape[2:].numel() for x in self.strips)
        return own // len(self.group.span(self.latent_rows)) * self.latent_rows

    def all_gather(self) -> Tensor:
        """Gather the whole tensor on every rank."""
        own = self.strips[0] if len(self.strips) == 1 else _join(x.to(self.device) for x in self.strips)
        return self.group.all_gather(own.movedim(1, -1), -3, self.latent_rows).movedim(-1, 1)

    def split_like(self, whole: Tensor) -> "SpatialShards":
        """Split another tensor of this resolution at the same rows."""
        own, unit = self.group.span(self.latent_rows), whole.shape[-2] // self.latent_rows
        strips = _rows(whole, own.start * unit, own.stop * unit).split([x.shape[-2] for x in self.strips], -2)
        return replace(self, strips=strips)

    def all_reduce(self, measure: Step) -> Tensor:
        """Return the sum of `measure` over the strips of all ranks."""
        first, *others = (measure(x.to(self.device)) for x in self.strips)
        return self.group.all_reduce(sum(others, first))

    def map(self, change: Callable[..., Tensor], *others: "SpatialShards") -> "SpatialShards":
        """Apply a function that needs no row of another strip, such as an activation or a residual sum."""
        each = zip(self.strips, *(other.strips for other in others), strict=True)
        return self._with_strips(change(*(x.to(self.device) for x in strips)) for strips in each)

    def convolve(self, *steps: Step, reach: int = 1) -> "SpatialShards":
        """Apply `steps` in turn, which together look `reach` rows up and down, and stride by at most as many.

        Each strip is computed alone. Its first and last rows are then computed again with the neighbors' halo rows,
        since joining the halos to the strip itself would copy it. Only for a short strip is that cheaper.
        """

        def run(x: Tensor) -> Tensor:
            for step in steps:
                x = step(x)
            return x

        if len(self.strips) == self.group.size == 1:
            return replace(self, strips=[run(self.strips[0])])

        def one(x: Tensor, above: Tensor | None, below: Tensor | None) -> Tensor:
            short = x.shape[-2] <= max(4 * reach, _SHORT_STRIP)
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

        firsts, lasts = ([_rows(x, *at).to(self.device) for x in self.strips] for at in ((None, reach), (-reach, None)))
        above, below = self.group.exchange_halos(firsts[0], lasts[-1])
        each = zip(self.strips, [above, *lasts[:-1]], [*firsts[1:], below], strict=True)
        return self._with_strips(one(x.to(self.device), *halos) for x, *halos in each)

    def _with_strips(self, results: Iterable[Tensor]) -> "SpatialShards":
        """Return shards with new strips. Those beyond `RESIDENT_BYTES` move to pinned host memory."""
        strips, held = [], 0
        for x in results:
            held += x.nbytes
            offloads = x.is_cuda and len(self.strips) > 1 and held > RESIDENT_BYTES
            strips.append(torch.empty_like(x, device="cpu", pin_memory=True).copy_(x) if offloads else x)
        return replace(self, strips=strips)
