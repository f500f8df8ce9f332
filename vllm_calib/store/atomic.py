"""Outputs that appear whole or not at all, and never replace anything."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vllm_calib.errors import CalibError, one_line


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """Yield a path to write a file or a flat folder at; then sync it and rename it to target."""
    try:
        scratch = Path(
            tempfile.mkdtemp(prefix=f".{target.name}.", suffix=".tmp", dir=target.parent)
        )
        try:
            draft = scratch / target.name
            yield draft
            for path in [*draft.iterdir(), draft] if draft.is_dir() else [draft]:
                _sync(path)
            refuse_existing(target)
            draft.rename(target)
            _sync(target.parent)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    except OSError as error:
        raise CalibError(f"cannot write {target}: {one_line(error)}") from error


def refuse_existing(*targets: Path) -> None:
    for target in targets:
        if os.path.lexists(target):
            raise CalibError(
                f"{target} already exists, and is never overwritten: choose another --out"
            )


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
