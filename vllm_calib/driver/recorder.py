"""Stands in for the driver when only VLLM_CALIB_OUTPUT_DIR is set. It lives in the worker."""

import atexit
import os
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from vllm.logger import init_logger

from vllm_calib.capture import exits
from vllm_calib.defaults import WORK_FACTOR
from vllm_calib.driver import record
from vllm_calib.driver.worker_calls import Workers
from vllm_calib.errors import CalibError
from vllm_calib.store.layout import Layout
from vllm_calib.store.run import Run
from vllm_calib.store.writer import write_record

logger = init_logger("vllm.calib")


class Recorder:
    def __init__(self, session: Any) -> None:
        self.session, self.workers = session, Workers(session.call)
        self.layout = Layout(Path(session.settings.options.output_dir).absolute())
        self.facts = record.describe(session.config)
        self.run: Run | None = None
        self.claim = ExitStack()
        self.claim.enter_context(self.layout.claimed(session.settings))
        self.closed, self.pid = threading.Event(), os.getpid()
        threading.Thread(target=self._commit_often, name="calib-commit", daemon=True).start()
        exits.unwind_on_signals()
        atexit.register(self.close)

    def close(self) -> None:
        """Commit, and write the outside formats."""
        if self.closed.is_set() or os.getpid() != self.pid:
            return
        self.closed.set()
        atexit.unregister(self.close)
        with self.claim:
            self._commit()
            if self.run is None:
                return
            try:
                record.export_all(self.run, self.layout)
            except CalibError as error:
                logger.error("%s", error)
            logger.warning(
                "Statistics of %d tokens are in %s.", self.run.tokens, self.layout.folder
            )

    def _commit_often(self) -> None:
        pause = interval = self.session.settings.options.commit_seconds
        while not self.closed.wait(pause):
            with self.session.between_steps:
                started = time.monotonic()
                # Until a request has run, vLLM may be capturing graphs, and must have the GPU.
                if self.session.requests.count and not self.closed.is_set():
                    self._commit()
                pause = max(interval, WORK_FACTOR * (time.monotonic() - started))

    def _commit(self) -> None:
        """A fault is logged, and the last commit stays: it must not take a server down."""
        device = self.session.tokens.device
        try:
            with self.session.between_steps, ExitStack() as stack:
                if device.type == "cuda":  # this thread has its own device and stream
                    stack.enter_context(torch.cuda.device(device))
                    torch.cuda.synchronize()
                    stack.callback(torch.cuda.synchronize)
                if shards := self.session.listeners.shards:
                    shards.flush()
                committed = self.run.tokens if self.run else 0
                if self.session.statistics and int(self.session.tokens.sum()) > committed:
                    self.workers.audit(None, "the statistics failed their audit")
                    with write_record(self.layout.stats, self.run, self.closed.is_set()) as draft:
                        record.add_all(self.workers, draft, self.facts)
                    self.run = draft.run
        except (CalibError, RuntimeError) as error:
            kept = f"the last commit, of {self.run.tokens} tokens" if self.run else "no statistics"
            logger.error("Cannot commit: %s. %s holds %s.", error, self.layout.folder, kept)
