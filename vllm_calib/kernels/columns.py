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
def bits_at(maxima, inside):  # type: ignore[no-untyped-def]
    return tl.load(maxima.to(tl.pointer_type(tl.int32)), mask=inside, other=0)


@triton.jit
def raise_to(maxima, bits, known, inside):  # type: ignore[no-untyped-def]
    """`known` is what the maxima have been. New records soon become rare, so it saves atomics."""
    maxima = maxima.to(tl.pointer_type(tl.int32))
    tl.atomic_max(maxima, bits, mask=inside & (bits > known), sem="relaxed")
