"""Get a worker's refusal to the driver, which vLLM tells only that the engine did not start.

It goes through a file. From a worker on another host, the message is in the log alone.
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vllm_calib.errors import CalibError

FILE_VARIABLE = "_VLLM_CALIB_REFUSAL_FILE"


@contextmanager
def passed_on() -> Iterator[None]:
    """In a worker."""
    try:
        yield
    except CalibError as error:
        with suppress(KeyError, OSError), Path(os.environ[FILE_VARIABLE]).open("r+") as file:
            file.write(f"{error}\n")
        raise


@contextmanager
def raised_here() -> Iterator[None]:
    """Around the start of an engine."""
    with tempfile.NamedTemporaryFile("r", prefix="vllm-calib-") as file:
        os.environ[FILE_VARIABLE] = file.name
        try:
            yield
        except Exception as error:
            if refusal := file.readline().strip():
                raise CalibError(refusal) from error
            raise
        finally:
            os.environ.pop(FILE_VARIABLE, None)
