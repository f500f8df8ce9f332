"""Load a quantized checkpoint with vLLM's own code, and expand what lands in its parameters.

The CPU has no 4-bit kernels. So none is chosen here, and loading stops before they would repack.
"""

import json
import re
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import MagicMock, patch

import torch
from vllm import EngineArgs, __version__
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype

PACKAGE = "vllm.model_executor.layers.quantization.compressed_tensors"
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
WITHOUT_KERNELS = {
    "compressed_tensors.CompressedTensorsConfig._check_scheme_supported": (
        staticmethod(lambda capability, error=True, match_exact=False: not match_exact)
    ),
    "schemes.compressed_tensors_wNa16.choose_mp_linear_kernel": lambda _: type(
        "None", (), {"__init__": lambda *_, **__: None}
    ),
    "schemes.compressed_tensors_w4a4_nvfp4.init_nvfp4_linear_kernel": MagicMock(),
    "compressed_tensors_moe.compressed_tensors_moe_w4a4_nvfp4.select_nvfp4_moe_backend": (
        lambda **_: (None, None)
    ),
}


def _loaded(folder):
    is_qwen4 = "qwen4" in Path(folder, "config.json").read_text()  # which takes no other dtype
    dtype = torch.bfloat16 if is_qwen4 else torch.float32
    with ExitStack() as stack:
        for name, value in WITHOUT_KERNELS.items():
            stack.enter_context(patch(f"{PACKAGE}.{name}", value))
        if "calib" in __version__:  # which would expand the weights for the CPU
            stack.enter_context(patch("vllm_calib.worker.overrides.guards.expand_at_load"))
        config = EngineArgs(
            folder,
            skip_tokenizer_init=True,
            language_model_only=True,
            max_model_len=128,
            dtype=dtype,
        ).create_engine_config()
        with set_current_vllm_config(config), set_default_torch_dtype(dtype):
            model = initialize_model(config)
            for weight in model.parameters():
                weight.data.fill_(torch.nan if weight.is_floating_point() else 0)
            get_model_loader(config.load_config).load_weights(model, config.model_config)
    return model


def _expanded(module, start, inputs, global_scales):
    found = {n.removeprefix(start): p.data for n, p in module._parameters.items() if p is not None}
    scales = found["weight_scale"].float()
    if (packed := found.get("weight_packed")) is None:
        if "input_scale" in found:  # static: one scale, or one for each fused part or expert
            assert (found["input_scale"] > 0).all()
            each = scales.reshape(len(scales) if start else 1, -1)
            scales = each[:, :1, None] if start else each[0, 0]
        return found["weight"].float() * scales
    if getattr(getattr(module, f"{start}weight_packed"), "is_transposed", False):
        packed, scales = packed.mT, scales.mT
    bits = 8 * packed.itemsize * packed.shape[-1] // inputs
    each_bit = (packed.long()[..., None] >> torch.arange(8 * packed.itemsize) & 1).flatten(-2)
    codes = (each_bit.unflatten(-1, (-1, bits)) << torch.arange(bits)).sum(-1)
    for name in global_scales & found.keys():
        each = found[name].reshape(len(packed) if start else 1, -1)
        assert (each == each[:, :1]).all() and (each > 0).all(), f"{name} is {each}"
    if packed.dtype == torch.uint8:
        divisor = found["weight_global_scale"].reshape(len(packed) if start else 1, -1)[:, :1]
        scales = scales / (divisor[..., None] if start else divisor)
    levels = E2M1[codes] if packed.dtype == torch.uint8 else codes - (1 << bits - 1)
    return levels * scales.repeat_interleave(levels.shape[-1] // scales.shape[-1], -1)


class FourBit:
    def differences(self, folder, plain):
        """The parameters that are not those of the expanded checkpoint, and the quantized ones."""
        ours, wrong, quantized = _loaded(folder), [], []
        config = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
        group = config["config_groups"]["group_0"]
        global_scales = {
            "weight_global_scale",
            *["input_global_scale"] * bool(group["input_activations"]),
        }
        for name, expected in _loaded(plain).named_parameters():
            parent, _, leaf = name.rpartition(".")
            module, start = ours.get_submodule(parent), leaf.removesuffix("weight")
            if re.fullmatch(r"(w13_|w2_)?weight", leaf) and hasattr(module, f"{start}weight_scale"):
                found = _expanded(module, start, expected.shape[-1], global_scales)
                quantized.append(name)
            else:
                found = getattr(module, leaf).data
            tolerance = (
                2**-7 if expected.dtype == torch.bfloat16 else 1e-6
            )  # of the scale's rounding
            if found.shape != expected.shape or not torch.allclose(
                found.float(), expected.data.float(), tolerance, 0
            ):
                wrong.append(name)
        return wrong, quantized
