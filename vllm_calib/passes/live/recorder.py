"""Stands in for the driver when only VLLM_CALIB_OUTPUT_DIR is set. It lives in the engine."""

import threading
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from vllm.logger import init_logger

from vllm_calib.capture.calls import FlushRaw
from vllm_calib.config.defaults import WORK_FACTOR
from vllm_calib.config.settings import Settings
from vllm_calib.engine.facts import describe
from vllm_calib.engine.workers import Workers
from vllm_calib.errors import CalibError
from vllm_calib.exports.outputs import export_all
from vllm_calib.passes.commit import commit
from vllm_calib.store.layout import Layout
from vllm_calib.store.run import Run

logger = init_logger("vllm.calib")


class Recorder:
    """Call it between two steps."""

    def __init__(self, workers: Workers, config: Any, settings: Settings) -> None:
        self.workers, self.settings = workers, settings
        self.interval = settings.options.commit_seconds
        self.layout = Layout(Path(settings.options.output_dir).absolute())
        self.facts = describe(config)
        self.run: Run | None = None
        self.claim = ExitStack()
        self.claim.enter_context(self.layout.claimed(settings))
        self.closed = threading.Event()

    def close(self) -> None:
        """Commit, and write the outside formats."""
        self.closed.set()
        with self.claim:
            self.commit()
            if self.run is None:
                return
            try:
                export_all(self.run, self.layout)
            except CalibError as error:
                logger.error("%s", error)
            logger.warning(
                "Statistics of %d tokens are in %s.", self.run.tokens, self.layout.folder
            )

    def commit(self) -> float:
        """Returns the seconds to work before the next.

        A fault is logged, and the last commit stays: it must not take a server down.
        """
        started, committed = time.monotonic(), self.run.tokens if self.run else 0
        try:
            self.workers.call(FlushRaw())
            if self.settings.capture and sum(self.workers.describe().domains.values()) > committed:
                self.workers.audit(None, "the statistics failed their audit")
                last = self.closed.is_set()
                self.run = commit(self.workers, self.layout.stats, self.facts, self.run, last)
        except (CalibError, RuntimeError) as error:
            kept = f"the last commit, of {self.run.tokens} tokens" if self.run else "no statistics"
            logger.error("Cannot commit: %s. %s holds %s.", error, self.layout.folder, kept)
        return WORK_FACTOR * (time.monotonic() - started)
