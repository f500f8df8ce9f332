"""Run a model that is loaded a few layers at a time. Each stage is a pass with its own record."""

from concurrent.futures import Executor
from contextlib import suppress
from threading import Event

from vllm_calib.checkpoint.digests import WeightDigests
from vllm_calib.checkpoint.tensor_reader import reading_ahead
from vllm_calib.config.registry import COVARIANCE
from vllm_calib.engine.launch import Launch
from vllm_calib.engine.stages import streamed_launch
from vllm_calib.errors import ReplicaLostError
from vllm_calib.passes.run.checkpoints import Cadence, Checkpoints
from vllm_calib.passes.run.job import Job
from vllm_calib.passes.run.loop import Loop
from vllm_calib.passes.run.preparing import Prepared, say, started
from vllm_calib.passes.run.replays import run_passes
from vllm_calib.passes.stages import LoadedStage, each_stage
from vllm_calib.planning.stages import Streamed
from vllm_calib.store import unfinished
from vllm_calib.store.manifest import Stage
from vllm_calib.store.progress import Progress
from vllm_calib.store.run import Run
from vllm_calib.store.stages import reached, remove_unfinished
from vllm_calib.worker.calls import Drive


class StageCheckpoints(Checkpoints):
    """Commits a stage once, when all prompts have passed."""

    def __init__(self, job: Job, stage: LoadedStage, digests: WeightDigests) -> None:
        self.stage, self.digests = stage, digests
        layout = job.layout.of_stage(stage.layers.start)
        facts = stage.feed.facts.model_copy(deep=True)
        super().__init__(layout, stage.feed, True, facts, Progress(), None, Cadence(0, 0))

    def commit(self, go_on: bool, is_last: bool = False) -> None:
        if self.run is None:
            layers, checksum = self.stage.layers, self.stage.output_checksum
            self.facts.stage = Stage(start=layers.start, stop=layers.stop, checksum=checksum)
            self.facts.model.weights_digests = self.digests.of(layers)
        super().commit(go_on, is_last)


def run_in_stages(
    job: Job,
    prepared: Prepared,
    launch: Launch,
    streamed: Streamed,
    finished: list[Run],
    background: Executor,
) -> None:
    say(job, str(streamed))
    remove_unfinished(job.layout, finished)
    launch, plan = streamed_launch(
        launch, streamed, job.layout.stages, has_replicas=job.replicas is not None
    )
    with (
        reading_ahead(prepared.weight_files() if job.replicas is None else (), plan.layers(0)),
        started(job, prepared, launch, finished, background) as feed,
        prepared.digests() as digests,
    ):
        if streamed.quantization:
            feed.facts.settings.quantization = prepared.config.quantization
            feed.facts.settings.hf_overrides = prepared.launch.arguments.get("hf_overrides") or {}
        spool, has_covariance = prepared.spool, COVARIANCE in launch.settings.capture
        for stage in each_stage(feed, plan, spool, job.progress, reached(finished).checksum):
            digests.begin(stage.layers)
            feed.tell(Drive(plan.folder, spool.pooled_domains))
            checkpoints = StageCheckpoints(job, stage, digests)
            loop = Loop(feed, checkpoints, spool, job.chunk_size, Event())
            while True:
                with suppress(ReplicaLostError):  # before the stage's first prompt
                    feed.go_on()
                    run_passes(loop, None, has_covariance, job.progress, stage.bar)
                    break
            unfinished.make_final(checkpoints.layout)
