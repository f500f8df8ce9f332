"""Write quantized layers in the format of compressed-tensors, and their config."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from torch import Tensor

from vllm_calib.checkpoint.catalog import Catalog
from vllm_calib.checkpoint.headers import stored_tensors
from vllm_calib.checkpoint.plain_weights import plain_config
from vllm_calib.checkpoint.roles import in_layers, within_layer
from vllm_calib.quantization.allocation import Allocation, GroupSizes
from vllm_calib.quantization.batches import Batch
from vllm_calib.quantization.formats.base import Format, Rounded
from vllm_calib.quantization.matrices import FusedMatrix, Matrices
from vllm_calib.system.atomic import sync_one, writing
from vllm_calib.writers.loaders import Loaders
from vllm_calib.writers.shards import save_shard, shard_name

ROUTED_EXPERTS = r"(.*\.)?experts(\..*)?"
TOWERS = r"re:.*(vision|visual|audio|mtp).*"
HEADER_BYTES = 72
"""About what a tensor takes in its file's header, beside its name."""


class CompressedTensorsWriter:
    """Writes a file for each layer. Threads copy and save while the device goes on."""

    def __init__(self, allocation: Allocation, folder: Path) -> None:
        self.allocation, self.folder = allocation, folder
        self.copier = ThreadPoolExecutor(1, "calib-parts")
        self.saver = ThreadPoolExecutor(1, "calib-shards")
        self.copies: list[Future[dict[str, Tensor]]] = []
        self.saving: Future[None] | None = None

    def begin_layer(self, largest_inputs: Mapping[str, float]) -> None:
        self.largest_inputs = largest_inputs

    def add_quantized(self, batch: Batch, format: Format, rounded: Rounded) -> None:
        packed = format.pack(rounded)
        pinned = {part: x.contiguous().to("cpu", non_blocking=True) for part, x in packed.items()}
        global_scales = rounded.global_scales.flatten(1).cpu()  # this waits for those copies too
        largest_input = self.largest_inputs[batch.matrix.module]
        given = batch.matrix, batch.experts, format, pinned, global_scales, largest_input
        self.copies.append(self.copier.submit(_name_tensors, *given))

    def add_spared(self, batch: Batch) -> None:
        parts = batch.matrix.parts[0]
        weights = batch.weights[0].cpu().split(list(parts.values()))
        self.copies.append(self.copier.submit(lambda: dict(zip(parts, weights, strict=True))))

    def write_layer(self, index: int, other_tensors: Mapping[str, Tensor]) -> None:
        """Start to save the matrices that were added, with the layer's other tensors."""
        tensors = {name: tensor.contiguous().cpu() for name, tensor in other_tensors.items()}
        while self.copies:
            tensors |= self.copies.pop().result()
        path = self.folder / shard_name(index, self.allocation.matrices.catalog.layers + 1)

        def save() -> None:
            with writing(path):
                save_shard(tensors, path)
                sync_one(path)

        self.wait()
        self.saving = self.saver.submit(save)

    def wait(self) -> None:
        """Wait until all files are on the disk."""
        if self.saving is not None:
            self.saving.result()


def _name_tensors(
    matrix: FusedMatrix,
    experts: list[int],
    format: Format,
    pinned: dict[str, Tensor],
    global_scales: Tensor,
    largest_input: float,
) -> dict[str, Tensor]:
    """Split a batch into the checkpoint's own matrices, and copy it out of pinned memory."""
    packed, tensors = {part: x.clone() for part, x in pinned.items()}, dict[str, Tensor]()
    for place, expert in enumerate(experts):
        start = 0
        for name, outputs in matrix.parts[expert].items():
            own = {part: x[place, start : start + outputs] for part, x in packed.items()}
            own |= format.matrix_tensors(
                outputs, matrix.inputs, global_scales[place], largest_input
            )
            for part, tensor in own.items():
                tensors[name.removesuffix("weight") + part] = scalar_if_fused(matrix, part, tensor)
            start += outputs
    return tensors


def scalar_if_fused(matrix: FusedMatrix, part: str, tensor: Tensor) -> Tensor:
    """Drop the axis of a global scale in DeepSeek's fused projection, as SGLang needs.

    Other matrices keep it, since Transformers needs it there. vLLM takes both.
    """
    is_fused = matrix.module.endswith("fused_qkv_a_proj") and len(matrix.names) > 1
    return tensor.reshape(()) if is_fused and part.endswith("global_scale") else tensor


def planned_sizes(allocation: Allocation) -> dict[str, int]:
    """Count the bytes that each tensor of a result will take in its file."""
    sizes = {name: header.size for name, header in allocation.matrices.headers.items()}
    for matrix, format in allocation.quantized():
        for name, outputs in (pair for parts in matrix.parts.values() for pair in parts.items()):
            del sizes[name]
            for part, size in format.tensor_sizes(outputs, matrix.inputs).items():
                sizes[name.removesuffix("weight") + part] = size
    return {name: size + len(name) + HEADER_BYTES for name, size in sizes.items()}


def group_sizes_in(folder: Path, matrices: Matrices, layers: Iterable[int]) -> GroupSizes:
    """Read the allocation of these layers from their files."""
    tensors = stored_tensors(folder.glob("*.safetensors"))
    shapes = {matrices.catalog.current_name(tensor.name): tensor.shape for tensor in tensors}
    sizes: GroupSizes = {layer: {} for layer in layers}
    for matrix in matrices:
        if scales := shapes.get(f"{matrix.names[0]}_scale"):
            is_grouped = f"{matrix.names[0]}_packed" in shapes
            sizes[matrix.layer][matrix.module] = matrix.inputs // scales[1] if is_grouped else None
    return sizes


def model_config(catalog: Catalog, config: dict[str, Any], quantization: Any) -> dict[str, Any]:
    """Make a result's config.json from that of the original, or of the pruned model."""
    return plain_config(catalog, config) | {"quantization_config": quantization}


def quantization_config(allocation: Allocation, loaders: Loaders) -> dict[str, Any]:
    """Make a result's quantization_config.

    The main format is for every linear module. Patterns name those with another or none.
    """
    main, matrices = allocation.main_format, allocation.matrices
    others = defaultdict[Format, list[FusedMatrix]](list)
    for matrix, format in allocation.quantized():
        if format != main:
            others[format].append(matrix)
    targets = {main: ["Linear"]}
    if others:  # Transformers gives the experts the first group whose pattern has that word
        experts = [m for m, format in allocation.quantized() if m.is_expert and format == main]
        targets[main] += _patterns(matrices.catalog, experts)
    targets |= {format: _patterns(matrices.catalog, own) for format, own in others.items()}
    groups = {
        f"group_{index}": {"targets": names, **format.config(), "format": format.packing}
        for index, (format, names) in enumerate(targets.items())
    }
    groups["group_0"] |= loaders.guard()
    ignored = sorted(matrices.ignored.union(_patterns(matrices.catalog, allocation.spared())))
    if matrices.catalog.family.is_derived:  # nobody has listed what vLLM calls its other modules
        quantized = _patterns(matrices.catalog, (matrix for matrix, _ in allocation.quantized()))
        others_of = "|".join(pattern.removeprefix("re:") for pattern in quantized)
        ignored = ["lm_head", f"re:(?!{others_of}).*", TOWERS]
    return {
        "quant_method": "compressed-tensors",
        "format": main.packing,
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": ignored,
    }


def _patterns(catalog: Catalog, matrices: Iterable[FusedMatrix]) -> list[str]:
    layers = defaultdict[str, list[int]](list)
    for matrix in matrices:
        for pattern in _module_patterns(catalog, matrix):
            layers[pattern].append(matrix.layer)
    return [in_layers(pattern, layers[pattern]) for pattern in sorted(layers)]


def _module_patterns(catalog: Catalog, matrix: FusedMatrix) -> Iterator[str]:
    """Match every name that a loader may use: the fused one, the file's, and the usual parts."""
    if matrix.is_expert:
        yield ROUTED_EXPERTS
        return
    parent, _, leaf = matrix.module.rpartition(".")
    yield re.escape(matrix.module)
    yield from (re.escape(within_layer(name).removesuffix(".weight")) for name in matrix.names)
    yield from (re.escape(f"{parent}.{part}") for part in catalog.family.fused.get(leaf, ()))
