"""One pass of the prompts through the engine, with an audit after each chunk."""

from collections.abc import Iterable, Iterator
from itertools import islice
from threading import Event
from typing import Any

import numpy as np
from tqdm import tqdm

from vllm_calib.data.prompts import Prompt
from vllm_calib.data.spool import Spool
from vllm_calib.driver.checkpoints import Checkpoints
from vllm_calib.driver.feed import Feed
from vllm_calib.errors import CalibError
from vllm_calib.store.progress import Open


class Loop:
    """A chunk is over when so many more prompts have ended, whichever they are.

    Answers differ in length, so new prompts take the place of old ones at once. The audit and the
    checkpoint then include the requests that are halfway.
    """

    def __init__(
        self, feed: Feed, checkpoints: Checkpoints, spool: Spool, chunk_size: int, stop: Event
    ) -> None:
        self.feed, self.checkpoints, self.spool = feed, checkpoints, spool
        self.chunk_size, self.stop = chunk_size, stop
        self.progress = checkpoints.progress
        self.running: dict[str, tuple[int, Prompt]] = {}

    def run(self, prompts: Iterable[Prompt], bar: tqdm) -> None:
        """Leaves the engine paused and audited, for the commit that ends the pass."""
        from vllm.v1.engine.exceptions import EngineDeadError

        progress, self.bar = self.progress, bar
        self.generating = self.checkpoints.traces is not None and progress.pass_number == 1
        left = ((i, p) for i, p in enumerate(prompts) if i >= progress.sent or i in progress.open)
        chunk = progress.ended // self.chunk_size + 1
        try:
            self.feed.go_on()
            while progress.ended < self.spool.count:
                self._send(left)
                self._take(self.feed.next_outputs())
                if progress.ended == self.spool.count:
                    break
                if progress.ended >= chunk * self.chunk_size or self.stop.is_set():
                    self._end_chunk(chunk)
                    chunk = progress.ended // self.chunk_size + 1
            self._audit(min(chunk, -(-self.spool.count // self.chunk_size)))
        except EngineDeadError as error:
            raise CalibError(f"chunk {chunk}: the engine died; see its log above") from error

    def _send(self, left: Iterator[tuple[int, Prompt]]) -> None:
        if self.generating:  # twice a batch, so that the queue outlasts a checkpoint's sync
            room = 2 * self.feed.batch_size - len(self.running)
        else:  # a chunk of prefill has no tail to speak of
            room = 0 if self.running else self.chunk_size - self.progress.ended % self.chunk_size
        for index, prompt in islice(left, room):
            begun = self.progress.open.setdefault(index, Open())
            self.progress.sent = max(self.progress.sent, index + 1)
            name = f"{index}-{self.progress.pass_number}"
            self.running[name] = index, prompt
            self.feed.send(name, index, prompt, self.spool.pooled(prompt.domain), begun)

    def _take(self, outputs: Iterable[Any]) -> None:
        """Tokens are counted from the outputs, so that the audit has a second opinion."""
        progress, read = self.progress, 0
        for output in outputs:
            index, prompt = self.running[output.request_id]
            request, ending = progress.open[index], output.finished and str(output.finish_reason)
            if ending not in (False, "stop", "length"):
                raise CalibError(f"prompt {index + 1} ended with {ending!r}")
            request.answer += output.new_token_ids
            if (found := output.new_logprobs) is not None:  # column 0 is the token's own
                top = np.s_[:, 1 : 1 + self.feed.top_k]
                request.top_ids += found.logprob_token_ids[top].astype(np.int32).tobytes()
                request.top_logprobs += found.logprobs[top].astype(np.float16).tobytes()
            # The model has read all but the last token.
            before, request.captured = request.captured, len(prompt.ids) + len(request.answer) - 1
            read += request.captured - before
            if ending:
                del self.running[output.request_id], progress.open[index]
                progress.ended_tokens += request.captured
                self.bar.total -= prompt.most_tokens - request.captured
                if self.generating and self.checkpoints.traces:
                    self.checkpoints.traces.add(index, prompt, request, ending == "stop")
        self.bar.update(read)

    def _end_chunk(self, chunk: int) -> None:
        self._audit(chunk)
        stopping = self.stop.is_set()
        if (stopping or self.checkpoints.cadence.is_due()) and self.progress.tokens:
            self.checkpoints.commit((lambda: None) if stopping else self.feed.go_on)
        if stopping:
            raise KeyboardInterrupt
        self.feed.go_on()

    def _audit(self, chunk: int) -> None:
        self._take(self.feed.pause())
        if (workers := self.checkpoints.workers) is None:
            return
        # A prompt that is read in several steps gives no output until its end.
        for index, captured in workers.call("captured"):
            if (request := self.progress.open.get(index)) and not request.answer:
                self.bar.update(captured - request.captured)
                request.captured = captured
        workers.audit(self.progress.tokens, f"chunk {chunk}")
