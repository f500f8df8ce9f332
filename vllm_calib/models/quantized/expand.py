"""From the tensors of a quantized matrix to its weight, as [outputs, inputs]."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from vllm_calib.errors import CalibError

Parts = Mapping[str, Tensor]
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
"""The nibble of each column."""
SCALES = ("weight_scale", "weight_scale_inv", "scales")
PARTS = {
    *SCALES,
    *("weight", "weight_packed", "weight_shape", "weight_zero_point", "weight_g_idx"),
    *("weight_global_scale", "weight_scale_2", "qweight", "qzeros", "g_idx", "blocks"),
}
UNUSED = {"input_scale", "input_zero_point", "input_global_scale", "q_scale", "k_scale", "v_scale"}
"""Activations and the KV cache are not rounded in an expanded model."""


def split_name(name: str) -> tuple[str, str]:
    """The module and the part. gpt-oss joins them with an underscore."""
    return name.rpartition("_" if name.endswith(("_blocks", "_scales")) else ".")[::2]


def expanded(
    names: Iterable[str],
    tensors: Iterable[tuple[str, Tensor]],
    stored: dict[str, Any],
    dtype: torch.dtype,
    device: torch.device,
) -> Iterator[tuple[str, Tensor]]:
    """`names` are those of `tensors`. A matrix is given once all its parts have come."""
    wanted = defaultdict[str, set[str]](set)
    for module, part in map(split_name, names):
        wanted[module] |= {part} & PARTS
    held = defaultdict[str, dict[str, Tensor]](dict)
    for name, tensor in tensors:
        module, part = split_name(name)
        if part in UNUSED:
            continue
        if part not in PARTS or wanted[module].isdisjoint(SCALES):
            if part in PARTS and (tensor.itemsize == 1 or not tensor.is_floating_point()):
                raise CalibError(f"{name} is quantized, and has no scale")
            if part == "pre_quant_scale":
                raise CalibError(f"{name} smooths its input, which cannot be expanded")
            # GPTQ writes a bias of zeros for a module that has none.
            if not (part == "bias" and "qweight" in wanted[module] and not tensor.any()):
                yield name, tensor
            continue
        held[module][part] = tensor.to(device)
        if held[module].keys() == wanted[module]:
            parts = held.pop(module)
            if "blocks" in parts:  # a stack, which gpt-oss keeps as [expert, inputs, outputs]
                pairs = zip(parts["blocks"], parts["scales"], strict=True)
                yield module, torch.stack([_mxfp4(b.flatten(1), s).to(dtype).T for b, s in pairs])
            else:
                yield f"{module}.weight", _matrix(parts, stored).to(dtype)


def expanded_shapes(
    shapes: Mapping[str, list[int]], dtypes: Mapping[str, torch.dtype], stored: dict[str, Any]
) -> dict[str, list[int]]:
    """Of the matrices that `expanded` gives. For a weight_shape, `shapes` has its content."""
    found: dict[str, list[int]] = {}
    for name, shape in shapes.items():
        module, part = split_name(name)
        if part == "qweight":
            each, is_awq = 32 // stored["bits"], stored["quant_method"].lower() == "awq"
            shape = [shape[1] * each, shape[0]] if is_awq else [shape[1], shape[0] * each]
        elif part in ("weight", "weight_packed") and dtypes[name] == torch.uint8:
            shape = [*shape[:-1], 2 * shape[-1]]
        elif part not in ("weight", "weight_shape"):
            found |= {} if part in PARTS | UNUSED else {name: shape}
            continue
        found[f"{module}.weight"] = shape
    return found


def _matrix(parts: Parts, stored: dict[str, Any]) -> Tensor:
    if "qweight" in parts:
        return _gptq_or_awq(parts, stored)
    codes = parts["weight_packed"] if "weight_packed" in parts else parts["weight"]
    scale = next(parts[name] for name in SCALES if name in parts)
    if codes.dtype == torch.int32:
        return _packed_integers(parts)
    if codes.dtype != torch.uint8:  # FP8 or INT8
        zero = _spread(parts["weight_zero_point"], codes) if "weight_zero_point" in parts else 0
        return (codes.float() - zero) * _spread(scale, codes, _block_of(stored))
    if scale.dtype == torch.uint8:
        return _mxfp4(codes, scale)
    values = _e2m1(codes)
    if "weight_scale_2" in parts:  # ModelOpt's multiplies, and compressed-tensors' divides
        return values * _spread(scale.float() * parts["weight_scale_2"], values)
    return values * _spread(scale.float() / parts["weight_global_scale"], values)


def _gptq_or_awq(parts: Parts, stored: dict[str, Any]) -> Tensor:
    bits, scales = stored["bits"], parts["scales"].float()
    zeros = _unpacked(parts["qzeros"], bits)
    if stored["quant_method"].lower() == "awq":
        codes, zeros = (
            x.unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1)
            for x in (_unpacked(parts["qweight"], bits), zeros)
        )
    else:
        codes = _unpacked(parts["qweight"].T, bits).T
        if stored.get("checkpoint_format") != "gptq_v2":
            zeros = (zeros + 1) % (1 << bits)
    groups = _groups(parts.get("g_idx"), len(codes), len(scales), codes.device)
    return ((codes - zeros[groups]) * scales[groups]).T


def _packed_integers(parts: Parts) -> Tensor:
    packed, scale = parts["weight_packed"], parts["weight_scale"].float()
    rows, columns = parts["weight_shape"].tolist()
    bits = 4 if packed.shape[1] == -(-columns // 8) else 8
    if packed.shape[1] != -(-columns * bits // 32):
        raise CalibError("only integers of 4 and 8 bits can be expanded")
    codes = _unpacked(packed, bits)[:, :columns]
    scale = scale.reshape(len(scale), -1)
    groups = _groups(parts.get("weight_g_idx"), columns, scale.shape[1], codes.device)
    if "weight_zero_point" in parts:
        codes = codes - _unpacked(parts["weight_zero_point"].T, bits).T[:rows, groups]
    else:
        codes = codes - (1 << (bits - 1))
    return codes * scale[:, groups]


def _groups(given: Tensor | None, columns: int, groups: int, device: torch.device) -> Tensor:
    """The group of each column."""
    if given is not None and (given >= 0).all():
        return given.long()
    return torch.arange(columns, device=device) // -(-columns // groups)


def _unpacked(words: Tensor, bits: int) -> Tensor:
    """Along the last axis, from each word's lowest bits up."""
    shifts = torch.arange(0, 8 * words.itemsize, bits, dtype=words.dtype, device=words.device)
    return ((words[..., None] >> shifts) & ((1 << bits) - 1)).flatten(-2)


def _e2m1(codes: Tensor) -> Tensor:
    values = torch.tensor(E2M1 + [-value for value in E2M1], device=codes.device)
    return values[_unpacked(codes, 4).int()]


def _mxfp4(codes: Tensor, exponents: Tensor) -> Tensor:
    values = _e2m1(codes)
    return values * _spread(torch.exp2(exponents.float() - 127), values)


def _block_of(stored: dict[str, Any]) -> list[int] | None:
    groups = (stored.get("config_groups") or {}).values()
    sizes = ((group.get("weights") or {}).get("block_structure") for group in groups)
    return stored.get("weight_block_size") or next(filter(None, sizes), None)


def _spread(scale: Tensor, over: Tensor, block: list[int] | None = None) -> Tensor:
    """One scale for each value. The last block of an axis may be short."""
    if over.dim() != 2:
        raise CalibError("quantized experts in one stacked tensor cannot be expanded")
    scale = scale.float().reshape(len(scale) if scale.dim() else 1, -1)
    for axis, length in enumerate(over.shape):
        if 1 < (count := scale.shape[axis]) < length:
            each = block[axis] if block else length // count
            if -(-length // each) != count:
                raise CalibError(f"{count} scales do not divide {length} values")
            scale = scale.repeat_interleave(each, axis).narrow(axis, 0, length)
    return scale
