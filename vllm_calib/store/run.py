"""The record of a run: raw sums and counts under a versioned manifest. See docs/formats.md."""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from vllm_calib.errors import CalibError, one_line
from vllm_calib.store.atomic import atomic
from vllm_calib.store.layout import Layout
from vllm_calib.version import VERSION

FORMAT = "vllm-calib-run"
FORMAT_VERSION = 1
MANIFEST = "manifest.json"
# The parts of a manifest that readers rely on.
REQUIRED = {
    "model": {"architecture": str, "layers": int},
    "data": {"name": str},
    "settings": {},
    "tokens": int,
    "statistics": {},
}


@dataclass(frozen=True)
class Run:
    path: Path
    """The .stats folder."""
    manifest: dict[str, Any]

    @property
    def tokens(self) -> int:
        """How many tokens the statistics cover."""
        return self.manifest["tokens"]

    def statistic(self, name: str) -> dict[str, dict[str, np.ndarray]]:
        """A statistic's arrays by site and field, checked against the manifest."""
        entry = self.manifest["statistics"].get(name)
        if entry is None:
            raise CalibError(f"{self.path} has no {name}: it needs a run with --capture {name}")
        _require(entry, {"file": str, "sha256": str}, self.path / MANIFEST, name)
        file = self.path / entry["file"]
        content = _read(file)
        if hashlib.sha256(content).hexdigest() != entry["sha256"]:
            raise CalibError(f"{file} is damaged: its checksum differs from the manifest's")
        sites: dict[str, dict[str, np.ndarray]] = {}
        for key, array in sorted(safetensors.numpy.load(content).items()):
            site, _, field = key.rpartition(".")
            sites.setdefault(site, {})[field] = array
        return sites


def open_run(path: str | os.PathLike[str]) -> Run:
    """Open a run, given its folder or the .stats folder in it."""
    folder = Path(path)
    if not (folder / MANIFEST).exists() or Layout(folder).stats.exists():
        folder = Layout(folder).stats
    file = folder / MANIFEST
    if not file.exists():
        raise CalibError(f"{path} holds no finished run: {file} is missing")
    try:
        manifest = json.loads(_read(file))
    except ValueError as error:
        raise CalibError(f"{file} is damaged: {one_line(error)}") from error
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise CalibError(f"{file} is not the manifest of a vllm-calib run")
    if (version := manifest.get("format_version")) != FORMAT_VERSION:
        raise CalibError(
            f"{file} has format version {version}, and this release reads "
            f"version {FORMAT_VERSION}: upgrade vllm-calib"
        )
    _require(manifest, REQUIRED, file)
    return Run(folder, manifest)


def write_run(path: Path, facts: dict[str, Any], statistics: dict[str, bytes]) -> Run:
    """Commit a record with one rename. Each statistic comes as a safetensors file."""
    files = {
        name: {"file": f"{name}.safetensors", "sha256": hashlib.sha256(content).hexdigest()}
        for name, content in statistics.items()
    }
    header = {"format": FORMAT, "format_version": FORMAT_VERSION, "written_by": VERSION}
    manifest = header | facts | {"statistics": files}
    with atomic(path) as draft:
        draft.mkdir()
        for name, content in statistics.items():
            (draft / files[name]["file"]).write_bytes(content)
        (draft / MANIFEST).write_text(json.dumps(manifest, indent=2, default=str) + "\n")
    return Run(path, manifest)


def _require(value: Any, shape: Any, file: Path, key: str = "") -> None:
    nested = isinstance(shape, dict)
    if not isinstance(value, dict if nested else shape):
        raise CalibError(f"{file} is damaged: {key!r} is missing or of the wrong type")
    for inner in shape if nested else ():
        _require(value.get(inner), shape[inner], file, inner)


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise CalibError(f"cannot read {file}: {one_line(error)}") from error
