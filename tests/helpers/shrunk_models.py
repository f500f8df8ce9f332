"""A tiny seeded checkpoint of any MoE that Transformers has, made from its default config."""

import json
import re
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.auto import modeling_auto

CLASSES = dict(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
CLASSES |= modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
CLASSES["qwen4_moe"] = "Qwen4MoeForConditionalGeneration"  # as it is published
SOURCES = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
KINDS = sorted(
    path.parent.name
    for path in SOURCES
    if path.parent.name in CLASSES and re.search(r"class \w+Experts\(", path.read_text())
)
LAYERS, EXPERTS, WORDS = 4, 16, 512
SIZES = {
    r"hidden_size|ple_embed_dim|d_model": 256,
    r".*(intermediate|ffn_hidden|moe_hidden)_size.*|share_expert_dim|\w*ffn_dim": 128,
    r"num_(hidden_)?layers": LAYERS,
    r"num_(local_|routed_)?experts|n_routed_experts|moe_num_experts": EXPERTS,
    r"(num_)?experts_per_tok(en)?|top_k_experts|moe_(top_?)?k": 3,
    r"(\w+_)?vocab_size(_per_layer_input)?": WORDS,
    r"ngram_vocab_size_base": 1000,
    r"split_ngram_parts": 2,
    r"(\w+_)?num_(\w+_)?(attention|key_value)_heads|linear_num_\w*heads": 4,
    r"index(er)?_n_heads": 32,  # with few, many tokens would tie at a score of 0
    r"(q|o)_lora_rank": 128,
    r"o_groups": 2,
    r"first_k_dense_replace|num_dense_layers": 1,
    r"index_topk|indexer_budget": 32,
    r"sliding_window": 24,
    r"num_nextn_predict_layers|mtp_num_hidden_layers|num_mtp_modules": 0,
    r"\w*token_id": 1,
}
TOWER = {r"depth|num_(hidden_)?layers|layers": 1, r"intermediate_size": 32}
TOWER |= {r"(text|out)_hidden_size": 256, r"(num_)?(hidden_)?layers|num_\w+_layers": 1}
INDEXER = {"indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 256}
INDEXER |= {"indexer_budget": 32, "indexer_compress_ratio": 4}
HYBRID = {"layer_types": ["conv", "full_attention"] * 2}
CHANGES = {
    "deepseek_v2": {"num_experts_per_tok": 3},
    "dots1": {"n_routed_experts": EXPERTS, "num_experts_per_tok": 3, "n_shared_experts": 1},
    "ernie4_5_vl_moe": {"num_attention_heads": 2, "num_key_value_heads": 2},
    "gemma4": {"enable_moe_block": True, "num_experts": EXPERTS, "top_k_experts": 3}
    | {"moe_intermediate_size": 128},
    "glm4v_moe": {"head_dim": 128},
    "glm_moe_dsa": {"indexer_types": ["full", "shared"] * 2, "index_topk_pattern": "FSFS"}
    | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "granitemoehybrid": {"mamba_n_heads": 8, "mamba_d_head": 64, "mamba_d_state": 16}
    | {"layer_types": ["mamba", "attention"] * 2},
    "hunyuan_v1_moe": {"head_dim": 64, "num_experts": EXPERTS, "moe_topk": 3},
    "kolibri1_1": {"index_layers": None, "index_num_heads": 1},
    "lfm2_moe": HYBRID,
    "glm5_next": {"mhc": True, "mla_use_nope": True, "indexer_rope_interleave": True}
    | {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "num_nextn_predict_layers": 0},
    "mimo_v2_flash": {"num_key_value_heads": 2, "swa_num_key_value_heads": 4}
    | {"hybrid_layer_pattern": [0, 1, 1, 1], "moe_layer_freq": [0, 1, 1, 1]}
    | {"swa_num_attention_heads": 4, "swa_head_dim": 192, "swa_v_head_dim": 128}
    | {"sliding_window_size": 24, "add_swa_attention_sink_bias": True, "layernorm_epsilon": 1e-5}
    | {"rope_theta": 5e6, "swa_rope_theta": 1e4, "partial_rotary_factor": 0.334},
    "qwen4_moe": {"output_gate_type": "silu"},
    "qwen4_exp": INDEXER,
    "step3p7": {"sliding_window": 24, "num_sliding_attention_heads": 4}
    | {"use_moe_router_bias": True, "need_fp32_gate": True, "norm_expert_weight": True}
    | {"architectures": ["Step3p5ForCausalLM"], "use_head_wise_attn_gate": True},
}
"""What a kind needs beside those sizes, and keys of its published config that only vLLM reads."""


def shrunk(values, sizes):
    depth, changed = values.get("num_hidden_layers"), {}
    for key, value in values.items():
        if isinstance(value, list) and len(value) == depth:
            kinds = list(dict.fromkeys(map(str, value)))
            value = [value[list(map(str, value)).index(kind)] for kind in kinds][:LAYERS]
            value = (value + value[-1:] * LAYERS)[: sizes.get(r"num_(hidden_)?layers", 1)]
        size = next((size for rule, size in sizes.items() if re.fullmatch(rule, key)), None)
        changed[key] = size if type(value) is int and value > 1 and size is not None else value
        changed[key] = 0 if size == 0 else changed[key]
    return changed


def config_of(kind, **changes):
    model_class = getattr(transformers, CLASSES[kind])
    values = model_class.config_class().to_dict()
    for key in [key for key in values if key.endswith("_config") and key != "text_config"]:
        values[key] = shrunk(values[key], TOWER) if isinstance(values[key], dict) else values[key]
    if kind == "step3p7":
        values["vision_config"] |= {"hidden_size": 64, "num_attention_heads": 2, "mlp_ratio": 2.0}
    text = values.get("text_config", values)
    text.pop("per_layer_config", None)
    text.update(shrunk(text, SIZES))
    for key in "n_group", "num_expert_group":
        text |= {key: 2, "topk_group": 1} if (text.get(key) or 1) > 1 else {}
    text |= (
        {"max_position_embeddings": 512} if text.get("max_position_embeddings", 512) < 512 else {}
    )
    text.update(CHANGES.get(kind, {}) | changes)
    return model_class, model_class.config_class.from_dict(values)


@torch.no_grad()
def save(kind, folder, **changes):
    torch.manual_seed(0)
    model_class, config = config_of(kind, **changes)
    with torch.device("meta"):
        assert model_class._from_config(config).num_parameters() < 3e8, "it did not shrink"
    model = model_class._from_config(config, dtype=torch.float32)
    for key, tensor in model.state_dict().items():
        if key.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), EXPERTS).argsort(1)[:, : tensor.shape[1]])
        elif tensor.is_floating_point() and tensor.dim() > 1:
            tensor.normal_(0, 0.02 if "bias" in key else tensor.shape[-1] ** -0.5)
        elif re.search(r"correction_bias|expert_bias|router.bias", key):
            tensor.uniform_(-0.03, 0.03)
    model.save_pretrained(folder)
    return folder


def as_deepseek_publishes(source, folder):
    """Rewrite DeepSeek-V4 with its published names, FP4 experts and FP8 attention.

    The folder `plain` in it has the same weights, unquantized, as `source` names them.
    """
    torch.manual_seed(0)
    plain, stored = load_file(source / "model.safetensors"), {}
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
    for name, tensor in plain.items():
        new = (
            name.removeprefix("model.")
            .replace("embed_tokens", "embed")
            .replace("hc_head.hc", "hc_head")
        )
        new, scale = new.replace(".attn.norm.", ".attn.kv_norm."), new.replace(".weight", ".scale")
        if ".experts." in name:
            codes = torch.randint(16, tensor.shape)
            powers = torch.randint(120, 123, (len(tensor), tensor.shape[1] // 32))
            plain[name] = values[codes] * torch.exp2(powers - 127.0).repeat_interleave(32, 1)
            tensor = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8).view(torch.int8)
            stored[scale] = powers.to(torch.uint8).view(torch.float8_e8m0fnu)
        elif re.search(r"attn\.(wq_a|wq_b|wkv|wo_b)\.|shared_experts", name):
            tensor = (tensor * 1024).clamp(-448, 448).to(torch.float8_e4m3fn)
            plain[name] = tensor.float() / 1024
            blocks = [size // 128 for size in tensor.shape]
            stored[scale] = torch.full(blocks, 1 / 1024).to(torch.float8_e8m0fnu)
        stored[new] = tensor
    config = json.loads((source / "config.json").read_text())
    fp8 = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "scale_fmt": "ue8m0",
        "activation_scheme": "dynamic",
    }
    config |= {"num_hash_layers": 1, "compress_ratios": [128, 4, 4, 4], "topk_method": "noaux_tc"}
    changes = {
        "expert_dtype": "fp4",
        "quantization_config": fp8 | {"weight_block_size": [128, 128]},
    }
    for place, tensors, own in (
        (folder, stored, config | changes),
        (folder / "plain", plain, config),
    ):
        place.mkdir()
        save_file(tensors, place / "model.safetensors", {"format": "pt"})
        (place / "config.json").write_text(json.dumps(own))
    return folder
