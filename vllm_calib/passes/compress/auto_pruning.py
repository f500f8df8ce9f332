"""Choose how many experts to keep, so that a result of a given size loses least.

Fewer experts leave more bits for the others. See docs/shrink/sizes.md.
"""

from collections.abc import Iterator
from dataclasses import replace

from vllm_calib.models.sites import layer_of
from vllm_calib.passes.compress.preparing import Compression, announce
from vllm_calib.passes.run.preparing import say
from vllm_calib.planning.compression import PlannedResults, plans_that_fit
from vllm_calib.pruning import expert_choice
from vllm_calib.pruning.choosing import Pruning, choose, expert_count
from vllm_calib.quantization.fitting import sensitivity_of
from vllm_calib.store.run import Run

Plan = tuple[Pruning | None, PlannedResults]
PRUNING_WEIGHT = 15.0
"""What a lost output costs, over a rounding error of its size. GPTQ steers that error to where it
matters little, and what is lost always serves the same tokens. The figure is granite's."""


def with_best_pruning(work: Compression, run: Run) -> Compression:
    """Replace `--prune auto` by a count, or by no pruning."""
    assert work.pruning is not None
    job, config = work.job, work.original_config
    dtype = str(work.model_config.dtype).removeprefix("torch.")
    plans = plans_that_fit(job.model, config, job.engine_args, work.recipe, work.pruning, dtype)
    pruning, planned = best_plan(plans, run, job.model)
    count, experts = expert_count(planned.config), expert_count(config)
    say(job, f"--prune auto keeps {count if pruning else 'all'} of the {experts} experts")
    announce(work := replace(work, pruning=pruning, planned=planned, chosen_keep=count))
    return work


def best_plan(plans: Iterator[Plan], run: Run, model: str) -> Plan:
    """Take plans with ever fewer experts, until the predicted loss rises again."""

    def loss_of(plan: Plan) -> float:
        pruning, planned = plan
        rounding = planned.results[0].predicted_kl or 0
        return rounding + (PRUNING_WEIGHT * pruning_kl(run, model, pruning) if pruning else 0)

    least = loss_of(best := next(plans))
    for plan in plans:
        if (loss := loss_of(plan)) >= least:
            break
        best, least = plan, loss
    return best


def pruning_kl(run: Run, model: str, pruning: Pruning) -> float:
    """Count the share of each layer's output that is lost as an error of its down matrices."""
    pruned = choose(run, model, pruning)
    weights, kl = expert_choice.domain_weights(run, pruning.domain_weights), 0.0
    for site, pairs in expert_choice.scores(run, "pairs", weights, 0).items():
        removed = pruned.record["layers"][str(layer := layer_of(site))]["removed"]
        sensitivity = sensitivity_of("experts", layer, pruned.checkpoint.layers)
        kl += sensitivity * expert_choice.lost_share(pairs, removed) ** 2
    return kl
