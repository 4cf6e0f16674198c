"""The GEMM: the compute-bound matmul for many tokens, either dense or grouped by expert.

It is one persistent kernel for every weight format. On Hopper, tiles move by TMA if the rows are aligned. Anywhere else
they move by masked loads. Hopper's tile shapes are fixed, and on other GPUs a few are timed at first use.
"""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from diptych.kernels import autotune, int8_wgmma_triton, launch_triton, w4a8_triton
from diptych.kernels.fp8_triton import align, dequantize, loadable_values, scale_for
from diptych.kernels.int8_wgmma_triton import integer_sums
from diptych.kernels.matrix import FP8, Matrix
from diptych.kernels.tokenwise_triton import silu, swiglu
from diptych.kernels.w4a8 import unpacking_runs

TILE_ROWS = 128
_BAND = 16  # row tiles that are visited together
_LEAST_TUNED = 2**32  # multiplications; a smaller matmul is too short to time
_FEW_ROWS = 2048  # matmuls below and above this are tuned apart


class SortedTokens(NamedTuple):
    """The rows of a grouped GEMM: tokens sorted by expert, with each expert's run padded to whole tiles."""

    sources: Tensor  # [most tiles * TILE_ROWS] the token of each row; -1 for padding
    experts: Tensor  # [most tiles] the expert of each tile
    used: Tensor  # [1] tiles in use
    offsets: Tensor  # [experts + 1] each expert's first tile, and then the tiles in use


class Tile(NamedTuple):
    """How the GEMM divides its work, besides `TILE_ROWS`."""

    columns: int
    depth_bytes: int  # of each row, in one iteration of the main loop
    warps: int
    stages: int  # of the main loop's pipeline
    per_processor: int = 1  # programs that share a streaming multiprocessor
    tma_ranks: int = 0  # how much of a LoRA's rank one TMA load covers; 0 reads it with masked loads
    parts: int = 2  # in which a tile is stored, to save shared memory: 2, or without SwiGLU also 4
    int8_as_fp8: bool = False  # see `int8_wgmma_triton`


_PORTABLE_TILES = (  # the first fits on every GPU
    Tile(128, 128, 8, 3),
    Tile(128, 64, 4, 3, per_processor=2),
    Tile(256, 64, 8, 3),
    Tile(256, 128, 8, 3),
)
_TILES_BY_NAME = {repr(tile): tile for tile in _PORTABLE_TILES}


def _hopper_tile(weight: Matrix, has_residual: bool, rank: int) -> Tile:
    """Return the tile, with as many stages as shared memory holds beside what the epilogue loads."""
    in_int8 = weight.activation_format == "int8"
    if rank % 8 or (in_int8 and not int8_wgmma_triton.enable()):  # TMA needs a LoRA's rows to be aligned too
        # Triton waits for each INT8 product and each plain load of the epilogue, so two programs take turns.
        # Beside a residual, both fit into shared memory only if they store smaller parts.
        return Tile(128, 128, 4, 3, per_processor=2, parts=4 if has_residual else 2)
    if rank:
        return Tile(256, 128, 8, 3, tma_ranks=32 if rank <= 32 or has_residual else 64, int8_as_fp8=in_int8)
    return Tile(256, 128, 8, 3 if has_residual else 4, int8_as_fp8=in_int8)


@triton.jit
def _store(
    out: tl.tensor, value: tl.tensor, row: tl.tensor, column: tl.tensor, M: int, N: tl.constexpr, TMA: tl.constexpr
) -> None:
    if TMA:
        out.store([row, column], value.to(out.dtype))
    else:
        rows, columns = row + tl.arange(0, value.shape[0]), column + tl.arange(0, value.shape[1])
        inside = (rows < M)[:, None] & (columns < N)[None, :]
        tl.store(out + rows[:, None].to(tl.int64) * N + columns[None, :], value.to(out.dtype.element_ty), inside)


@triton.jit
def _load(
    x: tl.tensor, rows: tl.tensor, live: tl.tensor, start: tl.tensor, K: tl.constexpr, BK: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    columns = start + tl.arange(0, BK)
    inside = live[:, None] & (columns < K)[None, :]
    return tl.load(x + rows[:, None].to(tl.int64) * STEP + columns[None, :], inside, 0.0)


@triton.jit
def _split_columns(x: tl.tensor) -> tl.tuple:
    return x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit(do_not_specialize=["M", "first_expert", "end_expert"])
def _gemm(
    a: tl.tensor, a_scale: tl.tensor, b: tl.tensor, b_scale: tl.tensor, out: tl.tensor, out_scale: tl.tensor,
    residual: tl.tensor, bias: tl.tensor, lora_x: tl.tensor, lora_up: tl.tensor, sources: tl.tensor,
    experts: tl.tensor, offsets: tl.tensor, M: int, first_expert: int, end_expert: int, N: tl.constexpr,
    K: tl.constexpr, RANK: tl.constexpr, TMA_RANKS: tl.constexpr, ROW_STRIDE: tl.constexpr,
    EXPERT_STRIDE: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, SWIGLU: tl.constexpr,
    TMA: tl.constexpr, PROGRAMS: tl.constexpr, BAND: tl.constexpr, FORMAT: tl.constexpr, PARTS: tl.constexpr,
    INT8_AS_FP8: tl.constexpr,
) -> None:  # fmt: skip
    ACROSS: tl.constexpr = (N + BN - 1) // BN
    HALF: tl.constexpr = BN // 2
    top = 0 if offsets is None else tl.load(offsets + first_expert)
    down = tl.cdiv(M, BM) if offsets is None else tl.load(offsets + end_expert) - top
    # Flattening loads the next tile during the epilogue. It does not pay beside masked loads of rows or of a LoRA.
    FLATTEN: tl.constexpr = sources is None and (RANK == 0 or TMA_RANKS > 0)
    for tile in tl.range(tl.program_id(0), down * ACROSS, PROGRAMS, flatten=FLATTEN):
        # Tiles are visited in bands of rows, so that those in flight share operands in L2.
        # A band ends with its expert's rows, or the next band would read the same weights again.
        expert, start, stop = first_expert, 0, down
        if experts is not None:
            expert = tl.load(experts + top + tile // ACROSS)
            start, stop = tl.load(offsets + expert) - top, tl.load(offsets + expert + 1) - top
        band = start + (tile // ACROSS - start) // BAND * BAND
        within, height = tile - band * ACROSS, tl.minimum(stop - band, BAND)
        m, n = top + band + within % height, within // height
        first = (expert - first_expert) * EXPERT_STRIDE + n * BN
        rows = m * BM + tl.arange(0, BM)
        tokens = tl.where(rows < M, rows, -1) if sources is None else tl.load(sources + rows)

        sums = tl.zeros((BM, BN), tl.int32 if FORMAT == "int8" and not INT8_AS_FP8 else tl.float32)
        for k in range(0, K, BK):
            left = a.load([m * BM, k]) if TMA and sources is None else _load(a, tokens, tokens >= 0, k, K, BK, K)
            if TMA:
                right = b.load([first, k])
            else:
                right = _load(b, first + tl.arange(0, BN), n * BN + tl.arange(0, BN) < N, k, K, BK, ROW_STRIDE)
            sums = tl.dot(left, dequantize(right, left, FORMAT).T, sums, out_dtype=sums.dtype)

        total = (integer_sums(sums) if INT8_AS_FP8 else sums).to(tl.float32)
        if a_scale is not None:
            total *= tl.load(a_scale + tokens, tokens >= 0, 0.0)[:, None]
        if b_scale is not None:
            total *= tl.load(b_scale + first + tl.arange(0, BN), n * BN + tl.arange(0, BN) < N, 0.0)[None, :]
        outputs = n * BN + tl.arange(0, BN)
        if TMA_RANKS:
            for r in tl.static_range(0, RANK, TMA_RANKS):
                total = tl.dot(lora_x.load([m * BM, r]), lora_up.load([n * BN, r]).T, total)
        else:
            for r in tl.static_range(0, RANK, 32):
                narrow = _load(lora_x, rows, rows < M, r, RANK, 32, RANK)
                total = tl.dot(narrow, _load(lora_up, outputs, outputs < N, r, RANK, 32, RANK).T, total)
        if SWIGLU:
            if bias is not None:
                total += tl.load(bias + outputs, outputs < N, 0.0).to(tl.float32)[None, :]
            linear, gate = total.reshape(BM, HALF, 2).split()
            value = linear * silu(gate)
            if out_scale is not None:
                scale = scale_for(tl.max(tl.abs(value), 1))
                tl.store(out_scale + rows * ACROSS + n, scale)
                value *= (1 / scale)[:, None]
            _store(out, value, m * BM, n * HALF, M, N // 2, TMA)
        else:
            parts = _split_columns(total)
            if PARTS == 4:
                parts = _split_columns(parts[0]) + _split_columns(parts[1])
            PART: tl.constexpr = BN // PARTS
            for part in tl.static_range(PARTS):
                value, column = parts[part], n * BN + part * PART
                if bias is not None:
                    columns = column + tl.arange(0, PART)
                    value += tl.load(bias + columns, columns < N, 0.0).to(tl.float32)[None, :]
                if residual is not None:
                    value += _load(residual, rows, rows < M, column, N, PART, N).to(tl.float32)
                _store(out, value, m * BM, column, M, N, TMA)


class _Operands(NamedTuple):
    """The arguments of `gemm`."""

    x: Matrix
    weight: Matrix
    dtype: torch.dtype
    residual: Tensor | None
    bias: Tensor | None
    low_rank: tuple[Tensor, Tensor] | None
    groups: SortedTokens | None
    up: bool
    quantize: bool

    @property
    def rows(self) -> int:
        return len(self.x.values) if self.groups is None else len(self.groups.sources)

    @property
    def rank(self) -> int:
        return self.low_rank[0].shape[1] if self.low_rank else 0


def fuses_lora(rank: int, inputs: int) -> bool:
    """Return whether a LoRA of this rank can join the epilogue of a GEMM with so many inputs.

    It needs a main loop of several iterations. Beside a shorter one, Triton either pipelines the LoRA's loads, which
    shared memory cannot hold, or gives them the main loop's buffer, which ptxas 12.8 compiles to a wrong address.
    """
    return rank <= 128 and inputs >= 512


def gemm(
    x: Matrix,
    weight: Matrix,
    dtype: torch.dtype,
    *,
    residual: Tensor | None = None,
    bias: Tensor | None = None,
    low_rank: tuple[Tensor, Tensor] | None = None,
    groups: SortedTokens | None = None,
    up: bool = False,
    quantize: bool = False,
) -> Matrix:
    """Return `residual + x @ weight.T + bias`. With `groups`, multiply each sorted row by its expert's weight.

    `low_rank` holds `[rows, rank]` and `[outputs, rank]`, whose product is added too, where `fuses_lora` allows it.
    `up=True` makes it an MLP's first matmul: it applies SwiGLU, and gathers any sorted rows from the tokens `x`.
    `quantize=True` then also rounds the result to FP8, which saves the second matmul a pass over it.
    """
    operands, (n, k) = _Operands(x, weight, dtype, residual, bias, low_rank, groups, up, quantize), weight.shape[-2:]
    hopper = launch_triton.device_info(x.values.device).hopper
    if hopper and n % 128 == 0 and (weight.rows_are_aligned or weight.format == "w4a8"):  # that is unpacked first
        return _run(operands, _hopper_tile(weight, residual is not None, operands.rank), tma=True)
    if hopper or operands.rows * n * k < _LEAST_TUNED:
        return _run(operands, _PORTABLE_TILES[0])
    ways = {name: functools.partial(_run, operands, tile) for name, tile in _TILES_BY_NAME.items()}
    if weight.format == "fp8" and groups is None and low_rank is None and weight.values.is_contiguous():
        ways["torch"] = functools.partial(_run_in_torch, operands)
    problem = weight.format, weight.shape, operands.rows < _FEW_ROWS, residual is None, operands.rank, up, quantize
    return ways[autotune.fastest(problem, x.values.device, ways)]()


def _run_in_torch(operands: _Operands) -> Matrix:
    """Run a dense FP8 matmul on cuBLAS, or on the CUTLASS kernel that torch has in its place for some GPUs."""
    x, weight, dtype, residual, bias, *_ = operands
    assert x.scale is not None
    assert weight.scale is not None
    by_row = F.ScalingType.RowWise
    y = F.scaled_mm(
        x.values, weight.values.T, x.scale[:, None], by_row, weight.scale[None], by_row, bias=bias, output_dtype=dtype
    )
    y = y if residual is None else y.add_(residual)
    return Matrix(swiglu(y) if operands.up else y)


def _run(operands: _Operands, tile: Tile, tma: bool = False) -> Matrix:
    x, weight, dtype, residual, bias, low_rank, groups, up, quantize = operands
    m, (n, k) = operands.rows, weight.shape[-2:]
    processors = launch_triton.device_info(x.values.device).processors
    block_n, block_k, programs = tile.columns, tile.depth_bytes // x.values.itemsize, processors * tile.per_processor
    out = x.values.new_empty(m, n // 2 if up else n, dtype=FP8 if quantize else dtype)
    block_scales = out.new_empty(m, triton.cdiv(n, block_n), dtype=torch.float32) if quantize else None
    sources, experts, used, offsets = groups or (None, None, None, None)
    gathers = up and groups is not None
    inputs = x.values.view(FP8) if tile.int8_as_fp8 else x.values

    def tiles(tensor: Tensor, *shape: int) -> Tensor | TensorDescriptor:
        return TensorDescriptor.from_tensor(tensor, list(shape)) if tma else tensor

    lora: tuple[Tensor | TensorDescriptor | None, ...] = low_rank or (None, None)
    if low_rank and tile.tma_ranks:
        lora = tiles(low_rank[0], TILE_ROWS, tile.tma_ranks), tiles(low_rank[1], block_n, tile.tma_ranks)

    def multiply(part: Matrix, run: range) -> None:
        row_stride, expert_stride = part.strides
        rows = loadable_values(part).as_strided(((len(run) - 1) * expert_stride + n, k), (row_stride, 1))
        rows = rows.view(FP8) if tile.int8_as_fp8 else rows
        launch_triton.launch(_gemm, (programs,))(
            inputs if gathers else tiles(inputs, TILE_ROWS, block_k), x.scale, tiles(rows, block_n, block_k),
            part.scale, tiles(out, TILE_ROWS, block_n // tile.parts), block_scales, residual, bias, *lora,
            sources if gathers else None, experts, offsets, m, run.start, run.stop, n, k, operands.rank, tile.tma_ranks,
            row_stride, expert_stride, TILE_ROWS, block_n, block_k, up, tma, programs, _BAND, part.format,
            tile.parts, tile.int8_as_fp8, num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip

    if weight.format != "w4a8":
        multiply(weight, range(1 if groups is None else len(weight.values)))
    elif groups is None:
        multiply(w4a8_triton.unpack(weight), range(1))
    else:
        for run in unpacking_runs(weight.shape):
            multiply(w4a8_triton.unpack(weight.select(slice(run.start, run.stop))), run)
    if block_scales is None or used is None:
        return Matrix(out)
    return align(out, block_scales, block_n // 2, used, TILE_ROWS)
