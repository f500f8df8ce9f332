"""Send requests into the engine, and take tokens out of it.

This talks to vLLM's engine core. The layer above it would make an object of each log-probability.
"""

import json
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from vllm_calib.config.defaults import DOMAIN_ARGUMENT, PLACE_ARGUMENT, SCORED_ARGUMENT
from vllm_calib.config.generation import Generation
from vllm_calib.data.prompts import Prompt
from vllm_calib.engine.facts import describe
from vllm_calib.engine.start import Engine
from vllm_calib.engine.workers import Workers
from vllm_calib.errors import CalibError
from vllm_calib.store.manifest import Facts
from vllm_calib.store.predictions import Head
from vllm_calib.store.progress import Open
from vllm_calib.worker.calls import Call


class Scoring(NamedTuple):
    """Asks for a prompt's predictions. The prompt at row 0 also stores the model's head."""

    folder: str
    first_row: int


class Request(NamedTuple):
    name: str
    number: int
    prompt: Prompt
    domain: str
    state: Open
    scoring: Scoring | None = None


@dataclass
class Output:
    """Holds what one request has made since its last output."""

    name: str
    tokens: list[int]
    top_ids: bytes
    top_logprobs: bytes
    ending: str | None
    logprobs: np.ndarray | None = None
    """For `scoring`, at least at row 0: the model's own log-probabilities of the first tokens."""


class Feed(Protocol):
    """Passes requests to one engine, or to several replicas."""

    workers: Workers
    replicas: int
    """0 for an engine that is no replica."""

    @property
    def facts(self) -> Facts:
        """Return what a manifest says of the model and the engine."""

    @property
    def batch_size(self) -> int: ...

    @property
    def is_behind(self) -> bool:
        """Tell whether tokens that were reported must still be captured again."""

    def send(self, request: Request) -> None: ...

    def next_outputs(self) -> list[Output]:
        """Wait until there are outputs, and return them."""

    def pause(self) -> Iterator[Output]:
        """Stop between two steps, keeping all requests. Yields the outputs that were under way."""

    def go_on(self) -> None: ...

    def tell(self, call: Call[None]) -> None:
        """Make a worker call that a lost replica may miss."""

    def committed(self) -> None:
        """Note that a record has taken all that the workers hold. It is called while paused."""


class EngineFeed:
    replicas = 0
    is_behind = False
    head: Head | None = None
    """That of the model which was scored, if it is in this process."""

    def __init__(
        self, engine: Engine, generation: Generation | None = None, stop_tokens: Sequence[int] = ()
    ) -> None:
        self.generation = generation = generation or Generation()
        self.stop_tokens = stop_tokens
        self.core, self.inputs, self.workers = engine.core, engine.inputs, engine.workers
        self.config = config = engine.config
        engines = config.parallel_config.data_parallel_size
        self.batch_size = config.scheduler_config.max_num_seqs * engines
        self.top_k = min(generation.logits_top_k, config.model_config.get_vocab_size())
        self.thinks = config.reasoning_config is not None
        self.running: set[str] = set()
        self.paused = False
        self.can_hold = engines == 1 and not hasattr(self.core, "engine_core")
        self.step_tokens, self.missing_tokens = config.scheduler_config.max_num_batched_tokens, 0

    @cached_property
    def facts(self) -> Facts:
        return describe(self.config)

    def read(
        self, prompts: Iterable[tuple[Prompt, str, Scoring | None]], first: int = 0
    ) -> Iterator[tuple[int, Output]]:
        """Pass prompts through, each with its domain.

        Yield each one's number and output as it ends.

        The engine is left idle, also by an error or Ctrl-C.
        """
        from vllm.v1.engine.exceptions import EngineDeadError

        batch = uuid.uuid4().hex  # the engine may have other users' requests, before and after
        try:
            for number, (prompt, domain, scoring) in enumerate(prompts, first):
                self.send(Request(f"{number}-{batch}", number, prompt, domain, Open(), scoring))
            while self.running:
                for output in self.next_outputs():
                    yield int(output.name.partition("-")[0]), output
        except EngineDeadError as error:
            self.running.clear()
            raise CalibError("the engine died; see its log above") from error
        finally:
            if self.running:
                self.core.abort_requests(list(self.running))
                self.running.clear()
                self._release(self.missing_tokens)

    def send(self, request: Request) -> None:
        from vllm import SamplingParams
        from vllm.inputs import tokens_input

        generation, (name, number, prompt, domain, begun, scoring) = self.generation, request
        sampling = SamplingParams(
            temperature=generation.temperature,
            top_p=generation.top_p,
            seed=generation.seed % 2**63,
            max_tokens=max(prompt.new_tokens - len(begun.answer), 1),
            stop_token_ids=list(self.stop_tokens),
            logprobs=self.top_k if self.top_k and prompt.new_tokens else None,
            # On every request: vLLM mixes up the budgets in a batch where only some have one.
            thinking_token_budget=generation.reasoning_budget if self.thinks else None,
            prompt_logprobs=0 if scoring else None,
            detokenize=False,
            extra_args={
                DOMAIN_ARGUMENT: domain,
                PLACE_ARGUMENT: [number, begun.captured, len(prompt.ids)],
                SCORED_ARGUMENT: scoring and json.dumps(scoring).encode(),
            },
        )
        tokens = tokens_input(prompt.ids.tolist() + begun.answer)
        processed = self.inputs.process_inputs(name, tokens, sampling, ("generate",))
        # An idle engine would race us, and Triton would compile anew for its odd batches.
        if self.can_hold and not self.running and not self.paused:
            self.core.sleep(0, "keep")
            self.missing_tokens = 2 * self.step_tokens  # async scheduling plans two steps at once
        self.core.add_request(processed)
        self.running.add(name)
        self._release(len(prompt.ids))

    def next_outputs(self) -> list[Output]:
        """Return the outputs of one step."""
        self._release(self.missing_tokens)
        raw_outputs = self.core.get_output().outputs
        outputs = [
            self._plain(output) for output in raw_outputs if output.request_id in self.running
        ]
        self.running -= {output.name for output in outputs if output.ending}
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

    def tell(self, call: Call[None]) -> None:
        self.workers.call(call)

    def committed(self) -> None:
        """Do nothing: the workers keep their totals."""

    def _release(self, tokens: int) -> None:
        if self.missing_tokens:
            self.missing_tokens = max(self.missing_tokens - tokens, 0)
            if not self.missing_tokens:
                self.core.wake_up(["scheduling"])

    def _plain(self, output: Any) -> Output:
        ids = logprobs = b""
        if (new_logprobs := output.new_logprobs) is not None:  # column 0 is the token's own
            top = np.s_[:, 1 : 1 + self.top_k]
            ids = new_logprobs.logprob_token_ids[top].astype(np.int32).tobytes()
            logprobs = new_logprobs.logprobs[top].astype(np.float16).tobytes()
        ending = str(output.finish_reason) if output.finished else None
        given = output.new_prompt_logprobs_tensors
        own = None if given is None else given[1][:, 0].numpy()
        return Output(output.request_id, output.new_token_ids, ids, logprobs, ending, own)
