"""Choose the experts that a model keeps, from a run's statistics. See docs/shrink/pruning.md."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from vllm_calib.checkpoint import abilities
from vllm_calib.checkpoint.cutting import Cutter
from vllm_calib.checkpoint.tensors import Checkpoint
from vllm_calib.config.defaults import CRITERIA
from vllm_calib.config.settings import Selection
from vllm_calib.errors import CalibError
from vllm_calib.models.config import Config, senses, text_part
from vllm_calib.models.family import Family, Moe
from vllm_calib.models.shape import Shape
from vllm_calib.models.sites import layer_of
from vllm_calib.pruning import expert_choice
from vllm_calib.store.original import checkpoint_of
from vllm_calib.store.run import Run
from vllm_calib.version import VERSION

Kept = dict[int, list[int]]
"""The experts that stay, by layer."""
AUTO = "auto"
AUTO_RATIOS = [step / 16 for step in range(1, 9)]


@dataclass(frozen=True)
class Pruning:
    """Holds the pruning that the user has asked for."""

    ratio: float | None = None
    by: str | None = None
    """The criterion. None is the best that the run has the sums for."""
    domain_weights: Mapping[str, float] = field(default_factory=dict)
    protect: bool = True
    seed: int = 0
    keep: int | None = None
    flag: str = "--ratio"
    """What the command calls the ratio."""
    multiple: int | None = None
    """A multiple to round the count to, in place of the usual one."""
    is_auto: bool = False
    """Whether the count is still to be chosen, for a size."""

    def __post_init__(self) -> None:
        if (self.ratio is not None) + (self.keep is not None) + self.is_auto != 1:
            raise CalibError(f"give either {self.flag} or --keep")
        if self.ratio is not None and not 0 < self.ratio < 1:
            hint = (
                f". For {self.ratio:g}%, give {self.ratio / 100:g}" if 1 < self.ratio < 100 else ""
            )
            raise CalibError(
                f"{self.flag} is the share to remove, between 0 and 1, and not {self.ratio:g}{hint}"
            )
        if self.by not in (None, *CRITERIA):
            raise CalibError(f"--by takes {', '.join(CRITERIA)}, not {self.by!r}")

    @classmethod
    def of(
        cls,
        prune: float | str | None,
        keep: int | None,
        by: str | None,
        domain_weights: Mapping[str, float] | None,
        seed: int,
    ) -> "Pruning | None":
        """Read the arguments of `compress`, or give None if they ask for no pruning."""
        if prune is None and keep is None:
            if by or domain_weights:
                raise CalibError("--by and --domain-weight need --prune or --keep")
            return None
        if isinstance(prune, str) and prune != AUTO:
            raise CalibError(f"--prune takes a share, such as 0.25, or {AUTO}, not {prune!r}")
        ratio, weights = None if isinstance(prune, str) else prune, dict(domain_weights or {})
        return cls(ratio, by, weights, seed=seed, keep=keep, flag="--prune", is_auto=prune == AUTO)

    def keeping(self, count: int) -> "Pruning":
        return replace(self, ratio=None, keep=count, is_auto=False)

    @property
    def asked(self) -> str:
        return f"--keep {self.keep}" if self.ratio is None else f"{self.flag} {self.ratio:g}"


@dataclass(frozen=True)
class Pruned:
    """Holds a choice of experts, and all that follows from it."""

    kept: Kept
    cutter: Cutter
    checkpoint: Checkpoint
    config: dict[str, Any]
    overrides: dict[str, Any]
    """What has changed in the config, as vLLM's hf_overrides."""
    record: dict[str, Any]
    notes: list[str]
    """Why the count is not quite what was asked, or may not suit every kernel."""


def plan_pruning(config: dict[str, Any], how: Pruning) -> tuple[dict[str, Any], Kept]:
    """Refuse now what would be refused after a run. Give the pruned config, and a stand-in choice.

    That choice has the right number of experts, so sizes can be planned with it.
    """
    shape = Shape(config)
    abilities.require("prune", config, shape.has_experts)
    assert shape.family.moe is not None
    experts = next(layer.experts for layer in shape.layers if layer.experts)
    count, _ = _kept_count(config, shape.family.moe, experts.number, experts.top_k, how)
    kept = {index: list(range(count)) for index, layer in enumerate(shape.layers) if layer.experts}
    return _pruned_config(config, shape.family, count)[0], kept


def prunings_to_try(config: dict[str, Any], auto: Pruning) -> list[Pruning]:
    """List the counts that `--prune auto` may keep, most first, as far as the router allows."""
    shape, counts = Shape(config), set[int]()
    abilities.require("prune", config, shape.has_experts)
    for ratio in AUTO_RATIOS:
        with suppress(CalibError):
            _, kept = plan_pruning(config, replace(auto, ratio=ratio, is_auto=False))
            counts.update(map(len, kept.values()))
    return [auto.keeping(count) for count in sorted(counts, reverse=True)]


def expert_count(config: dict[str, Any]) -> int:
    return next(layer.experts.number for layer in Shape(config).layers if layer.experts)


def _pruned_config(
    original: dict[str, Any], family: Family, count: int
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Give the config with so many experts and no drafts, and its changes as hf_overrides."""
    assert family.moe is not None
    config = copy.deepcopy(original)
    text = text_part(config)
    changes: dict[str, Any] = {key: 0 for key in family.draft_keys if key in text}
    for key in filter(text.get, family.moe.count_keys):
        changes[key] = [count] * len(text[key]) if isinstance(text[key], list) else count
    text.update(changes)
    return config, changes if text is config else {"text_config": changes}


def statistics_for(how: Pruning, quantizes: bool) -> Selection:
    """Choose what the pruning pass captures. A model that is only pruned gets its imatrix too."""
    if not quantizes:
        return Selection.parse(None)
    needs_scores = how.by in ("reap", "total")
    return Selection.parse(["expert-pairs", "per-expert-max", *["reap-scores"] * needs_scores])


def check_tokens(config: dict[str, Any], tokens: int) -> None:
    """Refuse before a run data that is too little, however it is routed."""
    experts = next(layer.experts for layer in Shape(config).layers if layer.experts)
    expert_choice.require_enough(tokens * experts.top_k / experts.number, tokens)


def share_removed(record: Mapping[str, Any]) -> float:
    return 1 - record["experts_after"] / record["experts_before"]


def choose(run: Run, model: str | None, how: Pruning) -> Pruned:
    if run.facts.model.is_known_dense:
        raise CalibError(f"the model of {run.path} has no experts")
    by = how.by or expert_choice.default_criterion(run)
    weights = expert_choice.domain_weights(run, how.domain_weights)
    scores = expert_choice.scores(run, by, weights, how.seed)
    try:
        outlying = expert_choice.outliers(run) if how.protect else {}
    except CalibError as error:
        raise CalibError(f"{error}, or --no-protect") from error

    checkpoint = checkpoint_of(run, model, "prune")
    if (moe := checkpoint.family.moe) is None:
        raise CalibError(f"the model of {run.path} has no experts")
    modelopt = checkpoint.small_files / "hf_quant_config.json"
    if modelopt.exists() and abilities.SINGLE_EXPERT.search(modelopt.read_text()):
        raise CalibError(f"{modelopt} names single experts, whose numbers would change")
    if len(sizes := {len(score) for score in scores.values()}) > 1:
        raise CalibError("the layers of this model differ in their number of experts")
    (experts,) = sizes
    count, groups = _kept_count(checkpoint.config, moe, experts, expert_choice.top_k(run), how)
    if by != "random":
        expert_choice.require_enough(*expert_choice.median_tokens(run, weights))
    config, overrides = _pruned_config(checkpoint.config, checkpoint.family, count)
    choices = {
        layer_of(site): expert_choice.choose(
            scores[site], outlying.get(site, np.zeros(experts)), count, groups
        )
        for site in run.facts.model.moe_layers
    }
    kept = {layer: choice.kept for layer, choice in choices.items()}
    cutter = Cutter(checkpoint, kept)
    if checkpoint.family.is_derived:
        from vllm_calib.pruning.proof import prove_pruning  # which imports Transformers

        prove_pruning(checkpoint, config, kept)
    record = {
        "written_by": VERSION,
        "model": run.facts.model.public_name,
        "original": run.facts.model.model_dump(include={"config_sha256", "weights_sample_sha256"}),
        "data": run.facts.data.public_name,
        "data_sha256": run.facts.data.sha256,
        "tokens": run.tokens,
        "ratio": how.ratio,
        "by": by,
        "domain_weights": dict(how.domain_weights),
        "protect": how.protect,
        "seed": how.seed,
        "keep": how.keep,
        "experts_before": experts,
        "experts_after": count,
        "draft_layers_removed": any(map(checkpoint.is_for_drafts, checkpoint.headers)),
        "not_calibrated": senses(checkpoint.config),
        "layers": {str(layer): choice._asdict() for layer, choice in choices.items()},
    }
    notes = _count_notes(how, experts, count, groups)
    return Pruned(kept, cutter, checkpoint, config, overrides, record, notes)


def _count_notes(how: Pruning, experts: int, kept: int, groups: int) -> list[str]:
    step = expert_choice.count_step(experts, groups, how.multiple)
    if how.ratio is None:
        return [f"That is no multiple of {step}, which some kernels need"] if kept % step else []
    asked = experts - round(how.ratio * experts / groups) * groups
    if kept == asked:
        return []
    return [f"Rounded from {asked} to a multiple of {step}, which kernels and GPUs divide evenly"]


def _kept_count(
    config: dict[str, Any], moe: Moe, experts: int, top_k: int, how: Pruning
) -> tuple[int, int]:
    """Count the experts that a layer keeps, and the router's groups."""
    groups, chosen_groups = moe.groups(Config(config))
    step = expert_choice.count_step(experts, groups, how.multiple)
    kept = (
        how.keep or 0 if how.ratio is None else expert_choice.kept_count(experts, how.ratio, step)
    )
    if kept >= experts:
        hint = (
            f"a layer has {experts}" if how.ratio is None else f"the least is {step / experts:.3g}"
        )
        raise CalibError(f"{how.asked} removes no expert: {hint}")
    # A group is ranked by its two best experts, and the chosen groups must fill the top-k.
    each = max(-(-top_k // chosen_groups), 2) if groups > 1 else top_k
    if kept < each * groups:
        raise CalibError(f"{how.asked} leaves {kept} experts, and the router needs {each * groups}")
    if kept % groups:
        raise CalibError(f"{how.asked} does not divide among the router's {groups} groups")
    if not any(map(text_part(config).get, moe.count_keys)):
        raise CalibError("its config.json does not say how many experts it has")
    return kept, groups
