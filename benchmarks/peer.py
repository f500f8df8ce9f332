"""The default statistics in Transformers 5, with grouped expert GEMMs and hooks on the device.

python benchmarks/peer.py RESULT.json REPEATS

It has no padding to mask and no domains, and leaves out lm_head. throughput.py runs it.
"""

import json
import sys
import time
from collections import defaultdict
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen

from yardstick import MODEL, seed

BATCH, BATCHES = (8, 2048), 4
totals: dict[Any, Tensor] = defaultdict(lambda: torch.zeros((), dtype=torch.float64))
norm = partial(torch.linalg.vector_norm, dtype=torch.float32)


def add(site: Any, largest: Tensor | None = None, **sums: Tensor) -> None:
    for name, values in sums.items():
        totals[site, name] = totals[site, name] + values
    if largest is not None:
        totals[site] = torch.maximum(totals[site], largest)


def read_input(module: Any, arguments: tuple[Tensor, ...]) -> None:
    x = arguments[0].flatten(0, -2)
    add(module, norm(x, torch.inf, 0), squares=norm(x, 2, 0).square())


def read_router(module: Any, _: Any, outputs: tuple[Tensor, ...]) -> None:
    scores = outputs[0].softmax(1, dtype=torch.float32).view(*BATCH, -1)
    add(module, scores=scores.sum((0, 1)), sinks=scores[:, 0].sum(0))


def experts(module: Any, x: Tensor, ids: Tensor, weights: Tensor, capture: bool) -> Tensor:
    """Transformers' own steps, without its masks for expert parallelism. No hook reaches inside."""
    ordered, pairs = ids.flatten().sort()
    edges = torch.searchsorted(ordered, torch.arange(module.num_experts + 1))
    rows, ends = x[pairs // ids.shape[1]], edges[1:].int()
    gate, up = torch._grouped_mm(rows, module.gate_up_proj.mT, ends).chunk(2, 1)
    middle = module.act_fn(gate) * up
    outputs = torch._grouped_mm(middle, module.down_proj.mT, ends)
    if capture:
        by_expert = partial(torch.segment_reduce, offsets=edges, unsafe=True, initial=0)
        routed = torch.zeros(len(x), module.num_experts).scatter_(1, ids, weights.float())
        both = torch.cat([routed > 0, routed.square()], 1).T @ x.float().square()
        add((module, "in"), by_expert(rows.abs(), "max"), squares=both)
        squares = by_expert(middle.float().square(), "sum")
        add((module, "middle"), by_expert(middle.abs(), "max"), squares=squares)
        saliency = by_expert(norm(outputs, 2, 1) * weights.flatten()[pairs], "sum")
        largest = by_expert(norm(outputs, torch.inf, 1), "max")
        add(module, largest, saliency=saliency, counts=edges.diff(), weights=routed.sum(0))
    return (outputs[pairs.argsort()].view(*ids.shape, -1) * weights[..., None]).sum(1)


def replace_experts(model: Any, capture: bool) -> None:
    for layer in model.layers:
        layer.mlp.experts.forward = partial(experts, layer.mlp.experts, capture=capture)


def hook(model: Any) -> None:
    def rotated(*arguments: Any) -> tuple[Tensor, Tensor]:
        queries, keys = rotate(*arguments)
        add(next(attentions), norm(keys, torch.inf, (0, 2)))
        return queries, keys

    attentions = cycle(layer.self_attn for layer in model.layers)
    rotate, qwen.apply_rotary_pos_emb = qwen.apply_rotary_pos_emb, rotated
    for layer in model.layers:
        for module in layer.self_attn.q_proj, layer.self_attn.o_proj, layer.mlp.gate:
            module.register_forward_pre_hook(read_input)
        layer.self_attn.v_proj.register_forward_hook(
            lambda m, _, v: add(m, norm(v, torch.inf, (0, 1)))
        )
        layer.mlp.gate.register_forward_hook(read_router)


@torch.inference_mode()
def measure(repeats: int) -> dict[str, Any]:
    def rate() -> int:
        started = time.perf_counter()
        for ids in torch.randint(150_000, (BATCHES, *BATCH)):
            last = model(ids, use_cache=False).last_hidden_state
        assert last.isfinite().all()  # which also waits for the device
        return round(BATCHES * BATCH[0] * BATCH[1] / (time.perf_counter() - started))

    config = transformers.AutoConfig.from_pretrained(MODEL)
    model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16)
    seed(model)
    result: dict[str, Any] = {"transformers": transformers.__version__}
    for name, capture in ("prefill_without_statistics", False), ("prefill", True):
        replace_experts(model, capture)
        if capture:
            hook(model)
        result[name] = [rate() for _ in range(1 + repeats)][1:]
    return result


if __name__ == "__main__":
    torch.set_default_device("cuda")
    Path(sys.argv[1]).write_text(json.dumps(measure(int(sys.argv[2]))))
