"""A checkpoint's tensors without some of its experts."""

import math
import re
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from vllm_calib.errors import CalibError
from vllm_calib.models.checkpoint import Checkpoint
from vllm_calib.models.config import Config

ONE_EXPERT = re.compile(r"experts\.(\d+)\.(.+)")


class Cutter:
    def __init__(self, checkpoint: Checkpoint, blocks: Mapping[int, list[int]]) -> None:
        """`blocks` has each layer's kept experts. A tensor that it could not cut is refused."""
        self.checkpoint, moe = checkpoint, checkpoint.family.moe
        assert moe is not None
        experts = Config(checkpoint.config).size(*moe.count_keys, layer=min(blocks))
        self.renamed: dict[str, str | None] = {}
        self.cut: dict[str, tuple[int, list[int]]] = {}
        routers = set()
        for name, shape in checkpoint.shapes.items():
            parsed = checkpoint.parse(name)
            if parsed is None or parsed.layer not in blocks:
                continue
            block, kept = moe.block, blocks[parsed.layer]
            inner = parsed.rest.removeprefix(block)
            if not parsed.rest.startswith(block) or inner.startswith(moe.unrouted):
                continue
            if match := ONE_EXPERT.fullmatch(inner):
                place = kept.index(int(match[1])) if int(match[1]) in kept else None
                new = f"{parsed.prefix}{block}experts.{place}.{match[2]}"
                self.renamed[name] = None if place is None else new
            elif inner.startswith(moe.stacks + moe.routers) and shape[:1] == [experts]:
                self.cut[name] = 0, kept
                routers |= {parsed.layer} if inner.startswith(moe.routers) else set()
            elif inner.startswith(moe.router_rows) and shape == [1, experts]:
                self.cut[name] = 1, kept
            elif math.prod(shape) > 1:  # one scale for all experts stays
                raise CalibError(f"cannot tell how to cut {name}, of shape {shape}")
        for layer in sorted(blocks.keys() - routers):
            raise CalibError(f"cannot find the router of layer {layer} in {checkpoint.folder}")

    def change(self, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        if name in self.cut:
            axis, kept = self.cut[name]
            yield name, torch.stack([tensor.select(axis, expert) for expert in kept], axis)
        elif new := self.name_of(name):
            yield new, tensor

    def name_of(self, name: str) -> str | None:
        """None for a tensor that goes."""
        return None if self.checkpoint.is_for_drafts(name) else self.renamed.get(name, name)
