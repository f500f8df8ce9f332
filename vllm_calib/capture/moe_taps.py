"""The taps of one MoE layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts

from vllm_calib.capture.rows import Rows
from vllm_calib.capture.tap import ColumnTap, DenseTap, Tap
from vllm_calib.defaults import MAX_DOMAINS
from vllm_calib.errors import CalibError
from vllm_calib.kernels import expert_column_totals, output_totals, router_totals
from vllm_calib.kernels.expert_epilogue import Epilogue
from vllm_calib.kernels.routing import Routing


class RouterTap(Tap):
    """Readers get the logits, the top-k weights and the top-k ids. Totals: weights, scores."""

    def __call__(self, logits: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> None:
        if logits.shape[1] != self.shape[-1]:
            raise CalibError(f"the router of {self.site} does not have one logit for each expert")
        if self.totals:
            kernels, rows = router_totals, self.rows
            add = kernels.router_totals_triton if logits.is_cuda else kernels.router_totals_torch
            known = rows.mask, rows.domains, rows.positions
            add(logits, topk_weights, topk_ids, *known, **self.totals)
        for read in self.readers:
            read(logits, topk_weights, topk_ids)


class ExpertInputTap(ColumnTap):
    """Readers get the input and the top-k ids. Totals: squares, weighted_squares, maxima."""

    def read(self, x: Tensor, routing: Routing) -> None:
        if self.totals:
            on_gpu = expert_column_totals.expert_column_totals_triton
            add = on_gpu if x.is_cuda else expert_column_totals.expert_column_totals_torch
            add(x, routing, self.rows.mask, **self.totals)
        for read in self.readers:
            read(x, routing.topk_ids)


class ExpertOutputTap(Tap):
    """Readers get the fused output, the epilogue and the routing. Totals: saliency, maxima."""

    def __init__(self, site: str, rows: Rows, experts: int, top_k: int) -> None:
        super().__init__(site, rows, (MAX_DOMAINS, experts), top_k)
        self.requests: list[Callable[[Routing], dict[str, Tensor]]] = []
        """Called before the GEMM. Each returns more fields for the epilogue."""

    @property
    def used(self) -> bool:
        return super().used or bool(self.requests)

    def epilogue(self, routing: Routing, tiles: int) -> Epilogue:
        fields = {}
        if self.totals:
            shape, device = (tiles, routing.topk_ids.numel()), routing.topk_ids.device
            fields["partial_squares"] = torch.empty(shape, dtype=torch.float32, device=device)
            if "maxima" in self.totals:
                fields["partial_maxima"] = torch.empty_like(fields["partial_squares"])
        for request in self.requests:
            fields |= request(routing)
        return Epilogue(**fields)

    def read(self, fused: Tensor, epilogue: Epilogue, routing: Routing) -> None:
        if self.totals:
            kernels = output_totals
            add = kernels.output_totals_triton if fused.is_cuda else kernels.output_totals_torch
            add(epilogue, routing, self.rows.mask, self.rows.domains, **self.totals)
        for read in self.readers:
            read(fused, epilogue, routing)


class MoeTaps:
    def __init__(self, site: str, layer: Any, rows: Rows, hidden_size: int) -> None:
        self.site = site
        self.experts, self.top_k = layer.global_num_experts, layer.top_k
        self.width = layer.hidden_size
        self.router = RouterTap(site, rows, (MAX_DOMAINS, 2, self.experts), self.top_k)
        self.gate_up, self.down = (
            ExpertInputTap(f"{site}.{name}", rows, (self.experts, width), self.top_k)
            for name, width in [
                ("gate_up_proj", self.width),
                ("down_proj", layer.intermediate_size_per_partition),
            ]
        )
        self.output = ExpertOutputTap(site, rows, self.experts, self.top_k)
        self.block_input, self.block_output = (DenseTap(site, rows, hidden_size) for _ in range(2))
        self._running: tuple[Epilogue, Routing] | None = None

    def attach(self, layer: Any) -> None:
        if self.router.used:
            layer.router.calib_tap = self.router
        if self.gate_up.used or self.down.used or self.output.used:
            _triton_experts(self.site, layer).calib_tap = self
        if self.block_input.used:
            layer.runner.calib_input_tap = self.block_input
        if self.block_output.used:
            _require_true_scale(self.site, layer)
            layer.runner.calib_output_tap = self.block_output

    # TritonExperts calls these two, before and after its second GEMM.

    def read_inputs(
        self,
        x: Tensor,
        intermediate: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        sorted_pairs: Tensor | None,
        block_experts: Tensor,
        padded_pairs: Tensor,
        config: dict[str, int],
    ) -> Epilogue | None:
        blocks = sorted_pairs, block_experts, padded_pairs, config["BLOCK_SIZE_M"]
        routing = Routing(topk_weights, topk_ids, *blocks)
        self.gate_up.read(x, routing)
        self.down.read(intermediate, routing)
        epilogue = self.output.epilogue(routing, -(-self.width // config["BLOCK_SIZE_N"]))
        self._running = epilogue, routing
        return epilogue if any(field is not None for field in epilogue) else None

    def read_outputs(self, fused: Tensor) -> None:
        running, self._running = self._running, None
        assert running is not None
        self.output.read(fused, *running)


def _require_true_scale(name: str, layer: Any) -> None:
    runner = layer.runner
    scaled = runner.routed_scaling_factor != 1 and runner.shared_experts is not None
    if scaled and layer.moe_config.in_dtype == torch.float16:
        raise CalibError(
            f"in float16, vLLM shrinks the output of {name} to avoid overflow: "
            "use another --dtype for block outputs"
        )


def _triton_experts(name: str, layer: Any) -> Any:
    experts = getattr(layer.quant_method.moe_kernel, "fused_experts", None)
    if type(experts) is not TritonExperts:
        backend = type(experts or layer.quant_method).__name__
        raise CalibError(f"{name} runs on {backend}, and only the Triton MoE backend has taps")
    if layer.apply_router_weight_on_input:
        raise CalibError(f"{name} scales its experts' input by the routing weight before the tap")
    return experts
