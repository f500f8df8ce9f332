"""The parts of a report, which the terminal and the page each show in their own way."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Table:
    columns: list[str]
    rows: list[list[str]]


@dataclass
class HeatMap:
    title: str
    axes: tuple[str, str]
    """What a row is, and what a column is."""
    rows: list[Any]
    values: list[list[Any]]
    """A row may be short. None is an empty cell."""
    unit: str
    scale: str | None = "log"
    """Or linear. With None, only the marks have a colour."""
    columns: list[int] | None = None
    """By default from 0."""
    marks: dict[str, tuple[str, list[list[int]]]] = field(default_factory=dict)
    """By its label: a colour of page.css, and the marked columns of each row."""


@dataclass
class Section:
    title: str
    lines: list[str] = field(default_factory=list)
    verdicts: list[tuple[bool, str]] = field(default_factory=list)
    """Whether each is good news."""
    maps: list[HeatMap] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)


def printable(name: object) -> str:
    """A user's text with escapes for whatever would move a cursor, or turn the text around."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(name))
