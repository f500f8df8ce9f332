"""What vLLM's own code chooses for a card that is only claimed: MAJOR MINOR FOLDER ours|stock.

It prints JSON. The libraries are those of a user's install, with FlashInfer and DeepGEMM.
"""

import json
import os
import sys
from unittest.mock import MagicMock, patch

import torch

from vllm_calib.config import backends

capability, folder = (int(sys.argv[1]), int(sys.argv[2])), sys.argv[3]
given = {}
if sys.argv[4] == "ours":
    os.environ.update(backends.variables(os.environ, {}))
    given = backends.arguments({}, capability, {}, None)

for name in "_C", "_C_stable_libtorch", "_moe_C", "vllm_flash_attn._vllm_fa2_C":
    sys.modules[f"vllm.{name}"] = MagicMock()  # they need the driver
for name in "scaled_mm_supports_fp8", "scaled_mm_supports_block_fp8", "scaled_mm_supports_fp4":
    setattr(torch.ops._C, f"cutlass_{name}", lambda _: True)
torch.ops._C.cutlass_group_gemm_supported = lambda _: True
patch("torch.cuda.get_device_capability", lambda *_: capability).start()

import vllm.platforms  # noqa: E402
from vllm.platforms.cuda import NonNvmlCudaPlatform  # noqa: E402

NonNvmlCudaPlatform.get_device_name = classmethod(lambda *_: "a card")
NonNvmlCudaPlatform.get_device_total_memory = classmethod(lambda *_: 80 << 30)
vllm.platforms._current_platform = NonNvmlCudaPlatform()

from vllm import EngineArgs  # noqa: E402
from vllm.config import set_current_vllm_config  # noqa: E402
from vllm.model_executor.kernels import linear  # noqa: E402
from vllm.model_executor.layers.fused_moe import config as moe  # noqa: E402
from vllm.model_executor.layers.fused_moe.activation import MoEActivation  # noqa: E402
from vllm.model_executor.layers.fused_moe.oracle import fp8, nvfp4, unquantized  # noqa: E402
from vllm.model_executor.layers.quantization.utils import quant_utils as keys  # noqa: E402
from vllm.utils.deep_gemm import is_deep_gemm_supported  # noqa: E402
from vllm.v1.attention.selector import get_attn_backend  # noqa: E402
from vllm.v1.sample.ops.topk_topp_sampler import TopKTopPSampler  # noqa: E402

config = EngineArgs(
    folder, skip_tokenizer_init=True, enforce_eager=True, **given
).create_engine_config()
with set_current_vllm_config(config):
    experts = moe.FusedMoEConfig(
        num_experts=128,
        experts_per_token=8,
        hidden_dim=2048,
        intermediate_size_per_partition=768,
        num_local_experts=128,
        num_logical_experts=128,
        activation=MoEActivation.SILU,
        device="cuda",
        routing_method=moe.RoutingMethodType.Renormalize,
        moe_parallel_config=moe.FusedMoEParallelConfig.make_no_parallel(),
        in_dtype=torch.bfloat16,
    )
    blocks = keys.kFp8Static128BlockSym, keys.kFp8Dynamic128Sym
    found = {
        "attention": get_attn_backend(128, torch.bfloat16, "auto").get_name(),
        "sampler": TopKTopPSampler().forward.__name__.replace("cuda", "flashinfer"),
        "warm-up": "DeepGEMM" * bool(is_deep_gemm_supported()),
        "experts": unquantized.select_unquantized_moe_backend(experts)[0].name,
        "FP8 experts": fp8.select_fp8_moe_backend(experts, *blocks)[0].name,
        "NVFP4 experts": nvfp4.select_nvfp4_moe_backend(experts, keys.kNvfp4Static, None)[0].name,
        "linear": sorted(
            name
            for name in dir(linear)
            if "FlashInfer" in name and name not in vllm.envs.VLLM_DISABLED_KERNELS
        ),
    }
print(json.dumps(found))
