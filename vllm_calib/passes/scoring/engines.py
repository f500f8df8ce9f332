"""An engine for each model of a comparison: whole if it fits, and otherwise streamed."""

import math
import shutil
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from vllm_calib.config.settings import Settings
from vllm_calib.config.streaming import StreamLayers
from vllm_calib.data.spool import Spool
from vllm_calib.engine.feed import EngineFeed
from vllm_calib.engine.launch import Launch
from vllm_calib.engine.runners import started_feed
from vllm_calib.engine.stages import setup_of, streamed_launch
from vllm_calib.engine.start import Engine
from vllm_calib.errors import CalibError
from vllm_calib.passes.calibrator import Calibrator
from vllm_calib.passes.stages import each_stage
from vllm_calib.planning.scoring import smaller_share, stages_for_scoring
from vllm_calib.planning.setup import Device, workers_of
from vllm_calib.planning.stages import Streamed
from vllm_calib.system.sizes import size_text


class Engines:
    def __init__(self, spool: Spool, asked: StreamLayers, scratch: Path, progress: bool) -> None:
        self.progress = progress
        self.spool, self.asked, self.scratch = spool, asked, scratch
        self.live: Calibrator | None = None
        self.device: Device | None = None
        """As it was before any of these engines took its memory."""

    @contextmanager
    def ready(self, label: str, launch: Launch, config: Any) -> Iterator[EngineFeed]:
        """Give an engine that takes prompts up to the model's head. `label` is for messages."""
        model, arguments = launch.model, launch.arguments
        self.device = self.device or Device.of_this_machine(workers_of(arguments))
        streamed = None
        if setup := setup_of(config, Settings(()), arguments, self.asked):
            share = smaller_share(setup := replace(setup, device=self.device))
            setup, arguments = replace(setup, given=setup.given | share), arguments | share
            launch = replace(launch, arguments=arguments)
            streamed = stages_for_scoring(setup, self.asked, self.spool.tokens)
        if setup and self.progress:
            print(f"{label}: {streamed or setup.runner}", file=sys.stderr)
        if streamed is not None:
            if streamed.memory.fault and streamed.setup.on_transformers and self.device.is_gpu:
                raise CalibError(f"Transformers cannot hold {label}: {streamed.memory.fault}")
            self.close()
            with self._at_the_last_stage(launch, streamed) as feed:
                yield feed
            return
        if self.live is None:
            self.live = Calibrator(model, capture=(), max_layer=-1, **arguments)
        else:
            self.live.swap(model)
        yield EngineFeed(Engine.of(self.live.llm))

    def close(self) -> None:
        if self.live is not None:
            self.live.close()
            self.live = None

    @contextmanager
    def _at_the_last_stage(self, launch: Launch, streamed: Streamed) -> Iterator[EngineFeed]:
        if streamed.disk_bytes > (free := shutil.disk_usage(self.scratch).free):
            raise CalibError(
                f"the hidden states take {size_text(streamed.disk_bytes)}, "
                f"and {self.scratch.parent} "
                f"has {size_text(free)} free: set TMPDIR to a larger disk"
            )
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder, ThreadPoolExecutor(1) as end:
            launch, stages = streamed_launch(launch, streamed, Path(folder), is_resumable=False)
            with started_feed(launch, end) as feed:
                progress = self.progress and stages.count > 1
                for stage in each_stage(feed, stages, self.spool, progress, save_seconds=math.inf):
                    if stage.is_last:
                        stage.bar.close()  # the scoring has a bar of its own
                        yield feed
                    else:
                        stage.pass_prompts()
