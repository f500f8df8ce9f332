"""Prune, quantize or both. See docs/shrink/compressing.md."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from vllm_calib.config.recipe import Recipe
from vllm_calib.config.settings import Selection
from vllm_calib.config.spelling import check_spelling
from vllm_calib.engine.flags import parse_engine_flags
from vllm_calib.errors import CalibError
from vllm_calib.exports.prune import Pruning, check_config, choose, prune
from vllm_calib.exports.publish import Written
from vllm_calib.models import abilities
from vllm_calib.models.files import read_config, require_model
from vllm_calib.passes.compress.quantizing import Quantizing
from vllm_calib.passes.run.job import Job
from vllm_calib.passes.run.main import run_job
from vllm_calib.store.draft import Draft
from vllm_calib.store.layout import Layout
from vllm_calib.store.run import open_run
from vllm_calib.system.atomic import refuse_existing

FOR_PRUNING = "expert-pairs,per-expert-max"
REFUSED = ("hf_overrides", "quantization", "load_format", "config_format", "kv_cache_dtype")
"""Engine arguments with which the model that runs would not be the one in the files."""


def compress_job(job: Job, target: Path, recipe: Recipe | None, pruning: Pruning | None) -> Written:
    """`job` has the model, the data and the engine's arguments."""
    if not (recipe or pruning):
        raise CalibError("give --scheme, --prune or both")
    check_spelling()
    refuse_existing(target)
    require_model(job.model, job.engine_args)
    config = read_config(
        job.model, job.engine_args.get("revision"), job.engine_args.get("hf_token")
    )
    if recipe:
        abilities.require("compress", config, has_experts=True)
    if pruning:
        check_config(config, pruning)
    given = job.engine_args | parse_engine_flags(job.engine_flags)
    for name in filter(given.get, REFUSED):
        raise CalibError(f"compress does not take --{name.replace('_', '-')}")
    given |= {"load_format": "hf", "config_format": "hf"}  # and not Mistral's own form
    draft = Draft(target)
    draft.refuse_foreign()
    job = replace(job, engine_args=given, engine_flags=(), layout=draft.run)
    if draft.has_progress and not job.resume:
        raise CalibError(f"{draft.folder} is unfinished: add --resume, or delete it to start over")
    with Layout(draft.folder).locked():
        try:
            return _work(job, draft, recipe, pruning)
        finally:
            if target.exists() or not draft.has_progress:
                draft.remove()


def _work(job: Job, draft: Draft, recipe: Recipe | None, pruning: Pruning | None) -> Written:
    if recipe is None:
        assert pruning is not None
        return prune(
            run_job(replace(job, selection=Selection.parse(None))), draft.target, None, pruning
        )
    with ExitStack() as at_end:
        quantizing = Quantizing(job, draft, recipe, at_end)
        if pruning is None:
            return quantizing.run(None)
        if quantizing.state and draft.run.stats.exists():  # the state holds the data and the choice
            run = open_run(draft.run.stats)
        else:
            job = replace(job, selection=Selection.parse(FOR_PRUNING))
            run = run_job(job, prompts=quantizing.prompts)
        return quantizing.run(choose(run, None, pruning))
