"""How releases up to 0.21.0+calib.7 read data, where that differs from today.

A run that one of them began must get the same prompts again, misreads included. So this file
keeps its behaviour for good.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from vllm_calib.data.csv_files import Table
from vllm_calib.data.rows import Chat, Parsed, Record, Row, Text, TokenIds, domain_of, normal
from vllm_calib.data.text import pieces
from vllm_calib.errors import CalibError, one_line

PROMPT_KEYS = ("prompt", "user", "input", "question")
KEYS = ("prompt_token_ids", "messages", "text", *PROMPT_KEYS)
LIST_KEYS = ("prompt_token_ids", "messages", "tools")
WRAPPED = re.compile(r'\s*\{\s*"(data|rows|train|examples|items)"\s*:\s*\[')


@dataclass(frozen=True)
class FirstReading:
    """It checks little: the run's hash of its prompts tells whether the data is the same."""

    columns: Mapping[str, str]
    prompts_first: bool

    def parse(self, where: str, record: Any) -> Parsed:
        try:
            row = self._row(where, {normal(key): value for key, value in record.items()})
        except (AttributeError, KeyError, TypeError) as error:
            raise _changed(where, error) from error
        return Parsed(row, "a row, as the release that began the run read it", [], {})

    def read_json(self, path: Path) -> Iterator[Record]:
        import ijson

        opening = "".join(piece for _, piece in islice(pieces(path, 256), 64))
        prefix = "item" if opening.lstrip().startswith("[") else ""
        if wrapped := WRAPPED.match(opening):
            prefix = f"{wrapped[1]}.item"
        try:
            rows = ijson.items(_Stream(path), prefix, multiple_values=True, use_float=True)
            for number, row in enumerate(rows, start=1):
                yield f"{path}: row {number}", {"text": row} if isinstance(row, str) else row
        except (ijson.JSONError, UnicodeDecodeError) as error:
            raise _changed(str(path), error) from error

    def read_csv(self, path: Path) -> Iterator[Record]:
        columns = self.columns
        chosen = [name for key, name in columns.items() if key in KEYS]
        lists = [columns.get(key, key) for key in LIST_KEYS if key == "tools" or not chosen]
        lists += [columns[key] for key in LIST_KEYS[:2] if key in columns]
        for where, record, _ in Table.find(path, chosen or KEYS).records():
            try:
                cells = {k: json.loads(record[k].strip() or "null") for k in lists if k in record}
            except (ValueError, RecursionError) as error:
                raise _changed(where, error) from error
            yield where, record | cells

    def _row(self, where: str, record: dict[str, Any]) -> Row | None:
        record |= {k: record[k].tolist() for k in LIST_KEYS if hasattr(record.get(k), "tolist")}
        chosen = {}
        for key, column in self.columns.items():
            if key == "text" and isinstance(value := record[column], list):
                key = "messages" if value and isinstance(value[0], dict) else "prompt_token_ids"
            chosen[key] = record[column]
        if any(key in KEYS for key in chosen):
            record = {key: value for key, value in record.items() if key not in KEYS}
        record |= chosen

        def text(key: str) -> str:
            return (record.get(key) or "").strip()

        domain = domain_of(record.get("domain"))
        if not (self.prompts_first and any(map(text, PROMPT_KEYS[:3]))):
            if ids := record.get("prompt_token_ids"):
                return TokenIds(where, ids, domain)
            if messages := record.get("messages"):
                tools = record.get("tools") or None
                return Chat(where, list(map(_message, messages)), tools, domain)
            if text("text"):
                return Text(where, record["text"], domain)
        if not (prompt := next(filter(None, map(text, PROMPT_KEYS)), None)):
            return None
        turns = {"system": text("system_prompt"), "user": prompt}
        return Chat(where, [{"role": k, "content": v} for k, v in turns.items() if v], None, domain)


class _Stream:
    def __init__(self, path: Path) -> None:
        self.pieces = pieces(path, 1 << 14)

    def read(self, size: int) -> bytes:
        return next(self.pieces, (0, ""))[1].encode() if size else b""


def _message(message: dict[str, Any]) -> dict[str, Any]:
    message = {key: value for key, value in message.items() if value is not None}
    if isinstance(content := message.get("content", ""), list):
        content = "\n".join(part["text"] for part in content)
    return message | {"role": message["role"], "content": content}


def _changed(where: str, error: Exception) -> CalibError:
    return CalibError(f"{where}: this is not the data that the run began with: {one_line(error)}")
