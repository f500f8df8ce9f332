"""Derive a family's sizes from its config, and its tensors' names from a checkpoint."""

import copy
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import nn

from vllm_calib.errors import CalibError
from vllm_calib.models.config import Config, text_part
from vllm_calib.models.derived.names import TensorNames
from vllm_calib.models.derived.skeleton import Skeleton, expert_matrices
from vllm_calib.models.families.undescribed import UNDESCRIBED
from vllm_calib.models.family import DRAFT_KEYS, UNQUANTIZED, Family, Moe
from vllm_calib.models.layers import Experts, Layer, Matrix
from vllm_calib.models.sites import DECODER_TENSOR

NOT_A_COUNT = re.compile(r"per_tok|shared|top|size|dim|group|activ|select|layer|zero")
TOP_K_KEYS = (
    *("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "experts_per_token"),
    *("moe_topk", "moe_top_k", "moe_k"),
)
GROUP_KEYS = (
    ("n_group", "topk_group"),
    ("num_expert_group", "topk_group"),
    ("num_expert_groups", "num_limited_groups"),
)
PLAIN_PRODUCT = re.compile(r"\w+\.\w+|.*share\w*\.\w+")
"""A layer's linear modules that read each token once: not those of an indexer, for example."""
LLAMAS_MODULES = re.compile(r"self_attn\.(qkv|o)_proj|mlp\.(gate_up|down)_proj")
LOADS_LLAMAS = "Step3p7ForConditionalGeneration", "MiniMaxM3SparseForConditionalGeneration"
"""The MoEs of which the tests show that vLLM 0.36's loader takes those modules quantized too."""
NOTHING = re.compile(r"(?!)")
ONE_EXPERT = re.compile(r"(.*)experts\.\d+\.(\w+)\.weight")
DRAFT_PREFIXES = "mtp.", "model.mtp.", "language_model.mtp.", "language_model.model.mtp."


@dataclass(frozen=True, kw_only=True)
class DerivedMoe(Moe):
    by_layer: Mapping[int, Experts]

    def experts(self, config: Config, index: int) -> Experts | None:
        return self.by_layer.get(index)


def describe(config: dict[str, Any]) -> Family:
    skeleton, text = Skeleton(config), text_part(config)
    moe = _moe(skeleton, text) if skeleton.experts else None
    layers = [_layer(skeleton, index) for index in range(len(skeleton.layers))]
    sizes = "hidden_size", "vocab_size", "num_attention_heads", "max_position_embeddings"
    family = Family(
        skeleton.name,
        (skeleton.name,),
        gguf=None,
        moe=moe,
        attention=lambda config, index: layers[index],
        dense=lambda config, index: [],
        defaults={key: _setting(skeleton, key) for key in sizes}
        | {"num_hidden_layers": len(layers)},
        loads_quantized=NOTHING if moe and skeleton.name not in LOADS_LLAMAS else LLAMAS_MODULES,
        draft_keys=tuple(key for key in DRAFT_KEYS if key in text),
        draft_prefixes=DRAFT_PREFIXES,
        suits_sglang=False,
        is_derived=True,
    )
    return replace(family, with_names=partial(_with_names, family, config, skeleton))


def expert_axes(config: dict[str, Any], skeleton: Skeleton, moe: Moe) -> dict[str, int]:
    """Build the model again with more experts. Each tensor that grows shows its expert axis."""
    grown = copy.deepcopy(config)
    text = text_part(grown)
    for key in moe.count_keys:
        text[key] = [2 * n for n in text[key]] if isinstance(text[key], list) else 2 * text[key]
    axes = {}
    for key, shape in Skeleton(grown).shapes.items():
        before = skeleton.shapes.get(key, shape)
        if grown_axes := [axis for axis, size in enumerate(shape) if size != before[axis]]:
            axes[key] = grown_axes[-1]
    return axes


def _setting(skeleton: Skeleton, key: str) -> Any:
    """Read a setting under any of its names. Transformers would refuse one that varies by layer."""
    config = skeleton.text_config
    return vars(config).get(config.attribute_map.get(key, key))


def _moe(skeleton: Skeleton, text: dict[str, Any]) -> Moe:
    sizes = Config({key: _setting(skeleton, key) for key in TOP_K_KEYS})
    by_layer = {}
    for index, path in skeleton.experts.items():
        module = skeleton.modules[path]
        number, inputs, width = expert_matrices(module)[1].shape
        top_k = sizes.needed(*TOP_K_KEYS, layer=index)
        by_layer[index] = Experts(number, top_k, width, inputs, 2 + module.has_gate)
    counts = [
        key
        for key, value in text.items()
        if "expert" in key and not NOT_A_COUNT.search(key)
        if value == number or (isinstance(value, list) and set(map(str, value)) == {str(number)})
    ]
    return DerivedMoe(
        by_layer=by_layer,
        count_keys=tuple(counts),
        group_keys=next((keys for keys in GROUP_KEYS if text.get(keys[0])), None),
        is_in=lambda config, index: index in by_layer,
        is_gated=module.has_gate,
        transformers_reads_unstacked=False,
    )


def _layer(skeleton: Skeleton, index: int) -> Layer:
    """Size a layer without its routed experts. Its KV cache is that of the likest known family."""
    layer, prefix = skeleton.layers[index], f"{skeleton.layers_path}.{index}"
    matrices = [
        Matrix(name, module.in_features, (module.out_features,))
        for name, module in layer.named_modules()
        if isinstance(module, nn.Linear)
    ]
    weights = sum(
        tensor.numel()
        for key, tensor in layer.named_parameters(prefix)
        if not skeleton.is_of_experts(key)
    )
    others = weights - sum(matrix.inputs * matrix.outputs[0] for matrix in matrices)
    like = Layer([])
    with suppress(CalibError):
        like = UNDESCRIBED.attention(Config(skeleton.text_config.to_dict()), index)
    return replace(like, matrices=matrices, embedded=max(others, 0))


def _with_names(
    family: Family, config: dict[str, Any], skeleton: Skeleton, names: Iterable[str]
) -> Family:
    """Complete a description with what a checkpoint calls its tensors."""
    rules, filled = TensorNames(skeleton), {}
    for name in map(_as_if_plain, names):
        if (match := DECODER_TENSOR.fullmatch(name)) and (place := rules.destination(name)).keys:
            filled[match[3]] = place
    plain = [
        re.escape(rest.removesuffix(".weight"))
        for rest, place in filled.items()
        if _is_plain_product(skeleton, place.keys[0]) and rest.endswith(".weight")
    ]
    unquantized = rf"(?!({'|'.join(plain)})$|(.*\.)?experts\.(\d+\.\w+|gate_up_proj|down_proj)$).*"
    moe = family.moe and _named_moe(family.moe, config, skeleton, filled)
    return replace(
        family,
        moe=moe,
        unquantized=re.compile(f"{UNQUANTIZED.pattern}|{unquantized}"),
        with_names=None,
    )


def _as_if_plain(name: str) -> str:
    return re.sub(r"_blocks$", "", re.sub(r"\.(weight_packed|qweight)$", ".weight", name))


def _is_plain_product(skeleton: Skeleton, key: str) -> bool:
    path = key.rpartition(".")[0]
    module, name = skeleton.modules[path], skeleton.within_layer(path)
    if type(module) is not nn.Linear or re.search(r"router|gate$|hyper|index", name):
        return False
    return bool(PLAIN_PRODUCT.fullmatch(name)) and min(module.weight.shape) >= 32


def _named_moe(moe: Moe, config: dict[str, Any], skeleton: Skeleton, filled: dict[str, Any]) -> Moe:
    """Add the checkpoint's names to the description of an MoE block.

    `filled` has the destination of each tensor, by its name within its layer.
    """
    module = skeleton.modules[next(iter(skeleton.experts.values()))]
    first_parts = ("gate_proj", "up_proj") if module.has_gate else ("up_proj",)
    aliases, stacks, block, is_transposed = {}, {}, None, module.is_transposed
    for rest, (keys, converter, _) in filled.items():
        leaf = keys[0].rpartition(".")[2]
        if not (skeleton.is_of_experts(keys[0]) and leaf.endswith("_proj")):
            continue
        if match := ONE_EXPERT.fullmatch(rest):
            block, aliases[match[2]] = match[1], leaf if leaf == "down_proj" else "gate_up_proj"
            continue
        block = rest.removesuffix(".weight").rpartition(".")[0].removesuffix("experts")
        block = block.rstrip(".") + "." * bool(block)
        parts: tuple[str, ...] = ("down_proj",) if leaf == "down_proj" else first_parts
        if converter and len(converter.source_patterns) > 1:  # gate and up are stored apart
            parts = first_parts[:1] if re.search("gate|w1", rest[len(block) :]) else first_parts[1:]
        stacks[rest[len(block) :]] = parts
        steps = [type(step).__name__ for step in converter.operations] if converter else []
        is_transposed = module.is_transposed != ("Transpose" in steps)
    if block is None:
        raise CalibError(f"the checkpoint has no tensors for the experts of {skeleton.name}")
    axes = expert_axes(config, skeleton, moe)
    return replace(
        moe,
        block=block,
        aliases=aliases,
        unstacked=stacks,
        is_transposed=is_transposed,
        is_interleaved=not module.is_concatenated,
        expert_axes={rest: axes[to.keys[0]] for rest, to in filled.items() if to.keys[0] in axes},
        expert_tables=tuple(rest for rest, to in filled.items() if is_table(skeleton, to.keys[0])),
    )


def is_table(skeleton: Skeleton, key: str) -> bool:
    """Tell whether a tensor lists the experts of each token, in place of a router's choice."""
    layer, tensor = skeleton.layer_of(key), skeleton.get(key)
    if layer not in skeleton.experts or tensor.is_floating_point() or tensor.dim() != 2:
        return False
    return key.startswith(skeleton.experts[layer].rpartition(".")[0])
