"""Plan a job's GGUF results: ask llama.cpp's converter, choose the types, and size the files."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf import GGUF_DEFAULT_ALIGNMENT

from vllm_calib.checkpoint.headers import Header
from vllm_calib.checkpoint.quantized.expand import Expansion
from vllm_calib.config.recipe import Recipe
from vllm_calib.config.sizes import fitted_size
from vllm_calib.errors import CalibError
from vllm_calib.quantization.matrices import Matrices
from vllm_calib.writers.gguf.allocation import TensorTypes, allocate_types, wanted_types
from vllm_calib.writers.gguf.contents import GgufMatrix, estimate_matrices, list_matrices
from vllm_calib.writers.gguf.conversion import Conversion
from vllm_calib.writers.gguf.fitting import fit_types
from vllm_calib.writers.gguf.layout import GgufLayout
from vllm_calib.writers.gguf.record import layout_of
from vllm_calib.writers.gguf.routes import Routes
from vllm_calib.writers.gguf.sources import mxfp4_sources
from vllm_calib.writers.gguf.types import bytes_of


@dataclass(frozen=True)
class GgufPlan:
    """Holds what all the GGUF results of a job share."""

    name: str
    conversion: Conversion
    matrices: Matrices
    listed: list[GgufMatrix]

    @classmethod
    def of(
        cls, name: str, conversion: Conversion, matrices: Matrices, expansion: Expansion
    ) -> "GgufPlan":
        routes = Routes(conversion, matrices, expansion.headers)
        listed = list_matrices(conversion, routes, mxfp4_sources(expansion))
        counts = {len(matrix.parts) for matrix in matrices if matrix.is_expert} or {0, 1}
        counted = conversion.numbers.get(f"{conversion.architecture}.expert_count", 0)
        if counted not in counts:
            raise CalibError(
                f"no GGUF layout for {name}: llama.cpp's converter reads {counted:g} experts from "
                f"its config, and its layers have {min(counts) or 'none'}"
            )
        return cls(name, conversion, matrices, listed)

    def allocate(self, recipe: Recipe, scheme: str) -> tuple[TensorTypes, float | None]:
        """Choose the types. For a scheme that is fitted to a size, also predict their KL."""
        if fitted_size(scheme) is None:
            return allocate_types(self.listed, self.matrices, recipe, scheme), None
        largest = allocate_types(self.listed, self.matrices, recipe, "q8_0")
        others = self.lay_out(scheme, largest).file_bytes - _bytes_of(self.listed, largest)
        padding = GGUF_DEFAULT_ALIGNMENT * len(self.listed)
        return fit_types(self.listed, self.matrices, recipe, scheme, others + padding)

    def lay_out(self, scheme: str, types: TensorTypes) -> GgufLayout:
        return GgufLayout(self.conversion, self.name, scheme, types)

    def describe(self, recipe: Recipe, layout: GgufLayout) -> dict[str, Any]:
        wanted = dict(layout.types)
        if fitted_size(layout.scheme) is None:
            wanted = wanted_types(self.listed, self.matrices, recipe, layout.scheme)
        others = sum(each.weight_count for each in self.conversion.tensors if not each.is_matrix)
        files = {file.name: file.size for file in layout.files}
        return layout_of(layout.scheme, self.listed, layout.types, wanted, others, files)


def estimate_result(
    name: str, matrices: Matrices, headers: Mapping[str, Header], recipe: Recipe, scheme: str
) -> dict[str, Any]:
    """Describe a result from a config alone, without the converter and so without a tokenizer."""
    if recipe.gguf_types:
        raise CalibError("--tensor-type needs the model's tensors, and this is only its config")
    is_router = {key: matrices.catalog.family.unquantized.fullmatch(key[:-7]) for key in headers}
    routers = {key for key in headers if is_router[key] and "kv_b_proj" not in key}
    listed = estimate_matrices(matrices, {k: v for k, v in headers.items() if k not in routers})
    others = sum(math.prod(headers[key].shape) for key in routers)
    if fitted_size(scheme) is None:
        types = allocate_types(listed, matrices, recipe, scheme)
        wanted = wanted_types(listed, matrices, recipe, scheme)
    else:
        types = wanted = fit_types(listed, matrices, recipe, scheme, 4 * others)[0]
    size = 4 * others + _bytes_of(listed, types)
    layout = layout_of(scheme, listed, types, wanted, others, {name: size})
    return layout | {"files": [], "tensor_types": {}}


def _bytes_of(listed: Sequence[GgufMatrix], types: TensorTypes) -> int:
    return sum(bytes_of(types[matrix.name], matrix.weight_count) for matrix in listed)


def model_name(model: str, is_pruned: bool) -> str:
    """Name the files for the model's folder, or for its repository on the hub."""
    path = Path(model).resolve() if Path(model).exists() else Path(model)
    path = path.parent if path.is_file() else path
    repository = path.parent.parent.name
    name = repository.rpartition("--")[2] if repository.startswith("models--") else path.name
    name = re.sub(r"[^\w.-]+", "-", name, flags=re.ASCII).strip(".-") or "model"
    return f"{name}-pruned" if is_pruned else name
