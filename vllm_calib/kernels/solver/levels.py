"""Round to the nearest value that a small number format has. A tie goes to the even one."""

import torch
import triton
import triton.language as tl
from torch import Tensor

LARGEST = {"int2": 1.0, "int3": 3.0, "int4": 7.0, "int8": 127.0, "e2m1": 6.0, "e4m3": 448.0}


@triton.jit
def levels_kernel(x, FORMAT: tl.constexpr):  # type: ignore[no-untyped-def]
    if FORMAT == "int2":
        x, step = tl.clamp(x, -2.0, 1.0), 1.0
    elif FORMAT == "int3":
        x, step = tl.clamp(x, -4.0, 3.0), 1.0
    elif FORMAT == "int4":
        x, step = tl.clamp(x, -8.0, 7.0), 1.0
    elif FORMAT == "int8":
        x, step = tl.clamp(x, -128.0, 127.0), 1.0
    else:
        largest: tl.constexpr = 6.0 if FORMAT == "e2m1" else 448.0
        x = tl.clamp(x, -largest, largest)
        power = (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        step = tl.maximum(power, 1.0) / 2 if FORMAT == "e2m1" else tl.maximum(power, 2.0**-6) / 8
    # A float32 of this size has no bits below the step.
    large = step * 12582912.0
    return (x + large) - large


def levels_torch(x: Tensor, number_format: str) -> Tensor:
    """Round `x`, which is float32, in place."""
    if number_format.startswith("int"):
        return x.clamp_(-LARGEST[number_format] - 1, LARGEST[number_format]).round_()
    x.clamp_(-LARGEST[number_format], LARGEST[number_format])
    power = (x.view(torch.int32) & 0x7F800000).view(torch.float32)
    step = power.clamp_(min=1).div_(2) if number_format == "e2m1" else power.clamp_(2**-6).div_(8)
    return x.div_(step).round_().mul_(step)
