"""vLLM's real workers, with a record of their steps. The CPU ones also pad as a GPU does."""

from contextlib import nullcontext
from unittest.mock import Mock

import torch
from vllm.forward_context import get_forward_context
from vllm.v1.worker.gpu_worker import Worker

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

        runner.model.model.embed_tokens.register_forward_hook(poison)


class AsyncCpuWorker(CpuWorker):
    """Async scheduling needs CUDA's streams and events only to wait, which a CPU need not."""

    def init_device(self):
        torch.Event = torch.cuda.Stream = torch.cuda.current_stream = lambda *_, **__: Mock()
        torch.cuda.stream = lambda _: nullcontext()
        super().init_device()
        self.model_runner.async_output_copy_stream = Mock()


class GpuWorker(Recording, Worker):
    pass


class TwinGpuWorker(GpuWorker):
    """Runs each kernel's PyTorch twin beside it, in the same graphs and on the same tensors."""

    def load_model(self, **keywords):
        from vllm_calib.kernels import square_sum
        from vllm_calib.kernels.expert_square_sum import expert_square_sum_torch
        from vllm_calib.statistics import imatrix

        schema = "(Tensor x, Tensor row_mask, Tensor(a!) sums, Tensor(b!) counts) -> ()"
        twin = torch.library.custom_op(
            "probe::twin",
            square_sum.square_sum_torch,
            mutates_args=["sums", "counts"],
            schema=schema,
        )

        class Both(imatrix.SquareSums):
            def __init__(self, *arguments):
                super().__init__(*arguments)
                self.twin_sums, self.twin_counts = self.sums.clone(), self.counts.clone()

            def add_dense(self, x):
                square_sum.square_sum(x, self.row_mask, self.sums, self.counts)
                torch.ops.probe.twin(x, self.row_mask, self.twin_sums, self.twin_counts)

            def add_routed(self, x, routing):
                super().add_routed(x, routing)
                expert_square_sum_torch(x, routing, self.row_mask, self.twin_sums, self.twin_counts)

        self.twin_op, imatrix.SquareSums = twin, Both
        super().load_model(**keywords)

    def twin_differences(self):
        """By site: whether the counts are equal, and the largest relative error of any sum."""
        return {
            name: (
                bool((site.counts == site.twin_counts).all()),
                float(((site.sums - site.twin_sums).abs() / site.twin_sums.clamp(1e-30)).max()),
            )
            for name, site in self.model_runner.calib.statistics["imatrix"].sites.items()
        }
