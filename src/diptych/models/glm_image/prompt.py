"""The AR model's sequence, and the quoted text that the glyph encoder reads.

    source   <start> code... <end>
    prompt   source... text <sop> "rows columns" <eop> [<sop> "rows columns" of the preview <eop>] <start>
    written  [preview code...] code...

Only a picture without sources has a preview, which never reaches the DiT.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from diptych.kv.pool import Integers
from diptych.models.common.diffusion import grid_positions
from diptych.models.common.tokenizer import Tokenizer
from diptych.models.glm_image.config import VisionLanguageConfig

Grid = tuple[int, int]

SPECIAL_TOKENS = ["<sop>", "<eop>"]
LONGEST_SPAN = 2048  # in bytes, with the end token

_QUOTATIONS = ("'([^']*)'", "“([^“”]*)”", '"([^"]*)"', "「([^「」]*)」")
_PAD, _END, _FIRST_BYTE = 0, 1, 3  # ByT5's ids


def glyph_ids(prompt: str, warnings: list[str]) -> list[list[int]]:
    """Spans are grouped by their kind of quotation mark. If they are even in number, each opens with a pad."""
    spans = [span.encode() for pattern in _QUOTATIONS for span in re.findall(pattern, prompt)] or [b""]
    if (longest := max(map(len, spans))) >= LONGEST_SPAN:
        warnings.append(f"A quoted text is cut: it has {longest} bytes, and GLM-Image reads {LONGEST_SPAN - 1}.")
    opening = [_PAD] * (len(spans) % 2 == 0)
    return [[*opening, *(_FIRST_BYTE + byte for byte in span[: LONGEST_SPAN - 1]), _END] for span in spans]


def preview_grid(rows: int, columns: int) -> Grid:
    ratio = rows / columns
    return int(math.sqrt(ratio) * 16), int(math.sqrt(1 / ratio) * 16)


@dataclass(frozen=True)
class PromptLayout:
    """The prompt with zeros for the sources' codes, and the position of each token, written ones too."""

    ids: Integers
    codes: Integers  # where in `ids` the sources' codes go
    positions: Integers  # [tokens, 3]

    @property
    def to_write(self) -> int:
        return len(self.positions) - len(self.ids)

    def token_keys(self, ids: Integers) -> Integers:
        """Equal codes in grids of two shapes have different keys, so a label also says which cell it is."""
        time, row, column = self.positions[: len(ids)].T
        return ids | (row - time) << 32 | (column - time) << 48


def lay_out(
    config: VisionLanguageConfig, tokenizer: Tokenizer, text: str, sources: Sequence[Grid], grid: Grid
) -> PromptLayout:
    """Text has one position on all axes. A grid at p has (p, p + row, p + column), and takes its longer side."""
    ids: list[int] = []
    codes: list[int] = []
    positions: list[Integers] = []
    at = 0

    def add_text(*tokens: int) -> None:
        nonlocal at
        ids.extend(tokens)
        positions.append((at + np.arange(len(tokens)))[:, None].repeat(3, 1))
        at += len(tokens)

    def add_grid(rows: int, columns: int) -> None:
        nonlocal at
        positions.append(at + np.insert(grid_positions(rows, columns), 0, 0, axis=1))
        at += max(rows, columns)

    for rows, columns in sources:
        add_text(config.image_start_token_id)
        add_grid(rows, columns)
        codes.extend(range(len(ids), len(ids) + rows * columns))
        ids.extend([0] * (rows * columns))
        add_text(config.image_end_token_id)
    add_text(*tokenizer.encode_literally(text))
    grids, (opening, closing) = (
        [grid] if sources else [grid, preview_grid(*grid)],
        map(tokenizer.__getitem__, SPECIAL_TOKENS),
    )
    for rows, columns in grids:
        add_text(opening, *tokenizer.encode_literally(f"{rows} {columns}"), closing)
    add_text(config.image_start_token_id)
    for rows, columns in reversed(grids):
        add_grid(rows, columns)
    return PromptLayout(np.array(ids, np.int64), np.array(codes, np.int64), np.concatenate(positions))
