"""What all taps share, and the tap for anything with one row a token."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_tp_group

from vllm_calib.kernels.cache_maxima import cache_maxima_torch, cache_maxima_triton
from vllm_calib.kernels.cache_write import cache_write_triton
from vllm_calib.kernels.column_totals import column_totals_torch, column_totals_triton
from vllm_calib.store.shares import Share
from vllm_calib.worker.capture.taps.ranks import Columns
from vllm_calib.worker.capture.taps.rows import Rows
from vllm_calib.worker.capture.taps.side_stream import KernelLaunch, at_once

TYPES = {"counts": torch.int64, "maxima": torch.float32}


class Tap:
    """Stands for one place in the model, and what the statistics want from it.

    They ask for totals, which one kernel updates in one read, or add a reader of their own.
    """

    def __init__(
        self, site: str, rows: Rows, shape: tuple[int, ...], share: Share, rows_per_token: int = 1
    ) -> None:
        self.site = site
        self.rows = rows
        self.shape = shape
        self.share = share
        self.rows_per_token = rows_per_token
        self.totals: dict[str, Tensor] = {}
        self.readers: list[Callable[..., None]] = []
        self.launch: KernelLaunch = at_once

    def total(self, name: str) -> Tensor:
        """Return the accumulator that the tap's kernel takes under this name."""
        for needed in "counts", name:
            if needed not in self.totals:
                self.totals[needed] = self.rows.mask.new_zeros(
                    self._shape_of(needed), dtype=TYPES.get(needed, torch.float64)
                )
        return self.totals[name]

    @property
    def used(self) -> bool:
        """Tell whether anything reads this tap.

        The answer is the same on every rank, so that all run the same graph and the same
        collectives.
        """
        return bool(self.totals or self.readers)

    @property
    def adds(self) -> bool:
        return bool(self.totals and self.share.experts.length)

    def _shape_of(self, name: str) -> tuple[int, ...]:
        return self.shape


class ColumnTap(Tap):
    """Counts rows by matrix, and keeps totals by column. Readers get whole rows."""

    def __init__(
        self, site: str, rows: Rows, width: int, share: Share, whole: Share, rows_per_token: int = 1
    ) -> None:
        shape = share.experts.length, share.columns.length if share.columns else width
        super().__init__(site, rows, shape, share, rows_per_token)
        self.width, self.whole = width, whole

    def _shape_of(self, name: str) -> tuple[int, ...]:
        return self.shape[:1] if name == "counts" else self.shape


class DenseTap(ColumnTap):
    """Taps an input with one row a token. Readers get [rows, width]. Totals: squares, maxima."""

    def __init__(self, site: str, rows: Rows, width: int, columns: Columns) -> None:
        super().__init__(site, rows, width, columns.share, columns.whole)
        self.columns = columns
        self.is_read_elsewhere = False
        """Its op then does nothing, but stays in the graph, which the compile cache may share."""
        # The traced graph holds tensors only, so the op finds the tap by this one's address.
        self.handle, self.stamp = rows.mask.new_zeros(1), rows.mask.new_zeros(1)
        _dense_taps[self.handle.data_ptr()] = self

    def __call__(self, x: Tensor) -> None:
        torch.ops.vllm_calib.tap(x, self.handle, self.stamp)

    def before_module(self, module: Any, arguments: tuple[Tensor, ...]) -> None:
        self(arguments[0])

    def read(self, x: Tensor) -> None:
        self.add(x)
        self.show_to_readers(x)

    def add(self, x: Tensor) -> None:
        if self.adds:
            add = column_totals_triton if x.is_cuda else column_totals_torch
            taken = x[:, self.columns.taken]
            self.launch(partial(add, taken, self.rows.mask, **self.totals), len(x))

    def show_to_readers(self, x: Tensor) -> None:
        if self.readers and self.columns.is_shard:
            x = get_tp_group().all_gather(x.contiguous(), 1)
        for read in self.readers if self.whole.experts.length else ():
            read(x)


class CacheTap:
    """Taps keys and values. They give only their maxima, so one launch can serve both."""

    def __init__(self, key: DenseTap, value: DenseTap) -> None:
        self.key, self.value = key, value

    def __call__(self, keys: Tensor, values: Tensor) -> None:
        key, value = self.key, self.value
        torch.ops.vllm_calib.tap_cache(keys, values, key.handle, value.handle, key.stamp)

    def write(self, _: Any, keys: Tensor, values: Tensor, cache: Tensor, slots: Tensor) -> None:
        """Write keys and values to the cache, in place of the attention backend's own write."""
        totals = self.key.rows.mask, self.key.totals, self.value.totals
        cache_write_triton(keys.flatten(1), values.flatten(1), cache, slots, *totals)


def _read_cache(keys: Tensor, values: Tensor, first: Tensor, second: Tensor, stamp: Tensor) -> None:
    key, value = _dense_taps[first.data_ptr()], _dense_taps[second.data_ptr()]
    if key.adds and not key.is_read_elsewhere:
        add = cache_maxima_triton if keys.is_cuda else cache_maxima_torch
        parts = keys[:, key.columns.taken], values[:, value.columns.taken]
        add(*parts, key.rows.mask, key.totals, value.totals)


def _read(x: Tensor, handle: Tensor, stamp: Tensor) -> None:
    _dense_taps[handle.data_ptr()].read(x.flatten(0, -2))


_dense_taps: "weakref.WeakValueDictionary[int, DenseTap]" = weakref.WeakValueDictionary()

# Opaque ops: torch.compile keeps a call, since it claims to write to stamp, and CUDA graphs
# replay its kernels. Taps inside vLLM's opaque MoE op need none.
_library = torch.library.Library("vllm_calib", "FRAGMENT")
for _name, _inputs, _function in [
    ("tap", "Tensor x, Tensor handle", _read),
    ("tap_cache", "Tensor keys, Tensor values, Tensor first, Tensor second", _read_cache),
]:
    _library.define(f"{_name}({_inputs}, Tensor(a!) stamp) -> ()")
    _library.impl(_name, _function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"vllm_calib::{_name}", lambda *_: None, lib=_library)
