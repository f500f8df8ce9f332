"""Find every place in a model that can be tapped, and connect those that are wanted."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe import FusedMoE
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    LinearBase,
    ReplicatedLinear,
    RowParallelLinear,
)
from vllm.model_executor.models.interfaces import supports_multimodal

from vllm_calib.errors import CalibError
from vllm_calib.models.families import family_of
from vllm_calib.quantization.hessians import Activation, named_activation
from vllm_calib.statistics.fields import TapSource
from vllm_calib.worker.capture.taps.attention import CacheTaps, LatentTaps
from vllm_calib.worker.capture.taps.expert_shares import ExpertShares, logical_ids_of
from vllm_calib.worker.capture.taps.moe import MoeTaps
from vllm_calib.worker.capture.taps.ranks import Ranks
from vllm_calib.worker.capture.taps.row_exchange import RowExchange
from vllm_calib.worker.capture.taps.rows import Rows
from vllm_calib.worker.capture.taps.side_stream import SideStream
from vllm_calib.worker.capture.taps.tap import ColumnTap, DenseTap, Tap

CALL_THEIR_TAP = {ReplicatedLinear.forward, ColumnParallelLinear.forward}
"""A subclass with a forward of its own may take a fast path around the tap."""


class ModelTaps:
    """Lists a model's taps, in the model's order. A pipeline stage has its own layers only."""

    def __init__(self, runner: Any, rows: Rows, ranks: Ranks, is_cut: bool) -> None:
        config, parallel, model = runner.model_config, runner.parallel_config, runner.model
        self.rows, self.ranks, self.dtype = rows, ranks, config.dtype
        # Sites are named from the language model on, and a vision tower has none.
        model = model.get_language_model() if supports_multimodal(model) else model
        self.modules: dict[str, Any] = dict(model.named_modules())
        layers = {n: module for n, module in self.modules.items() if isinstance(module, FusedMoE)}
        is_stage = parallel.pipeline_parallel_size > 1 or runner.calib_stages is not None
        self.has_experts = bool(layers) or (config.is_moe and is_stage)

        self.exchange: RowExchange | None = None
        block_rows = expert_rows = rows
        if layers and parallel.data_parallel_size > 1:
            if len(chunks := {layer.sp_size for layer in layers.values()}) > 1:
                raise CalibError("only some of this model's MoE layers are sequence-parallel")
            self.exchange = RowExchange(rows, ranks, *chunks)
            block_rows, expert_rows = self.exchange.chunk, self.exchange.gathered
        self.most_rows = len(expert_rows.mask)
        side = SideStream(rows.mask.device)
        self.moe = [
            MoeTaps(
                name,
                layer,
                ExpertShares(layer, logical_ids_of(runner, layer)),
                ranks,
                block_rows,
                expert_rows,
                config.get_hidden_size(),
                side,
            )
            for name, layer in layers.items()
        ]

        self.linear: list[DenseTap] = []
        blocks = tuple(f"{name.rpartition('.')[0]}." for name in layers)
        uncalled = family_of(config.architecture).uncalled
        for name, module in self.modules.items():
            if isinstance(module, LinearBase | nn.Linear) and not name.endswith(uncalled):
                seen = block_rows if name.startswith(blocks) else rows
                self.linear.append(self._linear_tap(name, module, seen))

        self.by_module = {self.modules[tap.site]: tap for tap in self.linear}
        self.attention: list[CacheTaps | LatentTaps] = []
        for name, module in self.modules.items():
            if isinstance(module, MLAAttention):
                latent = self.by_module[module.kv_b_proj]
                self.attention.append(LatentTaps(name, module, latent, ranks))
            elif isinstance(module, Attention) and module.kv_sharing_target_layer_name is None:
                self.attention.append(CacheTaps(name, module, rows, ranks, config))

        # vLLM gives lm_head only the rows it samples from, so this tap takes the model's output.
        self.output: DenseTap | None = None
        if ranks.is_last_stage:
            width = config.get_hidden_size()
            self.output = DenseTap("lm_head", rows, width, ranks.divided(width))
        self.is_cut = is_cut

    def of(self, source: TapSource) -> Iterable[Tap]:
        by_source: dict[TapSource, Iterable[Tap]] = {
            "inputs": self._inputs(),
            "cache": (tap for layer in self.attention for tap in (layer.key, layer.value)),
            "router": (layer.router for layer in self.moe),
            "expert inputs": (layer.gate_up for layer in self.moe),
            "expert outputs": (layer.output for layer in self.moe),
            "block outputs": (layer.block_output for layer in self.moe),
        }
        return by_source[source]

    def _inputs(self) -> Iterator[ColumnTap]:
        """Yield a tap for the input of every matrix product.

        A model cut short never reaches lm_head.
        """
        yield from self.linear
        yield from (taps.query for taps in self.attention if isinstance(taps, LatentTaps))
        for layer in self.moe:
            yield from (layer.gate_up, layer.down)
        if self.output is not None and not self.is_cut:
            yield self.output

    def activation_of(self, moe: MoeTaps) -> Activation:
        """Give a layer's activation in a form that outlasts the layer's weights."""
        layer = self.modules[moe.site]
        biases = getattr(layer, "w13_bias", None)
        if layer.activation.value == "silu" and biases is None and self.rows.mask.is_cuda:
            return _silu_in_one_kernel
        return named_activation(layer.activation.value, None if biases is None else biases.clone())

    @property
    def output_dtype(self) -> torch.dtype:
        """Choose a dtype for unweighted expert outputs.

        They could overflow float16 where weighted ones fit.
        """
        return torch.bfloat16 if self.dtype == torch.float16 else self.dtype

    def attach(self) -> None:
        elsewhere = [taps.latent for taps in self.attention if isinstance(taps, LatentTaps)]
        for tap in (tap for tap in self.linear if tap.used and tap not in elsewhere):
            module = self.modules[tap.site]
            if isinstance(module, RowParallelLinear) or type(module).forward in CALL_THEIR_TAP:
                module.calib_tap = tap
            else:
                module.register_forward_pre_hook(tap.before_module)
        for taps in self.attention:
            taps.attach(self.modules[taps.site])
        gathers = any(tap.readers and tap.columns.is_shard for tap in self.linear)
        for layer in self.moe:
            module = self.modules[layer.site]
            gate = self.by_module.get(module.runner.gate)
            layer.attach(module, gate, self.output_dtype, one_stream=gathers)

    def _linear_tap(self, name: str, module: Any, rows: Rows) -> DenseTap:
        width = module.input_size if isinstance(module, LinearBase) else module.in_features
        if rows is not self.rows:
            return DenseTap(name, rows, width, self.ranks.whole_rows(rows_differ=True))
        shards = module.tp_size if isinstance(module, RowParallelLinear) else 1
        return DenseTap(name, rows, width, self.ranks.divided(width, shards, len(self.linear)))


def _silu_in_one_kernel(expert: int, product: torch.Tensor) -> torch.Tensor:
    result = product.new_empty(len(product), product.shape[1] // 2)
    torch.ops._C.silu_and_mul(result, product)
    return result
