"""The one error that users are meant to see."""


class CalibError(Exception):
    """A fault in the input, the settings or the machine, told in one line."""


class ReplicaLostError(CalibError):
    """A call did not reach every replica. The others can go on."""


def one_line(error: BaseException) -> str:
    """Another library's error, as text that fits in a CalibError."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return " ".join(str(error).split()) or type(error).__name__
