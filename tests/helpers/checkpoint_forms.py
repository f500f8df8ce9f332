"""Tiny checkpoints in forms that the oracle's Transformers does not write.

Each keeps the same function in the folder `plain`, in a form that it reads.
"""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

FP8 = torch.float8_e4m3fn
VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}


def as_qwen3_5(model, folder):
    """From Qwen3-Next: inside a multimodal wrapper, with stacked experts and split projections."""
    model.save_pretrained(folder / "plain")
    config, tensors = model.config, {}
    heads = config.linear_num_key_heads
    group = config.linear_num_value_heads // heads
    key, value = config.linear_key_head_dim, group * config.linear_value_head_dim

    def by_kind(weight, sizes):
        return [part.flatten(0, 1) for part in weight.unflatten(0, (heads, -1)).split(sizes, 1)]

    for name, weight in model.state_dict().items():
        name = name.replace("model.", "model.language_model.")
        if "in_proj_qkvz" in name:
            *qkv, z = by_kind(weight, [key, key, value, value])
            tensors |= {name.replace("qkvz", "qkv"): torch.cat(qkv), name.replace("qkvz", "z"): z}
        elif "in_proj_ba" in name:
            b, a = by_kind(weight, [group, group])
            tensors |= {name.replace("_ba", "_b"): b, name.replace("_ba", "_a"): a}
        elif ".experts." not in name:
            tensors[name] = weight
    for index, layer in enumerate(model.model.layers):
        prefix, experts = f"model.language_model.layers.{index}.mlp.experts", layer.mlp.experts
        both = [torch.cat([e.gate_proj.weight, e.up_proj.weight]) for e in experts]
        tensors[f"{prefix}.gate_up_proj"] = torch.stack(both)
        tensors[f"{prefix}.down_proj"] = torch.stack([e.down_proj.weight for e in experts])
    save_file({n: t.contiguous() for n, t in tensors.items()}, folder / "model.safetensors")

    text = json.loads((folder / "plain/config.json").read_text())
    for name in "architectures", "rope_scaling", "intermediate_size", "mlp_only_layers":
        del text[name]
    rope = {name: text.pop(name) for name in ("rope_theta", "partial_rotary_factor")}
    rope |= {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [3, 3, 2]}
    whole = {
        "architectures": ["Qwen3_5MoeForConditionalGeneration"],
        "model_type": "qwen3_5_moe",
        "text_config": text | {"model_type": "qwen3_5_moe_text", "rope_parameters": rope},
        "vision_config": VISION | {"out_hidden_size": config.hidden_size},
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(whole))
    return folder


def as_exact_in_fp8(source, folder):
    """Unquantized, with weights that lose nothing when vLLM quantizes them on loading."""
    tensors = load_file(source / "model.safetensors")
    for name, weight in tensors.items():
        if name.endswith(("_proj.weight", ".gate.weight")):
            weight[0, 0] = 448 / 1024  # the largest, which sets the scale
            weight.copy_((weight * 1024).clamp(-448, 448).to(FP8).float() / 1024)
    transformers.AutoConfig.from_pretrained(source).save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def as_fp8(source, folder, scheme):
    """`static` has one scale a matrix and scalar input scales. `block` has one for 128 x 128.

    `compressed` is static, in the format of compressed-tensors.
    """
    if scheme == "on loading":
        return as_exact_in_fp8(source, folder)
    tensors, plain = {}, load_file(source / "model.safetensors")
    for name, weight in plain.items():
        tensors[name] = weight
        if not name.endswith(("_proj.weight", "_mqa.weight")):
            continue
        if scheme != "block":
            # One scale for all, so that vLLM need not round again when it fuses them.
            scales = spread = tensors[f"{name}_scale"] = torch.tensor(2.0**-10)
            tensors[name.replace(".weight", ".input_scale")] = torch.tensor(2.0**-4)
        else:
            blocks = torch.nn.functional.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0]
            scales = tensors[f"{name}_scale_inv"] = blocks / 448
            spread = torch.kron(scales, torch.ones(128, 128))[: len(weight), : weight.shape[1]]
        tensors[name] = (weight / spread).clamp(-448, 448).to(FP8)
        plain[name] = tensors[name].float() * spread

    config = transformers.AutoConfig.from_pretrained(source)
    config.save_pretrained(folder / "plain")
    save_file(plain, folder / "plain/model.safetensors", {"format": "pt"})
    config.quantization_config = {"quant_method": "fp8", "activation_scheme": "static"}
    routers = [name.removesuffix(".weight") for name in plain if name.endswith(".gate.weight")]
    config.quantization_config["ignored_layers"] = ["lm_head", *routers]
    if scheme == "block":
        config.quantization_config |= {
            "activation_scheme": "dynamic",
            "weight_block_size": [128] * 2,
        }
    if scheme == "compressed":
        static = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
        group = {"targets": ["Linear"], "weights": static, "input_activations": static}
        config.quantization_config = {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "config_groups": {"group_0": group},
            "ignore": ["lm_head", *routers],
        }
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    return folder
