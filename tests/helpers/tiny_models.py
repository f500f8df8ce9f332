"""Small seeded checkpoints of each supported architecture."""

import copy
from unittest.mock import patch

import pytest
import tokenizers
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from helpers.published import publish

VOCABULARY = 512
STOP_TOKENS = list(range(3, VOCABULARY, 16))
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 288,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.06,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# With 16 experts and top-2, batches of one or two tokens take vLLM's path without sorting.
QWEN_EXPERTS = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.1}
# Sigmoid scores with a bias, shared experts, a scaled output and a plain torch.nn.Linear as gate.
GLM = {
    "head_dim": 64,
    "moe_intermediate_size": 96,
    "n_routed_experts": 16,
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 0,
}
GROUPS = {"n_group": 4, "topk_group": 2}
# The GPU's kernels take only these sizes of latent and rotary key.
DEEPSEEK = GROUPS | {
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 96,
    "n_routed_experts": 16,
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 0,
}
QWEN3_NEXT = QWEN_EXPERTS | {
    "head_dim": 64,
    "shared_expert_intermediate_size": 160,
    "full_attention_interval": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_interleaved": True}
QWEN3_5_ROPE = {
    "rope_parameters": MROPE | {"partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]}
}
MODELS = {
    "qwen3_moe": QWEN_EXPERTS | {"head_dim": 64, "norm_topk_prob": True, "mlp_only_layers": [0]},
    "qwen2_moe": QWEN_EXPERTS | {"shared_expert_intermediate_size": 160},
    "granitemoe": GRANITE | {"num_local_experts": 16, "tie_word_embeddings": True},
    "granite": GRANITE,
    "llama": {},
    "mistral": {"sliding_window": 24, "head_dim": 64},
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "mixtral": {
        "num_key_value_heads": 1,
        "num_local_experts": 8,
        "intermediate_size": 96,
        "head_dim": 64,
    },
    "olmoe": {
        "num_experts": 16,
        "num_experts_per_tok": 2,
        "intermediate_size": 96,
        "num_key_value_heads": 4,
    },
    "glm4_moe": GLM,
    "deepseek_v2": DEEPSEEK | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    "deepseek_v3": DEEPSEEK
    | {"q_lora_rank": 128, "topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "hunyuan_v1_moe": {
        "num_experts": 16,
        "intermediate_size": 128,
        "head_dim": 64,
        "use_qk_norm": True,
        "use_mixed_mlp_moe": True,
        "moe_topk": [2] * 3,
        "moe_intermediate_size": [128] * 3,
        "num_shared_expert": [1] * 3,
    },
    "gpt_oss": {
        "num_local_experts": 16,
        "num_experts_per_tok": 2,
        "intermediate_size": 96,
        "sliding_window": 24,
        "max_position_embeddings": 131072,
    },
    "qwen3_next": QWEN3_NEXT,
    "qwen3_5_moe": QWEN3_NEXT | QWEN3_5_ROPE,
}
V3 = MODELS["deepseek_v3"]
UNGROUPED = {"n_group": 1, "topk_group": 1, "qk_nope_head_dim": 96, "v_head_dim": 64}
UNGROUPED |= {"rms_norm_eps": 1e-6}  # which Transformers gives the latents' norms, whatever is set
# With few scorers, many tokens would tie at a score of 0.
SPARSE = {"index_topk": 40, "index_n_heads": 32, "index_head_dim": 128}
GEMMA = {
    "head_dim": 64,
    "sliding_window": 24,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "tie_word_embeddings": True,
}
GEMMA4 = GEMMA | {"global_head_dim": 128, "final_logit_softcapping": 30.0}
NEMOTRON = {
    "hybrid_override_pattern": "ME*E",
    "num_hidden_layers": 4,
    "head_dim": 64,
    "mamba_num_heads": 8,
    "mamba_head_dim": 32,
    "n_groups": 2,
    "ssm_state_size": 16,
    "chunk_size": 16,
    "norm_eps": 1e-5,
    "rescale_prenorm_residual": False,
    "moe_intermediate_size": 96,
    "moe_shared_expert_intermediate_size": 160,
    "n_routed_experts": 16,
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 2.5,
}
RECENT = {
    "minimax_m2": {
        "num_local_experts": 16,
        "num_experts_per_tok": 2,
        "intermediate_size": 96,
        "head_dim": 64,
        "rotary_dim": 32,
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
    },
    "glm4_moe_lite": V3 | UNGROUPED,
    "glm_moe_dsa": V3 | UNGROUPED | SPARSE | {"indexer_rope_interleave": True},
    "deepseek_v32": V3 | SPARSE,
    "kimi_k25": V3 | UNGROUPED,
    "gemma4": GEMMA4
    | {"enable_moe_block": True, "num_experts": 16, "top_k_experts": 2, "moe_intermediate_size": 96}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
    "nemotron_h": NEMOTRON,
    "llama4": {
        "num_local_experts": 16,
        "num_experts_per_tok": 1,
        "interleave_moe_layer_step": 2,
        "num_hidden_layers": 4,
        "intermediate_size": 96,
        "intermediate_size_mlp": 288,
        "head_dim": 64,
        "attention_chunk_size": 32,
    },
    "qwen3_vl_moe": QWEN_EXPERTS
    | {"head_dim": 64, "norm_topk_prob": True}
    | {"rope_parameters": MROPE | {"mrope_section": [11, 11, 10]}},
    "ernie4_5_moe": {
        "moe_num_experts": 16,
        "moe_k": 3,
        "moe_intermediate_size": 96,
        "moe_num_shared_experts": 2,
        "intermediate_size": 384,
        "tie_word_embeddings": True,
    },
    "qwen3_5": {k: v for k, v in QWEN3_NEXT.items() if "expert" not in k and "moe" not in k}
    | QWEN3_5_ROPE,
    "gemma3": GEMMA | {"query_pre_attn_scalar": 64},
    "gemma3_text": GEMMA | {"query_pre_attn_scalar": 64},
    "phi3": {"pad_token_id": 0, "original_max_position_embeddings": 512},
}
"""Most tests take these only under --slow, and leave them to test_families.py."""
MODELS |= RECENT
SMALL_TOWER = {"hidden_size": 32, "intermediate_size": 32}
SMALL_TOWER |= {"num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
QWEN_VISION |= {"out_hidden_size": COMMON["hidden_size"], "num_position_embeddings": 16}
LLAMA4_VISION = SMALL_TOWER | {"image_size": 28, "intermediate_size": 128, "vision_output_dim": 32}
LLAMA4_VISION |= {"projector_input_dim": 32, "projector_output_dim": 32}
WRAPPERS = {
    "qwen3_5_moe": ("Qwen3_5MoeForConditionalGeneration", {"vision_config": QWEN_VISION}),
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", {"vision_config": QWEN_VISION}),
    "qwen3_vl_moe": (
        "Qwen3VLMoeForConditionalGeneration",
        {"vision_config": QWEN_VISION | {"deepstack_visual_indexes": [0]}},
    ),
    "kimi_k25": (
        "Kimi_K25ForConditionalGeneration",
        {"vision_config": SMALL_TOWER, "projection_hidden_size": 32},
    ),
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        {"vision_config": SMALL_TOWER | {"image_size": 32, "vision_use_head": False}}
        | {"mm_tokens_per_image": 4},
    ),
    "gemma4": (
        "Gemma4ForConditionalGeneration",
        {"vision_config": SMALL_TOWER | {"num_key_value_heads": 2, "position_embedding_size": 16}},
    ),
    "llama4": ("Llama4ForConditionalGeneration", {"vision_config": LLAMA4_VISION}),
}
"""The multimodal models: each one's class, and its configuration beside `text_config`."""
VARIANTS = {
    "grouped": GLM | GROUPS | {"model_type": "glm4_moe"},
    # FP8 in blocks needs multiples of 128.
    "wide_experts": MODELS["qwen3_moe"]
    | {"model_type": "qwen3_moe", "moe_intermediate_size": 256, "intermediate_size": 384},
    "nemotron_latent": NEMOTRON | {"model_type": "nemotron_h", "moe_latent_size": 128},
    "nemotron_dense": NEMOTRON | {"model_type": "nemotron_h", "hybrid_override_pattern": "M-*-"},
    # As E2B: an embedding for each layer, and two layers that read the cache of earlier ones.
    "gemma4_dense": GEMMA4
    | {"model_type": "gemma4", "num_hidden_layers": 4, "num_kv_shared_layers": 2}
    | {"layer_types": ["sliding_attention", "full_attention"] * 2, "use_double_wide_mlp": True}
    | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCABULARY},
    "glm4_draft": GLM | {"model_type": "glm4_moe", "num_nextn_predict_layers": 1},
    "qwen3_5_draft": MODELS["qwen3_5_moe"]
    | {"model_type": "qwen3_5_moe", "mtp_num_hidden_layers": 1},
}
DENSE = ["granite", "llama", "mistral", "qwen2", "qwen3"]
RECENT_VARIANTS = ["nemotron_latent", "nemotron_dense", "gemma4_dense"]
RECENT_DENSE = ["qwen3_5", "gemma3", "gemma3_text", "phi3", "nemotron_dense", "gemma4_dense"]
WITH_EXPERTS = [*(name for name in MODELS if name not in DENSE + RECENT_DENSE), "grouped"]


def cases(names, slow=(*RECENT, *RECENT_VARIANTS)):
    """As a test's parameters."""
    return [pytest.param(name, marks=[pytest.mark.slow] * (name in slow)) for name in names]


def architecture(name):
    """Of an entry of MODELS."""
    kind = WRAPPERS[name][0] if name in WRAPPERS else MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[name]
    return kind.replace("Kimi_K25", "KimiK25")


def _built(model_type, given):
    given = copy.deepcopy(given)
    if model_type in WRAPPERS:
        kind, around = WRAPPERS[model_type]
        tied = {"tie_word_embeddings": given.get("tie_word_embeddings", False)}
        given = copy.deepcopy(around) | tied | {"text_config": given}
    else:
        kind = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]
    kind = getattr(transformers, kind)
    return kind(kind.config_class(**given))


# vLLM renames this class's model type once the process has read DeepSeek-V3.2's or Kimi's config.
@patch.object(transformers.DeepseekV3Config, "model_type", "deepseek_v3")
@torch.no_grad()
def save(name, folder, seed=0, **overrides):
    torch.manual_seed(seed)
    given = COMMON | (MODELS | VARIANTS)[name] | overrides
    model = _built(given.pop("model_type", name), given)
    for key, weight in model.named_parameters():
        # Unequal channels and layers, so that sums in the wrong order or place cannot pass.
        if "norm" in key or key.endswith(("router.scale", "per_expert_scale", "mixer.D")):
            weight.uniform_(0.3, 1.7)
            if "k_norm" in key and name.startswith("gemma4"):  # its scores have no other scale
                weight /= 8
        elif key.endswith(("_proj.bias", "_proj_bias", "router.bias")) and name == "gpt_oss":
            weight.normal_(0, 0.1)
        elif key.endswith("A_log"):  # as trained, so that a state outlives its token
            weight.uniform_(-4, -2)
        elif key.endswith("sinks"):
            weight.normal_(1, 1)
        elif key.endswith(("v_proj.weight", "up_proj.weight", "gate_up_proj")):
            weight *= torch.rand(*weight.shape[:-1], 1) + 0.5
    for key, tensor in model.state_dict().items():
        if key.endswith("e_score_correction_bias"):
            tensor.uniform_(-0.1, 0.1)
        elif key.endswith("layer_scalar"):
            tensor.uniform_(0.6, 1.2)
    return publish(model, folder, given)


def widened(name):
    """Overrides for `save` that give widths which 4-bit kernels take."""
    given = COMMON | (MODELS | VARIANTS)[name]
    keys = [key for key in given if "intermediate_size" in key and isinstance(given[key], int)]
    return {key: -(-given[key] // 128) * 128 for key in keys}


def save_chat_model(folder, thinks):
    """A Qwen3MoE with a tokenizer of words w0, w1 and so on. One token in 16 ends an answer."""
    save("qwen3_moe", folder)
    transformers.GenerationConfig(eos_token_id=[2, *STOP_TOKENS]).save_pretrained(folder)
    tags = {4: "<think>", 5: "</think>"} if thinks else {}
    vocabulary = {tags.get(token, f"w{token}"): token for token in range(VOCABULARY)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.add_tokens(list(tags.values()))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    tokenizer.chat_template = (
        "{% for m in messages %}w6 {{ m.content }} {% endfor %}"
        "{% if add_generation_prompt %}w7" + " <think>" * thinks + "{% endif %}"
    )
    tokenizer.save_pretrained(folder)
    settings = folder / "tokenizer_config.json"  # with the name that Transformers 4 knows too
    known = settings.read_text().replace("TokenizersBackend", "PreTrainedTokenizerFast")
    settings.write_text(known)
    return folder
