"""compare, beside the same figures from Transformers in float64."""

import json
import shutil
from functools import partial

import pytest
import torch

import vllm_calib
from helpers import forked, tiny_models
from helpers.checks.stream_checks import write_rows
from helpers.logprobs import PROMPTS
from helpers.model_outputs import tensors_of
from helpers.oracles import oracle
from helpers.oracles.rounding import expand
from helpers.processes import write_jsonl

# Unequal lengths, and steps that split a prompt.
ROWS = [ids[: 60 - 7 * index] for index, ids in enumerate(PROMPTS)]
FLAGS = "--dtype", "float32", "--max-num-batched-tokens", 32, "--max-num-seqs", 4
FLAGS += "--gpu-memory-utilization", 0.05, "--kv-cache-memory-bytes", 1 << 24


@torch.no_grad()
def logprobs(model):
    model = oracle.load(model)
    return torch.cat([model(torch.tensor([ids])).logits[0, :-1].log_softmax(1) for ids in ROWS])


def compared(folder, *words):
    rows = [{"prompt_token_ids": ids} for ids in [*ROWS, [7]]]
    files = "--data", write_jsonl(folder / "ids.jsonl", rows), "--out", folder / "found.json"
    ended = forked.command("compare", *words, *files, *FLAGS)
    return ended, json.loads(files[-1].read_text()) if files[-1].exists() else None


@pytest.mark.parametrize(("top_k", "layers"), [(0, "auto"), (40, "auto"), (40, 2)])
def test_it_equals_the_oracle(top_k, layers, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")
    models = [tiny("qwen3_moe"), tiny("qwen3_moe", 1), tiny("qwen3_moe")]
    broken = shutil.copytree(tiny("llama"), tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"no tensors")
    models[1:1] = [broken, tiny("llama")] if top_k else []
    ended, found = compared(
        tmp_path, *models, *["--top-k", top_k] * bool(top_k), "--stream-layers", layers
    )

    assert ended.status == (1 if top_k else 0)
    assert ("top 40 tokens" in ended.output, found["kl_top_k"]) == (bool(top_k), top_k or None)
    targets, p = torch.tensor([i for ids in ROWS for i in ids[1:]]), logprobs(models[0])
    assert found["data"]["scored_tokens"] == len(targets)
    top = p.topk(top_k or 512).indices

    def pooled(x):
        kept = x.gather(1, top).exp()
        return torch.cat([kept, 1 - kept.sum(1, keepdim=True)], 1) if top_k else kept

    for model, row in zip(models, found["models"], strict=True):
        assert ("error" in row) == (model == broken)
        if model == broken:
            continue
        q = logprobs(model)
        perplexity = float(torch.nn.NLLLoss()(q, targets).exp())
        assert row["perplexity"] == pytest.approx(perplexity, rel=1e-4)
        assert f"{row['perplexity']:.3f}" in ended.output
        if row is not found["models"][0]:
            kl = torch.nn.functional.kl_div(pooled(q).log(), pooled(p), reduction="batchmean")
            assert row["kl"] == pytest.approx(float(kl), rel=1e-4, abs=1e-6)
            each = (pooled(p) * (pooled(p).log() - pooled(q).log())).sum(1)
            quantiles = [float(each.quantile(share)) for share in (0.5, 0.99)]
            assert [row["kl_median"], row["kl_p99"]] == pytest.approx(quantiles, rel=1e-3, abs=1e-5)
            assert row["top1_agreement"] == (p.argmax(1) == q.argmax(1)).double().mean()
            assert (row["kl_error"] > 1e-6) == (model != models[0])


def test_a_candidate_that_vllm_would_reload_wrongly(tiny, tmp_path):
    models = tiny("gemma4"), tiny("gemma4", 2)
    _, found = compared(tmp_path, *models, "--top-k", 0, "--language-model-only")
    p, q = map(logprobs, models)
    kl = torch.nn.functional.kl_div(q, p.exp(), reduction="batchmean")
    assert found["models"][1]["kl"] == pytest.approx(float(kl), rel=1e-4)


def test_another_vocabulary_is_refused(tiny, chat_model, tmp_path):
    wider = tiny_models.save("llama", tmp_path / "wider", vocab_size=640)
    for models in (tiny("llama"), wider), (chat_model(True), chat_model(False)):
        ended, found = compared(tmp_path, *models)
        assert (ended.status, found) == (1, None)
        assert "different vocabularies" in ended.output


def test_in_a_chat_only_the_answers_count(chat_model, tmp_path):
    """The tiny template puts w6 before each message, which is then the end of the turn before."""
    model, turns = chat_model(False), ["w10 w11 w12", "w20 w21", "w30", "w40 w41 w42"]
    roles = ["user", "assistant"] * 2
    chat = [{"role": role, "content": text} for role, text in zip(roles, turns, strict=True)]
    data = write_jsonl(tmp_path / "chat.jsonl", [{"messages": chat}])
    result = vllm_calib.compare(model, [model], data, run_with="transformers")
    ids = torch.tensor([6, 10, 11, 12, 6, 20, 21, 6, 30, 6, 40, 41, 42])
    answers = torch.tensor([5, 6, 7, 10, 11, 12])
    logits = oracle.load(model)(ids[None]).logits[0, answers - 1].detach()
    assert result["data"]["scored_tokens"] == len(answers)
    loss = torch.nn.functional.cross_entropy(logits, ids[answers])
    assert result["models"][0]["perplexity"] == pytest.approx(float(loss.exp()), rel=1e-4)


def test_nvfp4_is_scored_with_its_inputs_rounded(wide, tmp_path):
    """The oracle rounds with vLLM's own emulation of Blackwell."""
    from vllm.model_executor.layers.quantization.utils import nvfp4_emulation_utils as emulation

    model, out, data = wide("llama"), tmp_path / "out", write_rows(tmp_path)
    vllm_calib.compress(model, data, out, scheme="nvfp4", check=False)
    plain, stored = oracle.load(expand(out, tmp_path / "plain")), tensors_of(out)

    def rounded(scale, module, arguments):
        levels, scales = emulation.ref_nvfp4_quant(arguments[0][0].float(), scale, 16)
        return (levels * (scales / scale).repeat_interleave(16, 1))[None].to(arguments[0].dtype)

    for name, module in plain.named_modules():
        if (scale := stored.get(f"{name}.input_global_scale")) is not None:
            module.register_forward_pre_hook(partial(rounded, scale))
    with torch.no_grad():
        q = torch.cat([plain(torch.tensor([ids])).logits[0, :-1].log_softmax(1) for ids in ROWS])
    expected = torch.nn.functional.kl_div(q, logprobs(model).exp(), reduction="batchmean")
    _, found = compared(tmp_path, model, out, tmp_path / "plain")
    with_inputs, without = (row["kl"] for row in found["models"][1:])
    assert with_inputs == pytest.approx(float(expected), rel=0.02) and with_inputs > 1.3 * without


def test_kl_is_given_by_domain_and_by_position(tmp_path, imports_done):
    models = [
        tiny_models.save("llama", tmp_path / str(seed), seed, max_position_embeddings=2048)
        for seed in (0, 1)
    ]
    long = [token for ids in PROMPTS * 3 for token in ids][:1100]
    rows = [{"prompt_token_ids": long, "domain": "a"}, {"prompt_token_ids": ROWS[0], "domain": "b"}]
    data = write_jsonl(tmp_path / "ids.jsonl", rows)
    shapes = set()

    def note(module, _, output):
        if isinstance(module, torch.nn.Linear):
            shapes.add(output.shape)

    with torch.nn.modules.module.register_module_forward_hook(note):
        row = vllm_calib.compare(models[0], models[1:], data, run_with="transformers")["models"][1]
    with torch.no_grad():
        p, q = (oracle.load(x)(torch.tensor([long])).logits[0, :-1].log_softmax(1) for x in models)
    each = (p.exp() * (p - q)).sum(1)
    assert row["domains"]["a"]["kl"] == pytest.approx(float(each.mean()), rel=1e-4)
    assert row["domains"]["b"]["scored_tokens"] == 59
    # All logits of a long prompt would not fit a GPU.
    assert max(shape[-2] for shape in shapes if shape[-1] == p.shape[1]) == 64
    assert [span["stop"] for span in row["by_position"]] == [256, 512, 1024, 2048]
    assert row["by_position"][2]["kl"] == pytest.approx(float(each[511:1023].mean()), rel=1e-4)
