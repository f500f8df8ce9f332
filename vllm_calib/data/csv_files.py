"""Read records from CSV and TSV files."""

import csv
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, takewhile
from pathlib import Path

from vllm_calib.data.messages import WRITTEN_OUT
from vllm_calib.data.rows import Record, Remark, normal
from vllm_calib.data.shapes import MAIN_KEYS, SPEAKERS, Shapes
from vllm_calib.data.text import MAX_ROW, lines, too_large
from vllm_calib.data.values import decoded
from vllm_calib.errors import CalibError

SEPARATORS = ",;\t|"
NO_SEPARATOR = "\x1f"
TITLE_LINES = 20
SENTENCE = re.compile(r".*[.?!]|.{60,}")
FENCE = "```"
Row = tuple[str, dict[str, str], list[str]]


def read_csv(path: Path, shapes: Shapes) -> Iterator[Record]:
    """Read the rows under the header, which is the first line that names a wanted column."""
    table = CsvTable.find(path, shapes.wanted)
    may_hold_turns = shapes.text_or_turns.intersection(table.header)
    if titles := table.titles():
        yield str(path), Remark(f"{titles[0][:60]!r}, above the header in line {table.start}")
    records = table.records()
    for where, record, source in _within_fence(records) if FENCE in "".join(titles) else records:
        if table.looks_fused(source):
            doubt = f"a quote joins {len(source)} lines that each look like a row"
            if not table.has_real_quotes:
                raise CalibError(
                    f'{where}: {doubt}. If it is text, put the cell in quotes and write it as "". '
                    "If the lines are one cell, save the file as JSON Lines"
                )
            yield where, Remark(f"as separate rows: {doubt}")
        for name, cell in record.items():
            if name in may_hold_turns and (
                WRITTEN_OUT.match(cell) or (name, cell[:1]) == ("history", "[")
            ):
                record[name] = decoded(cell, name, where)
        yield where, record


def _within_fence(records: Iterator[Row]) -> Iterator[Row]:
    """Give the rows of a table that was copied out of Markdown, up to its closing fence."""
    yield from takewhile(lambda row: "".join(row[2]).strip() != FENCE, records)
    if after := next(records, None):
        raise CalibError(f"{after[0]}: text follows the {FENCE} that ends the table. Remove both")


@dataclass(frozen=True)
class CsvTable:
    path: Path
    start: int
    """The number of the header's line."""
    separator: str
    header: list[str]
    known: list[str]
    """The wanted columns, by which the header was recognized."""

    @classmethod
    def find(cls, path: Path, wanted: Collection[str]) -> "CsvTable":
        """Find a file's header, and the separator that gives it the most columns."""
        first = ""
        for number, line in islice(lines(path), TITLE_LINES):
            first = first or line.strip()
            splits = {separator: _column_names(line, separator) for separator in SEPARATORS}
            for separator, header in sorted(splits.items(), key=lambda split: -len(split[1])):
                if used := [name for name in header if name in wanted]:
                    if len(set(used)) < len(used):
                        raise CalibError(f"{path}:{number}: two columns have the same name")
                    separator = separator if len(header) > 1 else NO_SEPARATOR
                    return cls(path, number, separator, header, used)
        names = MAIN_KEYS if "messages" in wanted and "text" in wanted else ", ".join(wanted)
        raise CalibError(
            f"{path}:1: no header names one of {names}; "
            f"choose a column with --column. The first line is {first[:200]!r}"
        )

    def titles(self) -> list[str]:
        """Give the lines above the header. Refuse a header that looks like a row of data."""
        above = [line.strip("\n") for _, line in islice(lines(self.path), self.start - 1)]
        above = [line for line in above if not re.fullmatch(r"sep=.|#.*", line)]
        split = [_column_names(line, self.separator) for line in above]
        width = len(self.header)
        alike = [len(names) == width and sum(map(bool, names)) >= min(width, 2) for names in split]
        is_speaker = set(self.known) <= set(SPEAKERS)
        has_sentence = any(SENTENCE.fullmatch(name) for name in self.header)
        follows_rows = alike[-1:] == [True] if width > 1 else alike[-2:] == [True, True]
        if follows_rows or any(alike) + is_speaker + has_sentence > 1:
            advice = "Put a header above it"
            if any(alike) and (first := above[alike.index(True)]):
                advice = (
                    f"If the header is {first[:200]!r}, choose a column with --column. "
                    "If that is a title, remove it"
                )
            if is_speaker and width > 1:
                advice += ". A conversation must be one row, with its messages in one cell"
            raise CalibError(
                f"{self.path}:{self.start}: this line names {self.known[0]!r}, but looks like a "
                f"row of data. {advice}"
            )
        return [line for line, names in zip(above, split, strict=True) if any(names)]

    def records(self) -> Iterator[Row]:
        """Yield each record's place, its cells by column, and its lines as they are in the file."""
        csv.field_size_limit(MAX_ROW)
        header, source = self.header, list[str]()

        def noted() -> Iterator[str]:
            for _, line in islice(lines(self.path), self.start, None):
                source.append(line)
                yield line

        reader = csv.reader(noted(), delimiter=self.separator, strict=True)
        while True:
            where, source = f"{self.path}:{self.start + reader.line_num + 1}", []
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                if "field limit" in str(error):
                    raise too_large(where) from None
                raise CalibError(
                    f"{where}: a quote is not closed or not doubled: {error}"
                ) from None
            if any(cell.strip() for cell in cells[len(header) :]):
                raise CalibError(
                    f"{where}: {len(cells)} cells under {len(header)} headers; "
                    f"put quotes around a cell that holds {self.separator!r}"
                )
            if any(cell.strip() for cell in cells) and not self._is_header(cells):
                record = dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))
                yield where, record, source

    def looks_fused(self, source: list[str]) -> bool:
        """Tell whether the lines of one record would each be a row, if quotes were mere text."""
        if len(source) < 2 or len(self.header) < 2:
            return False
        split = [line.split(self.separator) for line in source if line.strip()]
        in_prose = self.separator != "\t" and any(c[:1] == " " for row in split for c in row[1:])
        return not in_prose and all(len(row) == len(self.header) for row in split)

    @cached_property
    def has_real_quotes(self) -> bool:
        """Tell whether any record shows that the file's writer knew the rules for quotes."""
        for _, record, source in self.records():
            written, cells = "".join(source), "".join(record.values())
            if written.count('""') > cells.count('""') and '"' in cells:
                return True
            if (len(source) > 1 or self.separator in cells) and not self.looks_fused(source):
                return True
        return False

    def _is_header(self, cells: list[str]) -> bool:
        """Tell whether a row repeats the header, as in files that were joined."""
        return len(cells[0]) < 1000 and ["_".join(c.lower().split()) for c in cells] == self.header


def _column_names(line: str, separator: str) -> list[str]:
    return list(map(normal, next(csv.reader([line[:65536]], delimiter=separator), [])))
