"""GPTQ as its paper gives it, in float64, and checkpoints expanded by compressed-tensors."""

import json
import shutil
import statistics

import ml_dtypes
import numpy as np
import torch
from safetensors.torch import save_file

from helpers.model_outputs import tensors_of


def nearest_level(x, number_format):
    if number_format.startswith("int"):
        half = 2 ** (int(number_format[3:]) - 1)
        return np.clip(np.round(x), -half, half - 1)
    kind = {"e2m1": ml_dtypes.float4_e2m1fn, "e4m3": ml_dtypes.float8_e4m3fn}[number_format]
    largest = float(ml_dtypes.finfo(kind).max)
    return np.clip(x, -largest, largest).astype(kind).astype(np.float64)


def gptq(weight, covariance, tokens, scales, number_format):
    """`weight` and `scales` are [output, input]. It is damped and ordered as the docs say."""
    width, variances = len(covariance), covariance.diagonal()
    order = np.argsort(-variances, kind="stable")
    typical = max(statistics.median_low(variances), variances.mean() / 10)
    damped = covariance + (0.01 + width / tokens) * typical * np.eye(width)
    upper = np.linalg.cholesky(np.linalg.inv(damped[np.ix_(order, order)])).T
    weight, scales = weight[:, order].copy(), scales[:, order]
    for k in range(width):
        rounded = nearest_level(weight[:, k] / scales[:, k], number_format) * scales[:, k]
        weight[:, k:] -= np.outer((weight[:, k] - rounded) / upper[k, k], upper[k, k:])
    return weight[:, np.argsort(order)]


def three_bit_codes(words):
    """They lie without gaps, which only compressed-tensors' later releases know."""
    bits = np.unpackbits(words.contiguous().numpy().view(np.uint8), -1, bitorder="little")
    return torch.tensor(bits.reshape(*words.shape[:-1], -1, 3) @ np.array([1, 2, 4]))


def expanded_tensors(folder):
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    tensors = tensors_of(folder)
    for module in [n.removesuffix("weight_scale") for n in tensors if n.endswith("weight_scale")]:
        scales = tensors.pop(f"{module}weight_scale").float()
        tensors.pop(f"{module}input_global_scale", None)
        tensors.pop(f"{module}input_scale", None)
        if (packed := tensors.pop(f"{module}weight_packed", None)) is None:
            levels = tensors[f"{module}weight"].float()
        elif packed.dtype == torch.int32:
            shape = tensors.pop(f"{module}weight_shape").tolist()
            bits = 32 * packed.shape[1] // shape[1]
            levels = (
                three_bit_codes(packed) - 4 if bits == 3 else unpack_from_int32(packed, bits, shape)
            )
        else:
            levels = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1], torch.float32)
            scales = scales / tensors.pop(f"{module}weight_global_scale")
        scales = scales.reshape(len(scales), -1)
        each = levels.shape[1] // scales.shape[1]
        tensors[f"{module}weight"] = levels * scales.repeat_interleave(each, 1)
    return tensors


def expand(folder, target):
    shutil.copytree(folder, target, ignore=shutil.ignore_patterns("model*.safetensors*"))
    save_file(expanded_tensors(folder), target / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (target / "config.json").write_text(json.dumps(config))
    return target


def matrices_by_expert(name, stack, family):
    """Take a stack of experts apart, by the published layout of its family."""
    block, _, leaf = name.removesuffix(".weight").rpartition(".")
    block = block if block.endswith(".experts") else f"{block}.experts"
    parts = {
        "gate_up_proj": ["gate_proj", "up_proj"],
        **{name: [name] for name in ("gate_proj", "up_proj", "down_proj")},
        "input_linear": ["gate_proj", "up_proj"],
        "output_linear": ["down_proj"],
    }[leaf]
    for expert, matrices in enumerate(stack.mT if family in ("llama4", "qwen3_vl_moe") else stack):
        for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True):
            yield f"{block}.{expert}.{part}.weight", matrix


def expand_like(original, folder, target):
    """Expand a result, and stack its experts as the original does, which Transformers reads."""
    tensors = tensors_of(expand(folder, target))
    family = json.loads((original / "config.json").read_text())["model_type"]
    for name, stack in tensors_of(original).items():
        if stack.dim() == 3 and name not in tensors and not name.startswith("mtp."):
            places = [
                pair for pair in matrices_by_expert(name, stack, family) if pair[0] in tensors
            ]
            kept = len({part.rsplit(".", 2)[0] for part, _ in places})
            for part, place in places:
                place.copy_(tensors.pop(part))
            tensors[name] = stack[:kept]
    save_file(tensors, target / "model.safetensors")
    return target
