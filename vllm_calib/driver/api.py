"""The public functions that make a run."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from vllm_calib.defaults import CHUNK_SIZE, TEXT_WINDOW
from vllm_calib.driver import record, worker_calls
from vllm_calib.driver.job import Job, run_job
from vllm_calib.errors import CalibError
from vllm_calib.settings import Settings
from vllm_calib.store.layout import Layout
from vllm_calib.store.run import Run


def calibrate(
    model: str | os.PathLike[str],
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    capture: str | Iterable[str] | None = None,
    max_new_tokens: int = 0,
    chunk_size: int = CHUNK_SIZE,
    text_window: int = TEXT_WINDOW,
    progress: bool = True,
    **engine_args: Any,
) -> Run:
    """Pass a data file through a model, and write the run to the folder `out`.

    The arguments are those of `vllm-calib run`. Other keywords go to vLLM's EngineArgs.
    """
    job = Job(
        model=os.fspath(model),
        data=Path(data),
        layout=Layout(Path(out)),
        settings=Settings.from_names(capture),
        max_new_tokens=max_new_tokens,
        chunk_size=chunk_size,
        text_window=text_window,
        progress=progress,
        engine_args=engine_args,
    )
    return run_job(job)


def save_run(llm: Any, out: str | os.PathLike[str]) -> Run:
    """Write all that a vllm.LLM has captured since it started to the folder `out`."""
    if llm.llm_engine.has_unfinished_requests():
        raise CalibError("cannot save while requests are running")
    tokens = worker_calls.audit(llm, None, "cannot save")
    if not tokens:
        raise CalibError("nothing to save: the engine has read no tokens yet")
    layout = Layout(Path(out))
    with layout.claimed():
        facts = record.describe(llm) | {"data": {"name": "requests"}, "tokens": tokens}
        return record.write(llm, layout, facts)
