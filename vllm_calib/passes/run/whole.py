"""A whole run. Whatever can be checked is checked before the weights load."""

import shutil
import sys
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

from vllm_calib.capture.calls import Drive
from vllm_calib.config.defaults import UNFILTERED_KEY
from vllm_calib.config.options import require_at_least
from vllm_calib.config.registry import COVARIANCE
from vllm_calib.config.settings import Settings
from vllm_calib.config.spelling import check_spelling
from vllm_calib.config.streaming import StreamLayers
from vllm_calib.data.files import Data
from vllm_calib.data.spool import Spool
from vllm_calib.engine import compiling
from vllm_calib.engine.feed import EngineFeed, Feed
from vllm_calib.engine.flags import parse_engine_flags
from vllm_calib.engine.launch import (
    Launch,
    marked,
    prepare_launch,
    reasoning_config,
    require_platform,
    sized_arguments,
)
from vllm_calib.engine.stages import setup_of, streamed_launch
from vllm_calib.engine.start import driven
from vllm_calib.errors import CalibError
from vllm_calib.export.outputs import exports
from vllm_calib.models.files import require_model
from vllm_calib.passes.prompts import Tokenized
from vllm_calib.passes.run import identity
from vllm_calib.passes.run.checkpoints import Cadence, Checkpoints
from vllm_calib.passes.run.interrupts import deferred_interrupts
from vllm_calib.passes.run.job import Job
from vllm_calib.passes.run.loop import Loop
from vllm_calib.passes.run.reading import read_data, read_prompts
from vllm_calib.passes.run.replays import require_disk, run_passes
from vllm_calib.passes.run.streamed import run_stages
from vllm_calib.passes.run.trace_rows import think_tags
from vllm_calib.passes.run.traces import Traces
from vllm_calib.plan.stages import Streamed, choose
from vllm_calib.plan.verdict import require_fit
from vllm_calib.store import stages, unfinished
from vllm_calib.store.manifest import Identity
from vllm_calib.store.progress import Progress
from vllm_calib.store.run import Run, open_run
from vllm_calib.system.atomic import refuse_existing


@dataclass(frozen=True)
class Prepared:
    launch: Launch
    config: Any
    prompts: Tokenized
    identity: Identity

    @property
    def spool(self) -> Spool:
        return self.prompts.spool

    @property
    def depth(self) -> int:
        """The layers that run."""
        layers = self.config.get_total_num_hidden_layers()
        last = self.launch.settings.last_layer(layers)
        return layers if last is None else last + 1


def run_job(job: Job) -> Run:
    layout = job.layout
    check_spelling()
    _refuse_finished(job, None)
    job.require_ray()
    data = read_data(job)
    require_model(job.model, job.engine_args)
    with layout.locked(), ThreadPoolExecutor(2, "calib-ending") as background:
        prepared = _prepare(job, data)
        unfinished.remove_scratch(layout)
        if layout.stats.exists():
            identity.require_same(prepared.identity, open_run(layout.stats))
        else:
            _work(job, prepared, background)
            unfinished.make_final(layout)
        shutil.rmtree(layout.stages, ignore_errors=True)
        run = open_run(layout.stats)
        writers = exports(run, layout)
        others = [background.submit(export) for export in writers[1:]]
        for finish in writers[:1] + [other.result for other in others]:
            finish()
        return run


def _refuse_finished(job: Job, settings: Settings | None) -> None:
    layout = job.layout
    if job.resume and layout.stats.exists():
        return
    # Even on a resume: an export of a checkpoint would pass for final.
    layout.refuse_existing(settings)
    if job.resume and layout.checkpoint.exists():
        return
    if job.generation.max_new_tokens:
        refuse_existing(layout.traces)
    if job.generation.logits_top_k and not layout.traces_draft.exists():
        refuse_existing(layout.logits)


def _prepare(job: Job, data: Data) -> Prepared:
    engine_args = job.engine_args | parse_engine_flags(job.engine_flags)
    launch, config = prepare_launch(job.model, engine_args, job.selection, job.options)
    if job.longest_context and "max_model_len" not in engine_args:
        config.max_model_len = min(config.max_model_len, job.longest_context)
    settings, generation = launch.settings, job.generation
    _refuse_finished(job, settings)
    _check(job, settings, config)

    prompts = read_prompts(job, data, config)
    found = identity.identify(job, launch, config, prompts.spool)
    if generation.logits_top_k:
        engine_args.setdefault("max_logprobs", generation.logits_top_k)
    if generation.reasoning_budget is not None and (tags := think_tags(prompts.tokenizer)):
        engine_args["reasoning_config"] = reasoning_config(*tags)
    elif generation.reasoning_budget is not None and job.progress:
        print("The model has no think tags, so --reasoning-budget does nothing.", file=sys.stderr)
    return Prepared(launch, config, prompts, found)


def _check(job: Job, settings: Settings, config: Any) -> None:
    require_at_least(3, config.max_model_len, "--max-model-len")  # BOS, a token, and an answer
    last = settings.last_layer(config.get_total_num_hidden_layers())
    if last is not None and job.generation.max_new_tokens:
        raise CalibError(
            f"a model cut after layer {last} cannot generate text: "
            "leave out --max-new-tokens, or --max-layer"
        )


def _work(job: Job, prepared: Prepared, background: Executor) -> None:
    """From the last checkpoint, if any, up to the last commit."""
    layout = job.layout
    if job.resume and layout.checkpoint.exists():
        earlier, progress = unfinished.last_good_checkpoint(layout)
        identity.require_same(prepared.identity, earlier)
        if progress is None:
            return
        _say(
            job,
            f"Resuming after {progress.ended:,} of {prepared.spool.count:,} prompts, "
            f"in pass {progress.pass_number}",
        )
        _whole(job, prepared, _planned(job, prepared, "off")[0], earlier, progress, background)
        return

    if not job.resume or not layout.stages.exists():
        unfinished.set_aside(layout)
    finished = stages.finished_stages(layout)
    first = stages.reached(finished).stop
    if finished:
        identity.require_same(prepared.identity, finished[-1])
        if job.stream_layers == "off":
            raise CalibError(f"cannot resume {layout.stages} with --stream-layers off")
        _say(job, f"Resuming after layer {first - 1}")
    if first < prepared.depth:
        launch, streamed = _planned(job, prepared, job.stream_layers, first)
        if streamed is None:
            _whole(job, prepared, launch, None, Progress(), background)
            return
        _in_stages(job, prepared, launch, streamed, finished, background)
    stages.join(layout, stages.finished_stages(layout))


def _in_stages(
    job: Job,
    prepared: Prepared,
    launch: Launch,
    streamed: Streamed,
    finished: list[Run],
    background: Executor,
) -> None:
    _say(job, str(streamed))
    stages.remove_unfinished(job.layout, finished)
    launch, plan = streamed_launch(launch, streamed, job.layout.stages, job.replicas is not None)
    with _started(job, prepared, launch, next(reversed(finished), None), background) as feed:
        if streamed.quantization:
            feed.facts.settings.quantization = prepared.config.quantization
            feed.facts.settings.hf_overrides = prepared.launch.arguments.get("hf_overrides") or {}
        checksum, capture = stages.reached(finished).checksum, launch.settings.capture
        run_stages(job, feed, plan, prepared.spool, capture, checksum)


def _whole(
    job: Job,
    prepared: Prepared,
    launch: Launch,
    earlier: Run | None,
    progress: Progress,
    background: Executor,
) -> None:
    settings, spool, generation = launch.settings, prepared.spool, job.generation
    with _started(job, prepared, launch, earlier, background) as feed, ExitStack() as stack:
        facts, domains = feed.facts, spool.pooled_domains
        if earlier:
            domains = [domain.name for domain in earlier.facts.domains] + domains

        size, traces, has_covariance = 0, None, COVARIANCE in settings.capture
        feed.tell(Drive(str(job.layout.folder.absolute()), list(dict.fromkeys(domains))))
        if settings.capture:
            size = feed.workers.describe().stored_bytes // max(feed.replicas, 1)
            if not earlier:
                require_disk(job.layout, size)
        if generation.max_new_tokens:
            kinds = generation.logits_top_k, has_covariance
            traces = Traces(job.layout, progress, prepared.prompts.tokenizer, *kinds)
            stack.enter_context(closing(traces))
        cadence = Cadence(job.chunks_between_checkpoints(settings.capture), size)
        checkpoints = Checkpoints(
            job.layout, feed, bool(settings.capture), facts, progress, traces, cadence
        )
        stop = stack.enter_context(deferred_interrupts(feed))
        loop = Loop(feed, checkpoints, spool, job.chunk_size, stop)
        run_passes(loop, earlier, has_covariance, job.progress)


def _planned(
    job: Job, prepared: Prepared, asked: StreamLayers, first: int = 0
) -> tuple[Launch, Streamed | None]:
    """With engine arguments that suit the data. A run that cannot fit ends here."""
    config, spool, new_tokens = prepared.config, prepared.spool, job.generation.max_new_tokens
    arguments = sized_arguments(config, spool.longest, prepared.launch.arguments)
    on_gpu = None if job.ray_address else not require_platform().is_cpu()
    if on_gpu is not False:  # the CPU engine compiles only when asked
        arguments = compiling.unless_it_pays(arguments, spool.count, spool.tokens, new_tokens)
    streamed = None
    if setup := setup_of(config, prepared.launch.settings, arguments, asked):
        is_here = setup.device.is_gpu == on_gpu
        if is_here or first or asked != "auto":
            streamed = choose(setup, asked, new_tokens > 0, spool.tokens, first)
        require_fit(setup, streamed, job.layout.folder, new_tokens > 0, is_here)
    if job.generation.top_p == 1:
        arguments = marked(arguments, UNFILTERED_KEY)
    return replace(prepared.launch, arguments=arguments), streamed


@contextmanager
def _started(
    job: Job, prepared: Prepared, launch: Launch, earlier: Run | None, background: Executor
) -> Iterator[Feed]:
    """Its facts are those of this run."""
    _say(job, f"Loading {job.model} for {prepared.spool.count:,} prompts")
    # The engine adds the stop tokens of the model's generation_config.json by itself.
    eos = getattr(prepared.prompts.tokenizer, "eos_token_id", None)
    sampling = job.generation, [] if eos is None else [eos]
    with ExitStack() as stack:
        feed: Feed
        if job.replicas is None:
            feed = EngineFeed(stack.enter_context(driven(launch, background)), *sampling)
        else:
            from vllm_calib.engine.cluster import started_replicas

            replicas = started_replicas(job.replicas, job.ray_address, launch, *sampling)
            feed = stack.enter_context(replicas)
        facts = feed.facts
        facts.model.name, facts.data = job.model, prepared.prompts.facts
        facts.settings.assign(asdict(job.generation) | {"text_window": job.text_window})
        facts.identity = identity.completed(prepared.identity, facts)
        if earlier:
            identity.require_same(facts.identity, earlier)
        yield feed


def _say(job: Job, text: str) -> None:
    if job.progress:
        print(text, file=sys.stderr)
