"""Small seeded checkpoints of each supported architecture."""

import copy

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
QWEN3_5_ROPE = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
    | {"mrope_interleaved": True, "mrope_section": [3, 3, 2]}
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
QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
QWEN_VISION |= {"out_hidden_size": COMMON["hidden_size"], "num_position_embeddings": 16}
WRAPPERS = {
    "qwen3_5_moe": ("Qwen3_5MoeForConditionalGeneration", {"vision_config": QWEN_VISION}),
}
"""The multimodal models: each one's class, and its configuration beside `text_config`."""
VARIANTS = {
    "grouped": GLM | GROUPS | {"model_type": "glm4_moe"},
    # FP8 in blocks needs multiples of 128.
    "wide_experts": MODELS["qwen3_moe"]
    | {"model_type": "qwen3_moe", "moe_intermediate_size": 256, "intermediate_size": 384},
}
DENSE = ["granite", "llama", "mistral", "qwen2", "qwen3"]
WITH_EXPERTS = [*(name for name in MODELS if name not in DENSE), "grouped"]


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


@torch.no_grad()
def save(name, folder, seed=0, **overrides):
    torch.manual_seed(seed)
    given = COMMON | (MODELS | VARIANTS)[name] | overrides
    model = _built(given.pop("model_type", name), given)
    for key, weight in model.named_parameters():
        # Unequal channels and layers, so that sums in the wrong order or place cannot pass.
        if "norm" in key:
            weight.uniform_(0.3, 1.7)
        elif key.endswith(("_proj.bias", "_proj_bias", "router.bias")) and name == "gpt_oss":
            weight.normal_(0, 0.1)
        elif key.endswith("A_log"):  # as trained, so that a state outlives its token
            weight.uniform_(-4, -2)
        elif key.endswith("sinks"):
            weight.normal_(1, 1)
        elif key.endswith(("v_proj.weight", "up_proj.weight", "gate_up_proj")):
            weight *= torch.rand(*weight.shape[:-1], 1) + 0.5
    for key, buffer in model.named_buffers():
        if key.endswith("e_score_correction_bias"):
            buffer.uniform_(-0.1, 0.1)
    return publish(model, folder, given)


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
    settings.write_text(
        settings.read_text().replace("TokenizersBackend", "PreTrainedTokenizerFast")
    )
    return folder
