"""Intel Neural Compressor's own convert(), on vLLM's live model, with no Gaudi.

Its configuration, module choice, file reader, scales and patched linear layers are real. These
stand in: the device's type, two FP8 kernels, and the modules that vLLM's Gaudi plugin adds, which
have that plugin's names and never run.
"""

import importlib
import os
import sys
from unittest.mock import MagicMock

import torch
from torch import nn

from helpers.processes import ROOT, run

INC = "neural_compressor.torch.algorithms.fp8_quant"
PRODUCTS = {
    "matmul_qk": "Matmul",
    "matmul_av": "Matmul",
    "batch2block_matmul": "B2BMatmul",
    "block2batch_matmul": "B2BMatmul",
    "softmax": "Softmax",
    "fused_scaled_dot_product_attention": "ModuleFusedSDPA",
}


def installed(version):
    """In a folder of its own and without its requirements, so the environment stays as it is."""
    folder = ROOT / ".work" / f"neural-compressor-{version}"
    if not folder.exists():
        packages = f"neural-compressor-pt=={version}", "prettytable==3.16.0", "wcwidth==0.2.13"
        draft = folder.with_name(f"{folder.name}.{os.getpid()}")
        options = "--no-deps", "--no-compile", "--target", draft
        run(sys.executable, "-m", "pip", "install", *options, *packages)
        draft.rename(folder)
    return str(folder)


def _module(kind, **members):
    module = type(kind, (nn.Module,), {"fetch_from_cache": None})()
    for name, member in members.items():
        setattr(module, name, member)
    return module


def _add_plugin_modules(model):
    from vllm.model_executor.layers.attention import Attention, MLAAttention
    from vllm.model_executor.layers.fused_moe import FusedMoE

    for module in list(model.modules()):
        if isinstance(module, Attention | MLAAttention):
            caches = ["k_cache", "v_cache"] if isinstance(module, Attention) else ["latent_cache_k"]
            parts = PRODUCTS | dict.fromkeys(caches, "VLLMKVCache")
            # The engine's own impl stays in __dict__, which is looked at first.
            module._modules["impl"] = _module("Impl", **{n: _module(k) for n, k in parts.items()})
        elif isinstance(module, FusedMoE):
            lists = {
                f"{name}_list": nn.ModuleList(
                    _module("MoeMatmul", weight=w) for w in getattr(module, f"{name}_weight").data
                )
                for name in ("w13", "w2")
            }
            experts = module.local_num_experts
            module.moe_op = _module("VllmMixtureOfExpertsOp", num_experts=experts, **lists)
        elif hasattr(module, "rotary_emb") and "mla_attn" in module._modules:
            if "mla_attn" in (wrapper := module.mla_attn)._modules:
                for name in [name for name in module._modules if "_proj" in name]:
                    if hasattr(wrapper, name):
                        delattr(module, name)
        elif type(module).__name__ == "RowParallelLinear":  # for 3.4, from Intel's fork of vLLM
            from vllm.distributed import tensor_model_parallel_all_reduce

            module.resolve_input = lambda x: x
            module.collective_func = tensor_model_parallel_all_reduce


def _kernels():
    def cast(x, inverse, _stochastic, _amax, kind):
        return (x * inverse).clamp(-448, 448).to(kind), None

    def gemm(a, _ta, b, _tb, _out, kind, scale_a, scale_b, *_):
        return (a.float() @ b.float() * scale_a * scale_b).to(kind)

    cast.scalar, gemm.scalar = cast, gemm
    return MagicMock(cast_to_fp8_v2=cast, fp8_gemm_v2=gemm)


def _pretend(folder, device):
    import transformers.modeling_utils
    from transformers.pytorch_utils import Conv1D

    sys.path.append(folder)
    transformers.modeling_utils.Conv1D = Conv1D  # where 3.4 looks for it
    # The CPU is detected first. It keeps its name, so tensors stay on it.
    from neural_compressor.torch.utils import auto_accelerator as accelerators

    kind = accelerators.INCAcceleratorType[f"GAUDI{device[1]}"]
    accelerators.CPU_Accelerator.get_inc_accelerator_type = lambda _: kind
    for name in "", ".torch", ".torch.utils", ".torch.utils.experimental":
        sys.modules[f"habana_frameworks{name}"] = MagicMock()
    torch.ops.hpu = _kernels()
    # 3.10's parser refuses these settings on a device that is named "cpu".
    gaudi = MagicMock(current_device_name=lambda: "hpu:0", get_inc_accelerator_type=lambda: kind)
    parser = importlib.import_module(f"{INC}._quant_common.quant_config")
    parser.auto_detect_accelerator = lambda: gaudi
    tables = importlib.import_module(f"{INC}._core.patching_common")
    tables.mod_default_dict.update(tables._mod_default_dict)
    tables.mod_types.update(tables._mod_types)
    settings = importlib.import_module("neural_compressor.torch.quantization.config")
    settings.get_white_list = tables.get_white_list  # 3.4 has none without Intel's driver
    wrappers = f"{INC}._core.quantized_func_wrappers.hpu.hpu_quantized_func_wrapper"
    start = importlib.import_module(wrappers).init_hpu_quantized_func_wrapper_factory
    importlib.import_module(f"{INC}.quantizer").init_quantized_func_wrapper_factory = start


class Reader:
    """A worker extension."""

    def convert(self, folder, settings, device):
        _pretend(folder, device)
        from neural_compressor.torch.quantization import FP8Config, convert

        model = self.model_runner.get_model()
        _add_plugin_modules(model)
        before = dict(model.named_modules())
        convert(model, FP8Config.from_json_file(settings))
        after = model.named_modules(remove_duplicate=False)
        return {
            "kinds": {name: type(module).__name__ for name, module in before.items()},
            "unmeasured": [n for n, m in after if type(m).__name__ == "PatchedUnmeasuredModule"],
        }
