"""Seeded weights that spread the routing, drawn on the GPU: for a file, or in place in a model."""

import json
import math
import os
from collections import defaultdict, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate, chain, product
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from yardstick import FP8_SPREAD, WEIGHT_SCALES

FP8, BLOCK = torch.float8_e4m3fn, 128
WRITERS, SHARD_WEIGHTS = 4, 640 << 20
Shapes = dict[str, tuple[int, ...]]


def draw(name: str, tensor: torch.Tensor) -> torch.Tensor:
    spread = next(spread for part, spread in WEIGHT_SCALES.items() if part in name)
    if name.endswith("scale_inv"):
        return tensor.fill_(spread / FP8_SPREAD)
    if tensor.dim() < 2:
        return tensor.fill_(1) if tensor.dim() else tensor
    if tensor.dtype != FP8:
        return tensor.normal_(0, spread)
    for part in tensor.view(-1).split(1 << 27):
        part.copy_(torch.empty_like(part, dtype=torch.bfloat16).normal_(0, FP8_SPREAD))
    return tensor


def write_checkpoint(folder: Path, config: dict[str, Any]) -> None:
    """Of Qwen3MoE, DeepSeek-V3 or DeepSeek-V4, with experts in every layer."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    table = config["vocab_size"], config["hidden_size"]
    files = [
        {
            "model.embed_tokens.weight": table,
            "lm_head.weight": table,
            "model.norm.weight": table[1:],
        }
    ]
    if config["model_type"] == "deepseek_v4":
        files = _as_transformers_has_them(config)
    else:
        for index in range(config["num_hidden_layers"]):
            files.append({f"model.layers.{index}.{name}": shape for name, shape in _layer(config)})
    places: dict[str, str] = {}
    with ThreadPoolExecutor(WRITERS) as pool:
        writing = deque[Future[None]]()
        for number, shapes in enumerate([files[0], *chain.from_iterable(map(_shards, files[1:]))]):
            if len(writing) == WRITERS:
                writing.popleft().result()
            drawn, file = _drawn(shapes, config), folder / f"model-{number:05d}.safetensors"
            places |= dict.fromkeys(drawn, file.name)
            writing.append(pool.submit(_save, drawn, file))
        for written in writing:
            written.result()
    listed = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(listed))


def _shards(shapes: Shapes) -> list[Shapes]:
    """Divide a large layer, so that the same pinned memory serves one file after another."""
    shards = defaultdict[int, Shapes](dict)
    for name, end in zip(shapes, accumulate(map(math.prod, shapes.values())), strict=True):
        shards[end // SHARD_WEIGHTS][name] = shapes[name]
    return list(shards.values())


def _drawn(shapes: Shapes, config: dict[str, Any]) -> dict[str, torch.Tensor]:
    tensors = {}
    for name, shape in shapes.items():
        is_fp8 = "quantization_config" in config and "_proj" in name
        tensors[name] = torch.empty(shape, dtype=FP8 if is_fp8 else torch.bfloat16, device="cuda")
        if is_fp8:
            blocks = [-(-size // BLOCK) for size in shape]
            tensors[f"{name}_scale_inv"] = torch.empty(blocks, device="cuda")
    drawn = {name: draw(name, x).to("cpu", non_blocking=True) for name, x in tensors.items()}
    torch.cuda.synchronize()
    return drawn


def _save(tensors: dict[str, torch.Tensor], file: Path) -> None:
    save_file(tensors, file, {"format": "pt"})
    with file.open("rb") as written:
        os.fsync(written.fileno())


def _layer(config: dict[str, Any]) -> Iterator[tuple[str, tuple[int, ...]]]:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    shapes: dict[str, tuple[int, ...]]
    if latent := config.get("kv_lora_rank"):
        experts, rank = config["n_routed_experts"], config["q_lora_rank"]
        plain, rotary, value = (config[f"{n}_head_dim"] for n in ("qk_nope", "qk_rope", "v"))
        shapes = {
            "q_a_proj": (rank, hidden),
            "q_a_layernorm": (rank,),
            "q_b_proj": (heads * (plain + rotary), rank),
            "kv_a_proj_with_mqa": (latent + rotary, hidden),
            "kv_a_layernorm": (latent,),
            "kv_b_proj": (heads * (plain + value), latent),
            "o_proj": (hidden, heads * value),
        }
        yield "mlp.gate.e_score_correction_bias", (experts,)
    else:
        experts, size = config["num_experts"], config["head_dim"]
        shapes = dict.fromkeys(["k_proj", "v_proj"], (config["num_key_value_heads"] * size, hidden))
        shapes |= {"q_proj": (heads * size, hidden), "o_proj": (hidden, heads * size)}
        shapes |= dict.fromkeys(["q_norm", "k_norm"], (size,))
    yield from ((f"self_attn.{name}.weight", shape) for name, shape in shapes.items())
    yield from ((f"{name}_layernorm.weight", (hidden,)) for name in ("input", "post_attention"))
    yield "mlp.gate.weight", (experts, hidden)
    width = config["moe_intermediate_size"]
    for block in [f"experts.{n}" for n in range(experts)] + ["shared_experts"] * bool(latent):
        yield from ((f"mlp.{block}.{name}_proj.weight", (width, hidden)) for name in ("gate", "up"))
        yield f"mlp.{block}.down_proj.weight", (hidden, width)


def _as_transformers_has_them(config: dict[str, Any]) -> list[Shapes]:
    """List the tensors of each file. Experts are stored one by one, as DeepSeek's are."""
    from vllm_calib.models.derived.skeleton import Skeleton

    skeleton, files = Skeleton(config), defaultdict[Any, Shapes](dict)
    for key, shape in skeleton.shapes.items():
        file, (block, _, leaf) = files[skeleton.layer_of(key)], key.rpartition(".")
        if not skeleton.is_of_experts(key):
            file[key] = tuple(shape)
            continue
        parts = ["w2"] if leaf == "down_proj" else ["w1", "w3"]
        for expert, part in product(range(shape[0]), parts):
            file[f"{block}.{expert}.{part}.weight"] = shape[1] // len(parts), shape[2]
    return list(files.values())
