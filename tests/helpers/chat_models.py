"""Folders with a config and a tokenizer, but no weights: enough to turn data into prompts."""

import json
from pathlib import Path

import tokenizers
import transformers

from vllm_calib.data.files import Data, Source
from vllm_calib.engine.launch import read_model_config
from vllm_calib.passes.prompts import tokenized

TEMPLATE = """\
{% if tools %}<tools>{{ tools | tojson }}</tools>{% endif %}
{% for m in messages %}
{% if m.role in ('system', 'user', 'tool') %}<{{ m.role }}>{{ m.content }}</{{ m.role }}>
{%- elif m.role == 'assistant' %}<assistant>
{%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls or [] %}
<call>{{ call.function.name }}{{ call.function.arguments | tojson }}</call>
{%- endfor %}</assistant>
{%- endif %}
{% endfor %}
{% if add_generation_prompt %}<assistant>{% endif %}"""
"""Like Qwen3's, it passes over a role that it does not know."""
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "torch_dtype": "float32",
    "vocab_size": 2000,
    "max_position_embeddings": 4096,
}


def save_config(folder):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return folder


def save_byte_model(folder, template=TEMPLATE):
    """A token's id is its byte, so prompts can be read without any tokenizer."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    each_byte = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    each_byte.decoder = tokenizers.decoders.ByteFallback()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=each_byte)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(save_config(folder))
    return folder


def config_of(folder, **arguments):
    return read_model_config(str(folder), arguments)


def prompt_ids(config, path, **reading):
    found = tokenized(Data(Source(path, **reading)), config, Path(config.model), 512, progress=True)
    return [prompt.ids.tolist() for prompt in found.spool]


def prompt_texts(config, path, **reading):
    """For a model of `save_byte_model`."""
    return [bytes(ids).decode() for ids in prompt_ids(config, path, **reading)]
