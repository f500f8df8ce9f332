"""The reader of checkpoints' tensors, against safetensors' own."""

import random

import pytest
import torch
from safetensors.torch import load_file, save_file

from vllm_calib.checkpoint import tensor_reader
from vllm_calib.checkpoint.headers import stored_tensors

DTYPES = torch.uint8, torch.bfloat16, torch.float32, torch.int64


def write_files(folder, rng):
    for file in "ab":
        shapes = [(), (0,), *((rng.randint(1, 40), rng.choice([1, 3, 16])) for _ in range(40))]
        drawn = (torch.randint(99, shape).to(rng.choice(DTYPES)) for shape in shapes)
        save_file({f"{file}{n}": x for n, x in enumerate(drawn)}, folder / f"{file}.safetensors")
    return list(folder.iterdir())


@pytest.mark.parametrize("seed", range(5))
def test_any_tensors_come_whole_and_in_order(seed, tmp_path, monkeypatch):
    for name, size in {"PIECE_BYTES": 500, "BATCH_BYTES": 2000, "AHEAD_BYTES": 4000}.items():
        monkeypatch.setattr(tensor_reader, name, size)
    rng, reader = random.Random(seed), tensor_reader.TensorReader()
    for _ in range(2):  # files that are written anew have new headers
        files = write_files(tmp_path, rng)
        expected = {name: x for file in files for name, x in load_file(file).items()}
        entries = rng.sample(stored_tensors(files), 60) if seed else stored_tensors(files)
        reader.warm(entries)
        read = list(reader.read(entries, torch.device("cpu")))
        assert [name for name, _ in read] == [entry.name for entry in entries]
        for name, tensor in read:
            assert tensor.dtype == expected[name].dtype and torch.equal(tensor, expected[name])
            assert tensor.data_ptr() % 16 == 0
        for entry in entries[:20]:
            assert torch.equal(reader.read_large(entry, torch.device("cpu")), expected[entry.name])
