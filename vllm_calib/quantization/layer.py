"""Quantize one layer for each result, and note what that lost."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from vllm_calib.errors import CalibError
from vllm_calib.kernels.solver.groups import LARGEST_HALF
from vllm_calib.quantization import gptq, group_gptq
from vllm_calib.quantization.batches import Batch
from vllm_calib.quantization.formats.base import Format
from vllm_calib.quantization.formats.ggml import GgmlFormat
from vllm_calib.quantization.matrices import GATE_UP, FusedMatrix
from vllm_calib.store.draft import LayerResult
from vllm_calib.store.halves import both_halves, differences
from vllm_calib.store.run import Fields

PIECE_WEIGHTS = {True: 1 << 26, False: 1 << 21}
"""The weights that `quantize_rows` rounds at a time, on a GPU or not."""


ColumnOrder = tuple[int, ...] | None


class Wanted(NamedTuple):
    """What a writer asks of the solver for one matrix."""

    format: Format | GgmlFormat
    order: ColumnOrder


class FormatChoice(Protocol):
    def format_of(self, matrix: FusedMatrix) -> Format | GgmlFormat | None: ...


class Writer(Protocol):
    """Takes the matrices of one result as they are solved.

    It may have a method `column_order(matrix)`. If that gives indices, then the result's input k is
    the checkpoint's input `indices[k]`.
    """

    @property
    def allocation(self) -> FormatChoice: ...

    def add_quantized(self, batch: Batch, format: Any, rounded: Any) -> None: ...

    def add_spared(self, batch: Batch) -> None: ...


def quantize_layer(
    batches: Iterable[Batch], writers: Sequence[Writer], method: str
) -> list[LayerResult]:
    """Solve each matrix once in each format that a writer wants."""
    results = [LayerResult({}, {}) for _ in writers]
    for batch in batches:
        _quantize_batch(batch, writers, results, method)
        del batch  # its memory is needed for the next
    return results


def quantize_rows(weights: Tensor, format: GgmlFormat, importance: Tensor | None = None) -> Tensor:
    """Quantize an [output, input] matrix that has no Hessian, and give its [output, byte] rows.

    The scales are searched. `importance` is each input's mean square, as an imatrix has it.
    """
    if not format.takes(*weights.shape):
        raise CalibError(f"{format.name} does not take rows of {weights.shape[1]} weights")
    costs = torch.ones(1, weights.shape[1], device=weights.device)
    if importance is not None:
        is_usable = importance.isfinite() & (importance >= 0)
        if importance.shape != weights.shape[1:] or not is_usable.all():
            raise CalibError("each input's importance must be one finite number, not negative")
        variances = importance.to(costs)[None]
        damping = gptq.DAMPING + group_gptq.EXTRA_DAMPING
        costs = variances / gptq.typical_variance(variances)[:, None] + damping
    rows = []
    for piece in weights.split(max(PIECE_WEIGHTS[weights.is_cuda] // weights.shape[1], 1)):
        if not piece.isfinite().all():
            raise CalibError("a matrix has NaN or infinity in its weights")
        _require_range(piece, format, "a matrix")
        rounded = group_gptq.round_without_feedback(_by_input(piece[None]), costs, format)
        rows.append(format.pack(rounded)["blocks"][0])
    return torch.cat(rows)


def _require_range(weights: Tensor, format: GgmlFormat, where: str) -> None:
    """Refuse weights that a block's float16 could fail to scale, since they would be clipped."""
    if (largest := max(abs(float(end)) for end in weights.aminmax())) > LARGEST_HALF:
        raise CalibError(f"{where} has a weight of size {largest:.3g}, too large for {format.name}")


def _by_input(weights: Tensor) -> Tensor:
    """Make the solver's float32 [matrix, input, output] of [matrix, output, input]."""
    return weights.mT.contiguous().float()


class _Solver:
    """Solves a batch in one format after another, and keeps the last factors for the next."""

    def __init__(self, batch: Batch, method: str) -> None:
        self.batch, self.method, self.weights = batch, method, _by_input(batch.weights)
        self.factors: Any = None
        self.factored_for: object = None

    def solve(self, format: Format | GgmlFormat, order: ColumnOrder) -> gptq.Solved[Any]:
        weights, hessians = self.weights, self.batch.hessians
        followed = self.batch.weighted_hessians
        if order is not None:
            columns = torch.tensor(order, device=weights.device)
            weights, hessians = weights[:, columns], hessians[:, columns[:, None], columns]
            followed = None if followed is None else followed[:, columns[:, None], columns]
        if self.method == "gptq":
            self._factor(hessians if followed is None else followed, format, order)
        if isinstance(format, GgmlFormat):
            return group_gptq.solve(
                weights, hessians, self.factors, format, self.batch.matrix.is_expert
            )
        return gptq.solve(weights, hessians, self.factors, format)

    def _factor(self, hessians: Tensor, format: Format | GgmlFormat, order: ColumnOrder) -> None:
        sizes = _sizes_of_factors(format)
        if (sizes, order) == self.factored_for:
            return
        self.factors, self.factored_for = None, (sizes, order)  # their memory is needed
        if sizes:
            self.factors = group_gptq.factor(hessians, self.batch.tokens, *sizes)
        else:
            self.factors = gptq.factor(hessians, self.batch.tokens)

    def singular_count(self) -> int:
        return int(self.factors.is_singular.sum()) if self.factors else 0


def _quantize_batch(
    batch: Batch, writers: Sequence[Writer], results: Sequence[LayerResult], method: str
) -> None:
    where = f"{batch.matrix.module} of layer {batch.matrix.layer}"
    variances = batch.hessians.diagonal(dim1=1, dim2=2)
    if not (batch.weights.isfinite().all() and variances.isfinite().all()):
        raise CalibError(f"{where} has NaN or infinity in its weights or inputs")
    solver = _Solver(batch, method)
    whole, first = (
        _on_host(variances, batch.tokens),
        _on_host(batch.half_squares, batch.half_tokens),
    )
    judge_inputs = cache(
        lambda: (_count_fallbacks(batch.matrix, whole), _compare_halves(whole, first))
    )

    for (format, columns), places in _writers_by_format(batch, writers):
        if isinstance(format, GgmlFormat):
            _require_range(batch.weights, format, where)
        solved = solver.solve(format, columns)
        fallbacks, halves = judge_inputs()  # only now, so that the device has work meanwhile
        if not solved.losses.isfinite().all():
            raise CalibError(f"the error of {where} is NaN or infinite")
        counts = fallbacks | {
            "singular covariances": solver.singular_count(),
            "rows rounded plainly": int(solved.nearest_rows.sum()),
        }
        losses, kind = (
            solved.losses.sum(0).tolist(),
            "experts" if batch.matrix.is_expert else "dense",
        )
        for place in places:
            writers[place].add_quantized(batch, format, solved.rounded)
            results[place].add(batch.matrix.module, losses, counts, {kind: halves})
        del solved  # its memory is needed for the next
    del solver
    for writer in writers:
        if writer.allocation.format_of(batch.matrix) is None:
            writer.add_spared(batch)


def _writers_by_format(batch: Batch, writers: Sequence[Writer]) -> list[tuple[Wanted, list[int]]]:
    """Group the writers that want the same, and put formats that share factors side by side."""
    places = defaultdict[Wanted, list[int]](list)
    for place, writer in enumerate(writers):
        if (format := writer.allocation.format_of(batch.matrix)) is not None:
            order = writer.column_order(batch.matrix) if hasattr(writer, "column_order") else None
            places[Wanted(format, None if order is None else tuple(order.tolist()))].append(place)
    return sorted(places.items(), key=lambda pair: _sizes_of_factors(pair[0].format))


def _sizes_of_factors(format: Format | GgmlFormat) -> tuple[int, ...]:
    """Give what a Hessian's factors depend on. All formats for vLLM have the same ones."""
    return (format.group_size, format.vector_size) if isinstance(format, GgmlFormat) else ()


def _on_host(squares: Tensor, tokens: Tensor) -> Fields:
    return {"sums": squares.double().cpu().numpy(), "counts": tokens.cpu().numpy()}


def _count_fallbacks(matrix: FusedMatrix, inputs: Fields) -> dict[str, int]:
    tokens = inputs["counts"]
    counts = {"dead channels": int((inputs["sums"] == 0)[tokens > 0].sum())}
    if matrix.module == GATE_UP:
        has_few = (tokens > 0) & (tokens < matrix.inputs)
        counts["experts without tokens"] = int((tokens == 0).sum())
        counts["experts with few tokens"] = int(has_few.sum())
    return counts


def _compare_halves(whole: Fields, first: Fields) -> list[float]:
    """Measure how far each matrix's inputs differ between the two halves of the data."""
    values = differences(*both_halves(whole, first))
    return [round(value, 4) for value in values if value is not None]
