"""Conversations get the token ids that vLLM's server gives them."""

import copy
import json
from datetime import datetime
from importlib.resources import files

import pandas as pd
import pytest

from helpers.chat_models import (
    TEMPLATE,
    config_of,
    prompt_ids,
    prompt_texts,
    save_byte_model,
    save_config,
)
from helpers.processes import write_jsonl
from vllm_calib import CalibError
from vllm_calib.data.files import Data, Source
from vllm_calib.data.tokenizer import load_tokenizer
from vllm_calib.passes.prompts import tokenized
from vllm_calib.passes.run.trace_rows import think_tags

pytestmark = pytest.mark.usefixtures("imports_done")
ASK, REPLY = {"role": "user", "content": "How heavy?"}, {"role": "assistant", "content": "2 kg"}


def with_tool(name, argument, as_text=json.dumps):
    properties = {argument: {"type": "string"}}
    function = {"name": name, "description": "Finds out", "parameters": {"properties": properties}}
    call = {"name": name, "arguments": as_text({argument: "wax"})}
    messages = [
        ASK,
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"id": "call_123456789", "type": "function", "function": call}],
        },
        {"role": "tool", "tool_call_id": "call_123456789", "content": "2"},
        REPLY,
    ]
    return {"messages": messages, "tools": [{"type": "function", "function": function}]}


def served(config, record):
    """By the request and the renderer of `vllm serve`."""
    from vllm.config import DeviceConfig, VllmConfig
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.renderers.registry import renderer_from_config
    from vllm.utils.mistral import is_mistral_tokenizer, mt

    whole = VllmConfig(device_config=DeviceConfig("cpu"))
    whole.model_config = config
    renderer = renderer_from_config(whole)
    is_open = record["messages"][-1]["role"] != "assistant"
    request = ChatCompletionRequest(**copy.deepcopy(record), add_generation_prompt=is_open)
    if is_mistral := is_mistral_tokenizer(renderer.tokenizer):
        mt.truncate_tool_call_ids(request)
    tools = request.tools and [tool.model_dump() for tool in request.tools]
    given = {"tools": tools, "tokenize": is_mistral, "enable_thinking": True}
    chat = request.build_chat_params(None, "auto").with_defaults(given)
    _, (prompt,) = renderer.render_chat([request.messages], chat, request.build_tok_params(config))
    return prompt["prompt_token_ids"]


def assert_as_served(config, records, folder):
    found = prompt_ids(config, write_jsonl(folder / "a.jsonl", records))
    assert found == [served(config, record) for record in records]


@pytest.fixture(scope="module")
def config(tmp_path_factory, imports_done):
    return config_of(save_byte_model(tmp_path_factory.mktemp("model")))


def test_tools_and_reasoning_are_rendered_as_the_server_does(config, tmp_path):
    thought = {"messages": [ASK, REPLY | {"reasoning": "Weigh it."}]}
    assert_as_served(config, [with_tool("weigh", "thing"), thought, {"messages": [ASK]}], tmp_path)
    as_objects, as_text = with_tool("weigh", "thing", dict), with_tool("weigh", "thing")
    as_text["tools"] = json.dumps(as_text["tools"])
    bare = as_objects | {"tools": [as_objects["tools"][0]["function"]]}
    spelled = [{"messages": [ASK, REPLY | {k: "Hm"}]} for k in ("reasoning_content", "thinking")]
    path = write_jsonl(tmp_path / "b.jsonl", [as_objects, as_text, bare, *spelled])
    calling = (
        f"<tools>{json.dumps(as_objects['tools'])}</tools><user>How heavy?</user>"
        '<assistant><call>weigh{"thing": "wax"}</call></assistant>'
        "<tool>2</tool><assistant>2 kg</assistant>"
    )
    thinking = "<user>How heavy?</user><assistant><think>Hm</think>2 kg</assistant>"
    assert prompt_texts(config, path) == [calling] * 3 + [thinking] * 2


def test_a_table_adds_no_keys_of_other_rows(config, tmp_path):
    records = [with_tool("weigh", "thing", dict), with_tool("find", "place", dict)]
    expected = prompt_texts(config, write_jsonl(tmp_path / "a.jsonl", records))
    (tmp_path / "set").mkdir()
    pd.DataFrame(records).to_parquet(parquet := tmp_path / "set" / "train.parquet")
    pd.read_parquet(parquet).to_pickle(tmp_path / "a.pkl")
    for place in parquet, f"hf:{parquet.parent}", tmp_path / "a.pkl":
        assert prompt_texts(config, place, allow_pickle=True) == expected


def test_a_role_that_the_template_would_drop_is_an_error(config, tmp_path):
    rows = [{"messages": [ASK]}, {"messages": [ASK, ASK | {"role": "Critic"}, REPLY]}]
    with pytest.raises(CalibError, match=r"a.jsonl:2: .* drop message 2, whose role is 'critic'"):
        prompt_ids(config, write_jsonl(tmp_path / "a.jsonl", rows))


def test_other_parts_that_a_template_leaves_out_are_told(tmp_path, capsys):
    plain = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}"
    config = config_of(save_byte_model(tmp_path / "model", plain + "{% endfor %}"))
    rows = [{"messages": [ASK, REPLY | {"reasoning": "Hm"}]}] * 2
    assert prompt_texts(config, write_jsonl(tmp_path / "a.jsonl", rows)) == ["How heavy?2 kg"] * 2
    assert "template leaves out reasoning in 2 rows" in capsys.readouterr().err
    config = config_of(
        save_byte_model(tmp_path / "other", "{{ messages | map(attribute='content') | join }}")
    )
    prompt_ids(config, write_jsonl(tmp_path / "a.jsonl", [with_tool("weigh", "thing")]))
    told = capsys.readouterr().err
    assert "leaves out tool calls in 1 rows" in told
    assert "leaves out tools in 1 rows" in told


def test_a_template_s_clock_stands_still(tmp_path):
    template = """
    {% macro day() %}{{ strftime_now("%A %-d %B, 100%%d") }}{% endmacro %}
    {% if strftime_now is defined %}{{ day() + strftime_now('|%Y-%m-%d %H:%M') }}{% endif %}
    {{- messages[0].content }}"""
    config = config_of(save_byte_model(tmp_path / "model", template))
    data = Data(Source(write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Hi"}])))
    found = tokenized(data, config, tmp_path, 512, now=datetime(2024, 2, 9, 23, 59))
    (prompt,) = found.spool
    assert bytes(prompt.ids.tolist()) == b"\nFriday 9 February, 100%d|2024-02-09 23:59Hi"
    assert found.facts.template_time == "2024-02-09T23:59:00"


@pytest.mark.parametrize("beside", ["consolidated.safetensors", "model.safetensors"])
def test_mistral_s_own_tokenizer(beside, tmp_path):
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.protocol.instruct.validator import ValidationMode
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    folder = save_config(tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config |= {"architectures": ["MistralForCausalLM"], "model_type": "mistral"}
    (folder / "config.json").write_text(json.dumps(config))
    tekken = json.loads((files("mistral_common") / "data/tekken_240718.json").read_bytes())
    tekken["config"] |= {"default_vocab_size": 2000, "num_vocab_tokens": 1000}
    (folder / "tekken.json").write_text(json.dumps(tekken | {"vocab": tekken["vocab"][:1000]}))
    (folder / beside).touch()
    config, theirs = config_of(folder), MistralTokenizer.from_file(folder / "tekken.json")

    (tmp_path / "a.txt").write_text("Wax melts.")
    rows = write_jsonl(tmp_path / "a.jsonl", [{"prompt": ASK["content"]}, {"text": "Wax melts."}])
    chat = theirs.encode_chat_completion(ChatCompletionRequest(messages=[ASK])).tokens
    text = theirs.instruct_tokenizer.tokenizer.encode("Wax melts.", bos=True, eos=False)
    assert prompt_ids(config, [rows, tmp_path / "a.txt"]) == [chat, text, text]
    assert think_tags(load_tokenizer(config)) is None
    calling = with_tool("weigh", "thing")
    if beside.startswith("consolidated"):
        assert_as_served(config, [calling | {"messages": calling["messages"][:-1]}], tmp_path)

    theirs = MistralTokenizer.from_file(folder / "tekken.json", mode=ValidationMode.finetuning)
    whole = [{"messages": [ASK, REPLY]}, calling, calling | {"messages": calling["messages"][:2]}]
    short_ids = json.loads(json.dumps(whole).replace("call_1", "1"))
    requests = [ChatCompletionRequest.from_openai(**record) for record in short_ids]
    expected = [theirs.encode_chat_completion(request).tokens for request in requests]
    assert prompt_ids(config, write_jsonl(rows, whole)) == expected


def test_a_template_that_is_a_program(tmp_path):
    config = config_of(save_byte_model(tmp_path / "model", None), tokenizer_mode="deepseek_v32")
    thought = {"messages": [ASK, REPLY | {"reasoning": "Weigh it."}]}
    assert_as_served(config, [{"messages": [ASK]}, thought], tmp_path)
    (text,) = prompt_texts(config, write_jsonl(tmp_path / "b.jsonl", [{"messages": [ASK, REPLY]}]))
    assert "</think>2 kg" in text


def test_a_template_that_only_the_processor_has(tmp_path):
    folder = save_byte_model(tmp_path / "model", None)
    rows = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Hi"}])
    with pytest.raises(CalibError, match="the model has none"):
        prompt_ids(config_of(folder), rows)
    folder = folder.rename(tmp_path / "with-processor")
    processor = {"processor_class": "LlavaProcessor", "image_processor_type": "CLIPImageProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    assert prompt_texts(config_of(folder), rows) == ["<user>Hi</user><assistant>"]


def test_a_model_without_a_tokenizer(tmp_path):
    with pytest.raises(CalibError, match="cannot load the tokenizer"):
        load_tokenizer(config_of(save_config(tmp_path / "model")))
