"""A compressed-tensors checkpoint with static FP8 scales. See docs/shrink/quantizing.md."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_calib.errors import CalibError
from vllm_calib.export.original import checkpoint_of
from vllm_calib.models.checkpoint import Checkpoint
from vllm_calib.models.sites import layer_of
from vllm_calib.store.run import Fields, Run
from vllm_calib.system.atomic import refuse_existing

FP8 = torch.float8_e4m3fn
LARGEST = 448.0
STATIC = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False}


class Group(NamedTuple):
    """Matrices that vLLM fuses. They share both scales."""

    site: str
    expert: int


def export_fp8(run: Run, target: Path, model: str | None, kv_cache: bool) -> list[Group]:
    """Returns the experts' matrices that no token reached."""
    refuse_existing(target)
    sites = dict(run.statistic("absmax"))
    checkpoint = checkpoint_of(run, model)
    if "quantization_config" in checkpoint.config:
        raise CalibError(f"{checkpoint.folder} is quantized already")
    if checkpoint.family.no_fp8:
        raise CalibError(checkpoint.family.no_fp8)
    if kv_cache and any(site.endswith("kv_b_proj") for site in sites):
        raise CalibError("--kv-cache does not cover latent attention")
    quantizer = Quantizer(checkpoint, sites, kv_cache)
    scheme: dict[str, Any] = {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {
            "group_0": {"targets": ["Linear"], "weights": STATIC, "input_activations": STATIC}
        },
        "ignore": sorted(quantizer.ignored),
        "kv_cache_scheme": STATIC if kv_cache else None,
    }
    config = checkpoint.config | {"quantization_config": scheme}
    checkpoint.rewrite(target, quantizer.change, {"config.json": config})
    return [group for group in quantizer.largest if not sites[group.site]["counts"][group.expert]]


class Quantizer:
    def __init__(self, checkpoint: Checkpoint, sites: dict[str, Fields], kv_cache: bool) -> None:
        """Reads the weights once, since fused parts may lie in different shards."""
        self.checkpoint, self.kv_cache = checkpoint, kv_cache
        self.inputs = {site: _input_ranges(fields) for site, fields in sites.items()}
        self.sites = {(layer_of(site), re.sub(r".*?\.\d+\.", "", site)): site for site in sites}
        self.largest = defaultdict[Group, float](float)
        self.ignored = {"lm_head"}
        for name, tensor in (part for old in checkpoint.tensors() for part in self._split(*old)):
            if group := self._group(name, tensor):
                if not np.isfinite(largest := float(tensor.abs().max())):
                    raise CalibError(f"{name} holds NaN or infinity")
                self.largest[group] = max(self.largest[group], largest)
            elif tensor.dim() == 2 and name.endswith(".weight") and "embed_tokens" not in name:
                self.ignored.add(name.removesuffix(".weight"))

    def change(self, old: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        for name, weight in self._split(old, tensor):
            if (group := self._group(name, weight)) is None:
                yield name, weight
                continue
            module, scale = name.removesuffix(".weight"), _scale(self.largest[group])
            yield name, (weight.float() / scale).clamp_(-LARGEST, LARGEST).to(FP8)
            yield f"{module}.weight_scale", scale
            yield f"{module}.input_scale", _scale(self.inputs[group.site][group.expert])
            if self.kv_cache and module.endswith(".self_attn.o_proj"):
                for letter, kind in ("k", "key"), ("v", "value"):
                    (largest,) = self.inputs[group.site.replace("o_proj", f"attn.{kind}")]
                    yield module.replace("o_proj", f"{letter}_scale"), _scale(largest)

    def _split(self, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        """vLLM reads no stacked scales, so stacked experts become a matrix each."""
        parsed, moe = self.checkpoint.parse(name), self.checkpoint.family.moe
        if parsed is None or moe is None or parsed.rest not in moe.unstacked:
            yield name, tensor
            return
        block, *parts = moe.unstacked[parsed.rest]
        for expert, matrices in enumerate(tensor):
            for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True):
                yield f"{parsed.prefix}{block}.experts.{expert}.{part}.weight", matrix

    def _group(self, name: str, tensor: Tensor) -> Group | None:
        """None for what stays as it is."""
        parsed = self.checkpoint.parse(name)
        if parsed is None or tensor.dim() < 2:
            return None
        module, family = parsed.rest.removesuffix(".weight"), self.checkpoint.family
        if module.endswith(("norm", *family.uncalled)) or family.unquantized.fullmatch(module):
            return None
        expert = re.search(r"(?<=\.experts\.)(\d+)\.", module)
        parent, _, leaf = (module.replace(expert[0], "") if expert else module).rpartition(".")
        for candidate in family.modules_of(leaf):
            if (
                site := self.sites.get((parsed.layer, f"{parent}.{candidate}"))
            ) and tensor.dim() == 2:
                return Group(site, int(expert[1]) if expert else 0)
        raise CalibError(f"cannot tell which input {name} reads")


def _input_ranges(fields: Fields) -> np.ndarray:
    """An expert that no token reached gets its layer's largest, which vLLM uses for all anyway."""
    largest = fields["maxima"].max(1)
    return np.where(fields["counts"] > 0, largest, largest.max())


def _scale(largest: float) -> Tensor:
    return torch.tensor([largest / LARGEST or torch.finfo(torch.float32).eps], dtype=torch.float32)
