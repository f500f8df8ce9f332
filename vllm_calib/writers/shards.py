"""Write the safetensors files of a model's folder, and the documents beside them."""

import json
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from vllm_calib.checkpoint.companions import copy_companions, without_paths
from vllm_calib.checkpoint.headers import stored_tensors
from vllm_calib.checkpoint.tensors import INDEX, Checkpoint, tensors_in
from vllm_calib.errors import one_line
from vllm_calib.system.atomic import atomic, writing

SHARD_BYTES = 4 * 10**9
SMALL_LAYER_BYTES, SMALL_RESULT_BYTES = 1 << 28, 2 * SHARD_BYTES
"""Files are joined only below both of these, since a GB takes a second to copy."""

Change = Callable[[str, Tensor], Iterable[tuple[str, Tensor]]]
"""Gives the tensors that take one tensor's place."""
Documents = Mapping[str, Any]
"""Files by name: each is text, JSON, or a function that writes it."""


def shard_name(index: int, count: int) -> str:
    return f"model-{index + 1:05d}-of-{count:05d}.safetensors" if count > 1 else "model.safetensors"


def save_shard(tensors: dict[str, Tensor], path: Path) -> None:
    try:
        safetensors.torch.save_file(tensors, path, {"format": "pt"})
    except safetensors.SafetensorError as error:  # how it reports a failed write
        raise OSError(one_line(error)) from error


def is_worth_joining(result_bytes: int, layers: int) -> bool:
    return result_bytes < min(SMALL_LAYER_BYTES * (layers + 1), SMALL_RESULT_BYTES)


def join_shards(files: Sequence[Path], folder: Path, rename: Callable[[str], str]) -> None:
    """Copy small files into as few shards as will hold them."""
    groups: list[list[Path]] = []
    room = 0
    for file in files:
        if (size := file.stat().st_size) > room:
            groups.append([])
            room = SHARD_BYTES
        groups[-1].append(file)
        room -= size
    for index, group in enumerate(groups):
        tensors = {rename(name): tensor for file in group for name, tensor in tensors_in(file)}
        save_shard(tensors, folder / shard_name(index, len(groups)))


def rewrite(checkpoint: Checkpoint, target: Path, change: Change, documents: Documents) -> None:
    """Write a changed copy of a checkpoint to the folder `target`, one shard at a time."""
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
    with atomic(target) as folder:
        folder.mkdir()
        copy_companions(checkpoint.small_files, folder, keeps_quantization=True)
        for shard in checkpoint.shards:
            changed = {
                checkpoint.current_name(name): tensor.contiguous()
                for old in tensors_in(shard)
                for name, tensor in change(*old)
            }
            if changed:
                save_shard(changed, folder / shard.name)
            del changed
        write_documents(folder, documents)


def write_documents(folder: Path, documents: Documents) -> None:
    """Write these files into a folder of shards, and the index of the shards."""
    tensors = stored_tensors(folder.glob("*.safetensors"))
    places = {tensor.name: Path(tensor.file).name for tensor in tensors}
    index = {"metadata": {"total_size": sum(x.size for x in tensors)}, "weight_map": places}
    write_texts(folder, {**documents, INDEX: index})
    for name in set(places.values()):  # safetensors makes its files private
        shutil.copymode(folder / INDEX, folder / name)


def write_texts(folder: Path, documents: Documents) -> None:
    for name, document in documents.items():
        if callable(document):
            document(folder / name)
            continue
        document = without_paths(document) if name == "config.json" else document
        text = document if isinstance(document, str) else json.dumps(document, indent=2)
        (folder / name).write_text(text + "\n", encoding="utf-8")
