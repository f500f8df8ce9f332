"""Which tensors of a checkpoint are matrices to quantize, and how a config names the others."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from vllm_calib.models.checkpoint import Checkpoint
from vllm_calib.models.config import Config

ONE_EXPERT = re.compile(r"(?:.*\.)?experts\.(\d+)\.(\w+)")
OUTSIDE = re.compile(r"(?:model\.|language_model\.|backbone\.)*(\w+)\..*")


class Role(NamedTuple):
    layer: int
    modules: tuple[str, ...]
    """Those of vLLM that may take it, as `within_layer` names them. The most fused is first."""
    expert: int | None


def role_of(checkpoint: Checkpoint, name: str, shape: Sequence[int]) -> Role | None:
    """None for a tensor that always stays as it is. Stacked experts must have been split."""
    parsed = checkpoint.parse(name)
    if parsed is None or len(shape) < 2 or not name.endswith(".weight"):
        return None
    if stays(checkpoint, module := parsed.rest.removesuffix(".weight")):
        return None
    match = ONE_EXPERT.fullmatch(module)
    parent, _, leaf = (f"experts.{match[2]}" if match else module).rpartition(".")
    modules = tuple(f"{parent}.{candidate}" for candidate in checkpoint.family.modules_of(leaf))
    return Role(parsed.layer, modules, int(match[1]) if match else None)


def stays(checkpoint: Checkpoint, module: str) -> bool:
    family = checkpoint.family
    is_no_product = module.endswith(("norm", *family.uncalled))
    return is_no_product or bool(family.unquantized.fullmatch(module))


def within_layer(site: str) -> str:
    """Experts go without their block, which vLLM and a checkpoint may name differently."""
    return re.sub(r".*?\.\d+\.(.*\.(?=experts\.))?", "", site, count=1)


def always_ignored(checkpoint: Checkpoint) -> Iterator[str]:
    """vLLM may number drafts on from the decoder's layers, whatever the checkpoint's names."""
    yield "lm_head"
    for draft in range(Config(checkpoint.config).size(*checkpoint.family.draft_keys)):
        yield rf"re:.*layers\.{checkpoint.layers + draft}\..*"


def ignoring(checkpoint: Checkpoint, name: str) -> Iterator[str]:
    """A tower or a draft goes whole, since vLLM renames, fuses and stacks its parts."""
    if checkpoint.parse(name):
        yield from [name.removesuffix(".weight")] if name.endswith(".weight") else []
    elif (match := OUTSIDE.fullmatch(name)) and match[1] != "layers":
        yield rf"re:(.*\.)?{match[1]}(\..*)?$"
