"""Tiny checkpoints in FP8.

Each keeps the same function in the folder `plain`, in a form that the oracle reads.
"""

import json

import torch
from safetensors.torch import load_file, save_file

FP8 = torch.float8_e4m3fn


def _copy_config(source, folder, **more):
    folder.mkdir(parents=True, exist_ok=True)
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | more))


def as_exact_in_fp8(source, folder):
    """Unquantized, with weights that lose nothing when vLLM quantizes them on loading."""
    tensors = load_file(source / "model.safetensors")
    for name, weight in tensors.items():
        if name.endswith(("_proj.weight", ".gate.weight")):
            weight[0, 0] = 448 / 1024  # the largest, which sets the scale
            weight.copy_((weight * 1024).clamp(-448, 448).to(FP8).float() / 1024)
    _copy_config(source, folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def as_fp8(source, folder, scheme):
    """`static` has one scale a matrix and scalar input scales. `block` has one for 128 x 128.

    `compressed` is static, in the format of compressed-tensors.
    """
    if scheme == "on loading":
        return as_exact_in_fp8(source, folder)
    tensors, plain = {}, load_file(source / "model.safetensors")
    for name, weight in plain.items():
        tensors[name] = weight
        if not name.endswith(("_proj.weight", "_mqa.weight")):
            continue
        if scheme != "block":
            # One scale for all, so that vLLM need not round again when it fuses them.
            scales = spread = tensors[f"{name}_scale"] = torch.tensor(2.0**-10)
            tensors[name.replace(".weight", ".input_scale")] = torch.tensor(2.0**-4)
        else:
            blocks = torch.nn.functional.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0]
            scales = tensors[f"{name}_scale_inv"] = blocks / 448
            spread = torch.kron(scales, torch.ones(128, 128))[: len(weight), : weight.shape[1]]
        tensors[name] = (weight / spread).clamp(-448, 448).to(FP8)
        plain[name] = tensors[name].float() * spread

    _copy_config(source, folder / "plain")
    save_file(plain, folder / "plain/model.safetensors", {"format": "pt"})
    stored = {"quant_method": "fp8", "activation_scheme": "static"}
    routers = [name.removesuffix(".weight") for name in plain if name.endswith(".gate.weight")]
    stored["ignored_layers"] = ["lm_head", *routers]
    if scheme == "block":
        stored |= {
            "activation_scheme": "dynamic",
            "weight_block_size": [128] * 2,
        }
    if scheme == "compressed":
        static = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
        group = {"targets": ["Linear"], "weights": static, "input_activations": static}
        stored = {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "config_groups": {"group_0": group},
            "ignore": ["lm_head", *routers],
        }
    _copy_config(source, folder, quantization_config=stored)
    save_file(tensors, folder / "model.safetensors")
    return folder
