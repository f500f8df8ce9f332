"""Save a model as its makers published theirs, which is not always what Transformers 5 writes."""

import json

STACKED = ("qwen3_5_moe",)
"""Their experts are published as Transformers holds them in memory."""
WITH_ROPE_PARAMETERS = ("qwen3_5_moe",)
"""Those that were published after Transformers 5."""


def publish(model, folder, given):
    """`given` has the language model's settings, under their published keys."""
    kind = model.config.model_type
    model.save_pretrained(folder, save_original_format=kind not in STACKED)
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    for published, saved in model.config.get_text_config().attribute_map.items():
        if published in given and saved in text:
            text[published] = text.pop(saved)
    if kind not in WITH_ROPE_PARAMETERS:
        _flatten_rope(text)
    # Transformers drops the keys from which it derives others.
    text |= {key: value for key, value in given.items() if key not in text}
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder


def _flatten_rope(text):
    rope = text.pop("rope_parameters")
    text |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    text["rope_scaling"] = None if rope == {"rope_type": "default"} else rope
