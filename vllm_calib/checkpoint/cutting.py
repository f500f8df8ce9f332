"""Cut some experts out of a checkpoint's tensors."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from vllm_calib.checkpoint.catalog import Catalog
from vllm_calib.checkpoint.headers import Header
from vllm_calib.errors import CalibError
from vllm_calib.models.config import Config
from vllm_calib.models.family import Moe

ONE_EXPERT = re.compile(r"experts\.(\d+)\.(.+)")


class Cutter:
    def __init__(self, checkpoint: Catalog, blocks: Mapping[int, list[int]]) -> None:
        """Plan the cut, and refuse a tensor that cannot be cut.

        `blocks` has each layer's kept experts.
        """
        self.checkpoint, moe = checkpoint, checkpoint.family.moe
        assert moe is not None
        experts = Config(checkpoint.config).size(*moe.count_keys, layer=min(blocks))
        self.renamed: dict[str, str | None] = {}
        self.cut: dict[str, tuple[int, list[int]]] = {}
        self.tables: dict[str, list[int]] = {}
        routers = set()
        for name, (_, shape) in checkpoint.headers.items():
            parsed = checkpoint.parse(name)
            if parsed is None or parsed.layer not in blocks:
                continue
            block, kept = moe.block, blocks[parsed.layer]
            inner = parsed.rest.removeprefix(block)
            match = ONE_EXPERT.fullmatch(inner) if parsed.rest.startswith(block) else None
            if checkpoint.family.is_derived and not match:
                if parsed.rest in moe.expert_tables:
                    self.tables[name] = kept
                elif (axis := _expert_axis(moe, parsed.rest, shape, experts)) is not None:
                    self.cut[name] = axis, kept
                    routers.add(parsed.layer)
            elif not parsed.rest.startswith(block) or inner.startswith(moe.unrouted):
                continue
            elif match:
                place = kept.index(int(match[1])) if int(match[1]) in kept else None
                new = f"{parsed.prefix}{block}experts.{place}.{match[2]}"
                self.renamed[name] = None if place is None else new
            elif inner.startswith(moe.stacks + moe.routers) and list(shape[:1]) == [experts]:
                self.cut[name] = 0, kept
                routers |= {parsed.layer} if inner.startswith(moe.routers) else set()
            elif inner.startswith(moe.router_rows) and list(shape) == [1, experts]:
                self.cut[name] = 1, kept
            elif math.prod(shape) > 1:  # one scale for all experts stays
                raise CalibError(f"cannot tell how to cut {name}, of shape {shape}")
        if lacking := blocks.keys() - routers:
            raise CalibError(f"cannot find the router of layer {min(lacking)} in {checkpoint.name}")

    def change(self, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        if name in self.cut:
            axis, kept = self.cut[name]
            yield name, torch.stack([tensor.select(axis, expert) for expert in kept], axis)
        elif name in self.tables:
            yield name, renumbered(tensor.cpu(), self.tables[name])
        elif new := self.name_of(name):
            yield new, tensor

    def headers(self) -> dict[str, Header]:
        """Give the headers of the tensors that stay."""
        headers = {}
        for name, (dtype, shape) in self.checkpoint.headers.items():
            if name in self.cut:
                axis, kept = self.cut[name]
                shape = [*shape[:axis], len(kept), *shape[axis + 1 :]]
            if new_name := self.name_of(name):
                headers[new_name] = Header(dtype, shape)
        return headers

    def name_of(self, name: str) -> str | None:
        """Give a tensor's name after the cut, or None if it is removed."""
        return None if self.checkpoint.is_for_drafts(name) else self.renamed.get(name, name)


def _expert_axis(moe: Moe, name: str, shape: Sequence[int], experts: int) -> int | None:
    """Find the axis to cut in a derived family's tensor, or in the codes and scales of one."""
    stem = re.sub(r"_(blocks|scales?|scale_inv|scale_2|packed|zero_point|global_scale)$", "", name)
    axis = moe.expert_axes.get(name, moe.expert_axes.get(stem))
    if axis is None or math.prod(shape) == 1:
        return None
    if shape[axis] == experts:
        return axis
    if list(shape).count(experts) != 1:  # one that is stored transposed shows by its shape
        raise CalibError(f"cannot tell how to cut {name}, of shape {shape}")
    return list(shape).index(experts)


def renumbered(table: Tensor, kept: list[int]) -> Tensor:
    """Renumber a table of each token's experts.

    A removed expert's tokens are dealt out evenly among the kept ones, and no token gets one twice.
    """
    places = torch.full((max(int(table.max()), *kept) + 1,), -1)
    places[kept] = torch.arange(len(kept))
    new = places[table.long()]
    for column in new.T:
        rows = (column < 0).nonzero().flatten()
        choices = torch.arange(len(rows)) % len(kept)
        while (is_taken := (new[rows] == choices[:, None]).any(1)).any():
            choices = (choices + is_taken) % len(kept)
        column[rows] = choices
    return new.to(table.dtype)
