"""Compute a layer's routed experts in place of the model's own code, and show them to the taps."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vllm_calib.config.defaults import MAX_DOMAINS
from vllm_calib.errors import CalibError
from vllm_calib.kernels import stored_epilogue
from vllm_calib.kernels.pair_totals import Pairs
from vllm_calib.kernels.routing import Routing
from vllm_calib.models.derived.skeleton import expert_matrices
from vllm_calib.quantization.hessians import Activation
from vllm_calib.store.shares import IndexRange, Share
from vllm_calib.worker.capture.taps.experts import ExpertInputTap, ExpertOutputTap, RouterTap
from vllm_calib.worker.capture.taps.ranks import Columns
from vllm_calib.worker.capture.taps.rows import Rows
from vllm_calib.worker.capture.taps.tap import DenseTap

BLOCK_PAIRS = 64
PROVEN_TOKENS = 4
TOLERANCES = {4: 1e-4, 2: 3e-2}
"""How far our experts may be from the model's own, by the bytes of the dtype."""
ONE = Share(IndexRange.whole(1))
WHOLE_ROWS = Columns(ONE, slice(None), ONE, False)


class TappedExperts:
    """It has the taps that vLLM's `MoeTaps` has, so the same collectors serve both."""

    def __init__(
        self, site: str, module: Any, top_k: int, hidden: int, scale: float, rows: Rows
    ) -> None:
        """`scale` is a factor in all routing weights, which the statistics leave out."""
        self.site, self.module, self.top_k, self.scale = site, module, top_k, scale
        self.experts, self.width, inner = expert_matrices(module)[1].shape
        every = Share(IndexRange.whole(self.experts))
        self.router = RouterTap(site, rows, (MAX_DOMAINS, 2, self.experts), every, top_k)
        self.gate_up = ExpertInputTap(f"{site}.gate_up_proj", rows, self.width, every, every, top_k)
        self.down = ExpertInputTap(f"{site}.down_proj", rows, inner, every, every, top_k)
        self.output = ExpertOutputTap(site, rows, every, top_k)
        self.block_output = DenseTap(site, rows, hidden, WHOLE_ROWS)
        self.logits: Tensor | None = None
        """The router's, for the step that is running."""
        self.is_proven = False
        self.round_input: Callable[[Tensor], Tensor] | None = None
        self.round_middle: Callable[[Tensor], Tensor] | None = None

    def compute(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """`x` has a row for each real token. `chosen` and `weights` have its top k."""
        if not self.is_proven and int(chosen.max()) >= self.experts:
            raise CalibError(f"the router of {self.site} also chooses experts without matrices")
        ids = chosen.flatten()
        order = ids.argsort(stable=True)
        sorted_ids, places = ids[order], torch.empty_like(order)
        places[order] = torch.arange(len(order), device=order.device)
        ends = torch.searchsorted(sorted_ids, torch.arange(1, self.experts + 1, device=ids.device))
        module, (first, second) = self.module, expert_matrices(self.module)

        rounded = self.round_input(x) if self.round_input else x
        product = _grouped_product(rounded[order // self.top_k], first, ends)
        if module.has_bias:
            product += _first_bias(module)[sorted_ids]
        middle = _activate(module, product)
        outputs = _grouped_product(
            self.round_middle(middle) if self.round_middle else middle, second, ends
        )
        if module.has_bias:
            outputs += module.down_proj_bias[sorted_ids]
        if getattr(module, "has_post_expert_norm", False):
            outputs = module._apply_post_expert_norm(outputs, sorted_ids)

        routing = _routing(chosen, weights.float() / self.scale, order, sorted_ids, ends)
        self._read_inputs(x, middle[places] if self.down.used else middle, routing)
        total = self._sum_outputs(outputs[places], weights, routing)
        if not (self.is_proven or self.round_input):
            count = PROVEN_TOKENS if self.gate_up.used else 1  # a pass that only scores is short
            self._prove(*(each[:count] for each in (x, chosen, weights, total)))
        return total

    def activation(self) -> Activation:
        """Give the model's own activation, in a form that outlasts the layer's weights."""
        large = (x for name, x in self.module.named_parameters() if name.endswith("_proj"))
        shared = self.module.config, vars(self.module).get("forward")
        memo: dict[int, Any] = dict.fromkeys(map(id, large)) | {id(x): x for x in shared}
        module = copy.deepcopy(self.module, memo)

        def activate(expert: int, product: Tensor) -> Tensor:
            if module.has_gate and not module.is_concatenated:
                product = torch.stack(product.chunk(2, 1), 2).flatten(1)
            bias = _first_bias(module)[expert] if module.has_bias else None
            return _activate(module, product if bias is None else product + bias)

        return activate

    def _read_inputs(self, x: Tensor, middle: Tensor, routing: Routing) -> None:
        if self.router.used:
            logits, self.logits = self.logits, None
            if logits is None:  # and then no statistic asks for the scores
                logits = x.new_zeros(len(x), self.experts)
            self.router(logits.contiguous(), routing.topk_weights, routing.topk_ids)
        for tap, rows in (self.gate_up, x), (self.down, middle):
            tap.add(rows, routing)
            for read in tap.readers:
                read(rows, routing.topk_ids)

    def _sum_outputs(self, outputs: Tensor, weights: Tensor, routing: Routing) -> Tensor:
        """`outputs` has a row for each token and choice, without the routing weight."""
        tap, kernels = self.output, stored_epilogue
        epilogue, pairs = tap.epilogue(routing, -(-self.width // kernels.TILE_COLUMNS)), None
        if tap.used:
            on_gpu = outputs.is_cuda
            (kernels.stored_epilogue_triton if on_gpu else kernels.stored_epilogue_torch)(
                epilogue, outputs
            )
        if tap.pairs is not None and epilogue.partial_squares is not None:
            pairs = Pairs(tap.pairs, epilogue.partial_squares, routing.topk_ids)
        products = outputs.unflatten(0, routing.topk_ids.shape)
        total = outputs.new_empty(len(products), self.width)
        tap.add(epilogue, routing, products.mul_(weights[..., None]), total, pairs)
        return total

    def _prove(self, x: Tensor, chosen: Tensor, weights: Tensor, total: Tensor) -> None:
        """Compare a few tokens with the model's own code for its experts."""
        own = type(self.module).forward(self.module, x, chosen, weights).float()
        if (total - own).norm() > TOLERANCES[x.itemsize] * own.norm():
            raise CalibError(f"{self.site} computes more than Transformers' common interface says")
        self.is_proven = True


def _first_bias(module: Any) -> Tensor:
    return module.gate_up_proj_bias if module.has_gate else module.up_proj_bias


def _activate(module: Any, product: Tensor) -> Tensor:
    return module._apply_gate(product) if module.has_gate else module.act_fn(product)


def _grouped_product(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Multiply each expert's run of rows, which stops at its entry in `ends`, by its matrix."""
    rows = rows.to(matrices.dtype)
    is_aligned = matrices.shape[1] % 8 == matrices.shape[2] % 8 == 0
    if rows.is_cuda and rows.dtype == torch.bfloat16 and is_aligned:
        return torch.nn.functional.grouped_mm(rows, matrices.mT, offs=ends.int())
    runs = rows.tensor_split(ends[:-1].tolist())
    return torch.cat([run @ matrix.T for run, matrix in zip(runs, matrices, strict=True)])


def _routing(
    chosen: Tensor, weights: Tensor, order: Tensor, sorted_ids: Tensor, ends: Tensor
) -> Routing:
    """Deal the sorted pairs into blocks of one expert each, as the taps' kernels take them."""
    counts = ends.diff(prepend=ends.new_zeros(1))
    blocks = (counts + BLOCK_PAIRS - 1) // BLOCK_PAIRS
    block_ends, most_blocks = blocks.cumsum(0), len(order) // BLOCK_PAIRS + len(ends)
    shifts = (block_ends - blocks) * BLOCK_PAIRS - (ends - counts)
    pairs = order.new_full((most_blocks * BLOCK_PAIRS,), len(order))
    pairs[torch.arange(len(order), device=order.device) + shifts[sorted_ids]] = order
    each_block = torch.arange(most_blocks, device=order.device)
    experts = torch.searchsorted(block_ends, each_block, right=True).clamp_(max=len(ends) - 1)
    used = (block_ends[-1:] * BLOCK_PAIRS).int()
    choices = weights.contiguous(), chosen.int().contiguous()
    return Routing(*choices, pairs.int(), experts.int(), used, BLOCK_PAIRS)
