"""Records from JSON Lines and from JSON."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import ijson

from vllm_calib.data.rows import Record
from vllm_calib.data.text import MAX_ROW, lines, pieces, too_large
from vllm_calib.errors import CalibError

WRAPPED = re.compile(r'\s*\{\s*"(data|rows|train|examples|items)"\s*:\s*\[')


def read_jsonl(path: Path) -> Iterator[Record]:
    for number, line in lines(path):
        if not line.strip():
            continue
        try:
            yield f"{path}:{number}", json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg} (column {error.colno})" if hasattr(error, "colno") else error  # type: ignore[union-attr]
            raise CalibError(f"{path}:{number}: not one JSON object on one line: {cause}") from None


def read_json(path: Path) -> Iterator[Record]:
    """A list of rows, an object that opens with such a list, or one row after another."""
    opening = "".join(piece for _, piece in islice(pieces(path, 256), 64))
    if not opening.strip():
        return
    prefix = "item" if opening.lstrip().startswith("[") else ""
    if wrapped := WRAPPED.match(opening):
        prefix = f"{wrapped[1]}.item"
    stream, count = _Stream(path), 0
    try:
        for record in ijson.items(stream, prefix, multiple_values=True, use_float=True):
            count, stream.since_row = count + 1, 0
            row: Any = {"text": record} if isinstance(record, str) else record
            yield f"{path}:{stream.line}: row {count}", row
    except (ijson.JSONError, UnicodeDecodeError) as error:
        cause = str(error).splitlines()[0]
        raise CalibError(f"{path}:{stream.line}: row {count + 1} is not JSON: {cause}") from None


class _Stream:
    """Gives the parser a line at a time, so that its place is known."""

    def __init__(self, path: Path) -> None:
        self.path, self.pieces = path, pieces(path, 1 << 14)
        self.line = self.since_row = 0

    def read(self, size: int) -> bytes:
        if not size:
            return b""
        self.line, piece = next(self.pieces, (self.line, ""))
        self.since_row += len(piece)
        if self.since_row > MAX_ROW:
            raise too_large(f"{self.path}:{self.line}")
        return piece.encode()
