"""Write one result's matrices to their places in its GGUF files, as they are solved."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_calib.errors import CalibError
from vllm_calib.quantization.batches import Batch
from vllm_calib.quantization.formats.ggml import GGML_FORMATS, GgmlFormat
from vllm_calib.quantization.layer import quantize_layer
from vllm_calib.quantization.matrices import FusedMatrix
from vllm_calib.store.draft import LayerResult
from vllm_calib.system.atomic import sync_one, writing
from vllm_calib.system.ranges import write_at
from vllm_calib.writers.gguf.contents import GgufMatrix
from vllm_calib.writers.gguf.layout import TensorPlace
from vllm_calib.writers.gguf.routes import Route, Routes
from vllm_calib.writers.gguf.types import encode


class FilePiece(NamedTuple):
    """Some rows of a batch, and where they go."""

    matrix: int
    rows: np.ndarray
    route: Route


class GgufWriter:
    """A thread writes while the device goes on."""

    def __init__(
        self,
        routes: Routes,
        matrices: Sequence[GgufMatrix],
        types: Mapping[str, str],
        places: Mapping[str, TensorPlace],
        folder: Path,
        method: str,
    ) -> None:
        self.routes, self.types, self.places, self.folder = routes, types, places, folder
        self.matrices, self.method = {matrix.name: matrix for matrix in matrices}, method
        self.allocation = self
        self.types_in: dict[tuple[int, str], set[str]] = {}
        """The types of each fused matrix's tensors, by its layer and module."""
        for matrix in matrices:
            for fused in matrix.solved_as:
                key = fused.layer, fused.module
                self.types_in.setdefault(key, set()).add(types[matrix.name])
        self.pool = ThreadPoolExecutor(1, "calib-gguf")
        self.earlier_writes: list[Future[None]] = []
        self.writes: list[Future[None]] = []
        self.rows_written = Counter[str]()
        self.solved_apart: list[LayerResult] = []

    def format_of(self, matrix: FusedMatrix) -> GgmlFormat | None:
        """Give the one format of all the matrix's rows. Without one, it comes to `add_spared`."""
        types = self.types_in.get((matrix.layer, matrix.module), set())
        return GGML_FORMATS.get(next(iter(types))) if len(types) == 1 else None

    def column_order(self, matrix: FusedMatrix) -> Tensor | None:
        return self.routes.column_order(matrix)

    def add_quantized(self, batch: Batch, format: GgmlFormat, rounded: Any) -> None:
        self._write_pieces(self._pieces(batch, format.name), format.pack(rounded)["blocks"])

    def add_spared(self, batch: Batch) -> None:
        """Write a matrix that needs no solver, or whose tensors differ in their types."""
        columns, is_first = self.column_order(batch.matrix), True
        for name in sorted(self.types_in.get((batch.matrix.layer, batch.matrix.module), ())):
            pieces = self._pieces(batch, name)
            rows = np.unique(np.concatenate([piece.rows for piece in pieces]))
            weights = batch.weights[:, torch.tensor(rows, device=batch.weights.device)]
            if format := GGML_FORMATS.get(name):
                own = batch._replace(weights=weights)
                blocks, result = solve_blocks(own, format, columns, self.method)
                self.solved_apart.append(result if is_first else LayerResult(result.losses, {}))
                is_first = False
            else:
                weights = weights if columns is None else weights[..., columns.to(weights.device)]
                blocks = encode(weights, name, pieces[0].route.tensor)
            renumbered = [p._replace(rows=np.searchsorted(rows, p.rows)) for p in pieces]
            self._write_pieces(renumbered, blocks)

    def write_rows(self, tensor: str, first_row: int, blocks: Tensor) -> None:
        """Write [row, byte] blocks that follow each other in a tensor."""
        route = Route(tensor, first_row, np.arange(len(blocks)))
        self._write_pieces([FilePiece(0, route.rows, route)], blocks[None])

    def end_layer(self, layer: int, result: LayerResult | None = None) -> None:
        """Check that a layer's tensors are whole, and add to `result` what was solved apart."""
        for matrix in (matrix for matrix in self.matrices.values() if matrix.layer == layer):
            if (rows := self.rows_written.pop(matrix.name, 0)) != matrix.rows:
                raise CalibError(f"{matrix.name} got {rows:,} rows, and has {matrix.rows:,}")
        while self.solved_apart and result is not None:
            apart = self.solved_apart.pop()
            ((module, losses),) = apart.losses.items()
            result.add(module, losses, apart.fallbacks, apart.differences)
        files = {self.places[m.name].file for m in self.matrices.values() if m.layer == layer}
        self.writes.append(self.pool.submit(self._sync, files))
        _wait_for(self.earlier_writes)  # or a slow disk would let the bytes pile up in memory
        self.earlier_writes, self.writes = self.writes, []

    def wait(self) -> None:
        """Wait until all ended layers are on the disk."""
        _wait_for(self.earlier_writes)

    def _pieces(self, batch: Batch, type_name: str) -> list[FilePiece]:
        pieces = []
        for place, expert in enumerate(batch.experts):
            start = 0
            for part, outputs in batch.matrix.parts[expert].items():
                for route in self.routes.of_part.get(part, ()):
                    if self.types[route.tensor] == type_name:
                        pieces.append(FilePiece(place, start + route.rows, route))
                start += outputs
        return pieces

    def _write_pieces(self, pieces: list[FilePiece], blocks: Tensor) -> None:
        for _, rows, route in pieces:
            row_bytes = self.places[route.tensor].size // self.matrices[route.tensor].rows
            assert blocks.dtype == torch.uint8 and blocks.shape[2] == row_bytes, route.tensor
            self.rows_written[route.tensor] += len(rows)
        pinned = blocks.to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream().record_event() if blocks.is_cuda else None
        self.writes.append(self.pool.submit(self._write, pieces, pinned.numpy(), copied))

    def _write(self, pieces: list[FilePiece], blocks: np.ndarray, copied: Any) -> None:
        if copied is not None:
            copied.synchronize()
        for matrix, rows, route in pieces:
            file, start, _ = self.places[route.tensor]
            start += route.first_row * blocks.shape[2]
            write_at(self.folder / file, start, np.ascontiguousarray(blocks[matrix, rows]).data)

    def _sync(self, files: Iterable[str]) -> None:
        for path in (self.folder / file for file in files):
            with writing(path):
                sync_one(path)


def _wait_for(writes: list[Future[None]]) -> None:
    while writes:
        writes.pop(0).result()


class _OneFormat:
    """Stands in for a writer, and only keeps the bytes."""

    def __init__(self, format: GgmlFormat, columns: Tensor | None) -> None:
        self.allocation, self.format, self.columns = self, format, columns

    def format_of(self, matrix: FusedMatrix) -> GgmlFormat:
        return self.format

    def column_order(self, matrix: FusedMatrix) -> Tensor | None:
        return self.columns

    def add_quantized(self, batch: Batch, format: GgmlFormat, rounded: Any) -> None:
        self.blocks = format.pack(rounded)["blocks"]

    def add_spared(self, batch: Batch) -> None:
        raise NotImplementedError


def solve_blocks(
    batch: Batch, format: GgmlFormat, columns: Tensor | None, method: str
) -> tuple[Tensor, LayerResult]:
    """Solve a batch in one format, and give its [matrix, output, byte] blocks and what it lost."""
    (result,) = quantize_layer([batch], [taker := _OneFormat(format, columns)], method)
    return taker.blocks, result
