"""Streaming, inside a worker. The patches call these.

vLLM builds the whole model, but a layer's matrices have memory only while its stage runs.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from vllm_calib.config.streaming import Stages
from vllm_calib.models.sites import layer_of


def emptied_layer(layer: nn.Module, count: int) -> nn.Module:
    """Free a streamed layer's memory, before make_layers builds the next one."""
    from vllm.config import get_current_vllm_config_or_none

    config = get_current_vllm_config_or_none()
    is_streamed = config is not None and Stages.of(config) is not None
    if is_streamed and count == config.model_config.get_total_num_hidden_layers():
        # FP8's scales are few, and in float32. Those of 4-bit groups would fill the device.
        named = ((name, w) for name, w in layer.named_parameters() if w.dim() > 1)
        large = (w for name, w in named if "scale" not in name or w.itemsize < 4)
        vars(layer)["calib_emptied"] = sizes = [(w, w.untyped_storage().nbytes()) for w in large]
        for weight, _ in sizes:
            weight.untyped_storage().resize_(0)
    return layer


def cache_memory(runner: Any, wanted: Any) -> Tensor:
    """Allocate one tensor of the KV cache. Those of different stages use the same memory."""
    make = partial(torch.zeros, wanted.size, dtype=torch.int8, device=runner.device)
    if runner.calib_stages is None:
        return make()
    plan, pool = runner.calib_stages.plan, runner.calib_stages.caches
    layers = set(map(layer_of, wanted.shared_by))
    users = {stage for stage in range(plan.count) if layers.intersection(plan.layers(stage))}
    for tensor, others in pool:
        if len(tensor) == wanted.size and others.isdisjoint(users):
            others |= users
            return tensor
    pool.append((make(), users))
    return pool[-1][0]
