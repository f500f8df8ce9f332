"""The taps of one MoE layer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.distributed import get_dp_group, get_ep_group
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.activation import MoEActivation

from vllm_calib.config.defaults import MAX_DOMAINS
from vllm_calib.kernels import expert_gemm, stored_epilogue
from vllm_calib.kernels.expert_epilogue import Epilogue
from vllm_calib.kernels.gated_epilogue import LARGEST_BLOCK, GatedEpilogue
from vllm_calib.kernels.pair_totals import Pairs
from vllm_calib.kernels.routing import Routing
from vllm_calib.worker.capture.taps.expert_shares import ExpertShares
from vllm_calib.worker.capture.taps.experts import ExpertInputTap, ExpertOutputTap, RouterTap
from vllm_calib.worker.capture.taps.ranks import Ranks
from vllm_calib.worker.capture.taps.rows import Rows
from vllm_calib.worker.capture.taps.side_stream import SideStream
from vllm_calib.worker.capture.taps.tap import DenseTap, Tap
from vllm_calib.worker.overrides import moe_backends


class ExpertPass(NamedTuple):
    """Holds what one call of the experts has shown so far."""

    given: Routing
    routing: Routing
    """With this worker's numbers for the experts."""
    tiles: int
    is_fused: bool = False
    """Whether the first GEMM has taken the intermediate's totals."""
    epilogue: Epilogue = Epilogue()


class MoeTaps:
    def __init__(
        self,
        site: str,
        layer: Any,
        shares: ExpertShares,
        ranks: Ranks,
        block_rows: Rows,
        expert_rows: Rows,
        hidden_size: int,
        side: SideStream,
    ) -> None:
        self.site, self.shares = site, shares
        self.top_k, self.width = top_k, width = layer.top_k, layer.hidden_size
        self.is_chunked, self.is_gathered = layer.is_sequence_parallel, layer.moe_config.dp_size > 1

        routed = ranks.undivided(layer.logical_num_experts, self.is_chunked)
        shape = MAX_DOMAINS, 2, routed.experts.length
        self.router = RouterTap(site, block_rows, shape, routed, top_k)
        owned, computed = shares.owned, shares.computed
        assert computed.columns is not None
        self.gate_up = ExpertInputTap(
            f"{site}.gate_up_proj", expert_rows, width, owned, owned, top_k
        )
        self.down = ExpertInputTap(
            f"{site}.down_proj", expert_rows, computed.columns.size, computed, owned, top_k
        )
        self.output = ExpertOutputTap(site, expert_rows, owned, top_k)
        self.block_input, self.block_output = (
            DenseTap(site, block_rows, hidden_size, ranks.whole_rows(self.is_chunked))
            for _ in range(2)
        )
        self.side = side
        self.gate_up.launch = self.down.launch = side.beside_gemm
        self.has_all_experts = layer.expert_map is None
        self.weights_input = layer.apply_router_weight_on_input
        """If so, the experts' input and output are taken with the routing weight in them."""
        self._input: Tensor | None = None
        self._pass: ExpertPass | None = None

    def attach(
        self, layer: Any, gate: Tap | None, output_dtype: torch.dtype, one_stream: bool
    ) -> None:
        """Connect the taps that are in use to the layer.

        `gate` reads the router's input, if vLLM calls that layer inside the experts' op.
        """
        self.output_dtype = output_dtype
        if self.router.used:
            moe_backends.router_of(self.site, layer).calib_tap = self.router
        if self.gate_up.used or self.down.used or self.output.used:
            experts = moe_backends.experts_of(self.site, layer)
            experts.calib_tap = self
            self.fp8_blocks = experts.block_shape if experts.quant_config.use_fp8_w8a8 else None
            # The experts join these, unless their tensors could change on the way there.
            if not (self.is_gathered or layer.enable_eplb):
                for tap in filter(None, [gate, self.router]):
                    tap.launch = self.side.beside_routing
        if self.block_input.used:
            layer.runner.calib_input_tap = self.block_input
        if self.block_output.used:
            moe_backends.require_true_scale(self.site, layer)
            layer.runner.calib_output_tap = self.block_output
        if one_stream and layer.runner.shared_experts is not None:
            # Collectives of one group must not race each other on two streams.
            layer.runner.shared_experts._stream = None

    # vLLM calls these six in order: before it quantizes the input, thrice before the first GEMM,
    # and around the second.

    def keep_input(self, x: Tensor) -> None:
        self._input = x

    def gemm(
        self, first: Tensor, second: Tensor, load: float
    ) -> tuple[Callable[..., None], dict[str, int]] | None:
        """Offer a kernel and its tiles in place of vLLM's, if ours takes these matrices.

        `load` is an expert's mean number of rows.
        """
        if not all(expert_gemm.takes(each, self.fp8_blocks) for each in (first, second)):
            return None
        config = expert_gemm.config_for(first, load)
        return (expert_gemm.expert_gemm, config) if config else None

    def read_input(
        self,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        sorted_pairs: Tensor | None,
        block_experts: Tensor,
        padded_pairs: Tensor,
        config: dict[str, int],
    ) -> None:
        unquantized, self._input = self._input, None
        assert unquantized is not None
        if x.dtype != unquantized.dtype and self.gate_up.used:
            x = self._gathered(unquantized)
            x = x * topk_weights.to(x.dtype) if self.weights_input else x
        if self.weights_input:
            topk_weights = torch.ones_like(topk_weights)
        blocks = sorted_pairs, block_experts, padded_pairs
        given = Routing(topk_weights, topk_ids, *blocks, config["BLOCK_SIZE_M"])
        routing = self.shares.routed(given)
        self._pass = ExpertPass(given, routing, -(-self.width // config["BLOCK_SIZE_N"]))
        self.gate_up.add(x, routing)
        for read in self.gate_up.readers:
            read(x, routing.topk_ids)

    def gated_epilogue(self, activation: MoEActivation, result: Tensor) -> GatedEpilogue | None:
        assert self._pass is not None
        # The GEMM leaves early for another worker's expert, whose rows would then be stale.
        if activation is not MoEActivation.SILU or not self.has_all_experts:
            return None
        if self._pass.given.block_size > LARGEST_BLOCK:
            return GatedEpilogue(result, self.down.rows.mask)
        self._pass = self._pass._replace(is_fused=True)
        return GatedEpilogue(result, self.down.rows.mask, **self.down.totals)

    def read_intermediate(self, x: Tensor) -> Epilogue | None:
        assert self._pass is not None
        (given, routing, tiles, is_fused, _), is_partial = self._pass, self.shares.is_partial
        self.side.release()
        if not is_fused:
            self.down.add(x, given if is_partial else routing)
        if self.down.readers and is_partial:
            x = self.shares.group.all_gather(x, 1)
        for read in self.down.readers:
            read(x, routing.topk_ids)

        if is_partial and self.output.used:
            shape = *given.topk_ids.shape, self.width
            epilogue = Epilogue(outputs=x.new_empty(shape, dtype=self.output_dtype))
        else:
            epilogue = self.output.epilogue(routing, tiles)
        self._pass = self._pass._replace(epilogue=epilogue)
        return epilogue if any(field is not None for field in epilogue) else None

    def sum_products(self, products: Tensor, total: Tensor) -> None:
        ended, self._pass = self._pass, None
        assert ended is not None
        routing, epilogue = ended.routing, ended.epilogue
        self.side.join()  # the sum may overwrite the input and the intermediate
        if self.shares.is_partial and epilogue.outputs is not None:
            # Norms and maxima of partial sums do not add up.
            whole, kernels = self.shares.group.all_reduce(epilogue.outputs), stored_epilogue
            epilogue = self.output.epilogue(routing, -(-self.width // kernels.TILE_COLUMNS))
            finish = (
                kernels.stored_epilogue_triton if whole.is_cuda else kernels.stored_epilogue_torch
            )
            finish(epilogue, whole.flatten(0, 1))
        self.output.add(epilogue, routing, products, total, self._pairs(ended, epilogue))
        for read in self.output.readers:
            read(total, epilogue, routing)

    def _pairs(self, ended: ExpertPass, epilogue: Epilogue) -> Pairs | None:
        if (totals := self.output.pairs) is None:
            return None
        squares, ids = epilogue.partial_squares, ended.routing.topk_ids.flatten()
        if squares is None:  # this worker owns no expert
            squares = ids.new_zeros((1, len(ids)), dtype=torch.float32)
        if not self.has_all_experts:  # each worker has made only its own experts' outputs
            squares = self.shares.group.all_reduce(torch.where(ids >= 0, squares.sum(0), 0)[None])
        return Pairs(totals, squares, self.shares.logical(ended.given.topk_ids))

    def _gathered(self, x: Tensor) -> Tensor:
        """Gather the ranks' rows, as vLLM has gathered the quantized ones."""
        if not self.is_gathered:
            return x
        sizes = get_forward_context().dp_metadata.get_chunk_sizes_across_dp_rank()
        group = get_ep_group() if self.is_chunked else get_dp_group()
        return group.all_gatherv(x.contiguous(), 0, sizes)
