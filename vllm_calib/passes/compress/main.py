"""Prune, quantize or both. See docs/shrink/compressing.md."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from vllm_calib.checkpoint.files import pinned, require_model
from vllm_calib.config.check import Check
from vllm_calib.config.recipe import Recipe
from vllm_calib.config.spelling import check_spelling
from vllm_calib.engine.flags import parse_engine_flags
from vllm_calib.errors import CalibError, ResumeError, TooLittleDataError, advising
from vllm_calib.passes.compress.auto_pruning import with_best_pruning
from vllm_calib.passes.compress.checking import checked, warming_up
from vllm_calib.passes.compress.finishing import finish
from vllm_calib.passes.compress.preparing import Compression, prepare
from vllm_calib.passes.compress.quantizing import Quantizing
from vllm_calib.passes.run.job import Job
from vllm_calib.passes.run.main import run_job
from vllm_calib.passes.run.reading import begun_commit, begun_run
from vllm_calib.planning.compression import refuse_engine_args
from vllm_calib.pruning.choosing import Pruning, choose, share_removed, statistics_for
from vllm_calib.reports.verdicts import enough_lines, verdicts_of
from vllm_calib.store.draft import Draft
from vllm_calib.store.layout import Layout
from vllm_calib.store.manifest import Facts
from vllm_calib.store.run import Run, open_run, require_intact
from vllm_calib.writers.card import Written
from vllm_calib.writers.gguf.conversion import Conversion
from vllm_calib.writers.pruned import prune


def compress_job(
    job: Job, target: Path, recipe: Recipe | None, pruning: Pruning | None, check: Check | None
) -> tuple[Written, str | None]:
    """`job` has the model, the data and the engine's arguments.

    The second answer says why the results failed their check, if they did.
    """
    if not (recipe or pruning):
        raise CalibError("give --scheme, --prune or both")
    check_spelling()
    draft = Draft(target)
    draft.refuse_taken_target()
    require_model(job.model, job.engine_args)
    given = job.engine_args | parse_engine_flags(job.engine_flags)
    refuse_engine_args(given)
    given |= {"load_format": "hf", "config_format": "hf"}  # and not Mistral's own form
    draft.refuse_foreign()
    job = replace(job, engine_flags=(), layout=draft.run, start_over=draft.start_over)
    if draft.has_progress and not job.resume:
        raise CalibError(f"{draft.folder} is unfinished: add --resume, or delete it to start over")

    with Layout(draft.folder).locked(), _removed_unless_needed(draft), advising(draft.start_over):
        state = draft.state()
        begun = Facts(**state.facts) if state else begun_run(job)
        job = replace(job, engine_args=pinned(job.model, given, begun_commit(job, begun)))
        if state and pruning:
            pruning = replace(pruning, multiple=state.expert_multiple)
        work = prepare(job, draft, state, begun, recipe, pruning, check)
        written, conversion = _quantize(work) if recipe else (_prune_only(work), None)
    return checked(work, written, conversion) if check else (written, None)


@contextmanager
def _removed_unless_needed(draft: Draft) -> Iterator[None]:
    """Keep the draft only if the job fails, and a resume could use what it holds."""
    is_new = not draft.has_progress
    try:
        yield
    except BaseException as error:
        if not draft.has_progress or (is_new and isinstance(error, TooLittleDataError)):
            draft.remove()
        raise
    draft.remove()


def _prune_only(work: Compression) -> Written:
    assert work.pruning is not None
    run = _run_for_pruning(work, work.pruning)
    work.draft.refuse_taken_target()
    record, lines = prune(run, work.draft.target, work.job.model, work.pruning)
    return Written(record, [*enough_lines(run, [share_removed(record)]), *lines])


def _quantize(work: Compression) -> tuple[Written, Conversion | None]:
    """Also give the layout of any GGUF results."""
    pruned, verdicts, run = None, {}, None
    if work.pruning and work.pruning.is_auto:
        work = with_best_pruning(work, run := _run_for_pruning(work, work.pruning))
    with ExitStack() as at_end:
        quantizing = Quantizing(work, at_end, at_end.enter_context(warming_up(work)))
        if work.pruning:
            run = run or _run_for_pruning(work, work.pruning)
            pruned = choose(run, work.job.model, work.pruning)
            verdicts = verdicts_of(run, [share_removed(pruned.record)])
        state = quantizing.quantize(pruned)
        written = finish(quantizing, state, pruned, verdicts)
    return written, quantizing.gguf.plan.conversion if quantizing.gguf else None


def _run_for_pruning(work: Compression, pruning: Pruning) -> Run:
    """Pass the data through the whole model, to learn which experts it needs."""
    if not (work.state and work.draft.run.stats.exists()):
        selection = statistics_for(pruning, quantizes=work.recipe is not None)
        return run_job(replace(work.job, selection=selection), prompts=work.prompts)
    try:  # the draft's state vouches for the data and for the choice
        require_intact(run := open_run(work.draft.run.stats))
    except CalibError as error:
        raise ResumeError(f"cannot resume: {error}") from error
    return run
