"""Load results with the current vLLM's own loader, and with Transformers, on the CPU.

This is a process of its own. Its argument names a function, and each line of input has that
function's arguments, in JSON.
"""

import json
import os
import sys
import tempfile
import traceback
from functools import cache
from pathlib import Path
from unittest.mock import MagicMock, patch

import torch
import transformers

from helpers.current_vllm import VERSION, complete_steps_config
from helpers.oracles import oracle

LAYERS = "vllm.model_executor.layers"
FORMAT = f"{LAYERS}.quantization.compressed_tensors"
EXPERTS = f"{FORMAT}.compressed_tensors_moe.compressed_tensors_moe"
IDS = torch.randint(512, (1, 24), generator=torch.Generator().manual_seed(0))


@cache
def start():
    """The wheel's kernels are for GPUs, so none is chosen. All else is vLLM's own."""
    from vllm import __version__
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel
    from vllm.model_executor.models import registry
    from vllm.platforms.cpu import CpuPlatform

    assert __version__ == VERSION
    choose = CpuPlatform.get_attn_backend_cls

    def dense_attention(selected, attn_selector_config, **more):
        return choose(selected, attn_selector_config._replace(use_sparse=False), **more)

    from vllm.v1.attention.backends.mla import cpu_mla

    cpu_mla.CPUMLAImpl.is_sparse = True  # it never runs here
    torch.ops._C.gelu_quick = None
    complete_steps_config()
    sys.modules["vllm.models.minimax_m3.nvidia.ops"] = kernels = MagicMock()
    kernels.dense_gemm1_mxfp8.can_fuse_gemm1.return_value = False

    CpuPlatform.get_attn_backend_cls = staticmethod(dense_attention)
    CpuPlatform.check_and_update_config = staticmethod(lambda config: None)
    registry._run_in_subprocess = lambda inspect: inspect()
    patch(f"{FORMAT}.schemes.compressed_tensors_w8a8_fp8.init_fp8_linear_kernel").start()
    for selection in (
        f"{EXPERTS}_wna16.select_wna16_moe_backend",
        f"{EXPERTS}_w8a8_fp8.select_fp8_moe_backend",
        f"{LAYERS}.fused_moe.unquantized_fused_moe_method.select_unquantized_moe_backend",
    ):
        patch(selection, return_value=(MagicMock(), MagicMock())).start()
    with tempfile.TemporaryDirectory() as folder, set_current_vllm_config(VllmConfig()):
        init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        initialize_model_parallel()


def in_vllm(folder, expanded):
    start()
    from helpers.workers.four_bit_worker import FourBit

    wrong, quantized = FourBit().differences(folder, expanded)
    return {"wrong": wrong, "quantized": quantized}


@torch.no_grad()
def in_transformers(folder, expanded):
    """Give Transformers' refusal, or how far it is from the expanded weights in either mode."""
    (kind,) = json.loads(Path(folder, "config.json").read_text())["architectures"]
    kind = getattr(transformers, kind.replace("KimiK25", "Kimi_K25"))
    card, logits = Path(folder, "README.md").read_text(), []
    dtype = torch.bfloat16 if 'Transformers needs `dtype="bfloat16"`' in card else torch.float32
    for dequantize in False, True:
        settings = transformers.CompressedTensorsConfig(dequantize=dequantize)
        try:
            model = kind.from_pretrained(folder, dtype=dtype, quantization_config=settings)
        except Exception as error:
            if dequantize and '"group_1"' in Path(folder, "config.json").read_text():
                break  # in that mode it knows one size of group, and stops at any other
            return {"refusal": str(error)}
        for module in model.modules():  # the expanded model does not round its inputs
            if scheme := getattr(module, "quantization_scheme", None):
                scheme.input_activations = None
        logits.append(model(IDS).logits)
    plain = (
        oracle.load(expanded)
        if dtype == torch.float32
        else kind.from_pretrained(expanded, dtype=dtype)
    )
    expected = plain(IDS).logits
    return {"distance": float((torch.cat(logits) - expected).abs().max())}


if __name__ == "__main__":
    os.environ["VLLM_TARGET_DEVICE"] = "cpu"
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    for line in sys.stdin:
        try:
            answer = globals()[sys.argv[1]](*json.loads(line))
        except Exception:
            answer = {"traceback": traceback.format_exc()}
        print(json.dumps(answer), file=answers)
