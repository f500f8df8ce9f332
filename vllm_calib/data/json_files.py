"""Records from JSON Lines and from JSON."""

import json
import re
from collections.abc import Collection, Iterator
from itertools import count
from pathlib import Path
from typing import Any

from vllm_calib.data.rows import Record, Remark, normal
from vllm_calib.data.text import MAX_ROW, lines, pieces, too_large
from vllm_calib.data.values import too_deep
from vllm_calib.errors import CalibError

WRAPPERS = ("data", "rows", "train", "examples", "items")
SPACE = re.compile(r"[ \t\n\r]*")
DECODER = json.JSONDecoder()
LONGEST_WORD = 32
"""A number or a word such as -Infinity may go on beyond what has been read."""


def read_jsonl(path: Path) -> Iterator[Record]:
    name = str(path)
    for number, line in lines(path):
        if line.isspace():
            continue
        try:
            record = json.loads(line)
        except RecursionError:
            raise too_deep(f"{name}:{number}") from None
        except ValueError as error:
            cause = f"{error.msg} (column {error.colno})" if hasattr(error, "colno") else error  # type: ignore[attr-defined]
            raise CalibError(f"{name}:{number}: not one JSON object on one line: {cause}") from None
        yield f"{name}:{number}", record


def read_json(path: Path, wanted: Collection[str]) -> Iterator[Record]:
    """A list of rows, an object around such a list, or one row after another.

    An object is a row if it has one of the keys `wanted`.
    """
    file = _File(path)
    for number in count():
        if not (opening := file.peek()):
            return
        if opening == "[":
            yield from file.rows()
        elif opening == "{" and file.is_wrapper(wanted, is_first=not number):
            yield from file.wrapped(wanted)
        else:
            yield file.row()


class _File:
    """Python's parser on one value at a time. Those that stream refuse NaN, which Python writes."""

    def __init__(self, path: Path) -> None:
        self.name, self.pieces = str(path), pieces(path, 1 << 16)
        self.held, self.at, self.line, self.count = "", 0, 1, 0
        self.ahead: tuple[Any, int] | None = None

    def peek(self) -> str:
        """The next character that is no space, or none at the end."""
        while True:
            self._move(SPACE.match(self.held, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self.held) or not self._read_more():
                return self.held[self.at : self.at + 1]

    def row(self) -> Record:
        self.peek()
        where, value = f"{self.name}:{self.line}: row {self.count + 1}", self._value()
        self.count += 1
        return where, {"text": value} if isinstance(value, str) else value

    def rows(self) -> Iterator[Record]:
        return (self.row() for _ in self._members("[]"))

    def is_wrapper(self, wanted: Collection[str], is_first: bool) -> bool:
        if (found := self._look()) is None:
            return True  # too large for a row
        lists = [key for key in WRAPPERS if isinstance(found[0].get(key), list)]
        if not lists or not (own := [key for key in found[0] if normal(key) in wanted]):
            return bool(lists)
        inner = [row for row in found[0][lists[0]][:1] if isinstance(row, dict)]
        is_alone = is_first and not self.held[found[1] :].strip()
        if is_alone and any(normal(key) in wanted for row in inner for key in row):
            raise self._two_ways(own[0], lists[0])
        return False

    def wrapped(self, wanted: Collection[str]) -> Iterator[Record]:
        where, read, own = f"{self.name}:{self.line}", None, None
        for _ in self._members("{}"):
            key = str(self._value())
            self._expect(":")
            if read is None and key in WRAPPERS and self.peek() == "[":
                read = key
                yield from self.rows()
                continue
            if self.peek() == "[":  # such as another split, of any size
                for _ in self._members("[]"):
                    self._value()
            else:
                self._value()
            own = key if normal(key) in wanted else own
            yield self.name, Remark(f"{key!r}, beside the list of rows")
        if read is None:
            raise too_large(where)
        if own:
            raise self._two_ways(own, read)

    def _members(self, brackets: str) -> Iterator[None]:
        """Stops before each, for the caller to read it."""
        self._expect(brackets[0])
        if self.peek() != brackets[1]:
            yield
            while self.peek() == ",":
                self._expect(",")
                yield
        self._expect(brackets[1])

    def _expect(self, sign: str) -> None:
        if (found := self.peek()) != sign:
            raise self._not_json(self.line, f"found {found or 'the end'!r} in place of {sign!r}")
        self._move(self.at + 1)

    def _value(self) -> Any:
        self.peek()
        if (found := self._look()) is None:
            raise too_large(f"{self.name}:{self.line}")
        self._move(found[1])
        return found[0]

    def _look(self) -> tuple[Any, int] | None:
        """The next value and its end, unless it is too large."""
        while self.ahead is None:
            try:
                found = DECODER.raw_decode(self.held, self.at)
                if found[1] + LONGEST_WORD < len(self.held) or not self._read_more():
                    self.ahead = found
            except RecursionError:
                raise too_deep(f"{self.name}:{self.line}") from None
            except json.JSONDecodeError as error:
                line = self.line + self.held.count("\n", self.at, error.pos)
                is_cut = error.pos + LONGEST_WORD > len(self.held) or "Unterminated" in error.msg
                if is_cut and len(self.held) - self.at > MAX_ROW:
                    return None
                if not (is_cut and self._read_more()):
                    raise self._not_json(line, error.msg) from None
            except ValueError as error:  # a number of thousands of digits
                raise self._not_json(self.line, str(error)) from None
        return self.ahead

    def _move(self, to: int) -> None:
        if to != self.at:
            self.line += self.held.count("\n", self.at, to)
            self.at, self.ahead = to, None

    def _read_more(self) -> bool:
        """It doubles what is held, so that a long value is parsed only a few times."""
        left = len(self.held) - self.at
        more, wanted = [], max(min(left, MAX_ROW - left), 1 << 16)
        for _, piece in self.pieces:
            more.append(piece)
            if (wanted := wanted - len(piece)) < 0:
                break
        if more:
            self.held, self.at = "".join([self.held[self.at :], *more]), 0
        return bool(more)

    def _not_json(self, line: int, cause: str) -> CalibError:
        return CalibError(f"{self.name}:{line}: row {self.count + 1} is not JSON: {cause}")

    def _two_ways(self, own: str, wrapper: str) -> CalibError:
        return CalibError(
            f"{self.name}: this could be one row with {own!r}, or the rows in {wrapper!r}: "
            "choose with --column a key that only one of them has, or save the rows as a list"
        )
