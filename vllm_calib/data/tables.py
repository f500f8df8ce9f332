"""Records from CSV, TSV, Parquet and pickled tables."""

import csv
import gzip
import json
import pickle
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

from vllm_calib.data.rows import LIST_KEYS, Record, normal
from vllm_calib.data.text import MAX_ROW, lines, too_large
from vllm_calib.errors import CalibError, one_line

SEPARATORS = ",;\t|"
NO_SEPARATOR = "\x1f"
TITLE_LINES = 20


def read_csv(path: Path, wanted: Collection[str], lists: Collection[str]) -> Iterator[Record]:
    """The header is the first line that names one of `wanted`. Cells of `lists` hold JSON."""
    start, separator, header = _find_header(path, wanted)
    csv.field_size_limit(MAX_ROW)
    rest = (line for _, line in islice(lines(path), start, None))
    reader = csv.reader(rest, delimiter=separator, strict=True)
    while True:
        where = f"{path}:{start + reader.line_num + 1}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_large(where) from None
            raise CalibError(f"{where}: a quote is not closed or not doubled: {error}") from None
        if any(cell.strip() for cell in cells[len(header) :]):
            raise CalibError(
                f"{where}: {len(cells)} cells under {len(header)} headers; "
                f"put quotes around a cell that holds {separator!r}"
            )
        if any(cell.strip() for cell in cells) and list(map(normal, cells)) != header:
            record = dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))
            yield where, record | {k: _list(record[k], k, where) for k in lists if k in record}


def _find_header(path: Path, wanted: Collection[str]) -> tuple[int, str, list[str]]:
    first = ""
    for number, line in islice(lines(path), TITLE_LINES):
        first = first or line.strip()
        splits = {
            s: list(map(normal, next(csv.reader([line[:65536]], delimiter=s)))) for s in SEPARATORS
        }
        for separator, header in sorted(splits.items(), key=lambda split: -len(split[1])):
            if used := [name for name in header if name in wanted]:
                if len(set(used)) < len(used):
                    raise CalibError(f"{path}:{number}: two columns have the same name")
                return number, separator if len(header) > 1 else NO_SEPARATOR, header
    raise CalibError(
        f"{path}:1: no header names one of {', '.join(wanted)}; "
        f"choose a column with --column. The first line is {first[:200]!r}"
    )


def _list(cell: str, column: str, where: str) -> object:
    try:
        return json.loads(cell) if cell.strip() else None
    except ValueError as error:
        raise CalibError(f"{where}: {column} must hold JSON: {error}") from None


def read_parquet(path: Path) -> Iterator[Record]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            batches = file.iter_batches(batch_size=64, use_threads=False)
            for number, record in enumerate((r for b in batches for r in b.to_pylist()), start=1):
                yield f"{path}: row {number}", record
    except (OSError, pyarrow.ArrowException) as error:
        raise CalibError(f"cannot read {path}: {one_line(error)}") from error


def read_pickle(path: Path) -> Iterator[Record]:
    """A pandas DataFrame, or a list of rows. It is read whole."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            table = pickle.load(file)
        if hasattr(table, "notna"):
            table = table.astype(object).where(table.notna(), None).to_dict("records")
    except Exception as error:  # unpickling raises whatever the pickle's code does
        raise CalibError(f"cannot read {path}: {one_line(error)}") from error
    if not isinstance(table, list):
        raise CalibError(f"{path} holds a {type(table).__name__}, not a DataFrame or a list")
    for number, record in enumerate(table, start=1):
        if isinstance(record, dict):
            arrays = {k: v for k, v in record.items() if normal(k) in LIST_KEYS}
            record |= {k: v.tolist() for k, v in arrays.items() if hasattr(v, "tolist")}
        yield f"{path}: row {number}", record
