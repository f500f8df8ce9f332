"""Read and write ranges of a file's bytes, from several threads or processes at once."""

import os
from pathlib import Path

from vllm_calib.errors import CalibError, one_line
from vllm_calib.system.atomic import writing


def read_at(path: str | Path, start: int, into: memoryview) -> None:
    try:
        with open(path, "rb") as file:  # noqa: PTH123 - a small range is read faster than a Path is made
            file.seek(start)
            if file.readinto(into) != into.nbytes:
                raise CalibError(f"{path} is cut short")
    except OSError as error:
        raise CalibError(f"cannot read {path}: {one_line(error)}") from error


def write_at(path: Path, start: int, content: memoryview) -> None:
    with writing(path), os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        file.seek(start)
        file.write(content)
