"""The names of a run's files, and the claim that keeps two runs out of one folder."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from vllm_calib.errors import CalibError, one_line
from vllm_calib.store.atomic import refuse_existing


@dataclass(frozen=True)
class Layout:
    folder: Path
    stem: str = "calib"

    @property
    def stats(self) -> Path:
        return self.folder / f"{self.stem}.stats"

    @property
    def imatrix_gguf(self) -> Path:
        return self.folder / f"{self.stem}.imatrix.gguf"

    @property
    def imatrix_dat(self) -> Path:
        return self.folder / f"{self.stem}.imatrix.dat"

    def refuse_existing(self) -> None:
        refuse_existing(self.stats, self.imatrix_gguf, self.imatrix_dat)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Create the folder, prove it writable and free, and hold it against other runs."""
        lock = FileLock(self.folder / f".{self.stem}.lock", timeout=0)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=self.folder, buffering=0) as probe:
                probe.write(b"\0")
            lock.acquire()
        except Timeout:
            raise CalibError(f"another run is writing to {self.folder}") from None
        except OSError as error:
            raise CalibError(f"cannot write to {self.folder}: {one_line(error)}") from error
        try:
            self.refuse_existing()
            yield
        finally:
            lock.release()
