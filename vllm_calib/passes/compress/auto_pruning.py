"""Choose how many experts to keep, so that a result of a given size loses least.

Fewer experts leave more bits for the others. See docs/shrink/sizes.md.
"""

from dataclasses import replace

from vllm_calib.models.sites import layer_of
from vllm_calib.passes.compress.preparing import Compression, announce
from vllm_calib.passes.run.preparing import say
from vllm_calib.planning.compression import plans_that_fit
from vllm_calib.pruning import expert_choice
from vllm_calib.pruning.choosing import Pruning, choose, expert_count
from vllm_calib.quantization.fitting import sensitivity_of
from vllm_calib.store.run import Run

PRUNING_WEIGHT = 4.0
"""How much more an output that is lost costs than the fit predicts for a rounding error of that
size, which GPTQ steers to where it matters least."""


def with_best_pruning(work: Compression, run: Run) -> Compression:
    """Replace `--prune auto` by a count, or by no pruning. It stops where the loss rises again."""
    assert work.pruning is not None
    job, config, best = work.job, work.original_config, None
    dtype = str(work.model_config.dtype).removeprefix("torch.")
    given = job.model, config, job.engine_args, work.recipe, work.pruning, dtype
    for pruning, planned in plans_that_fit(*given):
        loss = planned.results[0].predicted_kl or 0
        loss += PRUNING_WEIGHT * _pruning_kl(run, job.model, pruning) if pruning else 0
        if best and loss >= best[0]:
            break
        best = loss, pruning, planned
    assert best is not None
    _, pruning, planned = best
    count, experts = expert_count(planned.config), expert_count(config)
    say(job, f"--prune auto keeps {count if pruning else 'all'} of the {experts} experts")
    announce(work := replace(work, pruning=pruning, planned=planned, chosen_keep=count))
    return work


def _pruning_kl(run: Run, model: str, pruning: Pruning) -> float:
    """Count the share of each layer's output that is lost as an error of its down matrices."""
    pruned = choose(run, model, pruning)
    weights, kl = expert_choice.domain_weights(run, pruning.domain_weights), 0.0
    for site, pairs in expert_choice.scores(run, "pairs", weights, 0).items():
        removed = pruned.record["layers"][str(layer := layer_of(site))]["removed"]
        sensitivity = sensitivity_of("experts", layer, pruned.checkpoint.layers)
        kl += sensitivity * expert_choice.lost_share(pairs, removed) ** 2
    return kl
