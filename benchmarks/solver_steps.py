"""What each step of `compress`'s solver gains, in two layers of granite.

A figure is the squared error of a block's outputs on held-out text without one step, over that
with all. See docs/shrink/compressing.md.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.func import functional_call
from transformers import AutoModel

import raw_results
import scoring
from vllm_calib.quantization import gptq
from vllm_calib.quantization.batches import FIRST_TOKENS_SHARE
from vllm_calib.quantization.formats import Format, format_class

LAYERS, EXPERTS, WINDOWS = (2, 7), range(1, 32, 6), 8
STEPS = ["all", "search", "signs", "damping", "median", "first tokens"]
SCHEMES = ["w4a16", "nvfp4a16"]


def format_without(scheme: str, step: str) -> Format:
    kind: Any = format_class(scheme)

    class Reduced(kind):
        def candidate_scales(self, weights: Tensor, search: bool) -> Tensor:
            scales = super().candidate_scales(weights, search)
            return {"search": scales[:, :, :1], "signs": scales.abs()}.get(step, scales)

    return Reduced(kind.group_sizes[0], torch.bfloat16)


def rounded(weight: Tensor, x: Tensor, scheme: str, without: str, for_keys: bool = False) -> Tensor:
    """`x` is [token, input], and `for_keys` needs all of the tokens."""
    tokens = torch.tensor([torch.inf if without == "damping" else len(x)])
    hessian = followed = (x.T @ x)[None]
    if for_keys and without != "first tokens":
        firsts = x[:: scoring.WINDOW]
        followed = hessian + FIRST_TOKENS_SHARE * scoring.WINDOW * firsts.T @ firsts
    with patch.object(gptq, "LEAST_TYPICAL", 1 if without == "median" else gptq.LEAST_TYPICAL):
        factors = None if without == "all" else gptq.factor(followed, tokens)
    format = format_without(scheme, without)
    solved = gptq.solve(weight.T[None].contiguous(), hessian, factors, format)
    return solved.rounded.dequantize()[0].T


def calls(model: Any, ids: Tensor) -> dict[Any, list[tuple[Any, Any]]]:
    """By module, its arguments and keywords for each batch."""
    found, hooks = defaultdict(list), []
    for layer in (model.layers[index] for index in LAYERS):
        for module in layer.self_attn, layer.self_attn.o_proj, layer.block_sparse_moe.experts:
            hooks.append(
                module.register_forward_pre_hook(
                    lambda called, *given: found[called].append(given), with_kwargs=True
                )
            )
    for batch in ids.split(4):
        model(batch, use_cache=False)
    for hook in hooks:
        hook.remove()
    return found


def attention_error(block: Any, seen: Any, unseen: Any, solve: Any) -> float:
    x = torch.cat([keywords["hidden_states"] for _, keywords in seen[block]]).flatten(0, 1)
    mixed = torch.cat([arguments[0] for arguments, _ in seen[block.o_proj]]).flatten(0, 1)
    fused = {name: block.get_parameter(name) for name in (f"{n}_proj.weight" for n in "qkv")}
    parts = solve(torch.cat([*fused.values()]), x, for_keys=True)
    weights = dict(zip(fused, parts.split([len(w) for w in fused.values()]), strict=True))
    weights["o_proj.weight"] = solve(block.o_proj.weight, mixed)
    return sum(
        float((functional_call(block, weights, (), given)[0] - block(**given)[0]).square().sum())
        for _, given in unseen[block]
    )


def experts_error(block: Any, seen: Any, unseen: Any, solve: Any) -> float:
    def middle(x: Tensor, first: Tensor) -> Tensor:
        gate, up = (x @ first.T).chunk(2, 1)
        return block.act_fn(gate) * up

    def routed(found: Any) -> Iterator[tuple[Tensor, Tensor]]:
        """Each expert's inputs, and their routing weights."""
        x, ids, shares = map(torch.cat, zip(*(given for given, _ in found[block]), strict=True))
        return ((x[(ids == expert).any(1)], shares[ids == expert]) for expert in EXPERTS)

    total = 0.0
    for expert, (x, _), (held, shares) in zip(EXPERTS, routed(seen), routed(unseen), strict=True):
        first, second = block.gate_up_proj[expert], block.down_proj[expert]
        output = middle(held, solve(first, x)) @ solve(second, middle(x, first)).T
        total += float(((output - middle(held, first) @ second.T) * shares[:, None]).square().sum())
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder")
    parser.add_argument("book", type=Path)
    raw_results.add_flag(parser)
    given = parser.parse_args()
    torch.set_grad_enabled(False)
    depth = max(LAYERS) + 1
    model = AutoModel.from_pretrained(given.model, dtype=torch.float32, num_hidden_layers=depth)
    rows = scoring.calibration(given.model, given.book, 0)
    seen = calls(model, torch.tensor([row["prompt_token_ids"] for row in rows]))
    unseen = calls(model, scoring.held_out(given.model, given.book, WINDOWS))
    found: dict[str, dict[str, float]] = {}
    for scheme in SCHEMES:
        for name, error in [
            ("block_sparse_moe.experts", experts_error),
            ("self_attn", attention_error),
        ]:
            blocks = [model.layers[index].get_submodule(name) for index in LAYERS]
            solvers = [partial(rounded, scheme=scheme, without=step) for step in ["", *STEPS]]
            errors = torch.tensor([[error(b, seen, unseen, s) for b in blocks] for s in solvers])
            ratios = (errors[1:] / errors[0]).mean(1).tolist()
            found[f"{scheme} {name}"] = {s: round(r, 3) for s, r in zip(STEPS, ratios, strict=True)}
    raw_results.write(given, found)


if __name__ == "__main__":
    main()
