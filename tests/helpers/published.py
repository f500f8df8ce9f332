"""Save a model as its makers published theirs, which is not always what Transformers 5 writes."""

import json
import re

import torch
from safetensors.torch import load_file, save_file

AS_IN_MEMORY = ("qwen3_5_moe", "qwen3_vl_moe")
"""Their experts are stacked."""
WITH_ROPE_PARAMETERS = ("qwen3_5_moe", "qwen3_5", "gemma4", "glm_moe_dsa")
"""Those that were published after Transformers 5."""
DERIVED = "per_layer_config", "layers_block_type", "mtp_layers_block_type", "indexer_types"
"""Keys that Transformers makes of the published ones."""
MISNAMED = {
    "gemma3": {"vision_tower.": "vision_tower.vision_model."},
    "kimi_k25": {
        "language_model.model.blocks": "language_model.model.layers",
        "model.mm_projector": "mm_projector",
        "encoder.patch_embed": "patch_embed",
    },
}
"""Parts of tensors' names that Transformers reads as published, and writes otherwise."""


def publish(model, folder, given):
    """`given` has the language model's settings, under their published keys."""
    kind = model.config.model_type
    model.save_pretrained(folder, save_original_format=kind not in AS_IN_MEMORY)
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    for published, saved in model.config.get_text_config().attribute_map.items():
        if published in given and saved in text:
            text[published] = text.pop(saved)
    text |= {key: value for key, value in given.items() if key not in text}
    for key in DERIVED + (("layer_types",) if "index_topk" in text else ()):
        text.pop(key, None)
    if kind in ("gemma3", "gemma3_text"):
        rope = text.pop("rope_parameters")
        text["rope_theta"] = rope["full_attention"]["rope_theta"]
        text["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
    elif "rope_parameters" in text and kind not in WITH_ROPE_PARAMETERS:
        _flatten_rope(text)
    if "E" not in text.get("hybrid_override_pattern", "E"):
        of_experts = re.compile("expert|moe|n_group$|topk_group")
        config = text = {key: value for key, value in text.items() if not of_experts.search(key)}
    if kind == "kimi_k25":
        config["architectures"], text["model_type"] = ["KimiK25ForConditionalGeneration"], "kimi_k2"
    (folder / "config.json").write_text(json.dumps(config, indent=2))

    tensors = load_file(folder / "model.safetensors")
    tensors |= dict(_changed_tensors(kind, text, tensors))
    for old, new in MISNAMED.get(kind, {}).items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    copies = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(copies, folder / "model.safetensors", {"format": "pt"})
    return folder


def _flatten_rope(text):
    rope = text.pop("rope_parameters")
    text |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    text["rope_scaling"] = None if rope == {"rope_type": "default"} else rope


def _changed_tensors(kind, text, tensors):
    layers, hidden = text["num_hidden_layers"], text["hidden_size"]
    joining, norm = torch.randn(hidden, 2 * hidden) * 0.06, torch.ones(hidden)

    def copied(old, new):
        return ((n.replace(old, new), tensor) for n, tensor in tensors.items() if old in n)

    if kind == "qwen3_vl_moe":
        yield from ((name, tensor.mT) for name, tensor in tensors.items() if ".experts." in name)
    for layer in range(layers - (shared := text.get("num_kv_shared_layers", 0)), layers):
        for unused in "k_proj", "v_proj", "k_norm":
            yield from copied(
                *(f"language_model.layers.{n}.self_attn.{unused}" for n in (layer - shared, layer))
            )
    if text.get("mtp_num_hidden_layers"):
        yield from copied("model.language_model.layers.1.", "mtp.layers.0.")
        yield "mtp.fc.weight", joining
        for name in "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden":
            yield f"mtp.{name}.weight", norm
    elif text.get("num_nextn_predict_layers"):
        draft = f"model.layers.{layers}."
        yield from copied(f"model.layers.{layers - 1}.", draft)
        yield from copied("model.embed_tokens.", f"{draft}embed_tokens.")
        yield from copied("lm_head.", f"{draft}shared_head.head.")
        yield f"{draft}eh_proj.weight", joining
        for name in "enorm", "hnorm", "shared_head.norm":
            yield f"{draft}{name}.weight", norm
