"""Every activation that a statistic is made of: Transformers, float64, one sequence at a time.

It shares no code with the product. All arrays have one row a token, in the order of the sequences.
"""

import sys
from collections import defaultdict
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
from torch.nn.functional import silu
from transformers import DynamicCache

from helpers.oracles import oracle

# From Transformers' name to vLLM's. The other parts of a fused layer have the same input.
RENAMED = {
    ".q_a_proj": ".fused_qkv_a_proj",
    ".gate_proj": ".gate_up_proj",
    ".router.layer": ".gate",
    ".gate.wg": ".gate",
}
ROUTERS = ("TopkRouter", "TopKRouter", "MoEGate")


def _site(config, name):
    """None for a layer that vLLM fuses with an earlier one."""
    if ".experts." in name or name.endswith((".k_proj", ".v_proj", ".up_proj")):
        return None
    if not hasattr(config, "kv_lora_rank"):
        name = name.replace(".q_proj", ".qkv_proj")
    elif config.q_lora_rank and name.endswith("_with_mqa"):
        return None
    for old, new in RENAMED.items():
        name = name.replace(old, new)
    return name.replace(".self_attn.", ".attn.") if config.model_type == "gpt_oss" else name


class Cache(DynamicCache):
    """It watches, and stays empty."""

    def __init__(self, keep):
        super().__init__()
        self.keep = keep

    def update(self, key, value, index, *_):
        for kind, heads in ("key", key), ("value", value):
            site = f"model.layers.{index}.self_attn.attn.{kind}"
            self.keep("cached", site)(heads.transpose(1, 2).flatten(2))
        return key, value


@contextmanager
def _watching_attention(model, keep):
    config, source = model.config, sys.modules[type(model).__module__]

    def watched(attend):
        def call(module, query, key, value, *rest, **keywords):
            name = f"model.layers.{module.layer_idx}.self_attn"
            q, k, v = (heads[0].transpose(0, 1) for heads in (query, key, value))
            if plain := getattr(config, "qk_nope_head_dim", 0):  # only latents are cached
                keep("linear", f"{name}.k_b_proj")(q[..., :plain].flatten(1))
                k = k[:, 0, plain:]
                if config.model_type == "deepseek_v3":  # Transformers has sorted the pairs apart
                    k = k.unflatten(1, (2, -1)).transpose(1, 2)
            else:
                keep("cached", _site(config, f"{name}.attn.value"))(v.flatten(1))
            keep("cached", _site(config, f"{name}.attn.key"))(k.flatten(1))
            return attend(module, query, key, value, *rest, **keywords)

        return call

    if not hasattr(source, "eager_attention_forward"):  # an older style, which shows its cache
        yield {"past_key_values": Cache(keep)}
        return
    known = {"sdpa": watched(source.ALL_ATTENTION_FUNCTIONS["sdpa"])}
    eager = watched(source.eager_attention_forward)
    with patch.multiple(source, ALL_ATTENTION_FUNCTIONS=known, eager_attention_forward=eager):
        yield {}


@torch.no_grad()
def trace(folder, sequences, domains=None):
    model, rows, blocks = oracle.load(folder), defaultdict(list), {}

    def keep(*key):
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
            hooks.append(watch(module, keep("in", name), keep("out", name)))
        elif isinstance(module, torch.nn.Linear) or type(module).__name__.endswith(ROUTERS):
            if site := _site(model.config, name):
                hooks.append(watch(module, keep("linear", site)))
            if name.endswith("kv_b_proj"):
                hooks.append(watch(module, keep("cached", name.replace("kv_b_proj", "attn.value"))))
    with _watching_attention(model, keep) as keywords:
        for ids in sequences:
            model(torch.tensor([ids]), use_cache=False, **keywords)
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


def _route(config, block, x):
    """The logits, the chosen experts and their weights."""
    kind = config.model_type
    if scale := getattr(config, "routed_scaling_factor", None):
        ids, weights = block.gate(x[None])
        return x @ block.gate.weight.T, ids, weights / scale
    if kind == "gpt_oss":
        logits = x @ block.router.weight.T + block.router.bias
    else:
        logits = block.router.layer(x) if kind == "granitemoe" else block.gate(x[None])
    logits = logits.flatten(0, -2)
    weights, ids = logits.softmax(1).topk(getattr(config, "num_experts_per_tok", 0) or block.top_k)
    if getattr(config, "norm_topk_prob", True):
        weights /= weights.sum(1, keepdim=True)
    return logits, ids, weights


def _shared(block, x):
    if hasattr(block, "shared_expert"):
        return block.shared_expert(x) * block.shared_expert_gate(x).sigmoid()
    shared = getattr(block, "shared_experts", None) or getattr(block, "shared_mlp", None)
    return shared(x) if shared else 0


def _expert(block, index, x):
    """One expert's intermediate and output."""
    if hasattr(block, "input_linear"):
        gate, up = (x @ block.input_linear.weight[index].T).chunk(2, 1)
        return (mid := silu(gate) * up), mid @ block.output_linear.weight[index].T
    if hasattr(stack := block.experts, "limit"):
        both = x @ stack.gate_up_proj[index] + stack.gate_up_proj_bias[index]
        gate, up = (
            both[:, ::2].clamp(max=stack.limit),
            both[:, 1::2].clamp(-stack.limit, stack.limit),
        )
        mid = gate * torch.sigmoid(stack.alpha * gate) * (up + 1)
        return mid, mid @ stack.down_proj[index] + stack.down_proj_bias[index]
    names = ("w1", "w3", "w2") if hasattr(stack[0], "w1") else ("gate_proj", "up_proj", "down_proj")
    gate, up, down = (getattr(stack[index], name) for name in names)
    return (mid := silu(gate(x)) * up(x)), down(mid)


def _experts(config, block, x, output):
    scale, shared = getattr(config, "routed_scaling_factor", 1), _shared(block, x)
    logits, ids, weights = _route(config, block, x)
    ids, order = ids.sort(1)
    weights = weights.gather(1, order)
    mid, f = (x.new_zeros(*ids.shape, part.shape[1]) for part in _expert(block, 0, x[:0]))
    for expert in range(logits.shape[1]):
        mid[ids == expert], f[ids == expert] = _expert(block, expert, x[(ids == expert).any(1)])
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
