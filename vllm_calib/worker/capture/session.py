"""Capture in one worker: the rows, the taps and the statistics of a loaded model."""

import threading
from collections.abc import Callable
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from vllm_calib.config.defaults import MAX_DOMAINS
from vllm_calib.config.registry import COVARIANCE
from vllm_calib.config.settings import Settings
from vllm_calib.statistics import DECLARED
from vllm_calib.system.refusals import passed_on
from vllm_calib.worker import process
from vllm_calib.worker.capture import collectors
from vllm_calib.worker.capture.collectors.base import Collector
from vllm_calib.worker.capture.listeners import Listeners
from vllm_calib.worker.capture.memory import covariance_budget, growth_limit
from vllm_calib.worker.capture.taps.model import ModelTaps
from vllm_calib.worker.capture.taps.ranks import Ranks
from vllm_calib.worker.capture.taps.repeated import Repeated
from vllm_calib.worker.capture.taps.rows import Rows
from vllm_calib.worker.capture.taps.step import Requests
from vllm_calib.worker.capture.transfer import Transfer
from vllm_calib.worker.overrides import exits
from vllm_calib.worker.overrides.guards import check_config, refuse_expert_signals
from vllm_calib.worker.overrides.recurrent_state import clear_stale_states

R = TypeVar("R")


def collectors_for(settings: Settings, taps: Any) -> dict[str, Collector]:
    """Make a collector for each statistic. `taps` may be those of either runner."""
    statistics = {}
    for name in settings.capture:
        declared = DECLARED[name]
        kind = resolve_name(f"{collectors.__name__}.{declared.collector or 'totals:Totals'}")
        statistics[name] = kind(declared, taps, settings.options)
    return statistics


class Session:
    def __init__(self, runner: Any, settings: Settings) -> None:
        self.config, self.settings = runner.vllm_config, settings
        check_config(self.config)
        self.ranks, is_alone = Ranks.of(self.config), process.is_alone(self.config)
        self.stages = stages = runner.calib_stages
        """In a streamed model, a session lasts for one stage."""
        if stages is not None:
            self.ranks, is_alone = replace(self.ranks, is_last_stage=stages.is_last), False
        self.last_layer = settings.last_layer(runner.model_config.get_total_num_hidden_layers())
        self.requests, self.expected_domains = Requests(), 1
        # Sequence parallelism pads a step to a multiple of the ranks.
        most_rows = -(-runner.max_num_tokens // self.ranks.tensors) * self.ranks.tensors
        self.rows = Rows(most_rows, runner.device)
        self.tokens = torch.zeros(MAX_DOMAINS, dtype=torch.int64, device=runner.device)

        self.taps = ModelTaps(runner, self.rows, self.ranks, self.last_layer is not None)
        if not self.taps.has_experts:
            refuse_expert_signals(settings, "what is loaded of this model")
        self.statistics = collectors_for(settings, self.taps)
        self.covariance: Any = self.statistics.get(COVARIANCE)
        self.listeners = Listeners(self.taps, settings if is_alone else Settings(()))
        self.taps.attach()

        self.open_steps = 0
        """Above 0 between steps, one of them has failed, and left some sites ahead of others."""
        self.is_in_step, self.ending = False, Repeated(runner.device)
        self.between_steps = threading.RLock()
        self.transfer = Transfer()
        self.on_close: Callable[[], None] | None = None
        exits.end_with_parent()

    def needs_python(self) -> bool:
        return self.listeners.listening

    def begin_step(self, runner: Any, lengths: np.ndarray) -> None:
        self.between_steps.acquire()
        exits.begin_step()
        self.open_steps, self.is_in_step = self.open_steps + 1, True
        self.step = self.requests.next_step(runner, lengths.tolist())
        clear_stale_states(runner, self.step)
        self.expect_domains()
        self.rows.arm(self.step, runner.input_ids.gpu if runner.use_async_scheduling else None)
        for statistic in self.statistics.values():
            statistic.begin_step(self.step)
        self.expect_rows(self.step.rows)
        self.listeners.begin_step(self.step, runner.input_ids.gpu)

    def expect_domains(self) -> None:
        if (domains := len(self.requests.domains)) > self.expected_domains:
            self.expected_domains = domains
            for statistic in self.statistics.values():
                statistic.expect_domains(domains)

    def expect_rows(self, own: int = 0) -> None:
        """Prepare for the rows of the next forward pass.

        Call it before a dummy run too: an idle engine's experts serve the other engines' tokens.
        """
        rows = own if self.taps.exchange is None else self.taps.exchange.run()
        if self.covariance is not None and rows:
            self.covariance.make_room(rows)

    def end_step(self, hidden_states: Tensor) -> None:
        output, rows = self.taps.output, self.step.rows

        def count_and_clear() -> None:
            if output is not None:
                output.add(hidden_states)
            self.rows.count(self.tokens)
            self.rows.clear()

        key: object = rows
        if output is not None:
            output.show_to_readers(hidden_states)
            key = rows, hidden_states.data_ptr(), hidden_states.shape
        for statistic in self.statistics.values():
            statistic.end_step(self.step)
        self.listeners.end_step()
        self.ending.run(count_and_clear, key if rows == len(self.step.lengths) else None)
        self.open_steps -= 1
        self.leave_step()

    def leave_step(self) -> None:
        """End a step. Call it after a failed one too, whose statistics then fail their audit."""
        if self.is_in_step:
            self.is_in_step = False
            self.between_steps.release()
            exits.end_step()

    def between(self, work: Callable[["Session"], R]) -> R:
        with self.between_steps, torch.inference_mode():
            return work(self)

    def take_memory(self, spare: int | None) -> int:
        """Allocate the covariance, and return its bytes.

        They come out of those that would go to the KV cache, if its size is not fixed.
        """
        if self.covariance is None:
            return 0
        with passed_on(), torch.inference_mode():
            spare = self.stages.plan.spare if self.stages else spare
            budget = covariance_budget(self.config, self.settings.options, spare)
            limit = growth_limit(self.config, budget, spare)
            return self.covariance.allocate(budget, limit, process.is_driven(self.config))

    def release(self) -> None:
        """Give the statistics' memory back. The layers that are left behind still refer to it."""
        for collector in self.statistics.values():
            collector.release()

    def close(self) -> None:
        if self.on_close is not None:
            with self.between_steps, torch.inference_mode():
                self.on_close()

    def clear(self) -> None:
        for statistic in self.statistics.values():
            statistic.settle()
            statistic.clear()
        self.tokens.zero_()

    def start_over(self, requests: int, domains: list[str]) -> None:
        self.clear()
        self.open_steps, self.requests = 0, Requests()
        self.requests.count = requests
        self.requests.domains = {name: index for index, name in enumerate(domains)}

    def own_tokens(self) -> list[int]:
        return (self.tokens * self.ranks.counts_tokens).tolist()
