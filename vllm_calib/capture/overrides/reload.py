"""New weights in the tensors of a loaded model, so that its compiled graphs stay valid."""

from typing import Any

import torch
from torch import nn

SLICE_ELEMENTS = 1 << 26
REMADE_CONSTANTS = ("q_range", "k_range", "v_range")
"""Attention makes these anew after a reload. They come from variables, and no graph holds them."""


def reload_in_place(runner: Any, folder: str) -> bool:
    """False leaves the model unusable.

    vLLM only warns of a tensor that it did not reload, and then runs with the old one.
    """
    model = runner.get_model()
    addresses = _addresses(model)
    for weight in _float_weights(model).values():
        weight.data.fill_(torch.nan)
    with torch.no_grad():
        runner.reload_weights(weights_path=folder)
    return _addresses(model) == addresses and first_bad_weight(runner) is None


def first_bad_weight(runner: Any) -> str | None:
    """The name of one that holds NaN or infinity."""
    for name, weight in _float_weights(runner.get_model()).items():
        rows = torch.atleast_1d(weight.data)
        slices = rows.split(max(SLICE_ELEMENTS * len(rows) // rows.numel(), 1))
        if not all(part.isfinite().all() for part in slices):
            return name
    return None


def _float_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """Without 8-bit ones, in which some kernels keep other bits."""
    weights = model.named_parameters()
    return {n: w for n, w in weights if w.is_floating_point() and w.itemsize > 1 and w.numel()}


def _addresses(model: nn.Module) -> dict[tuple[str, str], int]:
    """Also of tensors that a layer derives from its weights."""
    return {
        (prefix, name): value.data_ptr()
        for prefix, module in model.named_modules()
        for name, value in (vars(module) | module._parameters | module._buffers).items()
        if isinstance(value, torch.Tensor) and name not in REMADE_CONSTANTS
    }
