"""Every activation that a statistic is made of: Transformers, float64, one sequence at a time.

It shares no code with the product. All arrays have one row a token, in the order of the sequences.
"""

from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import torch
from transformers import DynamicCache

import oracle

# From Transformers' name to vLLM's. The other parts of a fused layer have the same input.
RENAMED = {"q_proj": "qkv_proj", "gate_proj": "gate_up_proj", "router.layer": "gate"}


@torch.no_grad()
def trace(folder, sequences, domains=None):
    model, rows, blocks = oracle.load(folder), defaultdict(list), {}

    def keep(key):
        return lambda x: rows[key].append(x.flatten(0, -2))

    def watch(module, on_input, on_output=lambda _: None):
        def hook(_, arguments, output):
            on_input(arguments[0])
            on_output(output[0] if isinstance(output, tuple) else output)

        return module.register_forward_hook(hook)

    hooks = []
    for name, module in model.named_modules():
        if hasattr(module, "experts") or hasattr(module, "input_linear"):
            blocks[f"{name}.experts"] = module
            hooks.append(watch(module, keep(("in", name)), keep(("out", name))))
        elif ".experts." in name or name.endswith(("k_proj", "v_proj", "up_proj")):
            continue
        elif isinstance(module, torch.nn.Linear) or name.endswith(".gate"):
            for old, new in RENAMED.items():
                name = name.replace(old, new)
            hooks.append(watch(module, keep(("linear", name))))
    for ids in sequences:
        cache = DynamicCache()
        model(torch.tensor([ids]), past_key_values=cache, use_cache=True)
        for index, layer in enumerate(cache.layers):
            for kind, heads in ("key", layer.keys), ("value", layer.values):
                site = f"model.layers.{index}.self_attn.attn.{kind}"
                keep(("cached", site))(heads.transpose(1, 2).flatten(2))
    for hook in hooks:
        hook.remove()

    whole = {key: torch.cat(parts) for key, parts in rows.items()}
    lengths = [len(ids) for ids in sequences]
    return SimpleNamespace(
        lengths=lengths,
        request=np.repeat(range(len(lengths)), lengths),
        position=np.concatenate([np.arange(length) for length in lengths]),
        domain=np.repeat(domains or ["unknown"] * len(lengths), lengths),
        linear={name: x.numpy() for (kind, name), x in whole.items() if kind == "linear"},
        cached={name: x.numpy() for (kind, name), x in whole.items() if kind == "cached"},
        moe={
            site: _experts(model.config, block, *(whole[k, site[:-8]] for k in ("in", "out")))
            for site, block in blocks.items()
        },
    )


def _experts(config, block, x, output):
    scale, shared = getattr(config, "routed_scaling_factor", 1), 0
    if config.model_type == "glm4_moe":
        logits, (ids, weights) = x @ block.gate.weight.T, block.gate(x)
        weights, shared = weights / scale, block.shared_experts(x)
    else:
        granite = config.model_type == "granitemoe"
        logits = block.router.layer(x) if granite else block.gate(x)
        weights, ids = logits.softmax(1).topk(config.num_experts_per_tok)
        if granite or config.norm_topk_prob:
            weights /= weights.sum(1, keepdim=True)
        if hasattr(block, "shared_expert"):
            shared = block.shared_expert(x) * block.shared_expert_gate(x).sigmoid()

    if hasattr(block, "input_linear"):
        matrices = [
            (*both.chunk(2), down)
            for both, down in zip(
                block.input_linear.weight, block.output_linear.weight, strict=True
            )
        ]
    else:
        matrices = [
            (e.gate_proj.weight, e.up_proj.weight, e.down_proj.weight) for e in block.experts
        ]
    ids, order = ids.sort(1)
    weights = weights.gather(1, order)
    mid, f = x.new_zeros(*ids.shape, len(matrices[0][0])), x.new_zeros(*ids.shape, x.shape[1])
    for expert, (gate, up, down) in enumerate(matrices):
        own = x[(ids == expert).any(1)]
        mid[ids == expert] = torch.nn.functional.silu(own @ gate.T) * (own @ up.T)
        f[ids == expert] = mid[ids == expert] @ down.T
    # These parts must make up what Transformers computed. Its routers work in float32.
    fused = (weights[..., None] * f).sum(1)
    torch.testing.assert_close(scale * fused + shared, output, rtol=1e-5, atol=1e-5)
    found = {"x": x, "logits": logits, "ids": ids, "g": weights, "mid": mid, "f": f}
    found |= {"fused": fused, "output": output}
    return SimpleNamespace(**{name: tensor.numpy() for name, tensor in found.items()})


def first_layers(whole, last):
    """What a model that is cut after layer `last` sees."""

    def kept(sites):
        return {k: v for k, v in sites.items() if k != "lm_head" and int(k.split(".")[2]) <= last}

    parts = {name: kept(getattr(whole, name)) for name in ("linear", "cached", "moe")}
    return SimpleNamespace(**vars(whole) | parts)
