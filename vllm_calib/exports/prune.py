"""A checkpoint without each layer's least salient experts. See docs/shrink/pruning.md."""

import copy
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_calib.compression import expert_choice
from vllm_calib.errors import CalibError
from vllm_calib.exports.original import checkpoint_of
from vllm_calib.exports.publish import Card, write_model
from vllm_calib.models.abilities import SINGLE_EXPERT
from vllm_calib.models.checkpoint import Checkpoint
from vllm_calib.models.config import Config, text_part
from vllm_calib.models.family import Moe
from vllm_calib.models.sites import layer_of
from vllm_calib.store.run import Run
from vllm_calib.system.atomic import refuse_existing
from vllm_calib.version import VERSION

RECORD = "pruning.json"
ONE_EXPERT = re.compile(r"experts\.(\d+)\.(.+)")
LOADERS = "It is laid out as the original is, for vLLM and whatever else loads that."


@dataclass(frozen=True)
class Pruning:
    ratio: float
    by: str = "reap"
    domain_weights: Mapping[str, float] = field(default_factory=dict)
    protect: bool = True
    seed: int = 0


def prune(run: Run, target: Path, model: str | None, how: Pruning) -> list[str]:
    """Returns the lines that close the command."""
    refuse_existing(target)
    if not 0 < how.ratio < 1:
        raise CalibError(f"--ratio is the share to remove, between 0 and 1, and not {how.ratio:g}")
    if run.facts.model.is_known_dense:
        raise CalibError(f"the model of {run.path} has no experts")
    weights = expert_choice.domain_weights(run, how.domain_weights)
    scores = expert_choice.scores(run, how.by, weights, how.seed)
    try:
        outlying = expert_choice.outliers(run) if how.protect else {}
    except CalibError as error:
        raise CalibError(f"{error}, or --no-protect") from error

    checkpoint = checkpoint_of(run, model, "prune")
    if (moe := checkpoint.family.moe) is None:
        raise CalibError(f"the model of {run.path} has no experts")
    modelopt = checkpoint.small_files / "hf_quant_config.json"
    if modelopt.exists() and SINGLE_EXPERT.search(modelopt.read_text()):
        raise CalibError(f"{modelopt} names single experts, whose numbers would change")
    config = copy.deepcopy(checkpoint.config)
    if len(sizes := {len(score) for score in scores.values()}) > 1:
        raise CalibError("the layers of this model differ in their number of experts")
    (experts,) = sizes
    kept, groups = _shrink(config, moe, experts, expert_choice.top_k(run), how.ratio)
    text_part(config).update({k: 0 for k in checkpoint.family.draft_keys if k in text_part(config)})
    choices = {
        site: expert_choice.choose(
            scores[site], outlying.get(site, np.zeros(experts)), kept, groups
        )
        for site in run.facts.model.moe_layers
    }
    cutter = Cutter(checkpoint, moe, choices, experts)
    record = {
        "written_by": VERSION,
        "model": run.facts.model.name,
        "data": run.facts.data.name,
        "tokens": run.tokens,
        **asdict(how),
        "experts_before": experts,
        "experts_after": kept,
        "draft_layers_removed": any(map(checkpoint.is_for_drafts, checkpoint.shapes)),
        "layers": {str(layer_of(site)): choice._asdict() for site, choice in choices.items()},
    }
    settings = {
        "Experts in each layer": f"{kept} of {experts}, listed in `{RECORD}`",
        "Chosen by": f"random, with seed {how.seed}" if how.by == "random" else how.by,
        "Domain weights": ", ".join(f"{n}={w:g}" for n, w in how.domain_weights.items()),
        "Experts with outlying outputs": "Protected" if how.protect else "Not protected",
        "Layers for multi-token prediction": record["draft_layers_removed"] and "Removed",
    }
    card = Card("pruned", "with fewer experts", settings, LOADERS)
    documents = {"config.json": config, RECORD: record}
    closing = write_model(run, checkpoint, target, cutter.change, documents, card)
    return [*_changes(record, groups), *closing]


def _changes(record: dict[str, Any], groups: int) -> Iterator[str]:
    before, after, layers = record["experts_before"], record["experts_after"], record["layers"]
    yield f"Kept {after} of {before} experts in each of {len(layers)} layers; {RECORD} lists them"
    if after != (asked := before - round(record["ratio"] * before / groups) * groups):
        yield f"Rounded from {asked} to a multiple of 4, as FlashInfer's router on Blackwell needs"
    if protected := sum(len(layer["protected"]) for layer in layers.values()):
        yield f"Protected {protected} with outlying outputs"
    if record["draft_layers_removed"]:
        yield "Removed the layers for multi-token prediction, which have no statistics"


def _shrink(
    config: dict[str, Any], moe: Moe, experts: int, top_k: int, ratio: float
) -> tuple[int, int]:
    """Change the configuration. Returns the experts that a layer keeps, and its groups."""
    text = text_part(config)
    groups, chosen_groups = moe.groups(Config(config))
    kept = expert_choice.kept_count(experts, ratio, groups)
    if kept >= experts:
        least = expert_choice.count_step(experts, groups) / experts
        raise CalibError(f"--ratio {ratio:g} removes no expert: the least is {least:.3g}")
    # A group is ranked by its two best experts, and the chosen groups must fill the top-k.
    each = max(-(-top_k // chosen_groups), 2) if groups > 1 else top_k
    if kept < each * groups:
        raise CalibError(
            f"--ratio {ratio:g} leaves {kept} experts, and the router needs {each * groups}"
        )
    if not (keys := [key for key in moe.count_keys if text.get(key)]):
        raise CalibError(f"its config.json has none of {', '.join(moe.count_keys)}")
    for key in keys:
        text[key] = [kept] * len(text[key]) if isinstance(text[key], list) else kept
    return kept, groups


class Cutter:
    def __init__(
        self,
        checkpoint: Checkpoint,
        moe: Moe,
        choices: dict[str, expert_choice.Choice],
        experts: int,
    ) -> None:
        """Refuses a checkpoint with a tensor that it would not know how to cut."""
        self.checkpoint = checkpoint
        blocks = {layer_of(site): choice.kept for site, choice in choices.items()}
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
            elif np.prod(shape) > 1:  # one scale for all experts stays
                raise CalibError(f"cannot tell how to cut {name}, of shape {shape}")
        for layer in sorted(blocks.keys() - routers):
            raise CalibError(f"cannot find the router of layer {layer} in {checkpoint.folder}")

    def change(self, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        if name in self.cut:
            axis, kept = self.cut[name]
            yield name, torch.stack([tensor.select(axis, expert) for expert in kept], axis)
        elif (new := self.renamed.get(name, name)) and not self.checkpoint.is_for_drafts(name):
            yield new, tensor
