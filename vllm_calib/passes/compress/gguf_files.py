"""Begin a job's GGUF files, tell the worker where its matrices go, and finish their folder."""

import hashlib
import re
import shutil
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from vllm_calib.checkpoint.plain_weights import Origin, PlainWeights
from vllm_calib.exports.imatrix import write_imatrix
from vllm_calib.passes.compress.preparing import Compression
from vllm_calib.planning.gguf_results import GgufPlan
from vllm_calib.quantization.allocation import is_spared_by
from vllm_calib.quantization.matrices import Matrices
from vllm_calib.store.manifest import Facts
from vllm_calib.system.atomic import make_folders, writing
from vllm_calib.system.hashing import ByteRange
from vllm_calib.writers.gguf.converter import convert
from vllm_calib.writers.gguf.imatrix import IMATRIX, part_file, read_parts
from vllm_calib.writers.gguf.order import FileOrder, GgufOrder

LICENCES = re.compile(r"(?i:(model[_-])?licen[cs]e[\w-]*|notice|use_policy)(\.md|\.txt)?")


class GgufFiles:
    def __init__(
        self, work: Compression, origin: Origin, weights: PlainWeights, matrices: Matrices
    ) -> None:
        """A job that is resumed keeps the types that it began with."""
        assert work.recipe and work.planned.gguf and work.planned.converter
        self.work, self.recipe, self.plan = work, work.recipe, work.planned.gguf
        self.folder = work.folder_of(self.recipe.gguf_schemes[0], work.draft.model)
        self.small_files = weights.checkpoint.small_files
        if not self.plan.conversion.has_content:  # the weights or the experts came later
            checkout, source = work.planned.converter
            source = replace(source, matrices=matrices, headers=weights.headers, origin=origin)
            conversion = convert(checkout, source)
            self.plan = GgufPlan.of(source.name, conversion, matrices, weights.expansion)
        self.layouts = {}
        for scheme in self.recipe.gguf_schemes:
            types, _ = self.plan.allocate(self.recipe, scheme)
            stored = work.state.results[scheme].tensor_types if work.state else None
            types = stored if stored and stored.keys() == types.keys() else types
            self.layouts[scheme] = self.plan.lay_out(scheme, types)

    def digest(self) -> str:
        """Hash all that the finished layers' bytes depend on, of what the converter has said."""
        conversion = self.plan.conversion
        placements = {each.name: each.placement for each in conversion.tensors if each.is_matrix}
        places = [layout.places for layout in self.layouts.values()]
        described = msgspec.msgpack.encode([placements, conversion.arrays, places])
        return hashlib.sha256(described).hexdigest()

    def begin(self) -> None:
        for folder in self.folder, self.work.draft.imatrix:
            with writing(folder):
                make_folders(folder)
        for layout in self.layouts.values():
            layout.write_all_but_matrices(self.folder)

    def order(self) -> bytes:
        """Make the worker's `GgufOrder`."""
        matrices = self.plan.matrices
        spared, needed = set[tuple[int, str]](), set[tuple[int, str]]()
        for matrix in self.plan.listed:
            keys = {(fused.layer, fused.module) for fused in matrix.solved_as}
            is_spared = all(is_spared_by(self.recipe, matrices, each) for each in matrix.solved_as)
            (spared if is_spared else needed).update(keys)
        order = GgufOrder(
            self.plan.conversion.only_placements(),
            [FileOrder(dict(each.types), each.places) for each in self.layouts.values()],
            str(self.folder),
            str(self.work.draft.imatrix),
            sorted(spared - needed),
        )
        return msgspec.msgpack.encode(order)

    def ranges_of(self, layers: Iterable[int]) -> list[ByteRange]:
        """List the bytes that the worker has written for these layers."""
        ranges = []
        for layer in layers:
            part = part_file(self.work.draft.imatrix, layer)
            ranges.append(ByteRange("", str(part), 0, part.stat().st_size))
            names = [matrix.name for matrix in self.plan.listed if matrix.layer == layer]
            for layout in self.layouts.values():
                for file, start, size in map(layout.places.__getitem__, names):
                    ranges.append(ByteRange("", str(self.folder / file), start, size))
        return ranges

    def describe(self, scheme: str) -> dict[str, Any]:
        return self.plan.describe(self.recipe, self.layouts[scheme])

    def add_companions(self, folder: Path, facts: Facts) -> None:
        """Write the imatrix, and copy the original's licence. The GGUF holds all the rest."""
        entries = read_parts(self.work.draft.imatrix, self.plan.matrices.catalog.layers)
        with writing(folder):
            (folder / IMATRIX).unlink(missing_ok=True)
            write_imatrix(folder / IMATRIX, entries, facts.tokens, facts.data.public_name)
            for path in self.small_files.iterdir():
                if LICENCES.fullmatch(path.name) and path.is_file():
                    shutil.copyfile(path, folder / path.name)
