"""Load and unload the stages of a Transformers model."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from vllm_calib.checkpoint.roles import role_of
from vllm_calib.checkpoint.transformers_weights import TransformersWeights
from vllm_calib.config.streaming import Stages
from vllm_calib.errors import CalibError
from vllm_calib.models.derived.names import EXPERT_NUMBER
from vllm_calib.models.derived.skeleton import expert_matrices


class LoadedLayers:
    def __init__(self, weights: TransformersWeights, plan: Stages) -> None:
        self.weights, self.skeleton, self.plan = weights, weights.skeleton, plan
        self.loaded, self.keys = plan.layers(0), list[str]()
        self.unused_biases: set[str] = set()
        """This runner takes no tensor for unused that the model could need."""
        self.skeleton.compute_constants(weights.plain.device)
        weights.unload(self.skeleton.shapes)
        self.outer_keys = weights.keys_of(None)
        weights.load(self.outer_keys)

    def load(self, stage: int) -> None:
        self.loaded = self.plan.layers(stage)
        torch.cuda.empty_cache()  # which holds what a solver has left
        for layer in self.loaded:
            self.keys += (keys := self.weights.keys_of(layer))
            self.weights.load(keys)
            if self.plan.origin and layer in self.skeleton.experts:
                self._prove_split(layer)
        torch.cuda.empty_cache()  # and now the copies that were made while loading
        if stage + 1 < self.plan.count:
            keys = [key for n in self.plan.layers(stage + 1) for key in self.weights.keys_of(n)]
            self.weights.plain.warm(self.weights.names_of(keys))

    def unload(self) -> None:
        if self.keys:
            self.weights.unload(self.keys)
            self.keys = []
            torch.cuda.empty_cache()  # whose pieces would not suit the solver

    def named_parameters(self) -> Iterator[tuple[str, Any]]:
        keys = [*self.outer_keys, *self.keys]
        return ((key, self.skeleton.get(key)) for key in keys if "bias" not in key)

    def _prove_split(self, layer: int) -> None:
        """Check that the solver will take the first expert's matrices as the model takes them."""
        weights, plain = self.weights, self.weights.plain
        keys = [key for key in weights.keys_of(layer) if self.skeleton.is_of_experts(key)]
        names = [n for n in weights.names_of(keys) if EXPERT_NUMBER.sub("0", n) == n]
        parts: dict[str, dict[str, Tensor]] = {"gate_up_proj": {}, "down_proj": {}}
        for name, tensor in (
            x for pair in plain.read_whole(names) for x in plain.checkpoint.split(*pair)
        ):
            role = role_of(plain.checkpoint, name, tensor.shape)
            if role and role.expert == 0:
                parts.get(role.modules[0].removeprefix("experts."), {})[name] = tensor
        module = self.skeleton.modules[self.skeleton.experts[layer]]
        first, second = (matrices[0] for matrices in expert_matrices(module))
        if module.has_gate and not module.is_concatenated:
            first = torch.cat([first[::2], first[1::2]])
        for own, stored in zip((first, second), parts.values(), strict=True):
            pieces = [stored[name].to(own) for name in sorted(stored)]
            if not pieces or not torch.equal(torch.cat(pieces).nan_to_num(), own.nan_to_num()):
                raise CalibError(
                    f"cannot tell how the checkpoint lays out the experts of layer {layer}"
                )
