"""The public functions that compress and compare models."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from vllm_calib.config.check import Check
from vllm_calib.config.defaults import COMPARED_TOP_K, DEFAULT_DATA, TEXT_WINDOW
from vllm_calib.config.recipe import Recipe
from vllm_calib.config.streaming import parse_stream_layers
from vllm_calib.data.files import Place, Places, Source, parse_columns
from vllm_calib.engine import log
from vllm_calib.engine.flags import check_keywords
from vllm_calib.errors import CalibError
from vllm_calib.passes.compress.main import compress_job
from vllm_calib.passes.run.job import Job
from vllm_calib.passes.scoring import compare as comparing
from vllm_calib.pruning.choosing import Pruning
from vllm_calib.store.layout import Layout
from vllm_calib.system.refusals import require_main_guard


def compress(
    model: Place,
    data: Places | None = None,
    out: Place | None = None,
    *,
    scheme: str | Iterable[str] | None = None,
    size: str | Iterable[str] | None = None,
    prune: float | str | None = None,
    keep: int | None = None,
    by: str | None = None,
    domain_weights: Mapping[str, float] | None = None,
    serve_gpus: int | None = None,
    method: str | None = None,
    group_size: int | None = None,
    only: str | None = None,
    ignore: str | Iterable[str] | None = None,
    tensor_type: str | Iterable[str] | Mapping[str, str] | None = None,
    llama_cpp: Place | None = None,
    eval_data: Places | None = None,
    max_kl: float | None = None,
    check: bool = True,
    resume: bool = False,
    stream_layers: str | int = "auto",
    progress: bool = True,
    text_window: int = TEXT_WINDOW,
    column: str | Iterable[str] | None = None,
    split: str = "train",
    subset: str | None = None,
    max_prompts: int | None = None,
    allow_pickle: bool = False,
    **engine_args: Any,
) -> dict[str, Any]:
    """Write a quantized or pruned model to the folder `out`, as `vllm-calib compress` does.

    Returns its compression.json, or without a scheme its pruning.json. With several schemes, it
    returns each one's compression.json by that name. Further keywords go to vLLM.

    If a result fails its check, it is kept, and this raises a CalibError.
    """
    require_main_guard()
    if out is None:
        raise CalibError("give `out`, the folder to write")
    scored = None if eval_data is None else Source(eval_data, allow_pickle=allow_pickle)
    checking = Check.of(check, scored, max_kl)
    seed = engine_args.get("seed") or 0
    recipe = Recipe.of(
        scheme, method, group_size, only, ignore, serve_gpus, tensor_type, llama_cpp, size
    )
    pruning = Pruning.of(prune, keep, by, domain_weights, seed)
    job = Job(
        os.fspath(model),
        Source(
            DEFAULT_DATA if data is None else data,
            parse_columns(column),
            split,
            subset,
            allow_pickle,
            most=max_prompts,
            seed=seed,
        ),
        Layout(Path(out)),
        text_window=text_window,
        progress=progress,
        resume=resume,
        engine_args=engine_args,
        stream_layers=parse_stream_layers(stream_layers),
    )
    with log.kept(progress=progress):
        check_keywords(engine_args, compress)
        written, fault = compress_job(job, Path(out), recipe, pruning, checking)
    if fault:
        raise CalibError(fault)
    return written.record


def compare(
    model: Place,
    candidates: Place | Iterable[Place],
    data: Places,
    *,
    top_k: int = COMPARED_TOP_K,
    llama_cpp: Place | None = None,
    stream_layers: str | int = "auto",
    progress: bool = True,
    text_window: int = TEXT_WINDOW,
    column: str | Iterable[str] | None = None,
    split: str = "train",
    subset: str | None = None,
    max_prompts: int | None = None,
    allow_pickle: bool = False,
    **engine_args: Any,
) -> dict[str, Any]:
    """Score candidates against a model. Returns what `vllm-calib compare --json` prints."""
    require_main_guard()
    others = [candidates] if isinstance(candidates, str | os.PathLike) else candidates
    models, seed = [os.fspath(each) for each in (model, *others)], engine_args.get("seed") or 0
    source = Source(
        data, parse_columns(column), split, subset, allow_pickle, most=max_prompts, seed=seed
    )
    asked = parse_stream_layers(stream_layers)
    with log.kept(progress=progress):
        check_keywords(engine_args, compare)
        checkout = None if llama_cpp is None else os.fspath(llama_cpp)
        sizes = text_window, top_k
        return comparing.compare(models, source, *sizes, engine_args, asked, progress, checkout)
