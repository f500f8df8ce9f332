"""Describe a quantized model: in compression.json, on its card, and in the closing summary."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from vllm_calib.config.recipe import Recipe
from vllm_calib.config.sizes import fitted_size
from vllm_calib.quantization.allocation import Allocation, is_known_to_load, is_spared_by
from vllm_calib.quantization.formats import format_class
from vllm_calib.store.draft import LayerResult
from vllm_calib.store.manifest import Facts
from vllm_calib.system.sizes import size_text
from vllm_calib.version import VERSION
from vllm_calib.writers.card import Card, code_span
from vllm_calib.writers.loaders import loaders_of

RECORD = "compression.json"
WORST_LAYERS = 3
FALLBACKS = {
    "experts without tokens": "were rounded to the nearest level",
    "experts with few tokens": "got less of GPTQ's correction",
    "singular covariances": "were replaced by their diagonal",
    "dead channels": "were always 0, and their weights were rounded like any others",
    "rows rounded plainly": "had a smaller error without GPTQ",
}


def layout_of(allocation: Allocation, recipe: Recipe, file_bytes: int) -> dict[str, Any]:
    """Describe what is known of a result before its job, given the size of its weight files."""
    matrices, main = allocation.matrices, allocation.main_format
    quantized = list(allocation.quantized())
    weights = sum(matrix.weight_count for matrix, _ in quantized)
    quantized_bytes = sum(
        len(matrix.parts) * sum(format.tensor_sizes(outputs, matrix.inputs).values())
        for matrix, format in quantized
        for outputs in matrix.parts[0].values()
    )
    all_weights = sum(math.prod(header.shape) for header in matrices.headers.values())
    spared = [matrix for matrix in allocation.spared() if not allocation.other_bits_of(matrix)]
    asked = {m.module for m in spared if is_spared_by(recipe, matrices, m)}
    others = [m for m in spared if not is_spared_by(recipe, matrices, m)]
    is_derived = matrices.catalog.family.is_derived
    unproven = {m.module for m in others if is_derived and not is_known_to_load(matrices, m)}
    unfit = {m.module for m in others} - unproven
    return {
        "scheme": allocation.scheme,
        "group_size": main.group_size,
        "other_group_sizes": {
            m.module: f.group_size for m, f in quantized if f.group_size != main.group_size
        },
        **({"other_bits": _other_bits(allocation)} if fitted_size(allocation.scheme) else {}),
        "file_bytes": file_bytes,
        "all_weights": all_weights,
        "file_bits_a_weight": round(8 * file_bytes / all_weights, 3),
        "quantized_weights": weights,
        "bits_a_weight": round(8 * quantized_bytes / weights, 3),
        "spared_modules": sorted(asked),
        "unfit_modules": sorted(unfit),
        "unproven_modules": sorted(unproven),
        "never_quantized": _never_quantized(allocation),
        "serve_gpus": recipe.serve_gpus,
        "tensor_parallel_sizes": allocation.parallel_sizes(False, recipe.serve_gpus),
        "with_expert_parallel": allocation.parallel_sizes(True, recipe.serve_gpus),
        "loaders": loaders_of(allocation, recipe.serve_gpus).sentences(),
    }


def _other_bits(allocation: Allocation) -> dict[str, dict[str, list[int]]]:
    """For each number of bits but 4, list the layers in which each module has it."""
    layers: dict[int, dict[str, list[int]]] = {}
    for layer, modules in sorted(allocation.other_bits.items()):
        for module, bits in modules.items():
            layers.setdefault(bits, {}).setdefault(module, []).append(layer)
    return {str(bits): layers[bits] for bits in sorted(layers)}


def _never_quantized(allocation: Allocation) -> list[str]:
    """Name the matrices that no scheme touches, such as routers. A tower counts as one."""
    catalog, names = allocation.matrices.catalog, set()
    quantizable = {name for matrix in allocation.matrices for name in matrix.names}
    for name, header in allocation.matrices.headers.items():
        if len(header.shape) < 2 or name in quantizable:
            continue
        if parsed := catalog.parse(name):
            names.add(parsed.rest.removesuffix(".weight"))
        elif catalog.is_for_drafts(name):
            names.add("draft layers")
        else:
            wrappers = "model", "language_model", "backbone"
            names.add(next(word for word in name.split(".") if word not in wrappers))
    return sorted(names)


def record_of(
    facts: Facts, layout: dict[str, Any], recipe: Recipe, layers: Mapping[int, LayerResult]
) -> dict[str, Any]:
    fallbacks = Counter(dict.fromkeys(FALLBACKS, 0))
    for layer in layers.values():
        fallbacks.update(layer.fallbacks)
    return {
        "written_by": VERSION,
        **layout,
        "method": recipe.method,
        "only": recipe.only,
        "ignore": list(recipe.ignore),
        "original": facts.model.model_dump(include={"config_sha256", "weights_sample_sha256"}),
        "data": {"name": facts.data.public_name, "tokens": facts.tokens}
        | facts.data.model_dump(include={"sha256", "prompts"}),
        "fallbacks": dict(fallbacks),
        "layers": {
            str(index): {module: _relative_errors(*sums) for module, sums in layer.losses.items()}
            for index, layer in sorted(layers.items())
        },
    }


def _relative_errors(ours: float, nearest: float, square: float) -> dict[str, float]:
    """Take the root of each squared error over the outputs' square."""
    return {
        name: round((max(loss, 0) / square) ** 0.5, 6) if square > 0 else 0
        for name, loss in [("error", ours), ("nearest_error", nearest)]
    }


def card_of(record: dict[str, Any], pruning: Card | None) -> Card:
    scheme = record["scheme"]
    settings = {
        "Size": size_phrase(record),
        "Format": f"compressed-tensors, {scheme.upper()}{_groups(record)}",
        "Method": "GPTQ" if record["method"] == "gptq" else "Rounding to the nearest level",
        "Only": record["only"],
        "Ignored": ", ".join(map(code_span, record["ignore"])),
        **{words: ", ".join(map(code_span, names)) for words, names in _unquantized(record)},
        "Tensor-parallel sizes": _parallel_sizes(record),
        "Each layer's error": f"In `{RECORD}`",
    }
    made = f"with {format_class(scheme).description}"
    if other_bits := dict(_other_bits_phrases(record)):
        made, settings = "with integer weights of mixed precision", settings | other_bits
    if pruning is None:
        return Card([scheme], made, settings, record["loaders"], "quantized")
    made, settings = f"{pruning.made}, and {made}", {**pruning.settings, **settings}
    return Card([*pruning.tags, scheme], made, settings, record["loaders"], "quantized")


def layout_lines(layout: dict[str, Any]) -> Iterator[str]:
    """Give the lines with which `plan` and `compress` describe a result."""
    yield f"{layout['scheme']}{_groups(layout)}: {size_phrase(layout)}"
    share = layout["quantized_weights"] / layout["all_weights"]
    yield (
        f"  Quantized: {layout['quantized_weights']:,} weights ({share:.0%}), "
        f"at {layout['bits_a_weight']:.2f} bits a weight"
    )
    yield from (f"  {bits}: {modules}" for bits, modules in _other_bits_phrases(layout))
    yield from (f"  {words}: {', '.join(names)}" for words, names in _unquantized(layout))
    yield f"  Tensor-parallel sizes: {_parallel_sizes(layout)}"


def summary_of(record: dict[str, Any]) -> Iterator[str]:
    yield from layout_lines(record)
    yield from error_lines(record)


def error_lines(record: dict[str, Any]) -> Iterator[str]:
    """Name the matrices that lost most, and count the solver's fallbacks."""
    worst = [
        max((entry["error"], entry["nearest_error"], index, name) for name, entry in layer.items())
        for index, layer in record["layers"].items()
        if layer
    ]
    yield f"The largest errors in a matrix's outputs, on the {record['data']['tokens']:,} tokens:"
    for error, nearest, index, name in sorted(worst, reverse=True)[:WORST_LAYERS]:
        yield f"  layer {index}, {name}: {error:.1%}, where round-to-nearest has {nearest:.1%}"
    counted = [f"  {n:,} {name} {FALLBACKS[name]}" for name, n in record["fallbacks"].items() if n]
    yield from ["Fallbacks:", *counted] if counted else ["Fallbacks: none"]


def size_phrase(layout: dict[str, Any]) -> str:
    return f"{size_text(layout['file_bytes'])}, or {layout['file_bits_a_weight']:.2f} bits a weight"


def _other_bits_phrases(layout: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for bits, modules in layout.get("other_bits", {}).items():
        counts = ((module, len(layers)) for module, layers in modules.items())
        yield f"{bits} bits", ", ".join(f"{name} in {n} layer{'s' * (n > 1)}" for name, n in counts)


def _groups(layout: dict[str, Any]) -> str:
    others = ", ".join(f"{size} for {name}" for name, size in layout["other_group_sizes"].items())
    main = f" in groups of {layout['group_size']}" if layout["group_size"] else ""
    return f"{main} ({others})" if others else main


def _unquantized(layout: dict[str, Any]) -> Iterator[tuple[str, list[str]]]:
    for words, key in [
        ("Never quantized", "never_quantized"),
        ("Spared, as was asked", "spared_modules"),
        ("Spared, since no kernel takes their shapes", "unfit_modules"),
        ("Spared, since no loader is known to take them", "unproven_modules"),
    ]:
        if layout[key]:
            yield words, layout[key]


def _parallel_sizes(layout: dict[str, Any]) -> str:
    plain = layout["tensor_parallel_sizes"]
    more = ", ".join(str(size) for size in layout["with_expert_parallel"] if size not in plain)
    sizes = ", ".join(map(str, plain))
    return f"{sizes}; with --enable-expert-parallel also {more}" if more else sizes
