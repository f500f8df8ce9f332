"""Requests into the engine, and tokens out of it.

This talks to vLLM's engine core. The layer above it would make an object of each log-probability.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from vllm_calib.data.prompts import Prompt
from vllm_calib.defaults import DOMAIN_ARGUMENT, PLACE_ARGUMENT
from vllm_calib.driver.engine import Engine
from vllm_calib.driver.job import Generation
from vllm_calib.driver.worker_calls import Workers
from vllm_calib.store.progress import Open


class Request(NamedTuple):
    name: str
    number: int
    prompt: Prompt
    domain: str
    state: Open


@dataclass
class Output:
    """What one request has made since its last output."""

    name: str
    tokens: list[int]
    top_ids: bytes
    top_logprobs: bytes
    ending: str | None


class Feed(Protocol):
    """One engine, or several replicas."""

    workers: Workers
    facts: dict[str, Any]
    """What a manifest says of the model and the engine."""
    replicas: int
    """0 for an engine that is no replica."""

    @property
    def batch_size(self) -> int: ...

    @property
    def is_behind(self) -> bool:
        """Whether tokens that were reported must still be captured again."""

    def send(self, request: Request) -> None: ...

    def next_outputs(self) -> list[Output]:
        """It waits for some."""

    def pause(self) -> Iterator[Output]:
        """Stop between two steps, keeping all requests. Yields the outputs that were under way."""

    def go_on(self) -> None: ...

    def tell(self, method: str, *arguments: Any) -> None:
        """A worker call that a lost replica may miss."""

    def committed(self) -> None:
        """Called while paused, when a record has taken all that the workers hold."""


class EngineFeed:
    replicas = 0
    is_behind = False

    def __init__(self, engine: Engine, generation: Generation, stop_tokens: list[int]) -> None:
        self.generation, self.stop_tokens = generation, stop_tokens
        self.core, self.inputs, self.workers = engine.core, engine.inputs, engine.workers
        self.facts, config = engine.facts, engine.config
        engines = config.parallel_config.data_parallel_size
        self.batch_size = config.scheduler_config.max_num_seqs * engines
        self.top_k = min(generation.logits_top_k, config.model_config.get_vocab_size())
        self.thinks = config.reasoning_config is not None
        self.running, self.paused = 0, False
        self.can_hold = engines == 1 and not hasattr(self.core, "engine_core")
        self.step_tokens, self.missing_tokens = config.scheduler_config.max_num_batched_tokens, 0

    def send(self, request: Request) -> None:
        from vllm import SamplingParams
        from vllm.inputs import tokens_input

        generation, (name, number, prompt, domain, begun) = self.generation, request
        sampling = SamplingParams(
            temperature=generation.temperature,
            top_p=generation.top_p,
            seed=generation.seed % 2**63,
            max_tokens=max(prompt.new_tokens - len(begun.answer), 1),
            stop_token_ids=list(self.stop_tokens),
            logprobs=self.top_k if self.top_k and prompt.new_tokens else None,
            # On every request: vLLM mixes up the budgets in a batch where only some have one.
            thinking_token_budget=generation.reasoning_budget if self.thinks else None,
            detokenize=False,
            extra_args={
                DOMAIN_ARGUMENT: domain,
                PLACE_ARGUMENT: [number, begun.captured, len(prompt.ids)],
            },
        )
        tokens = tokens_input(prompt.ids.tolist() + begun.answer)
        processed = self.inputs.process_inputs(name, tokens, sampling, ("generate",))
        # An idle engine would race us, and Triton would compile anew for its odd batches.
        if self.can_hold and not self.running and not self.paused:
            self.core.sleep(0, "keep")
            self.missing_tokens = 2 * self.step_tokens  # async scheduling plans two steps at once
        self.core.add_request(processed)
        self.running += 1
        self._release(len(prompt.ids))

    def next_outputs(self) -> list[Output]:
        """Those of one step."""
        self._release(self.missing_tokens)
        outputs = [self._plain(output) for output in self.core.get_output().outputs]
        self.running -= sum(output.ending is not None for output in outputs)
        return outputs

    def pause(self) -> Iterator[Output]:
        if not self.running or self.paused:  # data-parallel engines take 32 steps to agree on it
            return
        self.core.sleep(0, "keep")
        self.paused, self.missing_tokens = True, 0
        in_this_process = getattr(self.core, "engine_core", None)
        while in_this_process.batch_queue if in_this_process else self.core.outputs_queue.qsize():
            yield from self.next_outputs()

    def go_on(self) -> None:
        if self.paused:
            self.core.wake_up(["scheduling"])
            self.paused = False

    def tell(self, method: str, *arguments: Any) -> None:
        self.workers.call(method, *arguments)

    def committed(self) -> None:
        """The workers keep their totals."""

    def _release(self, tokens: int) -> None:
        if self.missing_tokens:
            self.missing_tokens = max(self.missing_tokens - tokens, 0)
            if not self.missing_tokens:
                self.core.wake_up(["scheduling"])

    def _plain(self, output: Any) -> Output:
        ids = logprobs = b""
        if (found := output.new_logprobs) is not None:  # column 0 is the token's own
            top = np.s_[:, 1 : 1 + self.top_k]
            ids = found.logprob_token_ids[top].astype(np.int32).tobytes()
            logprobs = found.logprobs[top].astype(np.float16).tobytes()
        ending = str(output.finish_reason) if output.finished else None
        return Output(output.request_id, output.new_token_ids, ids, logprobs, ending)
