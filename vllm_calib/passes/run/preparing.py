"""Check and plan a run before the weights load, and start its engine."""

import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from vllm_calib.checkpoint.digests import WeightDigests, open_digests
from vllm_calib.checkpoint.files import (
    Download,
    complete_folders,
    pending_download,
    pinned,
    weight_files,
)
from vllm_calib.config.options import require_at_least
from vllm_calib.config.runner import RUN_WITH, VLLM
from vllm_calib.config.settings import Settings
from vllm_calib.config.streaming import StreamLayers
from vllm_calib.data.files import Data
from vllm_calib.data.spool import Spool
from vllm_calib.engine import compiling
from vllm_calib.engine.feed import Feed
from vllm_calib.engine.flags import parse_engine_flags
from vllm_calib.engine.launch import (
    Launch,
    prepare_launch,
    reasoning_config,
    require_platform,
    runner_of,
    sized_arguments,
    unfiltered,
)
from vllm_calib.engine.runners import started_feed
from vllm_calib.engine.stages import setup_of
from vllm_calib.errors import CalibError
from vllm_calib.passes.prompts import Tokenized
from vllm_calib.passes.resuming import require_same_weights
from vllm_calib.passes.run import identity
from vllm_calib.passes.run.job import Job
from vllm_calib.passes.run.reading import begun_commit, begun_run, read_prompts, selection_of
from vllm_calib.passes.run.trace_rows import think_tags
from vllm_calib.planning.stages import Streamed, choose
from vllm_calib.planning.verdict import require_fit
from vllm_calib.store.manifest import Identity
from vllm_calib.store.run import Run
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
        """Count the layers that run."""
        layers = self.config.get_total_num_hidden_layers()
        last = self.launch.settings.last_layer(layers)
        return layers if last is None else last + 1

    def digests(self) -> WeightDigests:
        """Open the weights that this machine has. A hub's come once the engine has started."""
        given = map(self.launch.arguments.get, ("revision", "download_dir", "load_format"))
        return open_digests(self.launch.model, *given)

    def weight_files(self) -> list[Path]:
        """List the files that an engine on this machine will read, if all are here already."""
        given = self.launch.arguments
        folders = complete_folders(self.launch.model, *map(given.get, ("revision", "download_dir")))
        return weight_files(folders[1]) if folders and given.get("load_format") != "dummy" else []

    def require_same(self, *earlier: Run) -> None:
        """Refuse to go on from these records, unless nothing that decides them has changed."""
        identity.require_same(self.identity, earlier[-1])
        with self.digests() as digests:
            for run in earlier:
                require_same_weights(digests, run.facts, run.path)


def refuse_finished(job: Job, settings: Settings | None) -> None:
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


def prepare(job: Job, data: Data | Tokenized) -> Prepared:
    engine_args = job.engine_args | parse_engine_flags(job.engine_flags)
    engine_args = pinned(job.model, engine_args, begun_commit(job, begun := begun_run(job)))
    if begun and begun.settings.runner:
        if engine_args.get(RUN_WITH) == VLLM:
            raise CalibError(
                "resuming a run that Transformers began needs it: leave out --run-with"
            )
        engine_args = engine_args | {RUN_WITH: begun.settings.runner}
    may_stream = job.stream_layers != "off" and not job.generation.max_new_tokens
    launch, config = prepare_launch(
        job.model, engine_args, selection_of(job), job.options, may_stream, _needs_vllm(job)
    )
    if job.longest_context and "max_model_len" not in engine_args:
        config.max_model_len = min(config.max_model_len, job.longest_context)
    settings, generation = launch.settings, job.generation
    refuse_finished(job, settings)
    _check(job, settings, config)

    engine_args = launch.arguments
    prompts = (
        data if isinstance(data, Tokenized) else read_prompts(job, data, config, job.layout.folder)
    )
    early_identity = identity.identify(job, launch, config, prompts.spool)
    if generation.logits_top_k:
        engine_args.setdefault("max_logprobs", generation.logits_top_k)
    if generation.reasoning_budget is not None and (tags := think_tags(prompts.tokenizer)):
        engine_args["reasoning_config"] = reasoning_config(*tags)
    elif generation.reasoning_budget is not None and job.progress:
        print("The model has no think tags, so --reasoning-budget does nothing.", file=sys.stderr)
    return Prepared(launch, config, prompts, early_identity)


def _needs_vllm(job: Job) -> str | None:
    """Name what only vLLM can do in this job, if anything."""
    begun = begun_run(job)
    if begun and begun.settings.runner is None:
        return "resuming a run that vLLM began"
    if job.generation.max_new_tokens:
        return "generating"
    return None if job.replicas is None else "--replicas"


def _check(job: Job, settings: Settings, config: Any) -> None:
    require_at_least(3, config.max_model_len, "--max-model-len")  # BOS, a token, and an answer
    last = settings.last_layer(config.get_total_num_hidden_layers())
    if last is not None and job.generation.max_new_tokens:
        raise CalibError(
            f"a model cut after layer {last} cannot generate text: "
            "leave out --max-new-tokens, or --max-layer"
        )


def planned(
    job: Job, prepared: Prepared, asked: StreamLayers, first: int = 0
) -> tuple[Launch, Streamed | None]:
    """Plan the run, with engine arguments that suit the data. A run that cannot fit ends here."""
    config, spool, new_tokens = prepared.config, prepared.spool, job.generation.max_new_tokens
    arguments = sized_arguments(config, spool.longest, prepared.launch.arguments)
    on_gpu = None if job.ray_address else not require_platform().is_cpu()
    if on_gpu is not False and runner_of(config) == VLLM:  # the CPU engine compiles only when asked
        arguments = compiling.unless_it_pays(arguments, spool.count, spool.tokens, new_tokens)
    streamed = None
    if setup := setup_of(config, prepared.launch.settings, arguments, asked):
        is_here = setup.device.is_gpu == on_gpu
        if is_here or first or asked != "auto":
            streamed = choose(setup, asked, new_tokens > 0, spool.tokens, first)
        download = pending_download(job.model, arguments) if is_here else Download()
        require_fit(setup, streamed, job.layout.folder, download, new_tokens > 0, is_here)
        if streamed is None:
            say(job, str(setup.runner))
    if job.generation.top_p == 1:
        arguments = unfiltered(arguments)
    return replace(prepared.launch, arguments=arguments), streamed


@contextmanager
def started(
    job: Job, prepared: Prepared, launch: Launch, earlier: Sequence[Run], background: Executor
) -> Iterator[Feed]:
    """Start the engine or the replicas, and yield a feed whose facts describe this run."""
    say(job, f"Loading {job.model} for {prepared.spool.count:,} prompts")
    # The engine adds the stop tokens of the model's generation_config.json by itself.
    eos = getattr(prepared.prompts.tokenizer, "eos_token_id", None)
    sampling = job.generation, [] if eos is None else [eos]
    with ExitStack() as stack:
        feed: Feed
        if job.replicas is None:
            feed = stack.enter_context(started_feed(launch, background, *sampling))
        else:
            from vllm_calib.engine.cluster import started_replicas

            replicas = started_replicas(job.replicas, job.ray_address, launch, *sampling)
            feed = stack.enter_context(replicas)
        facts = feed.facts
        facts.model.name, facts.data = job.model, prepared.prompts.facts
        facts.settings.assign(asdict(job.generation) | {"text_window": job.text_window})
        facts.identity = identity.completed(prepared.identity, facts)
        if earlier:
            replace(prepared, identity=facts.identity).require_same(*earlier)
        yield feed


def say(job: Job, text: str) -> None:
    if job.progress:
        print(text, file=sys.stderr)
