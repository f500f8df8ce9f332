"""Steps that the kernels over columns share."""

import triton
import triton.language as tl


@triton.jit
def magnitudes(values):  # type: ignore[no-untyped-def]
    """The bits of |values|. They order as the numbers do, and a NaN beats them all."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def add_to(totals, values, inside):  # type: ignore[no-untyped-def]
    """float32 spans one program's rows only. The long sum is in float64."""
    tl.atomic_add(totals, values.to(tl.float64), mask=inside, sem="relaxed")


@triton.jit
def raise_to(maxima, bits, inside):  # type: ignore[no-untyped-def]
    """New records soon become rare, so a plain load saves most atomics."""
    maxima = maxima.to(tl.pointer_type(tl.int32))
    higher = inside & (bits > tl.load(maxima, mask=inside, other=0))
    tl.atomic_max(maxima, bits, mask=higher, sem="relaxed")
