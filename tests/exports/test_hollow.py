"""A .pt file that is filled after it was saved, in torch's readers and in a zip reader."""

import zipfile

import pytest
import torch

from vllm_calib.exports.hollow import filling


@pytest.mark.parametrize("skipped_bytes", [0, 5 << 30], ids=["small", "zip64"])
def test_it_is_what_torch_would_have_saved(skipped_bytes, tmp_path):
    path, tensors = tmp_path / "file.pt", [torch.randn(size, size).half() for size in (3, 64, 1)]
    hole = torch.empty(skipped_bytes + 1, dtype=torch.uint8)
    with path.open("wb") as file, torch.serialization.skip_data():
        torch.save({"hole": hole, "kept": [torch.empty_like(t) for t in tensors], "n": 7}, file)
    with filling(path) as fill:
        for index in 2, 0, 1:
            fill(index + 1, tensors[index].numpy())
    for mmap in {True, bool(skipped_bytes)}:
        found = torch.load(path, weights_only=True, mmap=mmap)
        assert found["n"] == 7 and all(map(torch.equal, found["kept"], tensors))
    with zipfile.ZipFile(path) as archive:  # which tests each entry's CRC
        names = [name for name in archive.namelist() if not name.endswith("data/0")]
        assert all(map(archive.read, names))
