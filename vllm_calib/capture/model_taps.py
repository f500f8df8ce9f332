"""Find every place in a model that can be tapped, and connect those that are wanted."""

from collections.abc import Iterator

import torch
from torch import nn
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe import FusedMoE
from vllm.model_executor.layers.linear import LinearBase

from vllm_calib.capture.moe_taps import MoeTaps
from vllm_calib.capture.rows import Rows
from vllm_calib.capture.tap import ColumnTap, DenseTap


class ModelTaps:
    """Each list is in the model's order."""

    def __init__(
        self, model: nn.Module, rows: Rows, hidden_size: int, dtype: torch.dtype, is_cut: bool
    ) -> None:
        self.rows, self.dtype, self.is_cut = rows, dtype, is_cut
        self.linear: list[DenseTap] = []
        self.moe: list[MoeTaps] = []
        self.cached: dict[str, tuple[DenseTap, DenseTap]] = {}
        """Keys and values, by attention layer."""
        for name, module in model.named_modules():
            if isinstance(module, LinearBase):
                self.linear.append(DenseTap(name, rows, module.input_size))
            elif isinstance(module, nn.Linear):
                self.linear.append(DenseTap(name, rows, module.in_features))
            elif isinstance(module, FusedMoE):
                self.moe.append(MoeTaps(name, module, rows, hidden_size))
            elif isinstance(module, Attention) and module.kv_sharing_target_layer_name is None:
                self.cached[name] = (
                    DenseTap(f"{name}.key", rows, module.num_kv_heads * module.head_size),
                    DenseTap(f"{name}.value", rows, module.num_kv_heads * module.head_size_v),
                )
        # vLLM gives lm_head only the rows it samples from, so this tap takes the model's output.
        self.output = DenseTap("lm_head", rows, hidden_size)

    def inputs(self) -> Iterator[ColumnTap]:
        """The input of every matrix product. A cut model never makes that of lm_head."""
        yield from self.linear
        for layer in self.moe:
            yield from (layer.gate_up, layer.down)
        if not self.is_cut:
            yield self.output

    @property
    def output_dtype(self) -> torch.dtype:
        """For unweighted expert outputs, which could overflow float16 where weighted ones fit."""
        return torch.bfloat16 if self.dtype == torch.float16 else self.dtype

    def attach(self, model: nn.Module) -> None:
        modules: dict = dict(model.named_modules())
        for tap in self.linear:
            if tap.used and isinstance(modules[tap.site], LinearBase):
                modules[tap.site].calib_tap = tap
            elif tap.used:
                modules[tap.site].register_forward_pre_hook(tap.before_module)
        for layer in self.moe:
            layer.attach(modules[layer.site])
        for name, (keys, values) in self.cached.items():
            if keys.used:
                modules[name].calib_key_tap, modules[name].calib_value_tap = keys, values
