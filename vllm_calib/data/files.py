"""Find the reader for a data source, and check all of its rows."""

import hashlib
import json
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path

from vllm_calib.data import hub, json_files, tables, text
from vllm_calib.data.rows import (
    KEYS,
    LIST_KEYS,
    OTHER_KEYS,
    Corpus,
    Record,
    Row,
    TokenIds,
    normal,
    parse_row,
)
from vllm_calib.errors import CalibError, one_line

KINDS = {
    "JSON Lines": (".jsonl", ".ndjson"),
    "JSON": (".json",),
    "CSV": (".csv", ".tsv"),
    "Parquet": (".parquet",),
    "plain text": (".txt", ".text", ".md", ".raw"),
    "pickle": (".pkl", ".pickle"),
}


@dataclass(frozen=True)
class Source:
    place: str
    """A file, hf:NAME, or the name of a mix."""
    columns: dict[str, str] = field(default_factory=dict)
    split: str = "train"
    subset: str | None = None
    allow_pickle: bool = False
    first: int = 0
    most: int | None = None
    """Rows from number `first` up to this one are read, not counting empty ones."""
    seed: int = 0
    prompts_first: bool = False


def parse_columns(given: str | Iterable[str] | None) -> dict[str, str]:
    """--column values: NAME, which is read as text, or KEY=NAME."""
    columns = {}
    for value in [given] if isinstance(given, str) else given or ():
        key, _, name = value.partition("=") if "=" in value else ("text", "", value)
        if normal(key) not in KEYS + OTHER_KEYS:
            raise CalibError(
                f"--column {value}: the key must be one of {', '.join(KEYS + OTHER_KEYS)}"
            )
        columns[normal(key)] = normal(name)
    return columns


class Data:
    """Reads its source once to check it, and again for `rows`. It holds one row at a time."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.skipped = 0
        """Rows that held no text."""
        self.sha256: str | None = None
        self.name = source.place
        self._rows: Callable[[], Iterator[Row]]
        if source.place.startswith("hf:"):
            self._download(hub.read_dataset(source.place[3:], source.subset, source.split))
        elif mix := hub.find_mix(source.place):
            if source.most is None:
                raise CalibError("a mix has no end: say how much to read with --max-prompts")
            self._download(hub.read_mix(mix, source.seed))
        else:
            self._open(Path(source.place))
        kinds = {type(row) for row in self.rows}
        if not kinds:
            raise CalibError(f"{source.place} holds no text to calibrate on")
        self.ids_only = kinds == {TokenIds}

    @property
    def rows(self) -> Iterator[Row]:
        self.skipped = 0
        return islice(self._rows(), self.source.first, self.source.most)

    def _open(self, path: Path) -> None:
        digest = hashlib.sha256()
        suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        kind = next((kind for kind, suffixes in KINDS.items() if suffix in suffixes), None)
        try:
            with path.open("rb") as file:
                if kind is None:
                    kinds = ", ".join(f"{k} ({' '.join(s)})" for k, s in KINDS.items())
                    raise CalibError(f"cannot read {path}: data must be {kinds}, or hf:NAME")
                if not file.seekable():
                    raise CalibError(f"cannot read {path}: it is read twice, so it must be a file")
                while piece := file.read(1 << 20):
                    digest.update(piece)
        except OSError as error:
            raise CalibError(f"cannot read {path}: {one_line(error)}") from error
        self.sha256 = digest.hexdigest()
        self.name = path.name.encode(errors="replace").decode()  # names need not be valid UTF-8
        if kind == "plain text":
            filled = sum(not piece.isspace() for _, piece in text.pieces(path, 1 << 20))
            corpora = [Corpus(str(path), partial(text.blocks, path))] if filled else []
            self._rows = lambda: iter(corpora)
            return
        if kind == "pickle" and not self.source.allow_pickle:
            raise CalibError(f"{path} is a pickle, which can run any code: add --allow-pickle")
        columns = self.source.columns
        chosen = [name for key, name in columns.items() if key in KEYS]
        lists = [columns.get(key, key) for key in LIST_KEYS if key == "tools" or not chosen]
        lists += [columns[key] for key in LIST_KEYS[:2] if key in columns]
        read = {
            "JSON Lines": json_files.read_jsonl,
            "JSON": json_files.read_json,
            "CSV": partial(tables.read_csv, wanted=chosen or KEYS, lists=lists),
            "Parquet": tables.read_parquet,
            "pickle": tables.read_pickle,
        }[kind]
        self._rows = lambda: filter(None, map(self._parse, read(path)))  # type: ignore[operator]

    def _download(self, records: Iterator[Record]) -> None:
        """Keep what is needed of the rows in an unnamed file, so that they are fetched once."""
        needed, kept = {*KEYS, *OTHER_KEYS, *self.source.columns.values()}, 0
        try:
            file = tempfile.TemporaryFile("w+")  # noqa: SIM115
            weakref.finalize(self, file.close)
            for where, record in records:
                kept += self._parse((where, record)) is not None
                record = {key: value for key, value in record.items() if normal(key) in needed}
                print(json.dumps([where, record], default=str), file=file, flush=True)
                if kept == self.source.most:
                    break
        except OSError as error:
            folder = tempfile.gettempdir()
            raise CalibError(f"cannot keep the rows in {folder}: {one_line(error)}") from error

        def rows() -> Iterator[Row]:
            file.seek(0)
            return filter(None, (self._parse(json.loads(line)) for line in file))

        self._rows = rows

    def _parse(self, record: Record) -> Row | None:
        where, content = record
        row = parse_row(content, where, self.source.columns, self.source.prompts_first)
        self.skipped += row is None
        return row
