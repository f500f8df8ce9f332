"""The stored work of an unfinished `compress`. It lies beside its target, in TARGET.partial."""

import operator
import os
import shutil
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from vllm_calib.errors import CalibError, ResumeError, one_line
from vllm_calib.store.layout import Layout
from vllm_calib.system import hashing
from vllm_calib.system.atomic import (
    refuse_existing,
    rename_durably,
    replace_file,
    sync,
    sync_one,
    writing,
)

VERSION = 3
IN_PLACE = ".gguf"
"""The suffix of the files that have their full size from the start, and grow layer by layer."""
GGUF_FOLDER = "gguf"
"""It holds the GGUF results, if a job has others too."""


class LayerResult(Struct):
    """What quantizing one layer lost."""

    losses: dict[str, list[float]]
    """By module: its outputs' squared error, that of round-to-nearest, and their own square."""
    fallbacks: dict[str, int]
    differences: dict[str, list[float]] = {}
    """For dense matrices and for experts: how far each one's inputs differ between two halves."""

    def add(
        self,
        module: str,
        losses: list[float],
        fallbacks: dict[str, int],
        differences: dict[str, list[float]],
    ) -> None:
        self.losses[module] = list(map(operator.add, self.losses.get(module, [0, 0, 0]), losses))
        for name, count in fallbacks.items():
            self.fallbacks[name] = self.fallbacks.get(name, 0) + count
        for kind, values in differences.items():
            self.differences.setdefault(kind, []).extend(values)


class ResultState(Struct):
    group_sizes: dict[int, dict[str, int | None]] | None
    """Its allocation, as compressed-tensors. A draft of version 1 has none."""
    layers: dict[int, LayerResult] = {}
    tensor_types: dict[str, str] | None = None
    """Its allocation, as GGUF: the type of each matrix, by its name there."""
    other_bits: dict[int, dict[str, int]] = {}
    """The rest of its allocation, if it is `mixed`."""


class Filled(Struct):
    """The bytes that one stage has written into files which are filled in place."""

    file: str
    """Its path within the draft."""
    ranges: list[tuple[int, int]]
    """The start and the size of each."""
    digest: str = ""


class DraftState(Struct):
    """What is stored after each stage."""

    settings: dict[str, Any]
    """All that decides the results."""
    facts: dict[str, Any]
    results: dict[str, ResultState]
    """By scheme."""
    file_sizes: dict[str, int] = {}
    file_digests: dict[str, str] = {}
    checksum: int = 0
    """That of the hidden states which the next stage reads."""
    expert_multiple: int | None = None
    """What the number of kept experts was rounded to, if not as it is today."""
    filled: list[Filled] = []
    gguf_name: str | None = None
    """The model's name in the GGUF files, which must stay if its folder is renamed."""
    chosen_keep: int | None = None
    """How many experts `--prune auto` chose to keep, which may be all."""
    version: int = VERSION

    @property
    def finished_layers(self) -> int:
        return len(next(iter(self.results.values())).layers)


def _from_version_1(stored: dict[str, Any]) -> dict[str, Any]:
    """Version 1 had one scheme, and named its settings in the words of a message."""
    renamed = {
        "the model's config.json": "config_sha256",
        "the model's weights": "weights_sample_sha256",
        "the data, or how it is tokenized": "prompts_sha256",
        "the pruning": "kept_experts_sha256",
    }
    settings = {renamed.get(name, name): value for name, value in stored["settings"].items()}
    results = {settings["--scheme"]: {"group_sizes": None, "layers": stored["layers"]}}
    changes = {"settings": settings | {"--serve-gpus": 1}, "results": results}
    return stored | changes | {"expert_multiple": 4, "version": 2}


def _from_version_2(stored: dict[str, Any]) -> dict[str, Any]:
    """Version 2 had no other bits than 8."""
    for result in stored["results"].values():
        layers = result.pop("eight_bit", {}).items()
        result["other_bits"] = {layer: dict.fromkeys(modules, 8) for layer, modules in layers}
    return stored | {"version": VERSION}


@dataclass(frozen=True)
class Draft:
    target: Path

    @property
    def folder(self) -> Path:
        target = self.target.absolute()
        return target.with_name(f"{target.name}.partial")

    @property
    def model(self) -> Path:
        """The folder that has a file for each finished layer."""
        return self.folder / "model"

    @property
    def joined(self) -> Path:
        """The folder in which small layers are joined into a few shards."""
        return self.folder / "joined"

    @property
    def imatrix(self) -> Path:
        """The folder that has each finished layer's part of a GGUF result's imatrix."""
        return self.folder / "imatrix"

    @property
    def run(self) -> Layout:
        """The run from which experts are chosen."""
        return Layout(self.folder / "run")

    @property
    def _state(self) -> Path:
        return self.folder / "state.json"

    @property
    def has_progress(self) -> bool:
        run = self.run
        return any(
            p.exists() for p in (self._state, run.stats, run.checkpoint, run.of_stage(0).stats)
        )

    @property
    def start_over(self) -> str:
        return f"Delete {self.folder} to start over"

    @property
    def commits(self) -> list[int]:
        """A value that changes with each commit."""
        return [
            *self.run.commits,
            *(path.stat().st_mtime_ns for path in self.folder.glob("state.json")),
        ]

    def refuse_foreign(self) -> None:
        """The folder is deleted in the end, so it must hold nothing of the user's."""
        own = ("model", "joined", "imatrix", "run", "state.*", "hidden.*.bin", ".*")
        held = list(self.folder.iterdir()) if self.folder.is_dir() else []
        is_marked = not held or self.has_progress or any(p.match(".*.lock") for p in held)
        if not (self.folder.is_dir() and is_marked and all(any(map(p.match, own)) for p in held)):
            refuse_existing(self.folder)

    def refuse_taken_target(self) -> None:
        if self.has_progress and os.path.lexists(self.target):
            raise ResumeError(
                f"{self.target} already exists, and is never overwritten. The work so far is kept "
                f"in {self.folder}: move {self.target.name} away, and run again with --resume"
            )
        refuse_existing(self.target)

    def state(self) -> DraftState | None:
        """Read the last commit, and prove that each finished file is as it was written."""
        if not self._state.exists():
            return None
        try:
            stored = msgspec.json.decode(self._state.read_bytes(), type=dict)
            if stored["version"] > VERSION:
                raise CalibError(f"a later release began {self.folder}: upgrade vllm-calib")
            stored = _from_version_1(stored) if stored["version"] == 1 else stored
            stored = _from_version_2(stored) if stored["version"] == 2 else stored
            state = msgspec.convert(stored, DraftState, str_keys=True)
        except (OSError, KeyError, TypeError, msgspec.DecodeError) as error:
            raise ResumeError(f"{self._state} is damaged: {one_line(error)}") from error
        self._take_back_gguf()
        for filled, digest in zip(state.filled, self._range_digests(state.filled), strict=True):
            if digest != filled.digest:
                path = self.folder / filled.file
                raise ResumeError(f"{path} is damaged: it is not as it was written")
        sizes = self._file_sizes()
        changed = [name for name, size in state.file_sizes.items() if sizes.get(name) != size]
        if not changed:
            digests = self._file_digests(state.file_digests)
            changed = [name for name in digests if digests[name] != state.file_digests[name]]
        if changed:
            raise ResumeError(f"{self.model / changed[0]} is damaged: it is not as it was written")
        return state

    def _file_sizes(self) -> dict[str, int]:
        files = (p for p in self.model.rglob("*") if p.is_file() and p.suffix != IN_PLACE)
        return {str(path.relative_to(self.model)): path.stat().st_size for path in files}

    def _file_digests(self, names: Iterable[str]) -> dict[str, str]:
        paths = {name: self.model / name for name in names}
        with ThreadPoolExecutor(hashing.THREADS) as pool:
            ranges = ([hashing.ByteRange("", str(p), 0, p.stat().st_size)] for p in paths.values())
            begun = [hashing.begin_hashing(pool, whole) for whole in ranges]
            return {name: digest() for name, digest in zip(paths, begun, strict=True)}

    def _range_digests(self, every: Sequence[Filled]) -> list[str | None]:
        """Hash the ranges of each, or give None if its file is missing or cut short."""
        with ThreadPoolExecutor(hashing.THREADS) as pool:
            begun = []
            for filled in every:
                path, end = self.folder / filled.file, max(map(sum, filled.ranges))
                is_whole = path.is_file() and path.stat().st_size >= end
                ranges = (hashing.ByteRange("", str(path), *each) for each in filled.ranges)
                begun.append(hashing.begin_hashing(pool, ranges) if is_whole else None)
            return [digest() if digest else None for digest in begun]

    def _take_back_gguf(self) -> None:
        """A job that ended among its last steps may have moved these beside the joined shards."""
        if (self.joined / GGUF_FOLDER).is_dir() and not (self.model / GGUF_FOLDER).exists():
            with writing(self.model):
                (self.joined / GGUF_FOLDER).rename(self.model / GGUF_FOLDER)

    def keep_only(self, state: DraftState | None, hidden_states: str) -> None:
        """Remove what an unfinished stage, or an unfinished end of the job, has left."""
        with writing(self.folder):
            shutil.rmtree(self.joined, ignore_errors=True)
            for folder in () if state else (self.model, self.imatrix):
                shutil.rmtree(folder, ignore_errors=True)
            for name in self._file_sizes().keys() - (state.file_sizes if state else {}):
                (self.model / name).unlink()
            for path in self.folder.glob("hidden.*.bin"):
                if path.name != hidden_states:
                    path.unlink()

    def commit(self, state: DraftState, in_place: Iterable[hashing.ByteRange] = ()) -> None:
        """Store the state, with digests of the new files and of the ranges written `in_place`."""
        by_file: dict[str, Filled] = {}
        for _, file, start, size in in_place:
            name = str(Path(file).relative_to(self.folder))
            by_file.setdefault(name, Filled(name, [])).ranges.append((start, size))
        new = list(by_file.values())
        for filled, digest in zip(new, self._range_digests(new), strict=True):
            if digest is None:
                raise CalibError(f"{self.folder / filled.file} is missing or cut short")
            state.filled.append(Filled(filled.file, filled.ranges, digest))
        with writing(self._state):
            state.file_sizes = self._file_sizes()
            state.file_digests |= self._file_digests(state.file_sizes.keys() - state.file_digests)
            for folder in [*filter(Path.is_dir, self.model.iterdir()), self.model]:
                sync_one(folder)
            replace_file(self._state, msgspec.json.encode(state))

    def publish(self, folder: Path) -> None:
        """Give the target's name to the folder that holds the finished results."""
        with writing(self.target):
            sync(folder)
            self.refuse_taken_target()
            rename_durably(folder, self.target)

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
