"""The bytes of a safetensors file, to and from arrays. The library would copy them three times."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

DTYPES = {"I64": "int64", "F64": "float64", "F32": "float32", "BF16": "bfloat16", "F16": "float16"}
"""In the order in which the library lays them out, so that each array is aligned."""


def pieces_of(arrays: Mapping[str, np.ndarray], size: int) -> Iterator[bytes]:
    """All but the last have at least `size` bytes, and under twice that."""
    kinds = {kind: (rank, name) for rank, (name, kind) in enumerate(DTYPES.items())}
    keys, header, end = sorted(arrays, key=lambda key: (kinds[arrays[key].dtype.name], key)), {}, 0
    for key in keys:
        array, start, end = arrays[key], end, end + arrays[key].nbytes
        header[key] = {"dtype": kinds[array.dtype.name][1], "shape": array.shape}
        header[key]["data_offsets"] = start, end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    held: list[Any] = [len(text).to_bytes(8, "little"), text]
    length = 8 + len(text)
    for key in keys:
        content = np.ascontiguousarray(arrays[key]).reshape(-1).view(np.uint8)
        for start in range(0, len(content), size):
            held.append(content[start : start + size])
            if (length := length + len(held[-1])) >= size:
                yield b"".join(held)
                held, length = [], 0
    if held:
        yield b"".join(held)


def arrays_in(content: bytearray | np.ndarray) -> dict[str, np.ndarray]:
    """They are views of `content`."""
    whole = np.frombuffer(content, np.uint8)
    length = int.from_bytes(whole[:8].tobytes(), "little")
    header, rest = json.loads(whole[8 : 8 + length].tobytes()), whole[8 + length :]
    header.pop("__metadata__", None)
    if any(told["dtype"] == "BF16" for told in header.values()):
        import ml_dtypes  # noqa: F401  # it gives NumPy that name, and can take a second
    return {
        key: rest[slice(*told["data_offsets"])].view(DTYPES[told["dtype"]]).reshape(told["shape"])
        for key, told in sorted(header.items())
    }
