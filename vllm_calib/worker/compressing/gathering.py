"""Gather what the matrices of a stage read, through readers on the engine's taps."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import psutil
import torch
from torch import Tensor

from vllm_calib.checkpoint.roles import stays
from vllm_calib.data.spool import is_in_first_half
from vllm_calib.errors import CalibError
from vllm_calib.models.sites import layer_of
from vllm_calib.quantization.batches import DenseInputs, ExpertInputs, LayerInputs
from vllm_calib.quantization.hessians import add_squares, add_to_hessian
from vllm_calib.quantization.matrices import GATE_UP, FusedMatrix, Matrices

Wanted = Mapping[int, Mapping[str, FusedMatrix]]
"""The matrices that any result quantizes, by layer and module."""
Watched = Mapping[int, Mapping[str, tuple[list[str], int]]]
"""Tensors that need only their inputs' squares, by layer and name: their modules and width."""
Squares = dict[str, Tensor]
PINNED_SHARE = 0.2
"""Of the host's memory. The GPU goes on while it writes to pinned memory, which cannot be swapped
and may take twice the size."""


class Gatherer:
    def __init__(
        self,
        session: Any,
        matrices: Matrices,
        wanted: Wanted,
        on_device: bool,
        watched: Watched | None = None,
    ) -> None:
        """`on_device` says whether the experts' inputs fit there, or must wait in host memory.

        With `watched`, the last stage also gathers the head's inputs.
        """
        self.pipeline, self.mask, taps = session.stages, session.rows.mask, session.taps
        starts = torch.from_numpy(self.pipeline.states.firsts)
        self.prompt_starts, lengths = set(starts[:-1].tolist()), starts.diff()
        marks = torch.tensor([is_in_first_half(n, len(lengths)) for n in range(len(lengths))])
        self.in_first_half = marks.repeat_interleave(lengths).to(self.mask.device)
        self.marked_step: object = None
        """The step whose new rows of the first half are `marked`."""

        every = [*taps.linear, *(tap for moe in taps.moe for tap in (moe.gate_up, moe.down))]
        by_name = {matrices.module_at(tap.site): tap for tap in every}
        _require_a_matrix_for_each(by_name, matrices)
        self.layers: dict[int, LayerInputs] = {}
        self.taps: dict[int, dict[str, Any]] = {}
        for layer in self.pipeline.layers.loaded:
            self.layers[layer], self.taps[layer] = LayerInputs(len(lengths), self.in_first_half), {}
            for module, matrix in wanted[layer].items():
                self.taps[layer][module] = tap = _tap_of(by_name, matrix)
                if not matrix.is_expert:
                    self.layers[layer].dense[module] = self._read_dense(tap, matrix.makes_keys)
        for moe in taps.moe:
            if GATE_UP in wanted[layer := layer_of(moe.site)]:
                self.layers[layer].experts = self._read_experts(taps, moe, on_device)

        self.other_taps: list[Any] = []
        self.squares: dict[int, Squares] = {layer: {} for layer in self.layers}
        self.head: DenseInputs | None = None
        if watched is not None:
            self._watch(watched, by_name)
            if matrices.catalog.layers - 1 in self.layers and taps.output is not None:
                self.head = self._read_dense(taps.output, makes_keys=False)
                self.other_taps.append(taps.output)

    def stop(self) -> None:
        for tap in self.other_taps:
            tap.readers.clear()
        for taps in self.taps.values():
            for tap in taps.values():
                tap.readers.clear()

    def take(self, layer: int) -> LayerInputs:
        """Hand over a layer's inputs, once all tokens have passed."""
        inputs, taps = self.layers.pop(layer), self.taps[layer]
        if inputs.experts is not None:
            counted = taps[GATE_UP].totals["counts"]
            kept = torch.bincount(inputs.experts.choices.flatten() + 1, minlength=len(counted) + 1)
            if not torch.equal(kept[1:], counted):
                raise CalibError(f"the experts of layer {layer} did not keep all their tokens")
        # All experts share one range, as some kernels need. So one without tokens cannot set it.
        inputs.largest = {module: float(tap.totals["maxima"].max()) for module, tap in taps.items()}
        return inputs

    def _watch(self, watched: Watched, taps: Mapping[tuple[int, str], Any]) -> None:
        for layer, squares in self.squares.items():
            for name, (modules, width) in watched.get(layer, {}).items():
                tap = next(filter(None, (taps.get((layer, module)) for module in modules)), None)
                if tap is not None and tap.shape == (1, width):
                    squares[name] = self.mask.new_zeros(width, dtype=torch.float32)
                    tap.readers.append(partial(self._add_squares, squares[name]))
                    self.other_taps.append(tap)

    def _add_squares(self, total: Tensor, x: Tensor) -> None:
        add_squares(total, self._new_rows(x))

    def _read_dense(self, tap: Any, makes_keys: bool) -> DenseInputs:
        hessian = self.mask.new_zeros((tap.width, tap.width), dtype=torch.float32)
        first_tokens = torch.zeros_like(hessian) if makes_keys else None
        sums = DenseInputs(hessian, hessian.new_zeros(tap.width, dtype=torch.float64), first_tokens)
        tap.readers.append(partial(self._add, sums))
        return sums

    def _add(self, sums: DenseInputs, x: Tensor) -> None:
        add_to_hessian(sums.hessian, self._new_rows(x))
        places = self.pipeline.places
        if self.marked_step is not places:
            self.marked = self.in_first_half[places.rows] & self.mask[: len(places.rows)]
            self.marked_step = places
        add_squares(sums.half_squares, x[: len(self.marked)], self.marked)
        if sums.first_tokens is not None:
            rows = [x[step.start] for step, at in places.new_spans if at in self.prompt_starts]
            if rows:
                add_to_hessian(sums.first_tokens, torch.stack(rows))

    def _new_rows(self, x: Tensor) -> Tensor:
        """Leave out padding, and rows that have passed before."""
        places = self.pipeline.places
        if places.new_spans == places.spans:
            return x[: len(places.rows)]
        return torch.cat([x[:0], *(x[step] for step, _ in places.new_spans)])

    def _read_experts(self, taps: Any, moe: Any, on_device: bool) -> ExpertInputs:
        tokens, device = len(self.in_first_half), self.mask.device if on_device else "cpu"
        size = tokens * moe.width * taps.dtype.itemsize
        pins = not on_device and size < PINNED_SHARE * psutil.virtual_memory().total
        routed = ExpertInputs(
            torch.empty((tokens, moe.width), dtype=taps.dtype, device=device, pin_memory=pins),
            self.mask.new_full((tokens, moe.top_k), -1, dtype=torch.int32),
            taps.activation_of(moe),
        )
        moe.gate_up.readers.append(partial(self._keep, routed))
        return routed

    def _keep(self, routed: ExpertInputs, x: Tensor, topk_ids: Tensor) -> None:
        for step, first in self.pipeline.places.new_spans:
            rows = slice(first, first + step.stop - step.start)
            routed.rows[rows].copy_(x[step], non_blocking=True)
            routed.choices[rows] = topk_ids[step]


def _require_a_matrix_for_each(taps: Mapping[tuple[int, str], Any], matrices: Matrices) -> None:
    """vLLM would take a module that the result's config does not spare for a quantized one."""
    known = {(matrix.layer, module) for matrix in matrices for module in matrix.modules}
    for (layer, module), tap in taps.items():
        if layer >= 0 and (layer, module) not in known and not stays(matrices.catalog, module):
            raise CalibError(f"{matrices.catalog.name} has no matrix for {tap.site}")


def _tap_of(taps: Mapping[tuple[int, str], Any], matrix: FusedMatrix) -> Any:
    tap = next(filter(None, (taps.get((matrix.layer, name)) for name in matrix.modules)), None)
    if tap is None or tap.shape != (len(matrix.parts), matrix.inputs):
        raise CalibError(f"cannot tell which input {matrix.names[0]} reads")
    return tap
