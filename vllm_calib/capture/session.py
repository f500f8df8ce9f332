"""Capture in one worker: the rows, the taps and the statistics of a loaded model."""

import threading
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_calib.capture import exits, process
from vllm_calib.capture.audit import all_finite, rows_counted
from vllm_calib.capture.guards import check_config, refuse_expert_signals
from vllm_calib.capture.listeners import Listeners
from vllm_calib.capture.memory import covariance_budget, growth_limit
from vllm_calib.capture.model_taps import ModelTaps
from vllm_calib.capture.ranks import Ranks
from vllm_calib.capture.recurrent_state import clear_stale_states
from vllm_calib.capture.rows import Rows
from vllm_calib.capture.step import Requests
from vllm_calib.capture.transfer import Transfer
from vllm_calib.capture.worker_recorder import WorkerRecorder
from vllm_calib.defaults import MAX_DOMAINS
from vllm_calib.settings import Settings
from vllm_calib.statistics import COVARIANCE, STATISTICS
from vllm_calib.statistics.base import Statistic


class Session:
    def __init__(self, runner: Any, settings: Settings) -> None:
        self.config, self.settings = runner.vllm_config, settings
        check_config(self.config)
        self.ranks, is_alone = Ranks.of(self.config), process.is_alone(self.config)
        self.last_layer = settings.last_layer(runner.model_config.get_total_num_hidden_layers())
        self.requests = Requests()
        # Sequence parallelism pads a step to a multiple of the ranks.
        most_rows = -(-runner.max_num_tokens // self.ranks.tensors) * self.ranks.tensors
        self.rows = Rows(most_rows, runner.device)
        self.tokens = torch.zeros(MAX_DOMAINS, dtype=torch.int64, device=runner.device)

        self.taps = ModelTaps(runner, self.rows, self.ranks, self.last_layer is not None)
        if not self.taps.has_experts:
            refuse_expert_signals(settings, "what is loaded of this model")
        self.statistics: dict[str, Statistic] = {}
        for name in settings.capture:
            kind = resolve_name(f"vllm_calib.statistics.{STATISTICS[name].implementation}")
            self.statistics[name] = kind(self.taps, settings.options)
        self.covariance: Any = self.statistics.get(COVARIANCE)
        self.listeners = Listeners(self.taps, settings if is_alone else Settings(()))
        self.taps.attach()

        self.open_steps = 0
        """Above 0 between steps, one of them has failed, and left some sites ahead of others."""
        self.between_steps = threading.RLock()
        self.transfer = Transfer()
        self.recorder = WorkerRecorder(self) if settings.options.output_dir and is_alone else None
        exits.end_with_parent()

    def needs_python(self) -> bool:
        return self.listeners.listening

    def begin_step(self, runner: Any, lengths: np.ndarray) -> None:
        self.between_steps.acquire()
        exits.begin_step()
        self.open_steps += 1
        self.step = self.requests.next_step(runner, lengths.tolist())
        clear_stale_states(runner, self.step)
        self.rows.arm(self.step)
        if runner.use_async_scheduling:
            self.rows.drop_stop_tokens(self.step, runner.input_ids.gpu)
        for statistic in self.statistics.values():
            statistic.begin_step(self.step)
        self.expect_rows(self.step.rows)
        self.listeners.begin_step(self.step, runner.input_ids.gpu)

    def expect_rows(self, own: int = 0) -> None:
        """Also before a dummy run: an idle engine's experts serve the other engines' tokens."""
        rows = own if self.taps.exchange is None else self.taps.exchange.run()
        if self.covariance is not None and rows:
            self.covariance.make_room(rows)

    def end_step(self, hidden_states: Tensor) -> None:
        if self.taps.output is not None:
            self.taps.output.read(hidden_states)
        self.rows.count(self.tokens)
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

    # The rest are worker calls. They take and return plain data.

    def take_memory(self, spare: int | None) -> int:
        """Of the bytes that would go to the KV cache, if its size is not fixed."""
        if self.covariance is None:
            return 0
        budget = covariance_budget(self.config, self.settings.options, spare)
        limit = growth_limit(self.config, budget, spare)
        return self.covariance.allocate(budget, limit, process.is_driven(self.config))

    def drive(self, folder: str, domains: list[str]) -> None:
        """From now on, requests come from our driver, which numbers the domains for all engines.

        Its folder takes temporary files, if this host has it.
        """
        self.requests.driven = True
        self.requests.domains = {name: index for index, name in enumerate(domains)}
        if (blocks := self.statistics.get("block-outputs")) and Path(folder).is_dir():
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
            for site, (rows_per_token, fields, share) in statistic.sites.items():
                names.append((name, site, rows_per_token, share.first_column))
                states.append(fields)
        results = zip(rows_counted(states), all_finite(states), strict=True) if states else ()
        return {
            "tokens": sum(self._own_tokens()),
            "torn": self.open_steps > 0,
            "sites": [(*name, *result) for name, result in zip(names, results, strict=True)],
        }

    def describe(self) -> dict[str, Any]:
        bos = getattr(self.config.model_config.hf_text_config, "bos_token_id", None)
        first = self.requests.first_tokens
        return {
            "sites": {name: list(statistic.sites) for name, statistic in self.statistics.items()},
            "bytes": sum(statistic.stored_bytes() for statistic in self.statistics.values()),
            "moe_layers": [layer.site for layer in self.taps.moe],
            "max_layer": self.last_layer,
            "requests": self.requests.count,
            "options": self.settings.options.recorded(self.settings.capture),
            "domains": list(zip(self.requests.domains, self._own_tokens(), strict=False)),
            "first_tokens": list({token if token == bos else None for token in first}),
        }

    def open_file(self, name: str, sites: list[str], is_part: bool) -> dict[str, Any]:
        """For a part, returns where each field of each site lies in the whole."""
        statistic, domains = self.statistics[name], len(self.requests.domains)
        statistic.settle()
        read = statistic.part if is_part else statistic.stored
        found = {site: read(site, domains) for site in sites if site in statistic.sites}
        self.transfer.offer(name, found)
        return {
            site: {field: list(statistic.place(site, field).items()) for field in fields}
            for site, fields in found.items()
            if is_part
        }

    def read_file(self, name: str) -> bytes:
        return self.transfer.next_piece(name)

    def write_file(self, piece: bytes) -> None:
        self.transfer.incoming.append(piece)

    def restore_file(self, name: str) -> None:
        statistic = self.statistics[name]
        for site, whole in self.transfer.received().items():
            if site in statistic.sites and statistic.sites[site].share.restores:
                statistic.restore(site, statistic.own(site, whole), int(self.tokens.sum()))

    def restore_counts(self, tokens: list[int], bos_token_id: int | None) -> None:
        """By domain. Comes before the files."""
        self.requests.first_tokens = {bos_token_id}
        if self.ranks.is_first_engine:
            self.tokens[: len(tokens)] = torch.tensor(tokens)

    def clear(self) -> None:
        """All that was captured is in a record now. Running requests go on from here."""
        for statistic in self.statistics.values():
            statistic.settle()
            statistic.clear()
        self.tokens.zero_()

    def start_over(self, requests: int, domains: list[str]) -> None:
        """Clear, and go on as after so many requests of these domains. None may be running."""
        self.clear()
        self.open_steps, self.requests = 0, Requests()
        self.requests.count = requests
        self.requests.domains = {name: index for index, name in enumerate(domains)}

    def covariance_room(self) -> tuple[int, list[tuple[list[str], int]]]:
        """The bytes that a window may need, and the sites and bytes of each layer."""
        return self.covariance.room, self.covariance.layers()

    def open_window(self, sites: list[str], is_replay: bool) -> None:
        """Give the covariance's memory to these sites. A replay drops all other statistics."""
        self.covariance.open_window(sites)
        if is_replay:
            self.statistics = {COVARIANCE: self.covariance}
            self.listeners.muted = True
            self.requests.live = {}  # the runner forgets the last pass's only in its next step
            self.tokens.zero_()

    def flush_raw(self) -> None:
        if self.listeners.shards is not None:
            self.listeners.shards.flush()

    def close(self) -> None:
        if self.recorder is not None:
            self.recorder.close()

    def _own_tokens(self) -> list[int]:
        return (self.tokens * self.ranks.counts_tokens).tolist()
