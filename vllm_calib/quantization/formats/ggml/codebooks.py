"""The types that store a codeword for each 4 or 8 weights. The `gguf` package has the codebooks."""

from functools import cache
from typing import ClassVar

import torch
from gguf import GGMLQuantizationType, quants
from torch import Tensor

from vllm_calib.kernels.solver.groups import Choice, Groups
from vllm_calib.kernels.solver.round_vectors import (
    MOST_UNITS,
    VECTOR,
    Codebook,
    round_vectors_numba,
    round_vectors_triton,
    typical_size,
)
from vllm_calib.quantization.formats.ggml.base import Block, GgmlFormat, round_up_to_half
from vllm_calib.quantization.formats.ggml.bits import half_bytes, pack_bits, word_bytes

TRIES = 7
"""The scales that a search tries, of the 16 that a block can store."""


class CodebookFormat(GgmlFormat):
    """A type whose scales are odd multiples of a unit, and whose levels come from a codebook."""

    vector_size = VECTOR
    has_parity: ClassVar[bool]
    """Whether it stores 7 of each 8 signs, and the last makes the number of minuses even."""
    typical: ClassVar[float]
    """The `typical_size` of a group's levels at its best scale."""
    headroom: ClassVar[float] = 1.2
    """The largest scale that a block can store, over the guess for its largest group."""

    def choose_units(self, weights: Tensor) -> Tensor:
        sizes = typical_size(weights.unflatten(1, (-1, self.group_size)), 2)
        largest = sizes.unflatten(1, (-1, self.block_weights // self.group_size)).amax(2)
        needed = largest * (self.headroom / self.typical / MOST_UNITS)
        units = round_up_to_half(needed * self.stored_units) / self.stored_units
        return torch.stack([units, torch.zeros_like(units)], 2)

    def round_groups(self, groups: Groups, search: bool) -> Choice:
        round_vectors = round_vectors_triton if groups.targets.is_cuda else round_vectors_numba
        return round_vectors(groups, self.codebook(groups.targets.device), TRIES if search else 1)

    def codebook(self, device: torch.device) -> Codebook:
        return Codebook(_words_on(device, self.ggml_type), self.has_parity, self.typical)

    def _unit(self, block: Block) -> Tensor:
        return half_bytes(block.unit * self.stored_units)

    def _scales(self, block: Block) -> Tensor:
        return block.scales.int() >> 1

    def _signs(self, block: Block) -> Tensor:
        """Give the stored sign bits of each 8 weights as a number."""
        signs = pack_bits(block.levels < 0, 1).int()
        return signs & 127 if self.has_parity else signs

    def _indices(self, block: Block) -> Tensor:
        """Find the codeword that each 4 or 8 levels came from."""
        words = _words_on(block.levels.device, self.ggml_type).to(torch.int8)
        key_type = torch.int64 if words.shape[1] == 8 else torch.int32
        keys, order = words.view(key_type)[:, 0].sort()
        return order.int()[torch.searchsorted(keys, block.levels.abs().view(key_type))]

    def _signs_and_scales(self, block: Block) -> Tensor:
        """Pack each group's 4 times 7 signs and its scale into 32 bits."""
        signs = self._signs(block).unflatten(3, (-1, 4)).long()
        shifted = signs << torch.arange(0, 28, 7, device=signs.device)
        return word_bytes(shifted.sum(4) | self._scales(block).long() << 28, 4)


@cache
def _words_on(device: torch.device, ggml_type: GGMLQuantizationType) -> Tensor:
    decoder = getattr(quants, ggml_type.name)
    decoder.init_grid()
    return torch.tensor(decoder.grid[0, 0], dtype=torch.float32, device=device)


class Iq3S(CodebookFormat):
    ggml_type = GGMLQuantizationType.IQ3_S
    group_size = 32
    has_parity = False
    typical = 8.5

    def fields(self, block: Block) -> list[Tensor]:
        indices = self._indices(block)
        return [
            self._unit(block),
            word_bytes(indices, 1),
            pack_bits(indices >> 8, 1),
            word_bytes(self._signs(block), 1),
            pack_bits(self._scales(block), 4),
        ]


class Iq3Xxs(CodebookFormat):
    ggml_type = GGMLQuantizationType.IQ3_XXS
    group_size = 32
    has_parity = True
    stored_units = 4
    typical = 35.0

    def fields(self, block: Block) -> list[Tensor]:
        indices = word_bytes(self._indices(block), 1)
        return [self._unit(block), indices, self._signs_and_scales(block)]


class Iq2S(CodebookFormat):
    ggml_type = GGMLQuantizationType.IQ2_S
    group_size = 16
    has_parity = False
    stored_units = 8
    typical = 29.5

    def fields(self, block: Block) -> list[Tensor]:
        indices = self._indices(block)
        return [
            self._unit(block),
            word_bytes(indices, 1),
            word_bytes(self._signs(block), 1),
            pack_bits(indices >> 8, 2),
            pack_bits(self._scales(block), 4),
        ]


class Iq2Xs(CodebookFormat):
    ggml_type = GGMLQuantizationType.IQ2_XS
    group_size = 16
    has_parity = True
    stored_units = 8
    typical = 30.0

    def fields(self, block: Block) -> list[Tensor]:
        codes = word_bytes(self._indices(block) | self._signs(block) << 9, 2)
        return [self._unit(block), codes, pack_bits(self._scales(block), 4)]


class Iq2Xxs(CodebookFormat):
    ggml_type = GGMLQuantizationType.IQ2_XXS
    group_size = 32
    has_parity = True
    stored_units = 8
    typical = 30.0

    def fields(self, block: Block) -> list[Tensor]:
        halves = word_bytes(self._indices(block), 1), self._signs_and_scales(block)
        by_group = torch.cat([half.unflatten(3, (-1, 4)) for half in halves], 4)
        return [self._unit(block), by_group.flatten(3)]
