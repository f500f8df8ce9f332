"""Add up Hessians: for each matrix, the sum of x xᵀ over its inputs x.

A Hessian is symmetric. So a wide one is summed in bands of rows, each up to the diagonal's block,
which saves up to 44% of the products. `mirrored` fills in the rest.
"""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional

from vllm_calib.errors import CalibError
from vllm_calib.kernels.column_totals import column_totals_triton

PIECE_VALUES = 1 << 27
LEAST_BAND, MOST_BANDS, BAND_STEP = 1024, 8, 128
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
}
UNGATED = "_no_mul"
"""How vLLM's name for an activation without a gate ends."""
SWIGLU_LIMIT, SWIGLU_ALPHA = 7.0, 1.702
"""The constants of gpt-oss's activation."""

Activation = Callable[[int, Tensor], Tensor]
"""Takes an expert's number and its gate-up's product, gate first. Gives the input of its down."""


def named_activation(name: str, biases: Tensor | None = None) -> Activation:
    """Make the activation that vLLM has this name for. `biases` are laid out as vLLM holds them."""

    def activate(expert: int, product: Tensor) -> Tensor:
        if name == "swigluoai" and biases is not None:  # whose gate and up take turns
            gate, up = product.chunk(2, 1)
            gate = (gate + biases[expert, ::2]).clamp(max=SWIGLU_LIMIT)
            up = (up + biases[expert, 1::2]).clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT)
            return gate * torch.sigmoid(SWIGLU_ALPHA * gate) * (up + 1)
        function = ACTIVATIONS.get(name.removesuffix(UNGATED))
        if function is None or biases is not None:
            raise CalibError(f"experts with the activation {name} cannot be compressed")
        if name.endswith(UNGATED):
            return function(product)
        gate, up = product.chunk(2, 1)
        return function(gate) * up

    return activate


@cache
def bands(width: int) -> list[slice]:
    """Divide a Hessian's rows. Narrower bands would not fill a GPU."""
    count = min(max(width // LEAST_BAND, 1), MOST_BANDS)
    rows = -(-width // (count * BAND_STEP)) * BAND_STEP
    return [slice(start, min(start + rows, width)) for start in range(0, width, rows)]


def add_to_hessian(total: Tensor, x: Tensor) -> None:
    """Add the rows of `x` to a float32 Hessian, which must then be `mirrored`."""
    x = x if x.is_cuda else x.float()
    for band in bands(len(total)):
        part, left, right = total[band, : band.stop], x[:, band].T, x[:, : band.stop]
        if x.dtype == total.dtype:
            part.addmm_(left, right)
        else:
            torch.addmm(part, left, right, out_dtype=total.dtype, out=part)


def mirrored(hessians: Tensor) -> Tensor:
    """Complete sums of `add_to_hessian`, in place."""
    for band in bands(hessians.shape[-1])[1:]:
        hessians[..., : band.start, band] = hessians[..., band, : band.start].mT
    return hessians


def output_squares(weights: Tensor, hessians: Tensor) -> Tensor:
    """Sum each output's squares over the Hessians' inputs. `weights` is [matrix, input, output]."""
    total = torch.zeros_like(weights[:, 0])
    for band in bands(weights.shape[1]):
        product = hessians[:, band, band] @ weights[:, band]
        if band.start:
            product.baddbmm_(hessians[:, band, : band.start], weights[:, : band.start], alpha=2)
        total += product.mul_(weights[:, band]).sum(1)
    return total


def add_squares(total: Tensor, x: Tensor, marked: Tensor | None = None) -> None:
    """Add each column's sum of squares, which is the Hessian's diagonal, over any marked rows."""
    if marked is not None and x.is_cuda:  # in one read of x, where torch needs three
        column_totals_triton(x, marked, total.new_empty(1, dtype=torch.int64), total)
        return
    rows = x if marked is None else x[marked]
    total += torch.linalg.vector_norm(rows, dim=0, dtype=torch.float32).square_()


def add_expert(
    totals: tuple[Tensor, Tensor],
    inputs: Tensor,
    rows: Tensor,
    gate_up: Tensor,
    activate: Callable[[Tensor], Tensor],
) -> None:
    """Add an expert's `rows` of the `inputs` to the Hessians of its gate-up and its down."""
    for piece in filter(len, rows.split(PIECE_VALUES // max(gate_up.shape))):
        is_sent = inputs.device != gate_up.device
        x = torch.empty(
            len(piece),
            inputs.shape[1],
            dtype=inputs.dtype,
            device=inputs.device,
            pin_memory=is_sent,
        )
        x = torch.index_select(inputs, 0, piece, out=x).to(gate_up.device, non_blocking=True)
        middle = activate(x @ gate_up.T)
        add_to_hessian(totals[0], x)
        add_to_hessian(totals[1], middle)
