"""What a peer of the benchmark gathers, under a record's names. The peers' interpreter runs it.

python peer_statistics.py PEER MODEL BATCHES.npy OUT.npz
"""

import sys

import numpy as np
import torch
import transformers


def from_transformers(model, batches):
    import peer

    peer.BATCH = batches.shape[1:]
    peer.replace_experts(model.model, capture=True)
    peer.hook(model.model)
    for ids in batches:
        model.model(ids, use_cache=False)
    totals = dict(peer.totals)
    for number, layer in enumerate(model.model.layers):
        attention, router, experts = layer.self_attn, layer.mlp.gate, layer.mlp.experts
        at = f"model.layers.{number}."
        squares, weighted = totals[(experts, "in"), "squares"].chunk(2)
        totals[(experts, "in"), "squares"] = squares
        for site, key in {
            "self_attn.qkv_proj": attention.q_proj,
            "self_attn.o_proj": attention.o_proj,
            "mlp.gate": router,
            "mlp.experts.gate_up_proj": (experts, "in"),
            "mlp.experts.down_proj": (experts, "middle"),
        }.items():
            yield f"imatrix {at}{site} sums", totals[key, "squares"]
            yield f"absmax {at}{site} maxima", totals[key]
        yield f"absmax {at}self_attn.attn.key maxima", totals[attention]
        yield f"absmax {at}self_attn.attn.value maxima", totals[attention.v_proj]
        at += "mlp.experts"
        yield f"wanda-scalar-row {at}.gate_up_proj sums", weighted
        yield f"reap-scores {at} sums", totals[experts, "saliency"]
        yield f"per-expert-max {at} maxima", totals[experts]
        yield f"routing-stats {at} counts", totals[experts, "counts"]
        yield f"routing-stats {at} weights", totals[experts, "weights"]
        scores, sinks = totals[router, "scores"], totals[router, "sinks"]
        yield f"router-logits-stats {at} scores", torch.stack([scores - sinks, sinks])


def from_compressor(model, batches):
    import peer_compressor

    found = peer_compressor.calibrate(model, batches)
    assert len(found.seconds) == len(batches)
    sums = {name: observer._imatrix_sum for name, observer in found.observers.items()}
    for number, counts in enumerate(torch.tensor(found.reap["count"])):
        at = f"model.layers.{number}."
        yield f"imatrix {at}self_attn.qkv_proj sums", sums[f"{at}self_attn.q_proj"]
        yield f"imatrix {at}self_attn.o_proj sums", sums[f"{at}self_attn.o_proj"]
        at += "mlp.experts"
        for ours, theirs in ("gate_up_proj", "gate_proj"), ("down_proj", "down_proj"):
            experts = [sums[f"{at}.{expert}.{theirs}"] for expert in range(len(counts))]
            yield f"imatrix {at}.{ours} sums", torch.stack(experts)
        yield f"reap-scores {at} sums", torch.tensor(found.reap["saliency"][number]) * counts
        yield f"reap-scores {at} counts", counts


if __name__ == "__main__":
    name, folder, batches, out = sys.argv[1:]
    gather = {"transformers": from_transformers, "llm-compressor": from_compressor}[name]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        found = gather(model, torch.from_numpy(np.load(batches)))
        np.savez(out, **{key: values.numpy() for key, values in found})
