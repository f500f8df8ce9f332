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
    if number_format == "int4":
        return np.clip(np.round(x), -8, 7)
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


def expanded_tensors(folder):
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    tensors = tensors_of(folder)
    for module in [n.removesuffix("weight_scale") for n in tensors if n.endswith("weight_scale")]:
        scales = tensors.pop(f"{module}weight_scale").float()
        tensors.pop(f"{module}input_global_scale", None)
        if (packed := tensors.pop(f"{module}weight_packed", None)) is None:
            levels = tensors[f"{module}weight"].float()
        elif packed.dtype == torch.int32:
            levels = unpack_from_int32(packed, 4, tensors.pop(f"{module}weight_shape").tolist())
        else:
            levels = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1], torch.float32)
            scales = scales / tensors.pop(f"{module}weight_global_scale")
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
