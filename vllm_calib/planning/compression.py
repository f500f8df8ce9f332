"""Plan `compress` from the tensors' headers: its results, its memory and its disk.

`plan` prints this, and `compress` acts on it before it downloads or loads any weights.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from vllm_calib.checkpoint import abilities, files
from vllm_calib.checkpoint.cutting import Cutter
from vllm_calib.checkpoint.listing import list_tensors
from vllm_calib.checkpoint.plain_weights import Origin
from vllm_calib.checkpoint.quantized.expand import Expansion
from vllm_calib.config.options import Options
from vllm_calib.config.recipe import Recipe, is_gguf_scheme
from vllm_calib.config.settings import Settings
from vllm_calib.config.sizes import fitted_size
from vllm_calib.config.streaming import StreamLayers
from vllm_calib.errors import CalibError, TooSmallError
from vllm_calib.models.config import Quantization, stored_dtype
from vllm_calib.models.shape import Shape
from vllm_calib.planning import verdict
from vllm_calib.planning.disk import disk_of
from vllm_calib.planning.gguf_results import GgufPlan, estimate_result, model_name
from vllm_calib.planning.runs import plan_run, run_settings
from vllm_calib.planning.serving import Serving, plan_llama_cpp, plan_serving
from vllm_calib.planning.setup import Device, Setup
from vllm_calib.planning.stages import Streamed, for_solving
from vllm_calib.pruning.choosing import Pruning, plan_pruning, prunings_to_try, statistics_for
from vllm_calib.quantization.matrices import Matrices
from vllm_calib.writers.compressed_tensors import HEADER_BYTES, planned_sizes
from vllm_calib.writers.gguf.checkout import find_checkout
from vllm_calib.writers.gguf.converter import SourceModel, converting
from vllm_calib.writers.mixed import allocate_for_vllm
from vllm_calib.writers.record import layout_of
from vllm_calib.writers.shards import is_worth_joining

INPUT_RANGES = Settings(("absmax",))
"""What the engine captures while `compress` gathers. NVFP4 needs those ranges, and the statistic's
token counts prove that every matrix has read every token once."""
REFUSED = ("hf_overrides", "quantization", "load_format", "config_format", "kv_cache_dtype")
"""Engine arguments with which the model that runs would not be the one in the files."""


@dataclass(frozen=True)
class PlannedResult:
    layout: dict[str, Any]
    """What is known of it before the job. Its scheme is None if the model is only pruned."""
    served_bytes: int
    """Those of its bytes that a server loads: all but the draft layers."""
    predicted_kl: float | None = None
    """That of quantization/fitting.py, if the result is fitted to a size."""

    @property
    def file_bytes(self) -> int:
        return self.layout["file_bytes"]

    @property
    def is_gguf(self) -> bool:
        return is_gguf_scheme(self.layout["scheme"])

    def serving(self, config: dict[str, Any], device: Device, gpus: int) -> Serving:
        if self.is_gguf:
            return plan_llama_cpp(config, self.served_bytes, device)
        return plan_serving(config, self.served_bytes, device, gpus)


@dataclass(frozen=True)
class PlannedResults:
    config: dict[str, Any]
    """The model's config after any pruning."""
    results: list[PlannedResult]
    is_estimate: bool
    gguf: GgufPlan | None = None
    converter: tuple[Path, SourceModel] | None = None
    """The checkout that `gguf` came from, and what it was asked."""

    @property
    def file_bytes(self) -> int:
        return sum(result.file_bytes for result in self.results)

    @property
    def quantizes(self) -> bool:
        return self.results[0].layout["scheme"] is not None

    @property
    def joined_bytes(self) -> int:
        """Count the bytes of layers' files that are small enough to be copied into a few shards."""
        sizes = [each.file_bytes for each in self.results if self.quantizes and not each.is_gguf]
        is_small = sizes and is_worth_joining(max(sizes), len(Shape(self.config).layers))
        return sum(sizes) if is_small else 0


@dataclass(frozen=True)
class PlannedJob:
    setup: Setup
    streamed: Streamed | None
    """The stages of the last pass."""
    passes: int
    peak_disk: int
    memory_verdicts: list[verdict.Verdict]


def refuse_engine_args(given: dict[str, Any]) -> None:
    if refused := [name for name in REFUSED if given.get(name)]:
        raise CalibError(f"compress does not take --{refused[0].replace('_', '-')}")


def plan_results(
    model: str,
    config: dict[str, Any],
    engine_args: dict[str, Any],
    recipe: Recipe | None,
    pruning: Pruning | None,
    running_dtype: str = "bfloat16",
) -> PlannedResults:
    """Refuse whatever the model's shapes rule out, and work out each result's size."""
    with planning_results(model, config, engine_args, recipe, pruning) as finish:
        return finish(running_dtype)


def plans_that_fit(
    model: str,
    config: dict[str, Any],
    engine_args: dict[str, Any],
    recipe: Recipe | None,
    auto: Pruning,
    running_dtype: str,
) -> Iterator[tuple[Pruning | None, PlannedResults]]:
    """Plan each pruning among which `--prune auto` chooses, least first. At least one must fit."""
    if recipe is None or len(recipe.schemes) > 1 or fitted_size(recipe.schemes[0]) is None:
        raise CalibError("--prune auto needs one scheme and one --size, for which it chooses")
    every, has_fitted = [None, *prunings_to_try(config, auto)], False
    for pruning in every:
        try:
            yield pruning, plan_results(model, config, engine_args, recipe, pruning, running_dtype)
            has_fitted = True
        except TooSmallError as error:
            if pruning is every[-1] and not has_fitted:
                raise TooSmallError(f"{error}, with more than `auto` removes") from error


@contextmanager
def planning_results(
    model: str,
    config: dict[str, Any],
    engine_args: dict[str, Any],
    recipe: Recipe | None,
    pruning: Pruning | None,
    gguf_name: str | None = None,
    reads_weights: bool = False,
) -> Iterator[Callable[[str], PlannedResults]]:
    """Begin `plan_results`, and give a function that ends it. That takes the running dtype.

    llama.cpp's converter works meanwhile. With `reads_weights` it also makes the files' small
    tensors if it can, which spares the job a second run of it.
    """
    if pruning and pruning.is_auto:  # until its run has chosen, it is planned with the least
        given = model, config, engine_args, recipe, pruning
        yield lambda running_dtype: next(plans_that_fit(*given, running_dtype))[1]
        return
    if recipe and recipe.vllm_schemes:
        abilities.require("compress", config, has_experts=True)
    elif recipe:
        abilities.require_expandable(config)
    pruned_config, kept = plan_pruning(config, pruning) if pruning else (config, {})
    catalog, quantization, is_estimate = list_tensors(model, config, engine_args)
    headers = Cutter(catalog, kept).headers() if kept else catalog.headers
    if recipe is None:
        size = sum(header.size + len(name) + HEADER_BYTES for name, header in headers.items())
        if is_estimate:
            size = round(size * (Quantization.of(config, None).bits or 16) / 16)
        only = PlannedResult({"scheme": None, "file_bytes": size}, size)
        yield lambda _: PlannedResults(pruned_config, [only], is_estimate)
        return

    @cache
    def expand(dtype: str) -> tuple[Expansion, Matrices]:
        expansion = Expansion(headers, quantization, getattr(torch, dtype))
        return expansion, Matrices(catalog, expansion.headers)

    def finish(running_dtype: str) -> PlannedResults:
        expansion, matrices = expand(stored_dtype(config) or running_dtype)
        results = {s: _for_vllm(matrices, expansion, recipe, s) for s in recipe.vllm_schemes}
        gguf = GgufPlan.of(name, wait(), matrices, expansion) if wait else None
        for scheme in recipe.gguf_schemes:
            if gguf is None:
                layout, kl = (
                    estimate_result(name, matrices, expansion.headers, recipe, scheme),
                    None,
                )
            else:
                types, kl = gguf.allocate(recipe, scheme)
                layout = gguf.describe(recipe, gguf.lay_out(scheme, types))
            results[scheme] = PlannedResult(layout, layout["file_bytes"], kl)
        in_order = [results[scheme] for scheme in recipe.schemes]
        return PlannedResults(pruned_config, in_order, is_estimate, gguf, converter)

    name, converter = gguf_name or model_name(model, bool(pruning)), None
    if recipe.gguf_schemes and not is_estimate:
        checkout = find_checkout(recipe.llama_cpp)
        expansion, matrices = expand(stored_dtype(config) or "bfloat16")
        small, origin = _files_here(model, engine_args)
        origin = origin if reads_weights and not pruning else None
        trusts = bool(engine_args.get("trust_remote_code"))
        source = SourceModel(
            name, small, pruned_config, matrices, expansion.headers, origin, trusts
        )
        converter = checkout, source
    with converting(*converter) if converter else nullcontext() as wait:
        yield finish


def _for_vllm(
    matrices: Matrices, expansion: Expansion, recipe: Recipe, scheme: str
) -> PlannedResult:
    allocation, kl = allocate_for_vllm(matrices, recipe, scheme, expansion.dtype)
    sizes = planned_sizes(allocation)
    served = sum(size for name, size in sizes.items() if not matrices.catalog.is_for_drafts(name))
    return PlannedResult(layout_of(allocation, recipe, sum(sizes.values())), served, kl)


def _files_here(model: str, engine_args: dict[str, Any]) -> tuple[Path, Origin | None]:
    """Find or fetch a model's config and tokenizer, and find its weights if they are here."""
    revision, small = engine_args.get("revision"), Path(model)
    if not small.exists():
        small = files.hub_small_files(model, revision, engine_args.get("hf_token"))
    folders = files.complete_folders(model, revision, engine_args.get("download_dir"))
    return small, folders and Origin(str(folders[1].absolute()), str(small.absolute()), "float32")


def plan_job(
    setup: Setup,
    planned: PlannedResults,
    pruning: Pruning | None,
    asked: StreamLayers,
    tokens: int,
    first_layer: int = 0,
) -> PlannedJob:
    """Plan the memory and the disk of a `compress` job.

    `setup` has the original model. A job that is resumed goes on at `first_layer`.
    """
    quantizes = planned.quantizes
    verdicts, streamed, run_disk, passes = [], None, 0, 0
    if pruning and not first_layer:
        selection = statistics_for(pruning, quantizes)
        settings, _ = run_settings(setup.shape, selection, Options(), setup.given, asked != "off")
        setup = replace(setup, settings=settings)
        streamed, memory = plan_run(setup, asked, False, tokens)
        verdicts.append(memory)
        run_disk = disk_of(setup).peak + (streamed.disk_bytes if streamed else 0)
        passes += 1
    draft_disk = planned.file_bytes + planned.joined_bytes
    if quantizes and first_layer < len(setup.shape.layers):
        setup = replace(setup, shape=Shape(planned.config), settings=INPUT_RANGES)
        streamed = for_solving(setup, asked, tokens, first_layer)
        verdicts.append(verdict.of_stages(streamed))
        draft_disk += streamed.disk_bytes
        passes += 1
    setup = streamed.setup if streamed else setup
    return PlannedJob(setup, streamed, passes, max(run_disk, draft_disk), verdicts)
