"""A .pt file whose tensors are written after it, one by one. torch.save needs all at once."""

import os
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from zipfile import ZipFile

import numpy as np

from vllm_calib.system.overlap import flushing
from vllm_calib.system.ranges import write_at

Fill = Callable[[int, np.ndarray], None]
"""Takes a tensor's place in the order of pickling, and its values. Threads may call it at once."""
HEADER = struct.Struct("<26xHH")
"""Before each entry of a zip file. It ends with the lengths of two fields that follow."""
TRAILER = b"PK\x07\x08"
"""After each entry that torch writes, and before its CRC."""


@contextmanager
def filling(path: Path) -> Iterator[Fill]:
    """For a file that was saved under torch.serialization.skip_data."""
    with path.open("r+b") as file, ZipFile(file, "a") as archive, flushing(file.fileno()):
        root = archive.namelist()[0].partition("/")[0]

        def fill(index: int, values: np.ndarray) -> None:
            entry, content = archive.getinfo(f"{root}/data/{index}"), values.data.cast("B")
            assert len(content) == entry.file_size
            lengths = HEADER.unpack(os.pread(file.fileno(), HEADER.size, entry.header_offset))
            start, entry.CRC = entry.header_offset + HEADER.size + sum(lengths), zlib.crc32(content)
            write_at(path, start, content)
            write_at(path, start + len(content), memoryview(TRAILER + struct.pack("<I", entry.CRC)))

        yield fill
        archive.comment = b""  # so that it writes its index again, with the CRCs
