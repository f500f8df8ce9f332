"""The types that a GGUF tensor can be given: their sizes, and those that need no solver."""

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

from vllm_calib.checkpoint.quantized.layouts import E2M1
from vllm_calib.errors import CalibError

FLOATS = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
MXFP4 = "mxfp4"
"""Only for weights that the checkpoint stores so. They keep their values exactly."""


def ggml_type(name: str) -> GGMLQuantizationType:
    return GGMLQuantizationType[name.upper()]


def block_weights(name: str) -> int:
    return GGML_QUANT_SIZES[ggml_type(name)][0]


def bytes_of(name: str, weights: int) -> int:
    in_block, block_bytes = GGML_QUANT_SIZES[ggml_type(name)]
    return weights // in_block * block_bytes


def bits_of(name: str) -> float:
    return 8 * bytes_of(name, block_weights(name)) / block_weights(name)


def encode(weights: Tensor, name: str, tensor: str) -> Tensor:
    """Give the bytes of each row, in a float type or in MXFP4. `tensor` is for messages."""
    if name == MXFP4:
        return _encode_mxfp4(weights, tensor)
    cast = weights.to(FLOATS[name]).contiguous()
    if not cast.isfinite().all():
        raise CalibError(f"{tensor} has NaN, or values too large for {name}")
    return cast.view(torch.uint8)


def _encode_mxfp4(weights: Tensor, tensor: str) -> Tensor:
    """A block of 32 is a power of two, and then weights j and j + 16 in each byte j."""
    blocks = weights.float().unflatten(-1, (-1, 32))
    exponents = (blocks.abs().amax(-1, keepdim=True).frexp().exponent + 124).clamp(1, 254)
    steps = (exponents << 23).view(torch.float32)
    levels, magnitudes = blocks.new_tensor(E2M1), blocks.abs().div_(steps)
    codes = torch.bucketize(magnitudes, levels[:-1], out_int32=True)
    if not torch.equal(levels[codes], magnitudes):
        raise CalibError(f"the values of {tensor} are not those of MXFP4 blocks")
    low, high = (codes.byte() | (blocks < 0).byte() << 3).chunk(2, -1)
    return torch.cat([exponents.byte(), low | high << 4], -1).flatten(-2)
