"""Pass the data through each stage, and have the worker quantize and write its layers."""

import hashlib
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from vllm_calib.checkpoint import files
from vllm_calib.checkpoint.digests import WeightDigests
from vllm_calib.checkpoint.plain_weights import PlainWeights, fetched
from vllm_calib.checkpoint.tensor_reader import reading_ahead
from vllm_calib.config.streaming import Stages, hidden_name
from vllm_calib.engine.feed import EngineFeed
from vllm_calib.engine.launch import Launch, read_model_config, sized_arguments, told_as, unfiltered
from vllm_calib.engine.runners import started_feed
from vllm_calib.engine.stages import setup_of, streamed_launch
from vllm_calib.errors import CalibError, ResumeError
from vllm_calib.models.config import stored_dtype
from vllm_calib.passes.compress.gguf_files import GgufFiles
from vllm_calib.passes.compress.preparing import Compression
from vllm_calib.passes.resuming import require_same_settings, require_same_weights
from vllm_calib.passes.run.preparing import say
from vllm_calib.passes.stages import each_stage
from vllm_calib.planning import verdict
from vllm_calib.planning.compression import INPUT_RANGES
from vllm_calib.planning.stages import Streamed, for_solving
from vllm_calib.pruning.choosing import Pruned
from vllm_calib.quantization.allocation import Allocation
from vllm_calib.quantization.matrices import Matrices
from vllm_calib.quantization.memory import STAGE_LAYERS
from vllm_calib.store.draft import DraftState, ResultState
from vllm_calib.store.manifest import Facts
from vllm_calib.system.atomic import make_folders, writing
from vllm_calib.worker import calls
from vllm_calib.writers.compressed_tensors import group_sizes_in
from vllm_calib.writers.mixed import allocate_for_vllm

SAVE_SECONDS, SAVE_SECONDS_A_GB = 60, 10
"""Between two saves of hidden states that the device keeps: at least both. A disk takes about half
a second for a GB, so the saves cost a twentieth of the time at most."""


class Quantizing:
    def __init__(
        self, work: Compression, at_end: ExitStack, while_solving: Callable[[], object]
    ) -> None:
        """Fetch the weights.

        If the job is resumed, prove that they and its settings are the same. `while_solving` is
        called whenever this process is about to have nothing to do.
        """
        self.at_end, self.while_solving = at_end, while_solving
        assert work.recipe is not None
        self.work, self.recipe, job = work, work.recipe, work.job
        self.first_layer = work.state.finished_layers if work.state else 0
        running_dtype = str(work.model_config.dtype).removeprefix("torch.")
        dtype = stored_dtype(work.planned.config) or running_dtype
        self.origin = fetched(job.model, job.engine_args, getattr(torch, dtype))
        self.checkpoint = PlainWeights(self.origin, torch.device("cpu")).checkpoint
        self.settings: dict[str, Any] = {
            "config_sha256": files.config_hash(Path(self.origin.small_files)),
            "weights_sample_sha256": files.weights_hash(self.checkpoint.shards),
            "--scheme": ",".join(self.recipe.schemes),
            "--method": self.recipe.method,
            "--group-size": self.recipe.group_size,
            "--only": self.recipe.only,
            "--ignore": list(self.recipe.ignore),
            "--serve-gpus": self.recipe.serve_gpus,
            "--tensor-type": [list(pair) for pair in self.recipe.tensor_types] or None,
            "--dtype": running_dtype,
            "prompts_sha256": work.prompts.spool.sha256,
        }
        self._require_same_settings()
        # Only now, or the samples of the weights would wait behind it.
        first_layers = range(self.first_layer, self.first_layer + STAGE_LAYERS)
        at_end.enter_context(reading_ahead(self.checkpoint.shards, first_layers))
        self.digests = at_end.enter_context(WeightDigests(self.checkpoint.shards))
        if work.state:
            require_same_weights(self.digests, Facts(**work.state.facts), work.draft.folder)

    def quantize(self, pruned: Pruned | None) -> DraftState:
        """Write the layers that are not finished, and give the state after the last."""
        work, job = self.work, self.work.job
        kept = {str(layer): experts for layer, experts in pruned.kept.items()} if pruned else {}
        self.settings["kept_experts_sha256"] = hashlib.sha256(json.dumps(kept).encode()).hexdigest()
        self._require_same_settings()
        self.origin = replace(self.origin, kept=kept)
        work.draft.keep_only(work.state, hidden_name(self.first_layer))
        weights = PlainWeights(self.origin, torch.device("cpu"))
        matrices = Matrices(weights.checkpoint, weights.headers)
        self.allocations, self.gguf = self._allocate(matrices, weights.dtype), None
        if self.recipe.gguf_schemes:
            self.gguf = GgufFiles(work, self.origin, weights, matrices)
            self._require_same_layout(self.gguf.digest())
            self.gguf.begin()
        if work.state:
            say(job, f"Resuming after layer {self.first_layer - 1}")
            if self.first_layer == self.checkpoint.layers:
                return work.state

        launch, streamed = self._plan_stages(pruned)
        say(job, f"{streamed}\nLoading {job.model} for {work.prompts.spool.count:,} prompts")
        launch, stages = streamed_launch(
            launch,
            streamed,
            work.draft.folder,
            origin=asdict(self.origin),
            writes_towers=not job.engine_args.get("language_model_only"),
        )
        ending = self.at_end.enter_context(ThreadPoolExecutor(1, "calib-ending"))
        with started_feed(launch, ending) as feed:
            state = work.state or self._first_state(feed.facts)
            self._each_stage(feed, stages, streamed, state)
        return state

    def _each_stage(
        self, feed: EngineFeed, stages: Stages, streamed: Streamed, state: DraftState
    ) -> None:
        """For each stage, gather its matrices' inputs. Then quantize each layer for each result."""
        spool, job = self.work.prompts.spool, self.work.job
        gguf_order, on_device = (
            self.gguf.order() if self.gguf else b"",
            streamed.keeps_inputs_on_device,
        )
        gather = calls.Gather(self._orders(), self.recipe.method, on_device, gguf_order)
        schemes = [*self.recipe.vllm_schemes, *self.recipe.gguf_schemes]
        unsaved: list[int] = []
        seconds = max(SAVE_SECONDS, SAVE_SECONDS_A_GB * streamed.hidden_bytes / 1e9)
        for stage in each_stage(feed, stages, spool, job.progress, state.checksum, seconds):
            unsaved += stage.layers
            # The last stage also copies the draft layers.
            layers_read = list(self.digests.ranges) if stage.is_last else unsaved
            self.digests.begin(layers_read)
            with told_as(f"cannot compress {stage.label.lower()}"):
                if bad_weight := feed.workers.call(calls.FirstBadWeight())[0]:
                    raise CalibError(f"{bad_weight} holds NaN or infinity")
                feed.tell(calls.Drive(stages.folder, [""]))
                feed.tell(gather)
                stage.pass_prompts()
                feed.workers.audit(spool.tokens, stage.label.lower())
                self.while_solving()
                if stage.is_last:
                    feed.tell(calls.CopyTheRest(streamed.solver_room))
                for layer in stage.layers:
                    stage.bar.set_postfix_str(f"quantizing layer {layer}")
                    (results,) = feed.workers.call(calls.QuantizeLayer(layer, streamed.solver_room))
                    for scheme, result in zip(schemes, results, strict=True):
                        state.results[scheme].layers[layer] = result
                stage.bar.set_postfix_str("")
                state.checksum = stage.output_checksum
                if not stage.is_saved:
                    continue
                feed.tell(calls.WaitForFiles())
            digests = state.facts["model"].setdefault("weights_digests", {})
            digests |= self.digests.of(layers_read)
            written, unsaved = [*unsaved, *[self.checkpoint.layers] * stage.is_last], []
            self.work.draft.commit(state, self.gguf.ranges_of(written) if self.gguf else ())

    def _allocate(self, matrices: Matrices, dtype: torch.dtype) -> list[Allocation]:
        """Choose the formats for vLLM. A job that is resumed keeps those that it began with."""
        allocations = []
        for scheme in self.recipe.vllm_schemes:
            allocation, _ = allocate_for_vllm(matrices, self.recipe, scheme, dtype)
            if self.work.state:
                stored = self.work.state.results[scheme]
                if stored.group_sizes is None:  # version 1, whose finished files tell theirs
                    in_files = group_sizes_in(self.work.draft.model, matrices, stored.layers)
                    stored.group_sizes = allocation.group_sizes | in_files
                allocation = replace(
                    allocation, group_sizes=stored.group_sizes, other_bits=stored.other_bits
                )
            allocations.append(allocation)
        return allocations

    def _orders(self) -> list[calls.ResultOrder]:
        orders = []
        for allocation in self.allocations:
            folder = self.work.folder_of(allocation.scheme, self.work.draft.model)
            with writing(folder):
                make_folders(folder)
            sizes, bits = list(allocation.group_sizes.items()), list(allocation.other_bits.items())
            orders.append(calls.ResultOrder(allocation.scheme, str(folder), sizes, bits))
        return orders

    def _first_state(self, facts: Facts) -> DraftState:
        prompts = self.work.prompts
        facts.model.name = self.work.job.model
        facts.data, facts.tokens = prompts.facts, prompts.spool.tokens
        results = {
            each.scheme: ResultState(each.group_sizes, other_bits=each.other_bits)
            for each in self.allocations
        }
        for scheme, layout in self.gguf.layouts.items() if self.gguf else ():
            results[scheme] = ResultState(None, tensor_types=dict(layout.types))
        name = self.gguf.plan.name if self.gguf else None
        return DraftState(
            self.settings,
            facts.stored(),
            results,
            gguf_name=name,
            chosen_keep=self.work.chosen_keep,
        )

    def _plan_stages(self, pruned: Pruned | None) -> tuple[Launch, Streamed]:
        """Plan again, since the device's free memory may have changed since the job began."""
        job, spool, config = self.work.job, self.work.prompts.spool, self.work.model_config
        arguments = dict(job.engine_args)
        if pruned:
            arguments["hf_overrides"] = pruned.overrides
            config = read_model_config(job.model, arguments)
        arguments = unfiltered(sized_arguments(config, spool.longest, arguments))
        setup = setup_of(config, INPUT_RANGES, arguments, 1)
        assert setup is not None
        streamed = for_solving(setup, job.stream_layers, spool.tokens, self.first_layer)
        verdict.act_on([verdict.of_stages(streamed)], bool(setup.doubt))
        return Launch(job.model, arguments, INPUT_RANGES), streamed

    def _require_same_layout(self, digest: str) -> None:
        self.settings["gguf_layout_sha256"] = digest
        if (state := self.work.state) and state.settings.get("gguf_layout_sha256") != digest:
            raise ResumeError(
                f"cannot resume {self.work.draft.folder}: the GGUF files would be laid out "
                "differently now. llama.cpp's converter, the tokenizer or the model's card changed"
            )

    def _require_same_settings(self) -> None:
        if state := self.work.state:
            begun = Facts(**state.facts)
            require_same_settings(state.settings, self.settings, begun, self.work.draft.folder)
