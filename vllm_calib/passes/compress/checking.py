"""Score what `compress` wrote, read back from its files, and put the scores on record.

This comes after the results are published, so nothing that goes wrong here can lose them.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from vllm_calib.checkpoint.runner_choice import choose_runner
from vllm_calib.config.recipe import is_gguf_scheme
from vllm_calib.config.runner import RUN_WITH, TRANSFORMERS, VLLM
from vllm_calib.engine.launch import runner_of
from vllm_calib.errors import CalibError
from vllm_calib.passes.compress.preparing import Compression
from vllm_calib.passes.compress.scores_on_record import add_scores
from vllm_calib.passes.run.preparing import say
from vllm_calib.passes.scoring.compare import runners_to_try, scored_tokens
from vllm_calib.passes.scoring.models import Comparison
from vllm_calib.reports.scores import summary_lines
from vllm_calib.system import garbage, gpus
from vllm_calib.writers import pruned, record
from vllm_calib.writers.card import Written
from vllm_calib.writers.gguf import record as gguf_record
from vllm_calib.writers.gguf.conversion import Conversion

PRUNED = "The pruned model"


class ResultFiles(NamedTuple):
    model: Path
    """A folder, or a GGUF's first file."""
    record_file: Path


@contextmanager
def warming_up(work: Compression) -> Iterator[Callable[[], object]]:
    """Give a function that starts, once and in a thread, to import and try the check's runner.

    That takes seconds, in which this process would only wait for vLLM's. To build a model changes
    torch's default dtype for a moment, so it must not happen beside an engine in this process.
    """
    import vllm.envs

    def warm_up() -> None:
        from vllm_calib.engine.transformers_feed import TransformersConfig
        from vllm_calib.kernels.choice_sum import choice_sum_triton

        given, stored = work.job.engine_args | {RUN_WITH: TRANSFORMERS}, work.original_config
        TransformersConfig(
            work.job.model, stored, given, choose_runner(stored, given)
        ).require_probe()
        # A process's first use of Triton, and of grouped products, takes half a second each.
        x = torch.zeros(1, 16, 16, dtype=torch.bfloat16, device="cuda")
        choice_sum_triton(x, x.new_empty(1, 16))
        torch.nn.functional.grouped_mm(x[0], x.mT, offs=x.new_full([1], 16).int())

    is_idle = runner_of(work.model_config) == VLLM and vllm.envs.VLLM_ENABLE_V1_MULTIPROCESSING
    with ThreadPoolExecutor(1, "calib-warming-up") as pool:
        # Any error will come again in the check.
        yield cache(lambda: work.judged and is_idle and gpus.visible() and pool.submit(warm_up))


def checked(
    work: Compression, written: Written, conversion: Conversion | None
) -> tuple[Written, str | None]:
    """Add the scores to the records and the closing lines. Also say why the check failed, if so."""
    results = _results(work)
    with garbage.heap_frozen():
        scores, faults = _score(work, results, conversion)
    by_folder = defaultdict[Path, dict[Path, Any]](dict)
    for name, result in results.items():
        by_folder[result.record_file.parent][result.record_file] = scores[name]
    every = [_read(result) | {"scores": scores[name]} for name, result in results.items()]
    for folder, own in by_folder.items():
        add_scores(folder, own, every)
    for name in results:
        (written.record[name] if len(results) > 1 else written.record)["scores"] = scores[name]

    assert work.check is not None
    limit = work.check.max_kl
    faults += [
        f"{name} has a KL of {own['kl']:.3g}, above --max-kl {limit:g}"
        for name, own in scores.items()
        if own.get("kl", 0) > limit
    ]
    lines = [line for name in results for line in summary_lines(name, scores[name])]
    fault = (
        f"the check failed: {'; '.join(faults)}. {work.draft.target} is kept" if faults else None
    )
    return Written(written.record, [*lines, *written.lines]), fault


def _results(work: Compression) -> dict[str, ResultFiles]:
    target, recipe = work.draft.target, work.recipe
    if recipe is None:
        return {PRUNED: ResultFiles(target, target / pruned.RECORD)}
    results = {}
    for scheme in recipe.schemes:
        folder = work.folder_of(scheme, target)
        results[scheme] = ResultFiles(folder, folder / record.RECORD)
        if is_gguf_scheme(scheme):
            file = folder / gguf_record.record_name(scheme, len(recipe.gguf_schemes))
            results[scheme] = ResultFiles(folder / json.loads(file.read_bytes())["files"][0], file)
    return results


def _read(result: ResultFiles) -> dict[str, Any]:
    return json.loads(result.record_file.read_bytes())


def _score(
    work: Compression, results: Mapping[str, ResultFiles], conversion: Conversion | None
) -> tuple[dict[str, Any], list[str]]:
    """Give each result's scores, and what went wrong in getting them."""
    judged, job = work.judged, work.job
    if judged is None:
        return {name: {"not_scored": "no prompt has two tokens"} for name in results}, []
    say(job, f"Checking what was written, on {judged.spool.count:,} prompts")
    llama_cpp = work.recipe.llama_cpp if work.recipe else None
    for given in runners_to_try(job.model, job.engine_args):
        comparison = Comparison(
            job.model, judged.spool, given, llama_cpp=llama_cpp, progress=False, known=conversion
        )
        first, rows = _compare(work, comparison, results)
        if first is not None:
            break

    common: dict[str, Any] = {"data": judged.name, "was_in_calibration": judged.was_in_calibration}
    common |= {"prompts": judged.spool.count, "scored_tokens": scored_tokens(judged.spool)}
    no_runner = {
        "not_scored": "a GGUF is scored on Transformers' code, which cannot run this model"
    }
    scores: dict[str, Any] = dict.fromkeys(results, no_runner)
    faults = []
    for name, row in rows.items():
        row.pop("model", None)
        if "error" in row:  # whose words may hold a path, so they stay off the record
            scores[name] = {"not_scored": "its check failed"}
            faults.append(f"{name} could not be scored: {row['error']}")
        else:
            scores[name] = row | common | {"original_perplexity": first}
    return scores, faults


def _compare(
    work: Compression, comparison: Comparison, results: Mapping[str, ResultFiles]
) -> tuple[float | None, dict[str, Any]]:
    """Give the original's perplexity, unless it failed, and a row for each result that is read."""
    reads_gguf = TRANSFORMERS in (comparison.given.get(RUN_WITH), runner_of(work.model_config))
    if not (names := [name for name in results if reads_gguf or not is_gguf_scheme(name)]):
        return None, {}
    try:
        first, *rows = comparison.score([str(results[name].model) for name in names])
    except CalibError as error:
        return None, {name: {"error": str(error)} for name in names}
    return first["perplexity"], dict(zip(names, rows, strict=True))
