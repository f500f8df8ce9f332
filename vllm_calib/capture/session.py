"""Capture in one worker: the rows, the taps and the statistics of a loaded model."""

import threading
from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_calib.capture import exits
from vllm_calib.capture.audit import all_finite, rows_counted
from vllm_calib.capture.guards import check_config, refuse_expert_signals
from vllm_calib.capture.listeners import Listeners
from vllm_calib.capture.memory import covariance_budget
from vllm_calib.capture.model_taps import ModelTaps
from vllm_calib.capture.rows import Rows
from vllm_calib.capture.step import Requests
from vllm_calib.capture.transfer import Transfer
from vllm_calib.defaults import MAX_DOMAINS, REPLAY_KEY
from vllm_calib.driver.recorder import Recorder
from vllm_calib.settings import Settings
from vllm_calib.statistics import STATISTICS
from vllm_calib.statistics.base import Statistic


class Session:
    def __init__(self, runner: Any, settings: Settings) -> None:
        self.config, self.settings = runner.vllm_config, settings
        check_config(self.config)
        model = runner.model_config
        self.last_layer = settings.last_layer(model.get_total_num_hidden_layers())
        self.requests = Requests()
        self.rows = Rows(runner.max_num_tokens, runner.device)
        self.tokens = torch.zeros(MAX_DOMAINS, dtype=torch.int64, device=runner.device)

        is_cut = self.last_layer is not None
        self.taps = ModelTaps(runner.model, self.rows, model.get_hidden_size(), model.dtype, is_cut)
        if not self.taps.moe:
            refuse_expert_signals(settings, "what is loaded of this model")
        self.statistics: dict[str, Statistic] = {}
        for name in settings.capture:
            kind = resolve_name(f"vllm_calib.statistics.{STATISTICS[name].implementation}")
            self.statistics[name] = kind(self.taps, settings.options)
        self.covariance: Any = self.statistics.get("input-covariance")
        self.listeners = Listeners(self.taps, settings)
        self.taps.attach(runner.model)

        self.open_steps = 0
        """Above 0 between steps, one of them has failed, and left some sites ahead of others."""
        self.between_steps = threading.RLock()
        self.transfer = Transfer()
        self.recorder = Recorder(self) if settings.options.output_dir else None
        exits.end_with_parent()

    def needs_python(self) -> bool:
        return self.listeners.listening

    def begin_step(self, runner: Any, lengths: np.ndarray) -> None:
        self.between_steps.acquire()
        exits.begin_step()
        self.open_steps += 1
        self.step = self.requests.next_step(runner, lengths)
        self.rows.arm(self.step)
        if runner.use_async_scheduling:
            self.rows.drop_stop_tokens(self.step, runner.input_ids.gpu)
        for statistic in self.statistics.values():
            statistic.begin_step(self.step)
        self.listeners.begin_step(self.step, runner.input_ids.gpu)

    def end_step(self, hidden_states: Tensor) -> None:
        self.taps.output.read(hidden_states)
        rows = len(self.step.positions)
        self.tokens.index_add_(0, self.rows.domains[:rows], self.rows.mask[:rows].long())
        for statistic in self.statistics.values():
            statistic.end_step(self.step)
        self.listeners.end_step()
        self.rows.clear()
        self.open_steps -= 1
        self.between_steps.release()
        exits.end_step()

    def call(self, method: str, *arguments: Any) -> Any:
        with self.between_steps, torch.inference_mode():
            return getattr(self, method)(*arguments)

    # The rest are worker calls. They return plain data.

    def take_memory(self, spare: int | None) -> int:
        """Of the bytes that would go to the KV cache, if its size is not fixed."""
        if self.covariance is None:
            return 0
        budget = covariance_budget(self.config, self.settings.options, spare)
        extra = self.config.additional_config
        return self.covariance.allocate(budget, isinstance(extra, dict) and REPLAY_KEY in extra)

    def drive(self, folder: str) -> None:
        """From now on, requests come from our driver. Its folder takes temporary files."""
        self.requests.driven = True
        if blocks := self.statistics.get("block-outputs"):
            blocks.folder = folder  # type: ignore[attr-defined]

    def captured(self) -> list[tuple[int, int]]:
        """The number of each request that has begun, and how many of its tokens are captured."""
        notes = (request.calib for request in self.requests.live.values())
        return [(note.number, note.captured) for note in notes if note is not None]

    def audit(self) -> dict[str, Any]:
        """The tokens that the mask let through, and what each statistic made of them."""
        names, states = [], []
        for name, statistic in self.statistics.items():
            statistic.settle()
            for site, (rows_per_token, fields) in statistic.sites.items():
                names.append((name, site, rows_per_token))
                states.append(fields)
        results = zip(rows_counted(states), all_finite(states), strict=True) if states else ()
        return {
            "tokens": int(self.tokens.sum()),
            "torn": self.open_steps > 0,
            "sites": [(*name, *result) for name, result in zip(names, results, strict=True)],
        }

    def describe(self) -> dict[str, Any]:
        bos = getattr(self.config.model_config.hf_text_config, "bos_token_id", None)
        starts_with_bos = isinstance(bos, int) and self.requests.first_tokens == {bos}
        return {
            "sites": {name: list(statistic.sites) for name, statistic in self.statistics.items()},
            "bytes": sum(statistic.stored_bytes() for statistic in self.statistics.values()),
            "passes": len(self.covariance.windows) if self.covariance else 1,
            "moe_layers": [layer.site for layer in self.taps.moe],
            "max_layer": self.last_layer,
            "options": self.settings.options.recorded(self.settings.capture),
            "domains": list(zip(self.requests.domains, self.tokens.tolist(), strict=False)),
            "bos_token_id": bos if starts_with_bos else None,
        }

    def open_file(self, name: str, sites: list[str]) -> None:
        statistic, domains = self.statistics[name], len(self.requests.domains)
        statistic.settle()
        self.transfer.offer({site: statistic.stored(site, domains) for site in sites})

    def read_file(self) -> bytes:
        return self.transfer.next_piece()

    def write_file(self, piece: bytes) -> None:
        self.transfer.incoming.append(piece)

    def restore_file(self, name: str) -> None:
        for site, fields in self.transfer.received().items():
            self.statistics[name].restore(site, fields, int(self.tokens.sum()))

    def restore_counts(self, domains: list[tuple[str, int]], bos_token_id: int | None) -> None:
        """Comes before the files."""
        self.requests.domains = {name: index for index, (name, _) in enumerate(domains)}
        self.requests.first_tokens = {bos_token_id}
        self.tokens[: len(domains)] = torch.tensor([tokens for _, tokens in domains])

    def reopen_window(self, window: list[str], done: list[str]) -> None:
        self.covariance.reopen(window, done)
        if done:
            self._replay()

    def next_window(self) -> None:
        """Give the covariance's memory to the next layers."""
        self.covariance.next_window()
        self._replay()

    def _replay(self) -> None:
        """All but the covariance is over, and is dropped."""
        self.statistics = {"input-covariance": self.covariance}
        self.listeners.muted = True
        self.tokens.zero_()

    def close(self) -> None:
        if self.recorder is not None:
            self.recorder.close()
