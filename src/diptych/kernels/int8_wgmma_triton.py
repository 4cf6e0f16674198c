"""Hopper's asynchronous INT8 matmul instruction (`wgmma`), which Triton does not schedule well by itself.

Triton waits for each product whose sums are not float32, and splits an INT8 product of 256 columns in two. It does
neither in FP8, whose instruction takes the same operands in the same layouts. So a kernel multiplies its INT8 values as
if they were FP8 and passes the result to `integer_sums`, and a hook in Triton's pipeline then changes the types of the
instruction in the PTX. The sums are exact, as from any other INT8 matmul.

`integer_sums` leaves a marker that is not valid PTX. A kernel that the hook has missed therefore fails to compile.
"""

import functools
import logging
import re
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

log = logging.getLogger("diptych")

# The compiler must do no arithmetic on the supposed floats. Raise this once `make test-newest` and the GPU tests pass.
_NEWEST_TRITON = 3, 9
_MARKER = "diptych.integer_sums"
_MARKED_MOVE = tl.constexpr(f"{_MARKER} $0, $1;")
_FP8_WGMMA = re.compile(r"(wgmma\.mma_async\S+)\.f32\.e4m3\.e4m3([^;]+), 1, 1;")  # only floats take the last two signs


@triton.jit
def integer_sums(sums: tl.tensor) -> tl.tensor:
    """Make every FP8 product of this kernel an INT8 product, and return the `sums` of one as int32."""
    return tl.inline_asm_elementwise(_MARKED_MOVE, "=r,r", [sums.to(tl.int32, bitcast=True)], tl.int32, True, 1)


def rewrite(ptx: str) -> str:
    """Return a kernel's PTX with INT8 products in place of FP8 ones, if it calls `integer_sums`."""
    if _MARKER not in ptx:
        return ptx
    ptx, products = _FP8_WGMMA.subn(r"\1.s32.s8.s8\2;", ptx)
    assert products, "the kernel has no FP8 wgmma"
    assert "e4m3" not in ptx, "the kernel does other work in FP8"
    return ptx.replace(_MARKER, "mov.b32")


@functools.cache
def enable() -> bool:
    """Install the hook behind any other, and return whether kernels may call `integer_sums`."""
    if triton.knobs.runtime.interpret:
        return False
    if tuple(map(int, triton.__version__.split(".")[:2])) > _NEWEST_TRITON:
        log.warning(
            "INT8 matmuls are about 5%% slower, because their fastest form is not verified for Triton %s. "
            "Upgrade Diptych, or install Triton %d.%d.", triton.__version__, *_NEWEST_TRITON,
        )  # fmt: skip
        return False
    triton.knobs.runtime.add_stages_inspection_hook = functools.partial(
        _hook, triton.knobs.runtime.add_stages_inspection_hook
    )
    return True


def _hook(earlier_hook: Callable[..., Any] | None, *arguments: Any) -> Any:
    """Extend the stage that emits PTX. Without arguments, Triton asks what the hook adds to the keys of its caches."""
    result = earlier_hook(*arguments) if earlier_hook else ("", "")
    if arguments and (emit := arguments[1].get("ptx")):
        arguments[1]["ptx"] = lambda module, metadata: rewrite(emit(module, metadata))
    return result
