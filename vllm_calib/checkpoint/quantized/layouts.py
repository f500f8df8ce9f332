"""Describe each way to store a quantized matrix: its tensors, and how to dequantize them.

A weight is [rows, columns], which are its outputs and its inputs.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_calib.checkpoint.quantized.schemes import Scheme
from vllm_calib.errors import CalibError

FLOATS = torch.float32, torch.float16, torch.bfloat16
FP8 = torch.float8_e4m3fn
EXPONENTS = torch.uint8, torch.float8_e8m0fnu
E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
"""The magnitudes of a 4-bit float."""
AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
"""The nibble of each column."""
ONE_NUMBER = [(), (1,)]

PartTensors = Mapping[str, Tensor]
"""A matrix's tensors, by the ends of their names."""
PartShapes = Mapping[str, Sequence[int]]


class Part(NamedTuple):
    """Says what one of a matrix's tensors must be."""

    dtypes: Collection[torch.dtype]
    shapes: Collection[tuple[int, ...]]
    is_optional: bool = False


class WeightLayout:
    codes = "weight"
    """The part that holds the quantized values."""

    def __init__(self, scheme: Scheme) -> None:
        self.scheme = scheme

    def size(self, shapes: PartShapes) -> Sequence[int]:
        """Derive the weight's shape from its tensors'. For a weight_shape, that is its content."""
        rows, columns = shapes[self.codes]
        return rows, columns

    def parts(self, *size: int) -> dict[str, Part]:
        raise NotImplementedError

    def dequantize(self, parts: PartTensors) -> Tensor:
        raise NotImplementedError

    def _blocks(self, rows: int, columns: int) -> tuple[int, int]:
        """Count the scales down and across. The last block of an axis may be short."""
        down, across = self.scheme.block
        return -(-rows // (down or rows)), -(-columns // (across or columns))

    def _scale_shapes(self, rows: int, columns: int) -> list[tuple[int, ...]]:
        down, across = self._blocks(rows, columns)
        shapes: list[tuple[int, ...]] = [(down, across), (down, 1, across, 1)]
        return shapes + [(down,)] * (across == 1) + [()] * (down == across == 1)

    def _spread(self, scale: Tensor, over: Tensor) -> Tensor:
        """Repeat each block's scale for each of its values."""
        scale = scale.float().reshape(self._blocks(*over.shape))
        for axis, each in enumerate(self.scheme.block):
            if each > 1:
                scale = scale.repeat_interleave(each, axis).narrow(axis, 0, over.shape[axis])
        return scale

    def _groups(self, index: Tensor | None, codes: Tensor) -> Tensor:
        """Give the group of each column. vLLM uses a stored index only if the config says so."""
        columns = codes.shape[1]
        in_order = torch.arange(columns, device=codes.device) // (self.scheme.block[1] or columns)
        if index is None or (index == -1).all():
            return in_order
        if not (self.scheme.is_reordered or torch.equal(index.long(), in_order)):
            raise CalibError("its columns are reordered, and its config says that they are not")
        if index.min() < 0 or index.max() > in_order[-1]:
            raise CalibError("its index names groups that it lacks")
        return index.long()


class Bytes(WeightLayout):
    """Stores an FP8 or INT8 value for each weight."""

    def parts(self, *size: int) -> dict[str, Part]:
        dtype, scales = (
            FP8 if self.scheme.layout == "fp8" else torch.int8,
            self._scale_shapes(*size),
        )
        return {
            "weight": Part([dtype], [size]),
            "weight_scale": Part([*FLOATS, torch.float8_e8m0fnu], scales),
            "weight_zero_point": Part([dtype], scales, self.scheme.is_symmetric),
        }

    def dequantize(self, parts: PartTensors) -> Tensor:
        values = parts["weight"].float()
        if (zeros := parts.get("weight_zero_point")) is not None:
            if self.scheme.is_symmetric and zeros.float().any():
                raise CalibError("it has zero points, and its config says that it is symmetric")
            values = values - self._spread(zeros, values)
        return values * self._spread(parts["weight_scale"], values)


class PackedIntegers(WeightLayout):
    """Stores compressed-tensors' integers of 2 to 8 bits, without gaps, in 32-bit words."""

    codes = "weight_packed"

    def size(self, shapes: PartShapes) -> Sequence[int]:
        if len(shapes["weight_shape"]) == 1:  # its content was not read, as in a plan
            rows, words = shapes[self.codes]
            return rows, words * 32 // self.scheme.bits
        rows, columns = shapes["weight_shape"]
        return rows, columns

    def parts(self, *size: int) -> dict[str, Part]:
        (rows, columns), each = size, 32 // self.scheme.bits
        down, across = self._blocks(rows, columns)
        parts = {
            "weight_packed": Part([torch.int32], [(rows, -(-columns * self.scheme.bits // 32))]),
            "weight_shape": Part([torch.int64, torch.int32], [size, (2,)]),
            "weight_scale": Part(FLOATS, self._scale_shapes(rows, columns)),
            "weight_g_idx": Part([torch.int32], [(columns,)], not self.scheme.is_reordered),
        }
        if not self.scheme.is_symmetric:
            parts["weight_zero_point"] = Part([torch.int32], [(-(-down // each), across)])
        return parts

    def dequantize(self, parts: PartTensors) -> Tensor:
        (rows, columns), bits = parts["weight_shape"].tolist(), self.scheme.bits
        codes = _unpacked(parts["weight_packed"], bits)[:, :columns]
        scales = parts["weight_scale"].float().reshape(self._blocks(rows, columns))
        groups = self._groups(parts.get("weight_g_idx"), codes)
        if self.scheme.is_symmetric:
            return (codes - (1 << (bits - 1))) * scales[:, groups]
        zeros = _unpacked(parts["weight_zero_point"].T, bits).T[: len(scales)]
        return (codes - zeros[:, groups]) * scales[:, groups]


class Gptq(WeightLayout):
    """Stores GPTQ's tensors as [inputs, outputs], with the codes packed along the inputs."""

    codes = "qweight"

    def size(self, shapes: PartShapes) -> Sequence[int]:
        words, rows = shapes["qweight"]
        return rows, words * 32 // self.scheme.bits

    def parts(self, *size: int) -> dict[str, Part]:
        (rows, columns), each = size, 32 // self.scheme.bits
        groups = self._blocks(rows, columns)[1]
        return {
            "qweight": Part([torch.int32], [(columns // each, rows)]),
            "qzeros": Part([torch.int32], [(groups, rows // each)]),
            "scales": Part(FLOATS, [(groups, rows)]),
            "g_idx": Part([torch.int32], [(columns,)], groups == 1 or not self.scheme.is_reordered),
        }

    def dequantize(self, parts: PartTensors) -> Tensor:
        codes, zeros = _unpacked(parts["qweight"].T, self.scheme.bits), self._zeros(parts).T
        groups = self._groups(parts.get("g_idx"), codes)
        return (codes - zeros[:, groups]) * parts["scales"].float().T[:, groups]

    def _zeros(self, parts: PartTensors) -> Tensor:
        """Give the zero points. The first version of the format stores each less one.

        Writers of symmetric files disagree on that, and vLLM takes the middle code for them all.
        """
        bits = self.scheme.bits
        stored, middle = _unpacked(parts["qzeros"], bits), 1 << (bits - 1)
        if not self.scheme.is_symmetric:
            return stored if self.scheme.layout == "gptq_v2" else (stored + 1) % (1 << bits)
        if (stored != stored[0, 0]).any():
            raise CalibError("its zero points vary, and its config says that it is symmetric")
        return torch.full_like(stored, middle)


class Awq(WeightLayout):
    """Stores AWQ's tensors as [inputs, outputs], packed along the outputs in AWQ's own order."""

    codes = "qweight"

    def size(self, shapes: PartShapes) -> Sequence[int]:
        columns, words = shapes["qweight"]
        return 8 * words, columns

    def parts(self, *size: int) -> dict[str, Part]:
        (rows, columns), groups = size, self._blocks(*size)[1]
        return {
            "qweight": Part([torch.int32], [(columns, rows // 8)]),
            "qzeros": Part([torch.int32], [(groups, rows // 8)]),
            "scales": Part(FLOATS, [(groups, rows)]),
        }

    def dequantize(self, parts: PartTensors) -> Tensor:
        codes, zeros = (
            _unpacked(parts[name], 4).unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1).T
            for name in ("qweight", "qzeros")
        )
        groups = self._groups(None, codes)
        return (codes - zeros[:, groups]) * parts["scales"].float().T[:, groups]


class Nvfp4Layout(WeightLayout):
    """Stores FP4 values, with an FP8 scale for each 16 and a global scale, which divides."""

    codes, global_scale = "weight_packed", "weight_global_scale"

    def size(self, shapes: PartShapes) -> Sequence[int]:
        rows, pairs = shapes[self.codes]
        return rows, 2 * pairs

    def parts(self, *size: int) -> dict[str, Part]:
        return {
            self.codes: Part([torch.uint8], [(size[0], size[1] // 2)]),
            "weight_scale": Part([FP8], [self._blocks(*size)]),
            self.global_scale: Part(FLOATS, ONE_NUMBER),
        }

    def dequantize(self, parts: PartTensors) -> Tensor:
        values = _e2m1(parts[self.codes])
        return values * self._spread(self._scales(parts), values)

    def _scales(self, parts: PartTensors) -> Tensor:
        return parts["weight_scale"].float() / parts[self.global_scale]


class ModelOptNvfp4(Nvfp4Layout):
    """Stores NVFP4 as ModelOpt does, with a global scale that multiplies."""

    codes, global_scale = "weight", "weight_scale_2"

    def _scales(self, parts: PartTensors) -> Tensor:
        return parts["weight_scale"].float() * parts[self.global_scale]


class Mxfp4(Nvfp4Layout):
    """Stores FP4 values, with a power of two for each 32."""

    def parts(self, *size: int) -> dict[str, Part]:
        scales = Part(EXPONENTS, [self._blocks(*size)])
        return {self.codes: super().parts(*size)[self.codes], "weight_scale": scales}

    def _scales(self, parts: PartTensors) -> Tensor:
        return _powers(parts["weight_scale"])


class DeepseekFp4(Mxfp4):
    """Stores MXFP4 as DeepSeek-V4's experts have it: pairs of values in signed bytes."""

    codes = "weight"

    def parts(self, *size: int) -> dict[str, Part]:
        pairs = Part([torch.int8, torch.uint8], [(size[0], size[1] // 2)])
        return super().parts(*size) | {self.codes: pairs}

    def dequantize(self, parts: PartTensors) -> Tensor:
        return super().dequantize({**parts, self.codes: parts[self.codes].to(torch.uint8)})


class Mxfp8(WeightLayout):
    """Stores FP8 values, with a power of two for each 32."""

    def parts(self, *size: int) -> dict[str, Part]:
        return {
            "weight": Part([FP8], [size]),
            "weight_scale": Part(EXPONENTS, [self._blocks(*size)]),
        }

    def dequantize(self, parts: PartTensors) -> Tensor:
        values = parts["weight"].float()
        return values * self._spread(_powers(parts["weight_scale"]), values)


class GptOss(WeightLayout):
    """Stores MXFP4 for all of a layer's experts, which expand to [expert, inputs, outputs]."""

    codes = "blocks"

    def size(self, shapes: PartShapes) -> Sequence[int]:
        experts, rows, blocks, _ = shapes["blocks"]
        return experts, 32 * blocks, rows

    def parts(self, *size: int) -> dict[str, Part]:
        experts, columns, rows = size
        return {
            "blocks": Part([torch.uint8], [(experts, rows, columns // 32, 16)]),
            "scales": Part(EXPONENTS, [(experts, rows, columns // 32)]),
        }

    def dequantize(self, parts: PartTensors) -> Tensor:
        """Dequantize to bfloat16, which holds every such product exactly in half the memory."""
        pairs = zip(parts["blocks"], parts["scales"], strict=True)
        experts = (_e2m1(blocks) * _powers(scales)[..., None] for blocks, scales in pairs)
        return torch.stack([weight.flatten(1).bfloat16().T for weight in experts])


LAYOUTS: dict[str, type[WeightLayout]] = {
    **dict.fromkeys(["fp8", "int8"], Bytes),
    **dict.fromkeys(["gptq", "gptq_v2"], Gptq),
    "packed integers": PackedIntegers,
    "awq": Awq,
    "nvfp4": Nvfp4Layout,
    "modelopt nvfp4": ModelOptNvfp4,
    "mxfp4": Mxfp4,
    "deepseek fp4": DeepseekFp4,
    "mxfp8": Mxfp8,
    "gpt-oss": GptOss,
}


def _unpacked(words: Tensor, bits: int) -> Tensor:
    """Unpack along the last axis, from each word's lowest bits up."""
    if bits == 3:  # of which some lie across two words
        each = _unpacked(words, 1)
        return each[..., :-2:3] | each[..., 1:-1:3] << 1 | each[..., 2::3] << 2
    shifts = torch.arange(0, 8 * words.itemsize, bits, dtype=words.dtype, device=words.device)
    return ((words[..., None] >> shifts) & ((1 << bits) - 1)).flatten(-2)


def _e2m1(codes: Tensor) -> Tensor:
    values = torch.tensor(E2M1 + [-value for value in E2M1], device=codes.device)
    return values[_unpacked(codes, 4).int()]


def _powers(exponents: Tensor) -> Tensor:
    return (
        torch.exp2(exponents.float() - 127) if exponents.dtype == torch.uint8 else exponents.float()
    )
