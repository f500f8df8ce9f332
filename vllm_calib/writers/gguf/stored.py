"""Open a GGUF model on this machine, which may be split into several files."""

import re
import struct
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gguf import GGMLQuantizationType, GGUFEndian, GGUFReader, GGUFValueType, Keys

from vllm_calib.checkpoint.headers import StoredTensor
from vllm_calib.errors import CalibError, one_line

SPLIT = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")
NO_MODEL = re.compile(r"imatrix|mmproj", re.IGNORECASE)
LONG_ARRAY = 256


def is_gguf(path: str | Path) -> bool:
    """Tell whether a path names a GGUF file, or a folder that has such models and no other."""
    path = Path(path)
    if path.is_dir():
        return bool(_models_in(path)) and not any(path.glob("*.safetensors"))
    return path.suffix == ".gguf"


def _models_in(folder: Path) -> list[Path]:
    """List the first file of each model."""
    firsts = {_splits_of(path)[0] for path in folder.glob("*.gguf")}
    named = sorted(path for path in firsts if not NO_MODEL.search(path.name))
    return named or sorted(path for path in firsts if path.name != "calib.imatrix.gguf")


def _splits_of(path: Path) -> list[Path]:
    if not (match := SPLIT.fullmatch(path.name)):
        return [path]
    numbers = range(1, max(int(match[3]), 1) + 1)
    return [path.with_name(f"{match[1]}-{number:05d}-of-{match[3]}.gguf") for number in numbers]


class StoredGguf:
    def __init__(self, path: Path) -> None:
        """`path` is any of the model's files, or a folder that has one model."""
        if path.is_dir():
            if len(models := _models_in(path)) != 1:
                names = ", ".join(model.name for model in models) or "none"
                raise CalibError(f"name one GGUF file in {path}, which has these models: {names}")
            path = models[0]
        self.files = _splits_of(path)
        readers = [_open(file) for file in self.files]
        self.file_bytes = sum(file.stat().st_size for file in self.files)
        self.fields = readers[0].fields
        self.tensors = {tensor.name: tensor for reader in readers for tensor in reader.tensors}
        self.ranges = {
            x.name: StoredTensor(
                str(file), x.data_offset, x.n_bytes, x.name, torch.uint8, [x.n_bytes]
            )
            for file, reader in zip(self.files, readers, strict=True)
            for x in reader.tensors
        }
        """Where each tensor's bytes lie."""
        if self.value(Keys.Split.LLM_KV_SPLIT_COUNT) not in (None, 0, len(self.files)):
            raise CalibError(f"{path} is one of several splits, and is not named as llama.cpp does")
        if rotated := [key for key in self.fields if ".hadamard." in key]:
            raise CalibError(f"{path} has rotated weights ({rotated[0]}), which cannot be undone")
        self.architecture: str | None = self.value(Keys.General.ARCHITECTURE)
        if self.architecture is None:
            raise CalibError(f"{path} holds no model: it names no architecture")
        self.expert_count: int | None = self.value(f"{self.architecture}.expert_count")

    def shape(self, name: str) -> list[int]:
        """Give a tensor's shape in the order of PyTorch."""
        return self.tensors[name].shape.tolist()[::-1]

    def content(self, name: str) -> tuple[np.ndarray, GGMLQuantizationType]:
        """Give a tensor's bytes, which are read as they are used, and its type."""
        tensor = self.tensors[name]
        return tensor.data.reshape(-1).view(np.uint8), tensor.tensor_type

    def value(self, key: str) -> Any:
        return self.fields[key].contents() if key in self.fields else None


class _ReaderOfTensors(GGUFReader):
    """Skips the values of long arrays, since to parse a vocabulary takes many seconds."""

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY or self.endianess != GGUFEndian.LITTLE:
            return super()._get_field_parts(orig_offs, raw_type)
        content, end = self.data.data, orig_offs + 12
        kind, count = struct.unpack_from("<IQ", content, orig_offs)
        if count < LONG_ARRAY or kind == GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        if kind == GGUFValueType.STRING:
            for _ in range(count):
                end += 8 + struct.unpack_from("<Q", content, end)[0]
        else:
            end += count * np.dtype(self.gguf_scalar_to_np[GGUFValueType(kind)]).itemsize
        return end - orig_offs, [], [], [GGUFValueType.ARRAY, GGUFValueType(kind)]


def _open(file: Path) -> GGUFReader:
    try:
        reader = _ReaderOfTensors(file)
    except (OSError, struct.error, ValueError, IndexError, KeyError, OverflowError) as error:
        raise CalibError(f"cannot read {file} as GGUF: {one_line(error)}") from error
    if reader.endianess != GGUFEndian.LITTLE:
        raise CalibError(f"cannot read {file}, which is big-endian")
    return reader
