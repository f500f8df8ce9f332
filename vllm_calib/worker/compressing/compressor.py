"""Gather each stage's inputs, quantize its layers, and hand them to the results' writers."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import torch

from vllm_calib.checkpoint.plain_weights import PlainWeights
from vllm_calib.quantization.allocation import Allocation
from vllm_calib.quantization.batches import batches_of
from vllm_calib.quantization.layer import Writer, quantize_layer
from vllm_calib.quantization.layer_weights import LayerWeights
from vllm_calib.quantization.matrices import GATE_UP, FusedMatrix, Matrices
from vllm_calib.store.draft import LayerResult
from vllm_calib.worker.calls import ResultOrder
from vllm_calib.worker.compressing.gathering import Gatherer
from vllm_calib.worker.compressing.gguf_results import GgufResults
from vllm_calib.writers.compressed_tensors import CompressedTensorsWriter
from vllm_calib.writers.gguf.order import GgufOrder


class Compressor:
    def __init__(
        self,
        weights: PlainWeights,
        unused: set[str],
        orders: Sequence[ResultOrder],
        gguf_order: bytes,
        method: str,
    ) -> None:
        """The tensors named in `unused` are not written."""
        self.weights, self.method, checkpoint = weights, method, weights.checkpoint
        self.matrices = Matrices(checkpoint, weights.headers)
        self.writers = [
            CompressedTensorsWriter(
                Allocation(
                    self.matrices,
                    order.scheme,
                    weights.dtype,
                    dict(order.group_sizes),
                    dict(order.other_bits),
                ),
                Path(order.folder),
            )
            for order in orders
        ]
        self.gguf: GgufResults | None = None
        if gguf_order:
            order = msgspec.msgpack.decode(gguf_order, type=GgufOrder)
            self.gguf = GgufResults(order, weights, self.matrices, method)
        self.wanted = defaultdict[int, dict[str, FusedMatrix]](dict)
        for matrix in self.matrices:
            is_quantized = any(writer.allocation.format_of(matrix) for writer in self.writers)
            if is_quantized or (self.gguf and self.gguf.wants(matrix)):
                self.wanted[matrix.layer][matrix.module] = matrix
        self.splits_experts = any(GATE_UP in layer for layer in self.wanted.values())
        """vLLM reads no stacked scales, and for Llama 4 no file that stacks only some layers."""
        self.names = defaultdict[int, list[str]](list)
        """The stored tensors by layer. Those outside the layers count as one past the last."""
        for name in (name for name in weights.stored.entries if name not in unused):
            parsed = checkpoint.parse(name)
            self.names[parsed.layer if parsed else checkpoint.layers].append(name)

    def gather(self, session: Any, on_device: bool) -> None:
        watched = self.gguf.watched() if self.gguf else None
        self.gatherer = Gatherer(session, self.matrices, self.wanted, on_device, watched)

    def quantize(self, layer: int, room: int) -> list[LayerResult]:
        """Quantize a layer for each result, GGUF last. The files may still be on their way."""
        self._free_the_stage()
        inputs, matrices = self.gatherer.take(layer), self.wanted[layer]
        weights = LayerWeights(self.weights, self.names[layer], matrices, self.splits_experts)
        for writer in self.writers:
            writer.begin_layer(inputs.largest)
        with _fast_products():
            batches = batches_of(matrices, weights, inputs, room)
            if self.gguf is None:
                results = quantize_layer(batches, self.writers, self.method)
            else:
                writers: list[Writer] = [*self.writers, *self.gguf.writers]
                results = quantize_layer(self.gguf.noting_inputs(batches), writers, self.method)
                own, squares = results[len(self.writers) :], self.gatherer.squares.pop(layer)
                self.gguf.end_layer(layer, own, matrices, squares, self._tokens, room)
        for writer in self.writers:
            writer.write_layer(layer, weights.rest())
        return results

    def copy_the_rest(self, room: int) -> None:
        """Write the tensors that are outside the layers, such as the embedding."""
        self._free_the_stage()
        if self.gguf:
            head, self.gatherer.head = self.gatherer.head, None
            with _fast_products():
                self.gguf.write_the_rest(head, self._tokens, room)
        index = self.weights.checkpoint.layers
        names = self.names[index] if self.writers else []
        tensors = {name: tensor.cpu() for name, tensor in self.weights.read(names)}
        for writer in self.writers:
            writer.write_layer(index, tensors)

    def wait_for_files(self) -> None:
        for writer in self.writers:
            writer.wait()
        for gguf_writer in self.gguf.writers if self.gguf else ():
            gguf_writer.wait()

    @property
    def _tokens(self) -> int:
        return len(self.gatherer.in_first_half)

    def _free_the_stage(self) -> None:
        """The solver takes the memory of the engine's weights, and reads the checkpoint's own."""
        self.gatherer.stop()
        self.gatherer.pipeline.layers.unload()


@contextmanager
def _fast_products() -> Iterator[None]:
    """Let a GPU multiply in TF32, whose error is a hundredth of a 4-bit weight's."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if torch.cuda.is_available() else before)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
