"""Put together all that `plan` says, as the plain data that --json prints."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_calib.checkpoint import abilities
from vllm_calib.checkpoint.files import Download, pending_download, read_config
from vllm_calib.checkpoint.runner_choice import choose_runner
from vllm_calib.config.options import Options, require_at_least
from vllm_calib.config.recipe import Recipe
from vllm_calib.config.runner import RUN_WITH, TRANSFORMERS, VLLM
from vllm_calib.config.settings import Selection, Settings
from vllm_calib.config.spelling import check_spelling
from vllm_calib.config.streaming import StreamLayers
from vllm_calib.errors import CalibError
from vllm_calib.models.config import overridden
from vllm_calib.models.shape import Shape
from vllm_calib.planning import verdict as verdicts
from vllm_calib.planning.disk import disk_of
from vllm_calib.planning.fit import fit
from vllm_calib.planning.runs import plan_run, run_settings
from vllm_calib.planning.serving import USUAL_CONTEXT, sizes_to_serve
from vllm_calib.planning.setup import Device, Setup, workers_of
from vllm_calib.planning.stages import Streamed
from vllm_calib.planning.verdict import Verdict

if TYPE_CHECKING:
    from vllm_calib.pruning.choosing import Pruning

PlanAnswer = tuple[dict[str, Any], Streamed | None, Verdict]
ONLY_A_CONFIG = (
    "with no weights to look at, it takes the sizes from config.json, without any towers"
)


@dataclass(frozen=True)
class Question:
    model: str
    selection: Selection
    options: Options
    stream_layers: StreamLayers
    tokens: int
    generates: bool
    memory: int | None
    """The bytes of each GPU. None is this machine."""
    out: Path | None
    recipe: Recipe | None = None
    pruning: "Pruning | None" = None
    """With this or a recipe, the plan is for `compress`."""
    engine_args: dict[str, Any] = field(default_factory=dict)


def answer(asked: Question) -> PlanAnswer:
    require_at_least(1, asked.tokens, "--tokens")
    setup, download = _setup(asked), pending_download(asked.model, asked.engine_args)
    plan = _of_compress if asked.recipe or asked.pruning else _of_run
    figures, streamed, each = plan(asked, setup, download)
    each += [verdicts.of_download(download)] if asked.out else []
    each += [] if asked.memory else [verdicts.of_gpus(setup)]
    worst = min(each, key=lambda verdict: ("no", "maybe", "yes").index(verdict.fits))
    common: dict[str, Any] = {
        "model": asked.model,
        "tokens": asked.tokens,
        "download_bytes": download.size,
    }
    if (
        asked.memory
        and not asked.recipe
        and not abilities.refusal("compress", setup.shape.config, True)
    ):
        positions = setup.shape.positions or USUAL_CONTEXT
        context = min(asked.engine_args.get("max_model_len") or USUAL_CONTEXT, positions)
        sizes = sizes_to_serve(setup.shape.config, setup.device, context)
        common["to_serve"] = {"max_model_len": context, "sizes": sizes}
    return common | figures | worst._asdict(), streamed, worst


def _setup(asked: Question) -> Setup:
    check_spelling()
    given = dict(asked.engine_args)
    if not asked.generates and "compilation_config" not in given:
        given.setdefault("enforce_eager", True)  # as `run` does for all but the longest data
    config = read_config(asked.model, given.get("revision"), given.get("hf_token"))
    config = overridden(config, given.get("hf_overrides") or {})
    if asked.generates and given.setdefault(RUN_WITH, VLLM) == TRANSFORMERS:
        raise CalibError("generating needs vLLM: leave out --run-with")
    shape = Shape(config)
    if choose_runner(config, given).name == VLLM:
        abilities.require_runnable(config)
    if memory := asked.memory:
        return Setup(shape, Settings(()), given, Device("GPU", memory, memory))
    return Setup(shape, Settings(()), given, Device.of_this_machine(workers_of(given)))


def _of_run(
    asked: Question, setup: Setup, download: Download
) -> tuple[dict[str, Any], Streamed | None, list[Verdict]]:
    may_stream = asked.stream_layers != "off" and not asked.generates
    wanted = asked.selection, asked.options
    settings, left_out = run_settings(setup.shape, *wanted, setup.given, may_stream)
    setup = replace(setup, settings=settings)
    streamed, memory = plan_run(setup, asked.stream_layers, asked.generates, asked.tokens)
    setup, hidden = (streamed.setup, streamed.disk_bytes) if streamed else (setup, 0)
    disk = [verdicts.of_disk(setup, asked.out, download, 0, hidden)] if asked.out else []
    return _figures(setup, streamed) | {"left_out": left_out}, streamed, [memory, *disk]


def _of_compress(
    asked: Question, setup: Setup, download: Download
) -> tuple[dict[str, Any], Streamed | None, list[Verdict]]:
    # These import torch, which takes longer than the whole plan of a run.
    from vllm_calib.planning.compression import plan_job, plan_results, refuse_engine_args
    from vllm_calib.pruning.choosing import check_tokens, expert_count

    recipe, pruning, config = asked.recipe, asked.pruning, setup.shape.config
    refuse_engine_args(setup.given)
    planned = plan_results(asked.model, config, setup.given, recipe, pruning)
    if pruning:
        check_tokens(config, asked.tokens)
    job = plan_job(setup, planned, pruning, asked.stream_layers, asked.tokens)
    gpus, results = recipe.serve_gpus if recipe else 1, []
    for result in planned.results:
        serving = result.serving(planned.config, setup.device, gpus)
        results.append(result.layout | {"serving": serving._asdict()})

    figures = _figures(job.setup, job.streamed)
    figures |= {
        "scheme": recipe and ",".join(recipe.schemes),
        "experts_kept": expert_count(planned.config) if pruning else None,
        "may_keep_fewer": bool(pruning and pruning.is_auto),
        "result_bytes": planned.file_bytes,
        "results": results,
        "passes": job.passes,
        "disk": planned.file_bytes,
        "peak_disk": job.peak_disk,
        "statistics": {},
        "outputs": {},
        "left_out": None,
        "doubt": figures["doubt"] or (ONLY_A_CONFIG if planned.is_estimate else None),
    }
    disk = [verdicts.of_draft(job.peak_disk, asked.out, download)] if asked.out else []
    return figures, job.streamed, [*job.memory_verdicts, *disk]


def _figures(setup: Setup, streamed: Streamed | None) -> dict[str, Any]:
    memory, disk, device = streamed.memory if streamed else fit(setup), disk_of(setup), setup.device
    statistics = {
        name: {
            "memory": memory.statistics.get(name, 0),
            "record": disk.record[name],
            "exports": disk.exports[name],
        }
        for name in setup.settings.capture
    }
    return {
        "architecture": setup.shape.architecture,
        "runner": setup.runner._asdict(),
        "device": {"name": device.name, "total": device.total, "free": device.free},
        "workers": workers_of(setup.given),
        "max_model_len": setup.context,
        "budget": memory.budget,
        "weights": memory.weights,
        "working": memory.working,
        "statistics": statistics,
        "kv_cache": memory.cache,
        "kv_cache_tokens": memory.cache_tokens,
        "passes": memory.passes,
        "disk": disk.finished,
        "peak_disk": disk.peak + (streamed.disk_bytes if streamed else 0),
        "streaming": streamed
        and {
            "bounds": streamed.bounds,
            "hidden_states": streamed.hidden_bytes,
            "kept": streamed.hidden_place.value,
            "expanded": bool(streamed.quantization),
        },
        "outputs": abilities.outputs(
            setup.shape.config, setup.shape.has_experts, setup.settings.capture
        ),
        "doubt": setup.doubt,
    }
