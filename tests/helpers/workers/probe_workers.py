"""vLLM's real workers, with a record of their steps. The CPU ones also pad as a GPU does."""

import json
import os
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.v1.worker.gpu_worker import Worker

from helpers.checks.plan_checks import held_by
from vllm_calib.cpu.worker import TorchCpuWorker


class Recording:
    def load_model(self, **keywords):
        super().load_model(**keywords)
        self.steps = []
        runner = self.model_runner
        forward = runner._model_forward

        def recorded(**inputs):
            batch = runner.input_batch
            lengths = runner.query_start_loc.np[1:] - runner.query_start_loc.np[:-1]
            starts = batch.num_computed_tokens_cpu
            spans = [
                (name, int(starts[i]), int(starts[i] + lengths[i]))
                for i, name in enumerate(batch.req_ids)
            ]
            graph = get_forward_context().cudagraph_runtime_mode.name != "NONE"
            self.steps.append({"rows": len(inputs["positions"]), "spans": spans, "graph": graph})
            return forward(**inputs)

        runner._model_forward = recorded

    def recorded_steps(self):
        return self.steps

    def loaded(self):
        """Bytes of the decoder layers' weights, and the layers that have a KV cache."""
        layers = self.model_runner.get_model().model.layers
        return sum(weight.nbytes for weight in layers.parameters()), len(
            self.model_runner.kv_caches
        )

    def held(self):
        return held_by(self)

    def remove_tap(self, name):
        self.model_runner.get_model().get_submodule(name).calib_tap = None


class CpuWorker(Recording, TorchCpuWorker):
    def load_model(self, **keywords):
        super().load_model(**keywords)
        self.model_runner._pad_for_sequence_parallelism = lambda rows: -(-rows // 8) * 8


class NanPaddingCpuWorker(CpuWorker):
    def load_model(self, **keywords):
        super().load_model(**keywords)
        runner = self.model_runner

        def poison(module, inputs, embeddings):
            if get_forward_context().attn_metadata is not None:
                embeddings[runner.query_start_loc.np[runner.input_batch.num_reqs] :] = torch.nan

        for module in runner.model.modules():
            if type(module) is VocabParallelEmbedding:
                module.register_forward_hook(poison)


class OtherBackendWorker(TorchCpuWorker):
    """Its experts are not TritonExperts, as those of most quantized models are not."""

    def load_model(self, **keywords):
        from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as method

        backend, triton = method.select_unquantized_moe_backend(None)
        other = type("OtherExperts", (triton,), {})
        method.select_unquantized_moe_backend = lambda moe_config: (backend, other)
        super().load_model(**keywords)


class Idle:
    def __init__(self, *_, **__):
        pass

    record = synchronize = wait_stream = __init__


class AsyncCpuWorker(CpuWorker):
    """Async scheduling needs CUDA's streams and events only to wait, which a CPU need not."""

    def init_device(self):
        torch.Event = torch.cuda.Stream = torch.cuda.current_stream = Idle
        torch.cuda.stream = lambda _: nullcontext()
        super().init_device()
        self.model_runner.async_output_copy_stream = Idle()


class GpuWorker(Recording, Worker):
    """Does in tiny steps what only a long decode or a large step of FP8 would make it do."""

    def load_model(self, **keywords):
        from vllm_calib.kernels import expert_gemm
        from vllm_calib.worker.capture.taps import repeated

        repeated.SAME_STEPS, expert_gemm.LEAST_FP8_LOAD = 2, 4
        super().load_model(**keywords)


class ForkingGpuWorker(GpuWorker):
    """Uses the side stream as a long prefill does, in all steps but the shortest."""

    def load_model(self, **keywords):
        from vllm_calib.worker.capture.taps import side_stream

        side_stream.MANY_ROWS = 8
        super().load_model(**keywords)


class MeasuredGpuWorker(GpuWorker):
    """Writes what it holds to the file in MEASURED, once it is ready."""

    def compile_or_warm_up_model(self):
        times, runner = super().compile_or_warm_up_model(), self.model_runner
        tensors = runner.kv_cache_config.kv_cache_tensors
        parts = self.peak_activation_memory, self.non_torch_memory, self.cudagraph_memory_estimate
        found = {"budget": self.requested_memory, "kv_cache": sum(t.size for t in tensors)}
        Path(os.environ["MEASURED"]).write_text(json.dumps(self.held() | found | {"parts": parts}))
        return times


class UntunedGpuWorker(GpuWorker):
    """Triton would compile and time every setting of the linear-attention kernels, for minutes."""

    def init_device(self):
        from triton.runtime import Autotuner

        Autotuner.prune_configs = lambda tuner, _: tuner.configs[:1]
        super().init_device()


class SharedGpuWorker(GpuWorker):
    """All ranks use the first GPU. NCCL refuses that, so they talk through Gloo."""

    def init_device(self):
        from vllm.platforms import current_platform

        type(current_platform).dist_backend, self.local_rank = "gloo", 0
        with patch("torch.accelerator.device_count", lambda: self.parallel_config.world_size):
            super().init_device()


class TwinGpuWorker(GpuWorker):
    """Runs each tap's kernel and its twin, in the same graphs and on the same tensors."""

    def load_model(self, **keywords):
        from vllm_calib.kernels import expert_column_totals, output_totals, router_totals
        from vllm_calib.worker.capture.taps import moe as moe_taps
        from vllm_calib.worker.capture.taps import tap

        self.twins = {}

        def twins_of(kernel, totals):
            key = kernel.__name__, totals["counts"].data_ptr()
            if key not in self.twins:  # never while a graph is captured: a warm-up comes first
                self.twins[key] = totals, {name: t.clone() for name, t in totals.items()}
            return self.twins[key][1]

        def both(kernel, twin):
            def run(*arguments, **totals):
                fixed = {name: totals[name] for name in totals if name != "paired"}  # those move
                twin(*arguments, **twins_of(kernel, fixed))
                kernel(*arguments, **totals)

            return run

        def after_the_gemm(taps, x):
            if taps._pass.is_fused:
                twins = twins_of(intermediate, taps.down.totals)
                arguments = x, taps._pass.routing, taps.down.rows.mask
                expert_column_totals.expert_column_totals_torch(*arguments, **twins)
            return read_intermediate(taps, x)

        def beside_the_write(keys, values, mask, *totals):
            twins = (twins_of(tap.cache_write_triton, part) for part in totals)
            tap.cache_maxima_torch(keys, values, mask, *twins)

        intermediate = expert_column_totals.expert_column_totals_triton
        read_intermediate = moe_taps.MoeTaps.read_intermediate
        moe_taps.MoeTaps.read_intermediate = after_the_gemm
        tap.cache_maxima_triton = beside_the_write
        for module, name in [
            (tap, "column_totals"),
            (expert_column_totals, "expert_column_totals"),
            (output_totals, "output_totals"),
            (router_totals, "router_totals"),
        ]:
            kernels = (getattr(module, f"{name}_{kind}") for kind in ("triton", "torch"))
            setattr(module, f"{name}_triton", both(*kernels))
        super().load_model(**keywords)
        for dense in tap._dense_taps.values():
            dense.is_read_elsewhere = False

    def twin_differences(self):
        """By kernel and total, the largest relative error of any element."""
        worst = {}
        for (kernel, _), (totals, twins) in self.twins.items():
            for name, twin in twins.items():
                error = float(((totals[name] - twin).abs() / twin.double().clamp(1e-30)).max())
                key = f"{kernel}.{name}"
                worst[key] = float(np.maximum(error, worst.get(key, 0)))  # max() drops a NaN
        return worst
