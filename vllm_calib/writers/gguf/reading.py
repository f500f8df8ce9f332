"""Read any GGUF of a model as that model's own tensors: dequantized, under the original's names.

The converter says where each of the original's values would lie in a GGUF, and this undoes that.
Whatever cannot be undone is refused, since a score of the wrong weights would look plausible.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from gguf import GGMLQuantizationType
from torch import Tensor

from vllm_calib.checkpoint.headers import Header
from vllm_calib.checkpoint.plain_weights import Origin, PlainWeights, plain_config
from vllm_calib.errors import CalibError
from vllm_calib.models.config import text_part
from vllm_calib.models.shape import Shape
from vllm_calib.quantization.matrices import Matrices
from vllm_calib.writers.gguf.checkout import find_checkout
from vllm_calib.writers.gguf.contents import EMBEDDING, HEAD
from vllm_calib.writers.gguf.conversion import Conversion, GgufTensor, Segment
from vllm_calib.writers.gguf.converter import SourceModel, convert
from vllm_calib.writers.gguf.decoding import decode
from vllm_calib.writers.gguf.sources import SourceReader, are_first_rows, put_rows
from vllm_calib.writers.gguf.stored import StoredGguf, is_gguf

__all__ = ["GgufWeights", "is_gguf"]

PIECE_WEIGHTS = 1 << 25
MERGED = ("attn_qkv_gate", "ssm_beta_alpha")
"""The names of tensors that only the converter's `merges_inputs` gives begin so."""
SETTINGS = ("expert_used_count", "expert_weights_scale", "rope.freq_base", "rope.scaling.factor")
"""Keys that people change in a GGUF, and that change what its weights compute."""


class Window(NamedTuple):
    """Decoded rows of one of the file's tensors."""

    tensor: str
    content: Tensor
    """The bytes of all its rows."""
    first: int
    values: Tensor

    def holds(self, first: int, count: int) -> bool:
        return self.first <= first and first + count <= self.first + len(self.values)


class GgufWeights:
    def __init__(
        self,
        path: str | Path,
        origin: Origin,
        llama_cpp: str | None = None,
        trust_remote_code: bool = False,
        device: torch.device | str = "cpu",
        known: Conversion | None = None,
    ) -> None:
        """`path` is a GGUF, the first of its splits, or its folder. `origin` is the original's.

        The file's tensors are decoded on `device`, and stay there. The job that wrote the file has
        `known` its layout, which spares a run of the converter.
        """
        self.stored, self.device = StoredGguf(Path(path)), device
        self.files, self.file_bytes = self.stored.files, self.stored.file_bytes
        weights = PlainWeights(origin, torch.device("cpu"))
        self.config = plain_config(weights.checkpoint, weights.checkpoint.config)
        """The config of the weights that `read` gives."""
        self.overrides: dict[str, Any] = {}
        """What pruning has changed in it, as vLLM's hf_overrides."""
        if kept := self._stand_in_experts(weights):
            weights = PlainWeights(origin := replace(origin, kept=kept), weights.device)
        self.weights, self.reader = weights, SourceReader(weights)
        self.headers = {
            name: _widened(each, weights.dtype) for name, each in weights.headers.items()
        }
        """Floats have at least the precision of `origin.dtype`."""

        self.conversion = known or self._convert(
            find_checkout(llama_cpp), origin, trust_remote_code
        )
        self.segments = defaultdict[str, list[tuple[GgufTensor, Segment]]](list)
        """By source: the rows of the file that hold it."""
        self.window: Window | None = None
        self._match_tensors()

    def read(self, names: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
        """Give these of `headers`, in the file's order.

        What a GGUF never has, such as a tower, is the original's.
        """
        places = {
            n: [(x.name, own.first_row) for x, own in self.segments.get(n, ())] for n in names
        }
        for name in sorted(names, key=places.__getitem__):
            if name in self.segments:
                yield name, self._rebuild(name)
            else:
                yield name, self.reader.read(name).to(self.headers[name].dtype)
        self.window = None

    def _convert(self, checkout: Path, origin: Origin, trust_remote_code: bool) -> Conversion:
        catalog = self.weights.checkpoint
        kinds = {name.split(".")[-2] for name in self.stored.tensors}
        source = SourceModel(
            "model",
            catalog.small_files,
            self.config,
            Matrices(catalog, self.headers),
            self.headers,
            origin,
            trust_remote_code,
            {"fuse_gate_up_exps": True} if "ffn_gate_up_exps" in kinds else {},
            merges_inputs=any(kind.startswith(MERGED) for kind in kinds),
        )
        conversion = convert(checkout, source)
        if "attn_qkv" in kinds and self._unknown_tensors(conversion):
            return convert(checkout, replace(source, options=source.options | {"fuse_qkv": True}))
        return conversion

    def _stand_in_experts(self, weights: PlainWeights) -> dict[str, list[int]]:
        """If the file has fewer experts, change the config, and give a choice of so many.

        Which ones does not matter, since all of their values come from the file.
        """
        shape, count = Shape(self.config), self.stored.expert_count
        layers = {n: layer.experts.number for n, layer in enumerate(shape.layers) if layer.experts}
        if not layers or count is None or not 0 < count < min(layers.values()):
            return {}
        family, text = weights.checkpoint.family, text_part(self.config)
        assert family.moe is not None
        changes: dict[str, Any] = {key: 0 for key in family.draft_keys if key in text}
        for key in filter(text.get, family.moe.count_keys):
            changes[key] = [count] * len(text[key]) if isinstance(text[key], list) else count
        text.update(changes)
        self.overrides = changes if text is self.config else {"text_config": changes}
        return {str(layer): list(range(count)) for layer in layers}

    def _unknown_tensors(self, conversion: Conversion) -> list[str]:
        """List what the file has and the original does not give, but for draft layers."""
        known = {tensor.name for tensor in conversion.tensors}
        drafts = self.stored.value(f"{self.stored.architecture}.nextn_predict_layers") or 0
        first = self.weights.checkpoint.layers
        in_drafts = tuple(f"blk.{first + draft}." for draft in range(drafts))
        return [n for n in self.stored.tensors if n not in known and not n.startswith(in_drafts)]

    def _match_tensors(self) -> None:
        catalog, stored = self.weights.checkpoint, self.stored
        if stored.architecture != self.conversion.architecture:
            theirs, ours = stored.architecture, self.conversion.architecture
            raise self._mismatch(f"its architecture is {theirs}, and the model's is {ours}")
        for key in (f"{stored.architecture}.{setting}" for setting in SETTINGS):
            value, expected = stored.value(key), self.conversion.numbers.get(key)
            if isinstance(value, int | float) and expected and not np.isclose(value, expected):
                raise self._mismatch(f"its {key} is {value:g}, and the model's is {expected:g}")
        if unknown := self._unknown_tensors(self.conversion):
            raise self._mismatch(f"it has {unknown[0]}, which the model does not")
        for tensor in self.conversion.tensors:
            if tensor.name == HEAD and HEAD not in stored.tensors:
                tensor.name = EMBEDDING  # as llama.cpp reads it
            if tensor.name not in stored.tensors:
                if tensor.sources and all(map(catalog.is_for_drafts, tensor.sources)):
                    continue
                raise self._mismatch(f"it lacks {tensor.name}")
            if _sizes(shape := stored.shape(tensor.name)) != _sizes(tensor.shape):
                raise self._mismatch(f"its {tensor.name} has the shape {shape}, not {tensor.shape}")
            if tensor.placement is None:
                self._require_unchanged(tensor)
                continue
            for segment in self.conversion.segments(tensor):
                self.segments[segment.source].append((tensor, segment))
        self._tie_the_head()
        self._require_own_experts()

    def _tie_the_head(self) -> None:
        """The converter drops a head that is a copy of the embedding, which then serves as both."""
        tensors = {tensor.name: tensor for tensor in self.conversion.tensors}
        if HEAD in tensors or EMBEDDING not in tensors:
            return
        embedding = tensors[EMBEDDING].sources[0]
        for name, header in self.headers.items():
            is_head = name.endswith("lm_head.weight") and name not in self.segments
            is_alike = list(header.shape) == list(self.headers[embedding].shape)
            if is_head and is_alike and embedding in self.segments:
                self.segments[name] = self.segments[embedding]

    def _require_own_experts(self) -> None:
        """A pruned file must hold each tensor that depends on which experts were kept."""
        if cutter := self.weights.stored.cutter:
            changed = {*cutter.cut, *cutter.tables, *cutter.renamed.values()}
            if lacking := [n for n in self.headers if n in changed and n not in self.segments]:
                raise self._mismatch(f"it has fewer experts, and does not show its {lacking[0]}")

    def _require_unchanged(self, tensor: GgufTensor) -> None:
        """What the converter computes cannot be undone, and so must be as the original gives it."""
        content = np.frombuffer(tensor.content, np.uint8)
        expected = self._decode(content, GGMLQuantizationType(tensor.ggml_type))
        values = self._decode(*self.stored.content(tensor.name))
        if not torch.allclose(values, expected, rtol=1e-4, atol=1e-6):
            raise self._mismatch(
                f"its {tensor.name} is not what the model gives, "
                "and the converter computes that tensor in a way that cannot be undone"
            )

    def _rebuild(self, name: str) -> Tensor:
        dtype, shape = self.headers[name]
        own = self.segments[name]
        count = sum(len(segment.starts) * tensor.width for tensor, segment in own)
        if count == math.prod(shape):
            flat = torch.full((count,), math.nan, dtype=dtype, device=self.device)
        else:  # such as an embedding whose unused rows the converter leaves out
            flat = self.reader.read(name).flatten().to(self.device, dtype, copy=True)
        are_all_in_order = True
        for tensor, (_, first_row, starts) in own:
            columns, step = self.conversion.columns(tensor), max(PIECE_WEIGHTS // tensor.width, 1)
            is_in_order = len(own) == 1 and are_first_rows(starts, columns)
            are_all_in_order &= is_in_order
            for at in range(0, len(starts), step):
                values = self._rows(tensor, first_row + at, len(starts[at : at + step]))
                if is_in_order:
                    flat[at * tensor.width :][: values.numel()] = values.flatten()
                else:
                    put_rows(flat, starts[at : at + step], columns, values.to(dtype))
        if not (are_all_in_order or flat.isfinite().all()):  # some value was left out
            raise CalibError(f"{self.files[0]} gives NaN or infinity for {name}")
        return flat.view(tuple(shape))

    def _rows(self, tensor: GgufTensor, first: int, count: int) -> Tensor:
        """Decode some rows, and with them those that follow, which the next expert will need."""
        window = self.window
        if not (window and window.tensor == tensor.name and window.holds(first, count)):
            if window and window.tensor == tensor.name:
                content = window.content
            else:
                reader, entry = self.weights.stored.reader, self.stored.ranges[tensor.name]
                content = reader.read_large(entry, torch.device(self.device)).view(tensor.rows, -1)
            rows = content[first:][: max(PIECE_WEIGHTS // tensor.width, 1)]
            values = decode(rows, self.stored.tensors[tensor.name].tensor_type).view(
                -1, tensor.width
            )
            if not values.isfinite().all():
                raise CalibError(f"{self.files[0]} gives NaN or infinity in {tensor.name}")
            self.window = window = Window(tensor.name, content, first, values)
        return window.values[first - window.first :][:count]

    def _decode(self, content: np.ndarray, kind: GGMLQuantizationType) -> Tensor:
        return decode(torch.tensor(content, device=self.device), kind)

    def _mismatch(self, cause: str) -> CalibError:
        return CalibError(f"{self.files[0]} cannot be read as a GGUF of this model: {cause}")


def _widened(header: Header, dtype: torch.dtype) -> Header:
    is_narrower = header.dtype.is_floating_point and header.dtype.itemsize < dtype.itemsize
    return Header(dtype, header.shape) if is_narrower else header


def _sizes(shape: Sequence[int]) -> list[int]:
    """llama-quantize drops outer axes of size 1."""
    return [size for size in shape if size != 1]
