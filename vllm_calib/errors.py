"""The one error that users are meant to see."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class CalibError(Exception):
    """A fault in the input, the settings or the machine, told in one line."""


class ReplicaLostError(CalibError):
    """A call did not reach every replica. The others can go on."""


class ResumeError(CalibError):
    """Stored work cannot go on, so the same command would only fail again."""


class TooLittleDataError(CalibError):
    """The result would be luck."""


class TooSmallError(CalibError):
    """No choice of formats reaches a size."""


@contextmanager
def advising(advice: str) -> Iterator[None]:
    """End a ResumeError with the way out, which only the command that was given knows."""
    try:
        yield
    except ResumeError as error:
        if str(error).endswith(advice):
            raise
        raise ResumeError(f"{error}. {advice}") from error


def one_line(error: BaseException) -> str:
    """Another library's error, as text that fits in a CalibError."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return " ".join(str(error).split()) or type(error).__name__


def suggestion(name: str, known: Iterable[str]) -> str:
    """The end of a message about a name that is none of these."""
    known = list(known)
    longer = [other for other in known if len(name) > 2 and other.startswith(name)]
    nearest = difflib.get_close_matches(name, known, 1, 0.75) or longer
    return f" Did you mean {nearest[0]}?" if nearest else ""
