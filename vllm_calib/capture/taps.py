"""Find every matrix product of a model, and connect its input to the statistics."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import FusedMoE
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.linear import LinearBase

from vllm_calib.errors import CalibError
from vllm_calib.kernels.routing import Routing
from vllm_calib.statistics.base import Statistic


class DenseTap:
    def __init__(self, statistics: Sequence[Statistic], site: str, width: int) -> None:
        self.readers = [statistic.dense_reader(site, width) for statistic in statistics]

    def __call__(self, x: Tensor) -> None:
        for read in self.readers:
            read(x)


class ExpertTap:
    def __init__(self, statistics: Sequence[Statistic], name: str, layer: Any) -> None:
        experts, hidden, intermediate = layer.w2_weight.shape
        self.sites = f"{name}.gate_up_proj", f"{name}.down_proj"
        self.input_readers = [s.expert_reader(self.sites[0], hidden, experts) for s in statistics]
        self.intermediate_readers = [
            s.expert_reader(self.sites[1], intermediate, experts) for s in statistics
        ]

    def __call__(self, x: Tensor, intermediate: Tensor, *grouping: Any) -> None:
        routing = Routing(*grouping)
        for read in self.input_readers:
            read(x, routing)
        for read in self.intermediate_readers:
            read(intermediate, routing)


class Taps:
    """All taps of one model."""

    def __init__(self, model: nn.Module, hidden_size: int, statistics: Sequence[Statistic]) -> None:
        self.rows_per_token: dict[str, int] = {}
        """By site: 1, or top-k for experts."""
        for name, module in model.named_modules():
            if isinstance(module, LinearBase):
                module.calib_tap = DenseTap(statistics, name, module.input_size)
                self.rows_per_token[name] = 1
            elif isinstance(module, FusedMoE):
                tap = ExpertTap(statistics, name, module)
                _triton_experts(name, module).calib_tap = tap
                self.rows_per_token |= dict.fromkeys(tap.sites, module.top_k)
            elif isinstance(module, nn.Linear):
                raise CalibError(f"{name} is a plain torch.nn.Linear, which has no tap")
        # vLLM gives lm_head only the rows it samples from, so this tap takes the model's output.
        self.output = DenseTap(statistics, "lm_head", hidden_size)
        self.rows_per_token["lm_head"] = 1


def _triton_experts(name: str, layer: Any) -> Any:
    experts = getattr(layer.quant_method.moe_kernel, "fused_experts", None)
    if type(experts) is not TritonExperts:
        backend = type(experts or layer.quant_method).__name__
        raise CalibError(f"{name} runs on {backend}, and only the Triton MoE backend has taps")
    if layer.apply_router_weight_on_input:
        raise CalibError(f"{name} scales its experts' input by the routing weight before the tap")
    return experts
