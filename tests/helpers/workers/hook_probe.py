"""Callbacks that keep all they are given, in a worker extension as a user would write one."""

from collections import defaultdict
from functools import partial

import numpy as np
import torch

from helpers.checks.signal_checks import TOLERANCE, row_errors

TAPS = ["ROUTER", "EXPERT", "EXPERT_UNWEIGHTED", "EXPERT_MID", "BLOCK", "LAYER_IN"]
SWITCHES = {f"VLLM_CALIB_CAPTURE_{name}": 1 for name in TAPS}
KEYWORDS = {
    "router": {"router_logits": "logits", "topk_weights": "g", "topk_ids": "ids"},
    "expert_in": {"hidden_states": "x", "topk_ids": "ids"},
    "expert_out_weighted": {"fused_output": "fused", "topk_weights": "g", "topk_ids": "ids"},
    "expert_out_unweighted": {"unweighted": "f", "topk_ids": "ids"},
    "expert_mid": {"intermediate": "mid", "topk_ids": "ids"},
    "block_out": {"output": "output"},
    "layer_in": {"hidden": "x"},
}
"""By hook: its tensors, and what the oracle calls them."""


class Listener:
    def listen(self):
        from vllm.calibration_hooks import VALID_HOOK_NAMES, register_callback

        self.heard = defaultdict(list)

        def keep(hook, layer_idx=None, prefix=None, **tensors):
            label = prefix if layer_idx is None else layer_idx
            for keyword, tensor in tensors.items():
                self.heard[f"{hook}.{label}.{keyword}"].append(tensor.to("cpu", copy=True))

        for hook in VALID_HOOK_NAMES:
            register_callback(hook, partial(keep, hook))

    def save_heard(self, path):
        torch.save({key: torch.cat(parts) for key, parts in self.heard.items()}, path)


def assert_heard(heard, trace):
    """Callbacks got each real token once, with the oracle's values."""
    # A callback is not told which token a row is, but the last hidden state tells.
    found, expected = heard["lm_head_in.None.x"].double(), torch.tensor(trace.linear["lm_head"])
    assert len(found) == len(expected)
    distances, order = torch.cdist(found, expected), []
    for row in distances:
        order.append(int(row.argmin()))
        distances[:, order[-1]] = torch.inf
    for site, x in trace.linear.items():
        key = "lm_head_in.None.x" if site == "lm_head" else f"linear_in.{site}.x"
        assert row_errors(heard[key], x[order]).max() <= TOLERANCE, key
    assert_moe_rows(heard, trace, order, KEYWORDS)


def assert_moe_rows(tensors, trace, order, hooks):
    """Row i of every tensor is the oracle's token order[i]."""
    for index, layer in enumerate(trace.moe.values()):
        for hook in hooks:
            given = {name: tensors[f"{hook}.{index}.{k}"] for k, name in KEYWORDS[hook].items()}
            for name, tensor in given.items():
                if name in ("ids", "g", "mid", "f"):  # the oracle sorts a token's experts
                    tensor = tensor[np.arange(len(order))[:, None], given["ids"].argsort(1)]
                errors = row_errors(tensor, getattr(layer, name)[order])
                assert errors.max() <= (0 if name == "ids" else TOLERANCE), (hook, index, name)


def worst_recombination(heard, layers):
    """How far the unweighted outputs, once weighted and added, are from the fused output."""
    errors = []
    for index in range(layers):
        unweighted = heard[f"expert_out_unweighted.{index}.unweighted"].double()
        weights = heard[f"expert_out_weighted.{index}.topk_weights"]
        fused = heard[f"expert_out_weighted.{index}.fused_output"]
        errors.append(row_errors((weights[..., None] * unweighted).sum(1), fused).max())
    return max(errors)
