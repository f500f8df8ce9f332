"""Which tokens of which requests are in one step."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from vllm_calib.defaults import (
    DOMAIN_ARGUMENT,
    MAX_DOMAINS,
    OTHER_DOMAINS,
    PLACE_ARGUMENT,
    UNKNOWN_DOMAIN,
)
from vllm_calib.errors import CalibError


@dataclass
class Note:
    """What capture keeps on a request, for as long as the runner keeps the request."""

    number: int
    """Requests are numbered from 0, in the order in which they first run."""
    domain: int
    captured: int = 0
    """How many of its tokens have been through the model."""
    prompt_length: int | None = None
    """A resumed request's prompt goes on with the answer so far. This is its own length."""
    salt: int | None = None
    """For the reservoir."""
    stop_tokens: tuple[int, ...] = ()
    stoppable_from: int = 0
    """With this many tokens or more, its last can have ended it."""


@dataclass(frozen=True)
class Step:
    """Arrays have an entry per request, in the batch's order."""

    requests: list[Any]
    starts: np.ndarray
    lengths: np.ndarray
    repeats: np.ndarray
    """A preempted request starts again at position 0: this many of its rows are repeats."""

    @cached_property
    def positions(self) -> np.ndarray:
        """One per row."""
        first_rows = self.lengths.cumsum() - self.lengths
        return np.arange(self.lengths.sum()) + self.by_row(self.starts - first_rows)

    @cached_property
    def numbers(self) -> np.ndarray:
        """For each row, its request's number."""
        return self.by_row([request.calib.number for request in self.requests])

    def by_row(self, by_request: Any) -> np.ndarray:
        return np.repeat(by_request, self.lengths)


class Requests:
    """Follows the runner's requests from step to step."""

    def __init__(self) -> None:
        self.count = 0
        self.driven = False
        """Whether they come from our driver, which numbers them and may resume them."""
        self.live: dict[str, Any] = {}
        self.domains: dict[str, int] = {}
        self.first_tokens: set[int | None] = set()

    def next_step(self, runner: Any, lengths: np.ndarray) -> Step:
        """Request i of the runner's batch is about to run lengths[i] tokens."""
        self.live = runner.requests
        for request in self.live.values():  # in order of arrival, which the batch is not
            if request.calib is None:
                request.calib = note = self._note(request)
                sampling = request.sampling_params
                stops = {sampling.eos_token_id, *(sampling.stop_token_ids or ())} - {None}
                note.stop_tokens = tuple(sorted(stops))
                note.stoppable_from = request.num_prompt_tokens + max(sampling.min_tokens, 1)
                self.count += 1
                self.first_tokens.add((request.prompt_token_ids or [None])[0])
        requests = [runner.requests[name] for name in runner.input_batch.req_ids]
        starts = runner.input_batch.num_computed_tokens_cpu[: len(requests)].copy()
        captured = np.array([request.calib.captured for request in requests])
        if (starts > captured).any():
            raise CalibError("a request's first tokens came from a cache, and cannot be captured")
        ends = np.maximum(captured, starts + lengths)
        for request, end in zip(requests, ends.tolist(), strict=True):
            request.calib.captured = end
        if self.driven:
            _reseed(requests, (starts + lengths).tolist())
        return Step(requests, starts, lengths, np.minimum(captured - starts, lengths))

    def _note(self, request: Any) -> Note:
        if not self.driven:
            return Note(self.count, self._domain(request))
        number, captured, prompt_length = request.sampling_params.extra_args[PLACE_ARGUMENT]
        return Note(number, self._domain(request), captured, prompt_length)

    def _domain(self, request: Any) -> int:
        given = (request.sampling_params.extra_args or {}).get(DOMAIN_ARGUMENT)
        name = UNKNOWN_DOMAIN if given in (None, "") else str(given)
        named = len(self.domains) - (OTHER_DOMAINS in self.domains)
        if name not in self.domains and named >= MAX_DOMAINS - 1:
            name = OTHER_DOMAINS
        return self.domains.setdefault(name, len(self.domains))


def _reseed(requests: list[Any], positions: list[int]) -> None:
    """Make each draw depend on the seed, the request and the position, and on nothing before it.

    So a checkpoint needs no generator's state, and preemption cannot shift a request's draws.
    """
    for request, position in zip(requests, positions, strict=True):
        if request.generator is not None:
            key = f"{request.sampling_params.seed}:{request.calib.number}:{position}".encode()
            digest = hashlib.blake2b(key, digest_size=7).digest()
            request.generator.manual_seed(int.from_bytes(digest, "little"))
