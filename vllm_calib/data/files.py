"""Read a data file into rows."""

import codecs
import hashlib
import io
import json
from dataclasses import dataclass
from pathlib import Path

from vllm_calib.data.rows import Corpus, Row, parse_row
from vllm_calib.errors import CalibError, one_line

JSONL_SUFFIXES = (".jsonl", ".ndjson")
TEXT_SUFFIXES = (".txt", ".text", ".md", ".raw")


@dataclass(frozen=True)
class DataFile:
    name: str
    sha256: str
    rows: list[Row]
    skipped: int
    """Rows that held no text."""


def read_data(path: Path) -> DataFile:
    try:
        with path.open("rb") as file:
            suffix = path.suffix.lower()
            if suffix not in JSONL_SUFFIXES + TEXT_SUFFIXES:
                raise CalibError(
                    f"cannot read {path}: data must be JSON Lines ({', '.join(JSONL_SUFFIXES)}) "
                    f"or plain text ({', '.join(TEXT_SUFFIXES)})"
                )
            content = file.read()
    except OSError as error:
        raise CalibError(f"cannot read {path}: {one_line(error)}") from error
    text = _decode(content, path)
    found: list[Row | None]
    if suffix in JSONL_SUFFIXES:
        # Not splitlines(): it also breaks at characters that JSON allows inside a string.
        lines = enumerate(text.split("\n"), start=1)
        found = [_json_row(line, f"{path}:{number}") for number, line in lines if line.strip()]
    else:
        found = [Corpus(str(path), text)] if text.strip() else []
    rows = [row for row in found if row is not None]
    if not rows:
        raise CalibError(f"{path} holds no text to calibrate on")
    name = path.name.encode(errors="replace").decode()  # file names need not be valid UTF-8
    return DataFile(name, hashlib.sha256(content).hexdigest(), rows, len(found) - len(rows))


def _decode(content: bytes, path: Path) -> str:
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = io.TextIOWrapper(io.BytesIO(content), "utf-16" if wide else "utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise CalibError(
            f"{path}:{line}: this is not {error.encoding} text; save it as UTF-8"
        ) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise CalibError(f"{path}:{line}: a NUL byte, so this is not text; save it as UTF-8")
    return text


def _json_row(line: str, where: str) -> Row | None:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise CalibError(
            f"{where}: not one JSON object on one line: {error.msg} (column {error.colno})"
        ) from None
    return parse_row(record, where)
