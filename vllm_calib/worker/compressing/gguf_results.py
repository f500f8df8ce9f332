"""The worker's part of a job's GGUF results: their writers, their imatrix, and the head."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from vllm_calib.checkpoint.plain_weights import PlainWeights
from vllm_calib.quantization.batches import Batch, DenseInputs
from vllm_calib.quantization.formats.ggml import GGML_FORMATS
from vllm_calib.quantization.hessians import mirrored
from vllm_calib.quantization.layer import quantize_rows
from vllm_calib.quantization.matrices import FusedMatrix, Matrices
from vllm_calib.quantization.memory import solver_bytes
from vllm_calib.store.draft import LayerResult
from vllm_calib.worker.compressing.gathering import Squares, Watched
from vllm_calib.writers.gguf.contents import EMBEDDING, GgufMatrix, Role, list_matrices
from vllm_calib.writers.gguf.imatrix import GgufImatrix
from vllm_calib.writers.gguf.order import GgufOrder
from vllm_calib.writers.gguf.routes import Routes
from vllm_calib.writers.gguf.sources import SourceReader, take_rows
from vllm_calib.writers.gguf.types import encode
from vllm_calib.writers.gguf.writer import GgufWriter, solve_blocks

LEAST_ROWS, MOST_ROWS = 256, 1 << 15
"""The head, and any matrix that the solver's reader does not give, is taken in such pieces."""


class GgufResults:
    def __init__(
        self, order: GgufOrder, weights: PlainWeights, matrices: Matrices, method: str
    ) -> None:
        self.conversion, self.reader, self.method = order.conversion, SourceReader(weights), method
        self.tensors = {tensor.name: tensor for tensor in self.conversion.tensors}
        self.catalog, self.device, self.spared = matrices.catalog, weights.device, set(order.spared)
        routes = Routes(self.conversion, matrices, weights.headers)
        self.matrices = list_matrices(self.conversion, routes)
        self.writers = [
            GgufWriter(routes, self.matrices, each.types, each.places, Path(order.folder), method)
            for each in order.results
        ]
        self.imatrix, self.imatrix_folder = GgufImatrix(routes), Path(order.imatrix_folder)
        self.solved = {(m.layer, m.module) for each in self.matrices for m in each.solved_as}

    def wants(self, matrix: FusedMatrix) -> bool:
        """Tell whether a matrix's inputs are needed, for the solver or only for the imatrix."""
        key = matrix.layer, matrix.module
        return key in self.solved and key not in self.spared

    def watched(self) -> Watched:
        """List the other tensors that get an entry in the imatrix, if their inputs can be read."""
        watched = defaultdict[int, dict[str, tuple[list[str], int]]](dict)
        solved = {m.name for m in self.matrices if any(map(self.wants, m.solved_as))}
        for layer, tensor, modules in self.imatrix.other_readers(solved):
            watched[layer][tensor.name] = modules, tensor.width
        return watched

    def noting_inputs(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            sums, counts = batch.hessians.diagonal(dim1=1, dim2=2).cpu(), batch.tokens.cpu()
            self.imatrix.add_matrix(batch.matrix, batch.experts, sums.numpy(), counts.numpy())
            yield batch
            del batch  # its memory is needed for the next

    def end_layer(
        self,
        layer: int,
        results: Sequence[LayerResult],
        taken: Mapping[str, FusedMatrix],
        squares: Squares,
        tokens: int,
        room: int,
    ) -> None:
        """Write what the solver's batches did not hold. It has `taken` these matrices."""
        # A fused kernel may have gone around a tap.
        squares = {name: sums for name, sums in squares.items() if sums.any()}
        for name, sums in squares.items():
            self.imatrix.add(name, sums.cpu().numpy(), tokens)
        for matrix in (matrix for matrix in self.matrices if matrix.layer == layer):
            was_taken = [fused.module in taken for fused in matrix.solved_as]
            if not any(was_taken):
                self._write_alone(matrix, room, squares.get(matrix.name))
        self.imatrix.save_part(self.imatrix_folder, layer)
        for writer, result in zip(self.writers, results, strict=True):
            writer.end_layer(layer, result)

    def write_the_rest(self, head_inputs: DenseInputs | None, tokens: int, room: int) -> None:
        """Write the matrices outside the layers: the head, the embedding, and any draft layers."""
        head_inputs = head_inputs if head_inputs and head_inputs.hessian.any() else None
        for matrix in (matrix for matrix in self.matrices if matrix.layer == self.catalog.layers):
            is_plain = self.conversion.has_plain_columns(self.tensors[matrix.name])
            is_head = matrix.role is Role.HEAD and is_plain
            if is_head and head_inputs and len(head_inputs.hessian) == matrix.width:
                self._write_head(matrix, head_inputs, tokens, room)
            else:
                self._write_alone(matrix, room, None)
        self.imatrix.save_part(self.imatrix_folder, self.catalog.layers)
        for writer in self.writers:
            writer.end_layer(self.catalog.layers)

    def _write_alone(self, matrix: GgufMatrix, room: int, importance: Tensor | None) -> None:
        """Round a matrix without a Hessian, or only cast it."""
        for first_row, rows in self._pieces(matrix, room):
            for name in self._types_of(matrix):
                if format := GGML_FORMATS.get(name):
                    blocks = quantize_rows(rows, format, importance)
                else:
                    blocks = encode(rows, name, matrix.name)
                self._write_rows(matrix, name, first_row, blocks)

    def _write_head(self, head: GgufMatrix, inputs: DenseInputs, tokens: int, room: int) -> None:
        hessian, followed = mirrored(inputs.hessian), None
        if head.name == EMBEDDING:  # a row that is looked up needs each of its values alike
            followed = hessian[None].clone()
            followed[0].diagonal().add_(hessian.diagonal().median())
        else:
            self.imatrix.add(head.name, hessian.diagonal().cpu().numpy(), tokens)
        fused = FusedMatrix(head.layer, ("lm_head",), head.width)
        count = torch.tensor([tokens], device=self.device)
        sums = hessian[None], count, inputs.half_squares[None], count // 2, followed
        for first_row, rows in self._pieces(head, room):
            for name in self._types_of(head):
                if format := GGML_FORMATS.get(name):
                    batch = Batch(fused, [0], rows[None], *sums)
                    blocks = solve_blocks(batch, format, None, self.method)[0][0]
                else:
                    blocks = encode(rows, name, head.name)
                self._write_rows(head, name, first_row, blocks)

    def _types_of(self, matrix: GgufMatrix) -> list[str]:
        return sorted({writer.types[matrix.name] for writer in self.writers})

    def _write_rows(self, matrix: GgufMatrix, name: str, first_row: int, blocks: Tensor) -> None:
        """Give the blocks to each result in which the matrix has the type `name`."""
        for writer in self.writers:
            if writer.types[matrix.name] == name:
                writer.write_rows(matrix.name, first_row, blocks)

    def _pieces(self, matrix: GgufMatrix, room: int) -> Iterator[tuple[int, Tensor]]:
        """Read a tensor's rows as the file has them, so many at a time as the solver can take."""
        tensor, fixed = self.tensors[matrix.name], solver_bytes(matrix.width, 0)
        fitting = (room - fixed) // (solver_bytes(matrix.width, 1) - fixed)
        count = min(max(fitting, LEAST_ROWS), MOST_ROWS)
        columns, held = self.conversion.columns(tensor), None
        for source, first_row, starts in self.conversion.segments(tensor):
            if held is None or held[0] != source:
                held = source, self.reader.read(source).contiguous()
            for at in range(0, len(starts), count):
                rows = take_rows(held[1], starts[at : at + count], columns)
                yield first_row + at, rows.to(self.device)
