"""The public function that plans a job."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from vllm_calib.config.defaults import GIB, PLANNED_TOKENS, TEXT_WINDOW
from vllm_calib.config.options import FLAGS, Options
from vllm_calib.config.recipe import Recipe
from vllm_calib.config.settings import Selection
from vllm_calib.config.streaming import parse_stream_layers
from vllm_calib.data.files import Place, Places, Source, parse_columns
from vllm_calib.engine import log
from vllm_calib.engine.flags import check_keywords
from vllm_calib.errors import CalibError
from vllm_calib.passes.planning import with_data
from vllm_calib.planning.answer import Question, answer
from vllm_calib.pruning.choosing import Pruning


def plan(
    model: Place,
    *,
    memory: float | None = None,
    out: Place | None = None,
    capture: str | Iterable[str] | None = None,
    max_new_tokens: int = 0,
    stream_layers: str | int = "auto",
    tokens: int = PLANNED_TOKENS,
    scheme: str | Iterable[str] | None = None,
    method: str | None = None,
    group_size: int | None = None,
    only: str | None = None,
    ignore: str | Iterable[str] | None = None,
    tensor_type: str | Iterable[str] | Mapping[str, str] | None = None,
    llama_cpp: Place | None = None,
    serve_gpus: int | None = None,
    size: str | Iterable[str] | None = None,
    prune: float | str | None = None,
    keep: int | None = None,
    by: str | None = None,
    domain_weights: Mapping[str, float] | None = None,
    data: Places | None = None,
    text_window: int = TEXT_WINDOW,
    column: str | Iterable[str] | None = None,
    split: str = "train",
    subset: str | None = None,
    max_prompts: int | None = None,
    allow_pickle: bool = False,
    eval_data: Places | None = None,
    max_kl: float | None = None,
    check: bool = True,
    resume: bool = False,
    **engine_args: Any,
) -> dict[str, Any]:
    """Say what a run needs, or with `scheme`, `prune` or `keep`, what `compress` needs and makes.

    `memory` is in GiB. `data` takes the place of `tokens`. The plan is always for the whole job,
    so `resume` and the check's keywords change nothing.
    """
    options = {option.name: engine_args.pop(option.name, None) for option in FLAGS}
    with log.kept(progress=False):
        check_keywords(engine_args, plan)
    if memory is not None and not 0 < memory < float("inf"):
        raise CalibError(f"memory is in GiB, such as 80 or 23.5, and not {memory!r}")
    seed = engine_args.get("seed") or 0
    question = Question(
        os.fspath(model),
        Selection.parse(capture),
        Options.from_environment().changed(options),
        parse_stream_layers(stream_layers),
        tokens,
        max_new_tokens > 0,
        None if memory is None else round(memory * GIB),
        None if out is None else Path(out),
        Recipe.of(
            scheme, method, group_size, only, ignore, serve_gpus, tensor_type, llama_cpp, size
        ),
        Pruning.of(prune, keep, by, domain_weights, seed),
        engine_args,
    )
    if data is not None:
        columns = parse_columns(column)
        source = Source(data, columns, split, subset, allow_pickle, most=max_prompts, seed=seed)
        with log.kept(progress=False):
            question = with_data(question, source, text_window, progress=False)
    return answer(question)[0]
