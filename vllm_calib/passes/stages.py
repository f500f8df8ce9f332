"""Loop over a streamed model's stages, for `run`, `compress` and `compare`.

It loads each stage, and checks that the stage reads the hidden states that the last one wrote.
The caller passes the prompts through, and stores what it needs before it asks for the next stage.
"""

import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path

from tqdm import tqdm

from vllm_calib.config.defaults import CHUNK_SIZE
from vllm_calib.config.streaming import Stages, hidden_name
from vllm_calib.data.spool import Spool
from vllm_calib.engine.feed import EngineFeed, Feed
from vllm_calib.engine.launch import told_as
from vllm_calib.errors import ReplicaLostError, ResumeError
from vllm_calib.worker import calls

CHUNK_TOKENS = 1 << 21
"""The device waits between two chunks of prompts, so a chunk is large."""


def each_stage(
    feed: Feed,
    stages: Stages,
    spool: Spool,
    shows_progress: bool,
    checksum: int = 0,
    save_seconds: float = 0,
) -> Iterator["LoadedStage"]:
    """Load each stage in turn, and yield it.

    `checksum` is that of the hidden states which a resumed job begins with. A device that keeps
    them saves them to the disk only about every `save_seconds`.
    """
    lengths, total = [len(prompt.ids) for prompt in spool], spool.tokens * stages.count
    saved_file, unsaved_seconds, last_seconds = None, 0.0, 0.0
    with tqdm(total=total, unit="tok", smoothing=0, disable=not shows_progress) as bar:
        for index in range(stages.count):
            began, stage = time.monotonic(), LoadedStage(feed, stages, index, spool, checksum, bar)
            stage.is_saved |= not stages.on_device or unsaved_seconds + last_seconds >= save_seconds
            bar.set_description(stage.label)
            # The other replicas go on without one that is lost.
            with told_as(f"cannot load {stage.label.lower()}"), suppress(ReplicaLostError):
                if not all(feed.workers.call(calls.OpenStage(index, lengths, stage.is_saved))):
                    raise ResumeError(f"{stage.input_file} is damaged: it is missing or cut short")
            yield stage
            checksum, saved_file = stage.output_checksum, saved_file or stage.input_file
            unsaved_seconds += (last_seconds := time.monotonic() - began)
            if stage.is_saved:
                saved_file.unlink(missing_ok=True)
                saved_file, unsaved_seconds = None, 0


class LoadedStage:
    def __init__(
        self, feed: Feed, stages: Stages, index: int, spool: Spool, input_checksum: int, bar: tqdm
    ) -> None:
        self.feed, self.spool, self.input_checksum, self.bar = feed, spool, input_checksum, bar
        self.layers, self.label = stages.layers(index), stages.label(index)
        self.is_last = index == stages.count - 1
        self.is_saved = self.is_last
        """Whether a job could resume after this stage."""
        self.input_file = Path(stages.folder, hidden_name(self.layers.start))

    def pass_prompts(self) -> None:
        """Send every prompt through the stage."""
        assert isinstance(self.feed, EngineFeed)
        prompts = iter(self.spool)
        count = max(CHUNK_SIZE, CHUNK_TOKENS // max(self.spool.longest, 2048))
        for first in range(0, self.spool.count, count):
            chunk = list(islice(prompts, count))
            for number, _ in self.feed.read(((prompt, "", None) for prompt in chunk), first):
                self.bar.update(len(chunk[number - first].ids))

    @cached_property
    def output_checksum(self) -> int:
        """End the stage, once all prompts have passed, and give the checksum of its output."""
        with told_as("cannot keep the hidden states"):
            answers = self.feed.workers.call(calls.EndStage())
        read, written = (sum(each) % 2**64 for each in zip(*answers, strict=True))
        if read != self.input_checksum:
            raise ResumeError(f"{self.input_file} is damaged")
        return written
