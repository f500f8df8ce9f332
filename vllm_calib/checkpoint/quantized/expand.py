"""Expand a quantized checkpoint's tensors to the weights that they stand for.

All of the checkpoint is recognized first, from its config and its headers. So no stored code is
ever taken for a weight, and what we cannot read is refused before any work is done.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_calib.checkpoint.headers import Header
from vllm_calib.checkpoint.quantized.layouts import LAYOUTS, PartTensors, WeightLayout
from vllm_calib.checkpoint.quantized.schemes import schemes_of
from vllm_calib.errors import CalibError

CODES = torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, torch.uint8, torch.int16, torch.int32
"""A weight of one of these dtypes means nothing without a scale."""
QUANTIZED_PARTS = {
    *("weight_scale", "weight_packed", "weight_shape", "weight_zero_point", "weight_g_idx"),
    *("weight_global_scale", "weight_scale_2", "qweight", "qzeros", "scales", "g_idx", "blocks"),
}
OF_ACTIVATIONS = {
    *("input_scale", "input_zero_point", "input_global_scale", "output_scale", "kv_scale"),
    *("q_scale", "k_scale", "v_scale", "prob_scale", "k_zero_point", "v_zero_point"),
    "q_zero_point",
}
"""These are dropped: activations and the KV cache are not rounded in an expanded model."""
CHECKED_PARTS = {"weight_zero_point", "weight_g_idx", "qzeros", "g_idx", "blocks"}
"""A matrix with one of these is dequantized alone, since its layout looks at the values."""
TOGETHER_WEIGHTS = {True: 1 << 26, False: 1 << 24}
"""The weights that are dequantized at a time, on a GPU or not."""
TABLE = "tid2eid"
"""Integers that are no codes: each token's experts, in DeepSeek-V4's first layers."""


class QuantizedMatrix(NamedTuple):
    name: str
    """Of the weight that it expands to."""
    layout: WeightLayout
    shape: list[int]
    parts: int


def split_name(name: str) -> tuple[str, str]:
    """Split a tensor's name into its module and its part. gpt-oss joins them by an underscore."""
    module, _, part = name.rpartition("_" if name.endswith(("_blocks", "_scales")) else ".")
    return module, part.replace("weight_scale_inv", "weight_scale")  # it multiplies all the same


class Expansion:
    def __init__(
        self, headers: Mapping[str, Header], stored: Mapping[str, Any], dtype: torch.dtype
    ) -> None:
        """Match each matrix to its layout.

        `stored` is the quantization_config. Without one, all tensors must be plain.

        The header of a weight_shape holds that tensor's content as its shape, if it has been read.
        """
        self.dtype = dtype
        self.layouts = (
            [LAYOUTS[s.layout](s) for s in dict.fromkeys(schemes_of(stored))] if stored else []
        )
        self.dropped = {n for n in headers if stored and split_name(n)[1] in OF_ACTIVATIONS}
        modules = defaultdict[str, dict[str, str]](dict)
        for name in (name for name in headers if name not in self.dropped):
            module, part = split_name(name)
            weight = headers.get(f"{module}.weight")
            if part == "scale" and weight and weight.dtype in CODES:  # DeepSeek-V4's name for it
                part = "weight_scale"
            if part != "bias" and modules[module].setdefault(part, name) != name:
                raise CalibError(f"{module} has two scales, and so cannot be expanded")

        self.matrices: dict[str, QuantizedMatrix] = {}
        """By the name of each of their tensors."""
        self.parts = {name: part for names in modules.values() for part, name in names.items()}
        for module, names in modules.items():
            if stored and not QUANTIZED_PARTS.isdisjoint(names):
                matrix = self._recognize(module, {p: headers[name] for p, name in names.items()})
                self.matrices |= dict.fromkeys(names.values(), matrix)
            elif codes := [
                name
                for part, name in names.items()
                if headers[name].dtype in CODES and part != TABLE
            ]:
                raise CalibError(f"{codes[0]} is quantized, and has no scale that can be read")

        plain = (n for n in headers if n not in self.matrices and n not in self.dropped)
        self.headers = {name: headers[name] for name in plain}
        """Of the tensors that `expand` gives."""
        self.headers |= {m.name: Header(dtype, m.shape) for m in self.matrices.values()}

    def expand(
        self, tensors: Iterable[tuple[str, Tensor]], device: torch.device
    ) -> Iterator[tuple[str, Tensor]]:
        """Give any plain tensor as it is, and each matrix some time after all its parts have come.

        Small matrices that are alike wait for each other, and are dequantized together.
        """
        together = TOGETHER_WEIGHTS[device.type == "cuda"]
        waiting = defaultdict[str, dict[str, Tensor]](dict)
        alike = defaultdict[Any, dict[str, PartTensors]](dict)
        for name, tensor in tensors:
            if (matrix := self.matrices.get(name)) is None:
                yield from [] if name in self.dropped else [(name, tensor)]
                continue
            waiting[matrix.name][self.parts[name]] = tensor.to(device)
            if len(waiting[matrix.name]) == matrix.parts:
                parts = waiting.pop(matrix.name)
                kinds = frozenset((part, x.dtype, x.shape) for part, x in parts.items())
                group = alike[key := (matrix.layout, tuple(matrix.shape), kinds)]
                group[matrix.name] = parts
                is_full = (len(group) + 1) * math.prod(matrix.shape) > together
                if is_full or not CHECKED_PARTS.isdisjoint(parts):
                    yield from self._dequantize(*key[:2], alike.pop(key))
                del group, parts
        while alike:
            (layout, shape, _), group = alike.popitem()
            yield from self._dequantize(layout, shape, group)

    def _dequantize(
        self, layout: WeightLayout, shape: Sequence[int], group: Mapping[str, PartTensors]
    ) -> Iterator[tuple[str, Tensor]]:
        def dequantize(parts: PartTensors) -> Tensor:
            # The stored shape is known already, and to read it from a GPU would wait for that.
            known = {"weight_shape": torch.tensor(shape, device="cpu")}
            return layout.dequantize({**parts, **known}).to(self.dtype)

        (name, first), *others = group.items()
        if others:
            stacks = {part: torch.stack([each[part] for each in group.values()]) for part in first}
            return zip(group, torch.vmap(dequantize)(stacks), strict=True)
        try:
            return iter([(name, dequantize(first))])
        except CalibError as error:
            raise CalibError(f"{name} cannot be expanded: {error}") from error

    def _recognize(self, module: str, parts: Mapping[str, Header]) -> QuantizedMatrix:
        for layout in self.layouts:
            if shape := _shape_in(layout, parts):
                name = module if layout.codes == "blocks" else f"{module}.weight"
                return QuantizedMatrix(name, layout, shape, len(parts))
        held = ", ".join(
            f"{part} {str(dtype).removeprefix('torch.')} {list(shape)}"
            for part, (dtype, shape) in parts.items()
        )
        kinds = " or ".join(dict.fromkeys(layout.scheme.layout for layout in self.layouts))
        raise CalibError(
            f"{module} cannot be expanded: it has {held}, "
            f"and its config says {kinds or 'that no weight is quantized'}"
        )


def _shape_in(layout: WeightLayout, parts: Mapping[str, Header]) -> list[int] | None:
    """Give the weight's shape, if these are exactly the tensors of that layout."""
    try:
        shape = layout.size({part: header.shape for part, header in parts.items()})
    except (KeyError, ValueError):  # it lacks the layout's codes, or they have other axes
        return None
    if min(shape) < 1:
        return None
    expected = layout.parts(*shape)
    is_whole = all(name in parts or part.is_optional for name, part in expected.items())
    agree = (
        name in expected and dtype in expected[name].dtypes and tuple(size) in expected[name].shapes
        for name, (dtype, size) in parts.items()
    )
    return list(shape) if is_whole and all(agree) else None
