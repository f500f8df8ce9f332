"""Capture in one worker: the mask, the taps and the statistics of a loaded model."""

from pkgutil import resolve_name
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from vllm_calib.capture.guards import check_config
from vllm_calib.settings import Settings
from vllm_calib.statistics import STATISTICS


def attach_capture(runner: Any) -> "Session | None":
    """Called by the model runner once the weights are loaded, and before any forward pass."""
    settings = Settings.from_environment()
    return Session(runner, settings) if settings.capture else None


class Session:
    def __init__(self, runner: Any, settings: Settings) -> None:
        # With capture off, the engine loads no kernel and registers no op of ours.
        from vllm_calib.capture.row_mask import RowMask
        from vllm_calib.capture.taps import Taps

        check_config(runner.vllm_config)
        self.mask = RowMask(runner.max_num_tokens, runner.device)
        self.tokens = torch.zeros((), dtype=torch.int64, device=runner.device)
        self.statistics = {
            name: resolve_name(STATISTICS[name].implementation)(self.mask.tensor)
            for name in settings.capture
        }
        hidden_size = runner.model_config.get_hidden_size()
        self.taps = Taps(runner.model, hidden_size, list(self.statistics.values()))

    def begin_step(self, runner: Any, lengths: np.ndarray) -> None:
        self.mask.arm(runner, lengths)

    def end_step(self, hidden_states: Tensor) -> None:
        self.taps.output(hidden_states)
        self.tokens += self.mask.tensor.sum()
        self.mask.clear()

    # The rest are worker calls. They run between steps, and return plain data.

    def audit(self) -> dict[str, Any]:
        """The tokens that the mask let through, and what each statistic made of them."""
        sites = [
            (name, site, fields)
            for name, statistic in self.statistics.items()
            for site, fields in statistic.state().items()
        ]
        rows = torch.stack([fields["counts"].sum() for _, _, fields in sites])
        finite = torch.stack([_all_finite(fields) for _, _, fields in sites])
        return {
            "tokens": int(self.tokens),
            "sites": [
                (name, site, self.taps.rows_per_token[site], *found)
                for (name, site, _), *found in zip(
                    sites, rows.tolist(), finite.tolist(), strict=True
                )
            ],
        }

    def dump(self) -> dict[str, bytes]:
        """Each statistic as a safetensors file. Workers need no disk in common with the driver."""
        return {
            name: safetensors.torch.save(
                {
                    f"{site}.{field}": tensor.cpu()
                    for site, fields in statistic.state().items()
                    for field, tensor in fields.items()
                }
            )
            for name, statistic in self.statistics.items()
        }


def _all_finite(fields: dict[str, Tensor]) -> Tensor:
    return torch.stack([tensor.isfinite().all() for tensor in fields.values()]).all()
