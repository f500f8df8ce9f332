"""Refuse all that `compress` can refuse, before it downloads or loads any weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_calib.checkpoint.files import pending_download, read_config
from vllm_calib.config.check import Check
from vllm_calib.config.defaults import DEFAULT_DATA
from vllm_calib.config.recipe import Recipe, is_gguf_scheme
from vllm_calib.engine.launch import read_model_config, sized_arguments
from vllm_calib.engine.stages import setup_of
from vllm_calib.passes.compress.reading import Judged, read_both, with_default_data
from vllm_calib.passes.prompts import Tokenized
from vllm_calib.passes.run.job import Job
from vllm_calib.passes.run.preparing import say
from vllm_calib.passes.run.reading import read_data
from vllm_calib.planning import verdict
from vllm_calib.planning.compression import INPUT_RANGES, PlannedResults, plan_job, planning_results
from vllm_calib.pruning.choosing import Pruning, check_tokens, expert_count
from vllm_calib.pruning.expert_choice import weights_by_domain
from vllm_calib.store.draft import GGUF_FOLDER, Draft, DraftState
from vllm_calib.store.manifest import Facts
from vllm_calib.system.sizes import size_text
from vllm_calib.writers.formats import layout_lines


@dataclass(frozen=True)
class Compression:
    """A job of `compress` that has passed its checks."""

    job: Job
    draft: Draft
    state: DraftState | None
    """What is stored of it, if it is resumed."""
    recipe: Recipe | None
    pruning: Pruning | None
    model_config: Any
    """vLLM's configuration of the original model."""
    original_config: dict[str, Any]
    prompts: Tokenized
    planned: PlannedResults
    check: Check | None
    judged: Judged | None
    chosen_keep: int | None = None
    """How many experts `--prune auto` has chosen to keep."""

    def folder_of(self, scheme: str, parent: Path) -> Path:
        """Give a result's folder, which is named for its scheme if there are several.

        All GGUF results share one, as they do on the hub.
        """
        assert self.recipe is not None
        names = {GGUF_FOLDER if is_gguf_scheme(each) else each for each in self.recipe.schemes}
        name = GGUF_FOLDER if is_gguf_scheme(scheme) else scheme
        return parent / name if len(names) > 1 else parent


def prepare(
    job: Job,
    draft: Draft,
    state: DraftState | None,
    begun: Facts | None,
    recipe: Recipe | None,
    pruning: Pruning | None,
    check: Check | None,
) -> Compression:
    given = job.engine_args
    # The default mix is a download, which waits for the refusals.
    data = None if job.source.places == (DEFAULT_DATA,) else read_data(job)
    config = read_config(job.model, given.get("revision"), given.get("hf_token"))
    name = state.gguf_name if state else None
    if pruning and pruning.is_auto and state and (count := state.chosen_keep):
        pruning = pruning.keeping(count) if count < expert_count(config) else None
    with planning_results(job.model, config, given, recipe, pruning, name, True) as finish_plan:
        model_config = read_model_config(job.model, given)
        planned = finish_plan(str(model_config.dtype).removeprefix("torch."))

    template_time = begun.data.template_time if begun else None
    data = data or read_data(job := with_default_data(job, config))
    stored = state.settings if state else begun and begun.identity and begun.identity.model_dump()
    begun_sha256 = stored.get("prompts_sha256") if stored else None
    prompts, judged = read_both(
        job, data, model_config, draft.folder, check, template_time, begun_sha256
    )
    if pruning:
        check_tokens(config, prompts.spool.tokens)
        weights_by_domain(prompts.spool.pooled_domains, pruning.domain_weights, data.name)
    work = Compression(
        job, draft, state, recipe, pruning, model_config, config, prompts, planned, check, judged
    )
    _require_room(work)
    if not (pruning and pruning.is_auto):
        announce(work)
    return work


def _require_room(work: Compression) -> None:
    job, spool, folder = work.job, work.prompts.spool, work.draft.folder
    arguments = sized_arguments(work.model_config, spool.longest, job.engine_args)
    setup = setup_of(work.model_config, INPUT_RANGES, {"enforce_eager": True} | arguments, 1)
    assert setup is not None
    first = work.state.finished_layers if work.state else 0
    plan = plan_job(setup, work.planned, work.pruning, job.stream_layers, spool.tokens, first)
    download = pending_download(job.model, job.engine_args)
    sizes = (path.stat() for path in folder.rglob("*") if path.is_file())
    stored = sum(min(size.st_size, 512 * size.st_blocks) for size in sizes)  # a GGUF has holes
    disk = verdict.of_download(download), verdict.of_draft(plan.peak_disk, folder, download, stored)
    # Each pass warns of its own doubts when it begins.
    verdict.act_on([*disk, *plan.memory_verdicts], is_rough=True)
    if download.size:
        say(job, f"It will download {size_text(download.size)} of weights")


def announce(work: Compression) -> None:
    """Say what will come out, while the user can still ask for something else."""
    for result in work.planned.results:
        if work.recipe and not work.state:
            say(work.job, "It will write " + "\n".join(layout_lines(result.layout)))
            if result.layout.get("with_expert_parallel") == [1]:
                say(work.job, "  To serve it on several GPUs, add --serve-gpus N now")
