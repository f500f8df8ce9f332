"""Quantize with llama-quantize, and score with llama-perplexity. Both must be on PATH."""

import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from gguf import GGUFReader, GGUFWriter

from scoring import WINDOW

RUNNING_KL = re.compile(r"^ *\d+(?: +\S+ ± +\S+){2} +(\S+) ±", re.MULTILINE)
"""A line that llama-perplexity prints after each window. Its third figure is the mean KL so far."""


def make(target: Path, *words: Any) -> Path:
    """Run a command unless its `target` exists. It writes to the word `...`, which is renamed."""
    if not target.exists():
        draft = target.with_name(f"draft-{target.name}")
        command = [str(draft if word is ... else word) for word in words]
        subprocess.run(command, check=True, stdout=sys.stderr)
        draft.rename(target)
    return target


def types_in(file: Path) -> dict[str, str]:
    return {tensor.name: tensor.tensor_type.name for tensor in GGUFReader(file).tensors}


class Peer(NamedTuple):
    original: Path
    """A GGUF in float32. The peer's files go beside it."""
    imatrix: Path
    threads: int

    def preset(self, name: str) -> Path:
        words = "--imatrix", self.imatrix, self.original, ..., name, self.threads
        return make(self.original.with_name(f"preset-{name}.gguf"), "llama-quantize", *words)

    def quantize_like(self, ours: Path) -> Path:
        return self.quantize(f"peer-{ours.name}", types_in(ours))

    def quantize(self, name: str, types: dict[str, str]) -> Path:
        """Have llama-quantize give each tensor its type."""
        target = self.original.with_name(name)
        if not target.exists():
            self._write_with_known_tensors(source := target.with_suffix(".source"), types)
            self._run_quantize(source, target, types, "--imatrix", self.imatrix)
            source.unlink()
        if types_in(target) != types:
            raise SystemExit(f"{target} does not have the types that were asked for")
        return target

    def window_kls(self, file: Path, text: Path, windows: int) -> np.ndarray:
        flags = ["-f", text, "-c", WINDOW, "--chunks", windows, "-t", self.threads]
        flags += ["-b", WINDOW, "--no-escape", "--no-warmup", "--kl-divergence-base"]
        logits = text.with_suffix(".logits")
        make(logits, "llama-perplexity", "-m", self.original, *flags, ...)
        if not (log := file.with_name(f"{text.stem}-{file.stem}.log")).exists():
            with self._without_codebooks(file) as scored:
                words = "llama-perplexity", "-m", scored, *flags, logits, "--kl-divergence"
                printed = subprocess.check_output([*map(str, words)], stderr=subprocess.STDOUT)
            log.write_bytes(printed)
        means = np.array(RUNNING_KL.findall(log.read_text()), dtype=float)
        if len(means) != windows:
            raise SystemExit(f"{log} has the KL of {len(means)} windows, and not of {windows}")
        return np.diff(means * np.arange(1, windows + 1), prepend=0)

    def _run_quantize(self, source: Path, target: Path, types: dict[str, str], *more: Any) -> None:
        lines = (f"^{re.escape(key)}$={kind}\n" for key, kind in types.items() if kind != "F32")
        (listed := target.with_suffix(".types")).write_text("".join(lines))
        flags = "--tensor-type-file", listed, "--token-embedding-type", types["token_embd.weight"]
        make(target, "llama-quantize", *more, *flags, source, ..., "Q8_0", self.threads)

    @contextmanager
    def _without_codebooks(self, file: Path) -> Iterator[Path]:
        """Give a copy that has Q8_0 in place of codebook types, which a CPU scores far faster."""
        types = types_in(file)
        wider = {name: "Q8_0" for name, kind in types.items() if kind.startswith(("IQ2", "IQ3"))}
        with TemporaryDirectory(dir=self.original.parent) as folder:
            if wider:
                copy = Path(folder, "wider.gguf")
                self._run_quantize(file, copy, types | wider, "--allow-requantize")
            yield copy if wider else file

    def _write_with_known_tensors(self, file: Path, types: dict[str, str]) -> None:
        """Copy the original, but take each tensor that llama-quantize has made in its type before.

        It passes those through, which saves hours.
        """
        original, folder = GGUFReader(self.original), self.original.parent
        tensors = {tensor.name: tensor for tensor in original.tensors}
        for earlier in [*folder.glob("preset-*.gguf"), *folder.glob("peer-*.gguf")]:
            made = GGUFReader(earlier).tensors
            tensors |= {x.name: x for x in made if x.tensor_type.name == types[x.name]}
        writer = GGUFWriter(file, original.fields["general.architecture"].contents())
        for key, field in original.fields.items():
            if not key.startswith(("GGUF.", "general.architecture")):
                writer.add_key_value(key, field.contents(), *field.types[:2])
        for name, tensor in tensors.items():
            writer.add_tensor(name, tensor.data, raw_dtype=tensor.tensor_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
