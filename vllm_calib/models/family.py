"""How a model family is described. Each default is what Llama and most others have."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from vllm_calib.models.config import Config
from vllm_calib.models.layers import Experts, Layer, Matrix, full_attention

FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
UNQUANTIZED = re.compile(
    r".*\.(gate|gate\.wg|router|router\.layer|shared_expert_gate|in_proj_(a|b|ba)|kv_b_proj)"
)
"""Routers and gates are small and sensitive. vLLM would round kv_b_proj twice to absorb it."""


@dataclass(frozen=True, kw_only=True)
class Moe:
    count_keys: tuple[str, ...]
    """Of config.json. A size is read from the first that it has, and written to all."""
    top_k_keys: tuple[str, ...] = ("num_experts_per_tok",)
    width_keys: tuple[str, ...] = ("moe_intermediate_size", "intermediate_size")
    group_keys: tuple[str, str] | None = None
    """How many groups the router makes of the experts, and how many of them it chooses."""
    is_in: Callable[[Config, int], bool] = lambda config, index: True
    shared: Callable[[Config, int], list[Matrix]] = lambda config, index: []
    """The block's other matrices, beside its router and its routed experts."""

    routers: tuple[str, ...] = ("gate.",)
    """How a checkpoint's tensors begin, within the block. Their first axis is the expert."""
    stacks: tuple[str, ...] = ("experts.",)
    """The same for tensors that hold all experts. Others are named experts.N.MATRIX."""
    unrouted: tuple[str, ...] = ("shared_",)
    unstacked: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For a tensor of [expert, outputs, inputs]: its block, and the matrices that it joins."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """vLLM's name for an expert's matrix, where a checkpoint has an unusual one."""

    def experts(self, config: Config, index: int) -> Experts | None:
        number = config.size(*self.count_keys, layer=index)
        if number < 2 or not self.is_in(config, index):
            return None
        top_k = config.size(*self.top_k_keys, layer=index) or 2
        return Experts(number, top_k, config.needed(*self.width_keys, layer=index))

    def groups(self, config: Config) -> tuple[int, int]:
        made, chosen = map(config.size, self.group_keys) if self.group_keys else (1, 1)
        return made or 1, chosen or 1


@dataclass(frozen=True)
class Gguf:
    """llama.cpp's converter may fuse tensors or reorder their columns, and llama-quantize would
    not notice. So a family has this only once its values have been compared with llama-imatrix's.
    """

    architecture: str
    """A name in gguf.MODEL_ARCH."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """From vLLM's modules to those that gguf's name maps know."""
    uncovered: Mapping[str, str] = field(default_factory=dict)
    """Modules that the converter splits, and the part of each whose input no site has."""
    reordered: Callable[[str, Any, Mapping[str, Any]], Any] = lambda site, sums, recorded: sums
    """A site's sums in the converter's order of columns, given the `recorded_keys`."""


@dataclass(frozen=True)
class Family:
    architectures: tuple[str, ...]
    gguf: Gguf | None
    moe: Moe | None = None
    attention: Callable[[Config, int], Layer] = full_attention
    fused: Mapping[str, tuple[str, ...]] = field(default_factory=FUSED.copy)
    """vLLM's modules that join several of a checkpoint's matrices."""
    unquantized: re.Pattern[str] = UNQUANTIZED
    uncalled: tuple[str, ...] = ()
    """The endings of linear modules that only hold weights, and so have no input."""
    draft_keys: tuple[str, ...] = ()
    """Those that count the layers for multi-token prediction."""
    draft_prefixes: tuple[str, ...] = ()
    """Of their tensors, unless they are numbered on from the decoder's layers."""
    recorded_keys: tuple[str, ...] = ()
    """Keys of config.json that a manifest keeps, for exports that run without the model."""
    on_every_stage: tuple[Literal["embedding", "head"], ...] = ()
    """What vLLM builds on each pipeline stage, though one uses it."""
    no_fp8: str | None = None
    """Why `export fp8` refuses it."""
    keeps_attention_on_gaudi: bool = False
    """Whether Intel's script leaves its attention, cache and head unquantized, for accuracy."""

    def modules_of(self, matrix: str) -> list[str]:
        """The vLLM modules that may take a checkpoint's matrix, of which a layer has one."""
        found = [module for module, parts in self.fused.items() if matrix in parts]
        return [*found, self.moe.aliases.get(matrix, matrix) if self.moe else matrix]
