"""The public functions that start from a stored run.

Each returns what its command's --json would print.
"""

import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vllm_calib.data.files import Place
from vllm_calib.errors import CalibError, suggestion
from vllm_calib.passes import exporting
from vllm_calib.reports import page
from vllm_calib.reports.subjects import report_of
from vllm_calib.store.run import Run, open_run
from vllm_calib.system.refusals import require_main_guard


def prune(
    run: Run | Place,
    out: Place,
    *,
    ratio: float | None = None,
    keep: int | None = None,
    by: str | None = None,
    domain_weights: Mapping[str, float] | None = None,
    protect: bool = True,
    seed: int = 0,
    model: Place | None = None,
    **unknown: Any,
) -> dict[str, Any]:
    """Write the run's model with fewer experts to the folder `out`. Returns its pruning.json."""
    from vllm_calib.pruning.choosing import Pruning
    from vllm_calib.writers import pruned as writer

    require_main_guard()
    if unknown:
        name = next(iter(unknown))
        hint = suggestion(name, inspect.signature(prune).parameters)
        raise CalibError(f"unknown keyword {name!r}.{hint}")
    how = Pruning(ratio, by, dict(domain_weights or {}), protect, seed, keep)
    return writer.prune(
        _opened(run), Path(out), None if model is None else os.fspath(model), how
    ).record


def export(target: str, run: Run | Place, out: Place, **options: Any) -> dict[str, Any]:
    """Write a run as imatrix, sidecars, fp8, inc or eplb. The options are the command's flags."""
    require_main_guard()
    summary, lines = exporting.export(target, lambda: _opened(run), Path(out), options)
    return summary | {"out": os.fspath(out), "notes": lines}


def report(run: Run | Place, out: Place | None = None) -> dict[str, Any]:
    """Say what a run found, or what `compress` wrote. With `out`, also write the page."""
    require_main_guard()
    if out is not None:
        page.check_target(Path(out))
    summary, sections = report_of(run)
    if out is not None:
        page.write_page(sections, Path(out))
    return summary


def _opened(run: Run | Place) -> Run:
    return run if isinstance(run, Run) else open_run(run)
