"""Decode the bytes of a GGUF tensor with PyTorch, on any device.

The `gguf` package gives the same values, but only on the CPU, and is left the rarer types.
Each function here takes [block, byte] and gives the blocks' weights, in order.
"""

from collections.abc import Callable
from functools import cache

import torch
from gguf import GGML_QUANT_SIZES, dequantize, quants
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from vllm_calib.checkpoint.quantized.layouts import E2M1
from vllm_calib.errors import CalibError

PLAIN = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}
PLAIN |= {Type.I32: torch.int32}


def decode(content: Tensor, kind: Type) -> Tensor:
    """Give the flat float32 values of some whole blocks, on the device that has their bytes."""
    if kind in PLAIN:
        return content.flatten().view(PLAIN[kind]).float()
    blocks = content.view(-1, GGML_QUANT_SIZES[kind][1])
    if kind in DECODERS:
        return DECODERS[kind](blocks).flatten()
    try:
        return torch.from_numpy(dequantize(blocks.cpu().numpy(), kind)).flatten().to(content.device)
    except NotImplementedError:
        raise CalibError(f"the gguf package cannot decode the type {kind.name}") from None


def _bits(packed: Tensor, bits: int, apart: int = 1) -> Tensor:
    """Unpack codes of so many bits. A byte holds codes that lie `apart`, lowest first."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)[:, None]
    return (packed.unflatten(1, (-1, 1, apart)) >> shifts & (1 << bits) - 1).flatten(1)


def _half(pair: Tensor) -> Tensor:
    return pair.flatten().clone().view(torch.float16).float()[:, None]


def _words(packed: Tensor, count: int) -> Tensor:
    """Join each `count` bytes to an integer, lowest first."""
    shifts = torch.arange(0, 8 * count, 8, device=packed.device)
    return (packed.unflatten(1, (-1, count)).long() << shifts).sum(2)


def _scaled(levels: Tensor, scales: Tensor, offsets: Tensor | None = None) -> Tensor:
    """Give each group of levels its scale, and take away any offset."""
    values = levels.unflatten(1, (scales.shape[1], -1)) * scales[..., None]
    return values if offsets is None else values.sub_(offsets[..., None])


@cache
def _table(values: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=device)


def _iq4_levels(packed: Tensor) -> Tensor:
    return _table(quants.IQ4_NL.kvalues, packed.device)[_bits(packed, 4, 16).int()]


def _q8_0(blocks: Tensor) -> Tensor:
    return blocks[:, 2:].view(torch.int8) * _half(blocks[:, :2])


def _q5_0(blocks: Tensor) -> Tensor:
    unit, high, low = blocks.split([2, 4, 16], 1)
    return ((_bits(low, 4, 16) | _bits(high, 1) << 4) - 16.0) * _half(unit)


def _q4_0(blocks: Tensor) -> Tensor:
    return (_bits(blocks[:, 2:], 4, 16) - 8.0) * _half(blocks[:, :2])


def _iq4_nl(blocks: Tensor) -> Tensor:
    return _iq4_levels(blocks[:, 2:]) * _half(blocks[:, :2])


def _mxfp4(blocks: Tensor) -> Tensor:
    levels = _table((*E2M1, *(-level for level in E2M1)), blocks.device)
    powers = _table(tuple(2.0 ** (min(n, 254) - 127) for n in range(256)), blocks.device)
    return levels[_bits(blocks[:, 1:], 4, 16).int()] * powers[blocks[:, :1].int()]


def _q6_k(blocks: Tensor) -> Tensor:
    low, high, scales, unit = blocks.split([128, 64, 16, 2], 1)
    levels = (_bits(low, 4, 64) | _bits(high, 2, 32) << 4) - 32.0
    return _scaled(levels, _half(unit) * scales.view(torch.int8))


def _six_bit_scales(header: Tensor) -> tuple[Tensor, Tensor]:
    """Give 8 scales and 8 offsets. The last 4 of each are split between bytes."""
    unit, offset_unit, scales, offsets, lows = header.split([2, 2, 4, 4, 4], 1)
    scales = torch.cat([scales & 63, lows & 15 | scales >> 6 << 4], 1)
    offsets = torch.cat([offsets & 63, lows >> 4 | offsets >> 6 << 4], 1)
    return _half(unit) * scales, _half(offset_unit) * offsets


def _q5_k(blocks: Tensor) -> Tensor:
    header, high, low = blocks.split([16, 32, 128], 1)
    return _scaled(_bits(low, 4, 32) | _bits(high, 1, 32) << 4, *_six_bit_scales(header))


def _q4_k(blocks: Tensor) -> Tensor:
    return _scaled(_bits(blocks[:, 16:], 4, 32), *_six_bit_scales(blocks[:, :16]))


def _iq4_xs(blocks: Tensor) -> Tensor:
    unit, high, low, codes = blocks.split([2, 2, 4, 128], 1)
    return _scaled(_iq4_levels(codes), _half(unit) * ((_bits(low, 4) | _bits(high, 2) << 4) - 32.0))


def _q3_k(blocks: Tensor) -> Tensor:
    high, low, low_scales, high_scales, unit = blocks.split([32, 64, 8, 4, 2], 1)
    scales = (_bits(low_scales, 4, 8) | _bits(high_scales, 2, 4) << 4) - 32.0
    return _scaled((_bits(low, 2, 32) | _bits(high, 1, 32) << 2) - 4.0, _half(unit) * scales)


def _q2_k(blocks: Tensor) -> Tensor:
    both, codes, unit, offset_unit = blocks.split([16, 64, 2, 2], 1)
    return _scaled(_bits(codes, 2, 32), _half(unit) * (both & 15), _half(offset_unit) * (both >> 4))


@cache
def _codebook(kind: Type, device: torch.device) -> Tensor:
    decoder = getattr(quants, kind.name)
    decoder.init_grid()
    return torch.tensor(decoder.grid[0, 0], dtype=torch.float32, device=device)


def _codewords(kind: Type, unit: Tensor, scales: Tensor, indices: Tensor, signs: Tensor) -> Tensor:
    """`scales` are the stored numbers, which stand for odd multiples of the unit."""
    levels = _codebook(kind, indices.device)[indices.int()].flatten(1)
    return _scaled(levels * (1 - 2.0 * _bits(signs, 1)), unit * (2.0 * scales + 1))


def _with_parity(signs: Tensor) -> Tensor:
    """Add to each 7 signs the one that makes the number of minuses even."""
    signs = (signs & 127).byte()
    return signs | _bits(signs, 1).unflatten(1, (-1, 8)).sum(2).byte() << 7


def _scales_and_signs(packed: Tensor) -> tuple[Tensor, Tensor]:
    """Each 32 bits hold 4 times 7 signs, and then a scale."""
    words = _words(packed, 4)
    signs = words[..., None] >> torch.arange(0, 28, 7, device=packed.device)
    return words >> 28, _with_parity(signs.flatten(1))


def _iq3_s(blocks: Tensor) -> Tensor:
    unit, low, high, signs, scales = blocks.split([2, 64, 8, 32, 4], 1)
    indices = low | _bits(high, 1).int() << 8
    return _codewords(Type.IQ3_S, _half(unit), _bits(scales, 4), indices, signs)


def _iq3_xxs(blocks: Tensor) -> Tensor:
    unit, indices, rest = blocks.split([2, 64, 32], 1)
    scales, signs = _scales_and_signs(rest)
    return _codewords(Type.IQ3_XXS, _half(unit) / 4, scales, indices, signs)


def _iq2_s(blocks: Tensor) -> Tensor:
    unit, low, signs, high, scales = blocks.split([2, 32, 32, 8, 8], 1)
    indices = low | _bits(high, 2).int() << 8
    return _codewords(Type.IQ2_S, _half(unit) / 8, _bits(scales, 4), indices, signs)


def _iq2_xs(blocks: Tensor) -> Tensor:
    unit, codes, scales = blocks.split([2, 64, 8], 1)
    codes = _words(codes, 2)
    signs = _with_parity(codes >> 9)
    return _codewords(Type.IQ2_XS, _half(unit) / 8, _bits(scales, 4), codes & 511, signs)


def _iq2_xxs(blocks: Tensor) -> Tensor:
    indices, rest = (x.flatten(1) for x in blocks[:, 2:].unflatten(1, (-1, 8)).chunk(2, 2))
    scales, signs = _scales_and_signs(rest)
    return _codewords(Type.IQ2_XXS, _half(blocks[:, :2]) / 8, scales, indices, signs)


DECODERS: dict[Type, Callable[[Tensor], Tensor]] = {
    Type.Q8_0: _q8_0,
    Type.Q6_K: _q6_k,
    Type.Q5_K: _q5_k,
    Type.Q5_0: _q5_0,
    Type.Q4_K: _q4_k,
    Type.Q4_0: _q4_0,
    Type.IQ4_NL: _iq4_nl,
    Type.IQ4_XS: _iq4_xs,
    Type.MXFP4: _mxfp4,
    Type.Q3_K: _q3_k,
    Type.IQ3_S: _iq3_s,
    Type.IQ3_XXS: _iq3_xxs,
    Type.Q2_K: _q2_k,
    Type.IQ2_S: _iq2_s,
    Type.IQ2_XS: _iq2_xs,
    Type.IQ2_XXS: _iq2_xxs,
}
