"""Outputs that appear whole or not at all, and never replace anything."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vllm_calib.errors import CalibError, one_line

CLAIM = ".vllm-calib-draft"
"""A file beside a draft, which its writer keeps locked."""


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """Yield a path to write a file or a folder at; then sync it and rename it to target."""
    with writing(target), _scratch(target) as scratch:
        draft = scratch / target.name
        yield draft
        sync(draft)
        refuse_existing(target)
        draft.rename(target)
        sync_one(target.parent)


@contextmanager
def _scratch(target: Path) -> Iterator[Path]:
    """A folder beside the target. Those that killed writers left there go first."""
    for claim in target.parent.glob(f".*.tmp/{CLAIM}"):
        with suppress(OSError), claim.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(claim.parent)
    scratch = Path(tempfile.mkdtemp(prefix=f".{target.name}.", suffix=".tmp", dir=target.parent))
    try:
        with (unlocked := scratch / f"{CLAIM}.new").open("wb") as file:
            with suppress(OSError):  # without locks, nobody could tell that its writer lives
                fcntl.flock(file, fcntl.LOCK_EX)
                unlocked.rename(scratch / CLAIM)
            yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def writing(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CalibError(f"cannot write {target}: {one_line(error)}") from error


def make_folder(folder: Path) -> None:
    with writing(folder):
        folder.mkdir(exist_ok=True)


def refuse_existing(*targets: Path) -> None:
    for target in targets:
        if os.path.lexists(target):
            raise CalibError(
                f"{target} already exists, and is never overwritten: choose another place"
            )


def sync(path: Path) -> None:
    """A file, or a folder with all in it."""
    for inner in [*path.rglob("*"), path] if path.is_dir() else [path]:
        sync_one(inner)


def sync_one(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
