"""Write a record so that a reader finds a whole one, the old or the new, after any kill."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vllm_calib.store.atomic import atomic, sync, writing
from vllm_calib.store.run import FORMAT, FORMAT_VERSION, MANIFEST, Run, files_of, open_run
from vllm_calib.version import VERSION


class Draft:
    run: Run
    """Set once the draft is committed."""

    def __init__(self, folder: Path, commit: int) -> None:
        self.folder, self.commit = folder, commit
        self.facts: dict[str, Any] = {}
        self.statistics: dict[str, Any] = {}

    def add(self, name: str, pieces: Iterable[bytes]) -> None:
        """A whole statistic, as the pieces of a safetensors file."""
        self.statistics[name] = self._write(name, pieces)

    def add_part(self, name: str, site: str, pieces: Iterable[bytes]) -> None:
        """One site of a large statistic."""
        parts = self.statistics.setdefault(name, {"parts": {}})["parts"]
        parts[site] = self._write(f"{name}.{site}", pieces)

    def write_manifest(self, path: Path) -> dict[str, Any]:
        header = {"format": FORMAT, "format_version": FORMAT_VERSION, "written_by": VERSION}
        manifest = header | {"commit": self.commit} | self.facts | {"statistics": self.statistics}
        path.write_text(json.dumps(manifest, indent=2, default=str) + "\n")
        return manifest

    def _write(self, stem: str, pieces: Iterable[bytes]) -> dict[str, str]:
        name = f"{stem}.{self.commit}.safetensors" if self.commit else f"{stem}.safetensors"
        digest = hashlib.sha256()
        with (self.folder / name).open("wb") as file:
            for piece in pieces:
                digest.update(piece)
                file.write(piece)
        return {"file": name, "sha256": digest.hexdigest()}


@contextmanager
def write_record(path: Path, replacing: Run | None = None) -> Iterator[Draft]:
    """Commit the draft when the block ends, with one rename."""
    if replacing is None:
        with atomic(path) as folder:
            folder.mkdir()
            draft = Draft(folder, 0)
            yield draft
            manifest = draft.write_manifest(folder / MANIFEST)
    else:
        # A folder cannot be swapped in one step. So new files get new names beside the old ones,
        # and the manifest decides which count.
        draft = Draft(path, replacing.manifest["commit"] + 1)
        with writing(path):
            try:
                yield draft
                manifest = draft.write_manifest(path / f".{MANIFEST}")
                sync(path)
                (path / f".{MANIFEST}").replace(path / MANIFEST)
                sync(path)
            finally:
                _remove_unlisted(path)
    draft.run = Run(path, manifest)


def _remove_unlisted(path: Path) -> None:
    listed = {entry["file"] for entry in files_of(open_run(path).manifest)}
    for file in path.glob("*.safetensors"):
        if file.name not in listed:
            file.unlink()
