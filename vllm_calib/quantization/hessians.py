"""Add up Hessians: for each matrix, the sum of x xᵀ over its inputs x."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from vllm_calib.errors import CalibError

PIECE_VALUES = 1 << 27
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


def add_to_hessian(total: Tensor, x: Tensor) -> None:
    """Add the rows of `x` to a float32 Hessian."""
    if x.is_cuda and x.itemsize == 2:
        total += torch.mm(x.T, x, out_dtype=torch.float32)
    else:
        total.addmm_(x.T.float(), x.float())


def add_squares(total: Tensor, x: Tensor, marked: Tensor) -> None:
    """Add each column's sum of squares over the marked rows: the diagonal of their Hessian."""
    norms = torch.linalg.vector_norm(torch.where(marked[:, None], x, 0), dim=0, dtype=total.dtype)
    total.addcmul_(norms, norms)


def add_expert(
    totals: tuple[Tensor, Tensor],
    inputs: Tensor,
    rows: Tensor,
    gate_up: Tensor,
    activate: Callable[[Tensor], Tensor],
) -> None:
    """Add an expert's `rows` of the `inputs` to the Hessians of its gate-up and its down."""
    for piece in filter(len, rows.to(inputs.device).split(PIECE_VALUES // max(gate_up.shape))):
        x = inputs[piece].to(gate_up.device)
        middle = activate(x @ gate_up.T)
        add_to_hessian(totals[0], x)
        add_to_hessian(totals[1], middle)
