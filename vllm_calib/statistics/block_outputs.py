"""The output of each MoE block, for every token of the first requests.

The graph copies each block's output aside. Steps that hold one of those requests then wait for
the device, and append its rows to unnamed files. Runs merge by concatenation.
"""

import tempfile
from functools import partial
from typing import IO

import numpy as np
import torch
from torch import Tensor

from vllm_calib.capture.model_taps import ModelTaps
from vllm_calib.capture.step import Step
from vllm_calib.errors import CalibError, one_line
from vllm_calib.options import Options
from vllm_calib.statistics.base import Site, Statistic


class BlockOutputs(Statistic):
    def __init__(self, taps: ModelTaps, options: Options) -> None:
        super().__init__(taps, options)
        self.rows, self.subset = taps.rows, options.block_outputs_subset_size
        self.folder = options.output_dir or tempfile.gettempdir()
        self.latest: dict[str, Tensor] = {}
        self.files: dict[str, IO[bytes]] = {}
        self.labels = [np.empty((2, 0), dtype=np.int64)]
        """The request and the position of each row in the files."""
        mask = self.rows.mask
        for tap in (layer.block_output for layer in taps.moe):
            self.latest[tap.site] = mask.new_zeros(len(mask), tap.shape[1], dtype=taps.dtype)
            # The checksum is there for the audit, which cannot see a NaN in a file.
            checksum = mask.new_zeros(1, dtype=torch.float64)
            self.sites[tap.site] = Site(1, {"counts": tap.total("counts"), "checksum": checksum})
            tap.readers.append(partial(_copy, self.latest[tap.site]))

    def end_step(self, step: Step) -> None:
        if step.numbers.min() >= self.subset:
            return
        wanted = self.rows.real()
        wanted = wanted[step.numbers[wanted] < self.subset]
        self.labels.append(np.stack([step.numbers[wanted], step.positions[wanted]]))
        index = torch.from_numpy(wanted).to(self.rows.mask.device)
        for site, latest in self.latest.items():
            kept = latest[index]
            self.sites[site].fields["checksum"] += kept.sum(dtype=torch.float32)
            self._append(site, kept.cpu().view(torch.uint8).numpy())

    def stored(self, site: str, domains: int) -> dict[str, Tensor]:
        numbers, positions = np.concatenate(self.labels, axis=1)
        latest = self.latest[site]
        spooled = np.memmap(self.files[site], np.uint8, "r").reshape(len(numbers), -1)
        ordered = torch.from_numpy(spooled[np.lexsort([positions, numbers])])
        return {
            "hidden_states": ordered.view(latest.dtype),
            "lengths": torch.from_numpy(np.bincount(numbers)),
        }

    def restore(self, site: str, stored: dict[str, Tensor], tokens: int) -> None:
        lengths = stored["lengths"].numpy()
        numbers = np.repeat(np.arange(len(lengths)), lengths)
        positions = np.arange(len(numbers)) - (lengths.cumsum() - lengths)[numbers]
        self.labels = [np.stack([numbers, positions])]
        self._append(site, stored["hidden_states"].view(torch.uint8).numpy())
        self.sites[site].fields["counts"].fill_(tokens)

    def _append(self, site: str, rows: np.ndarray) -> None:
        try:
            if site not in self.files:
                self.files[site] = tempfile.TemporaryFile(dir=self.folder)  # noqa: SIM115
            self.files[site].write(rows.tobytes())
            self.files[site].flush()
        except OSError as error:
            raise CalibError(
                f"cannot keep block outputs in {self.folder}: {one_line(error)}"
            ) from error


def _copy(latest: Tensor, x: Tensor) -> None:
    latest[: len(x)] = x
