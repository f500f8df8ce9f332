"""What a checkpoint predicts, and the runs that exports start from."""

import random

import numpy as np
import torch
from safetensors.torch import load_file

from helpers import traffic
from helpers.processes import write_jsonl
from vllm_calib import calibrate, cli

RNG = random.Random(5)
PROMPTS = [RNG.choices(range(512), k=60) for _ in range(8)]
DOMAINS = ["code", "prose"] * 4
HELD_OUT = RNG.choices(range(512), k=100)


def calibrated(model, out, prompts=PROMPTS, **options):
    out.mkdir()
    rows = [{"prompt_token_ids": p, "domain": d} for p, d in zip(prompts, DOMAINS, strict=False)]
    calibrate(model, write_jsonl(out / "ids.jsonl", rows), out, **options)
    return out


def command(*words):
    return cli.main([str(word) for word in words])


def tensors_of(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


@torch.no_grad()
def transformers_logprobs(model):
    return model(torch.tensor([HELD_OUT])).logits[0, :-1].log_softmax(1).numpy()


def vllm_logprobs(llm):
    from vllm import SamplingParams

    asked = SamplingParams(max_tokens=1, prompt_logprobs=512, detokenize=False)
    (output,) = llm.generate({"prompt_token_ids": HELD_OUT}, asked, use_tqdm=False)
    return np.array([[row[i].logprob for i in range(512)] for row in output.prompt_logprobs[1:]])


def loaded(folder, **arguments):
    """With capture off."""
    sizes = {"max_model_len": 128, "max_num_batched_tokens": 128, "max_logprobs": 512}
    return traffic.engine(folder, language_model_only=True, **sizes | arguments)
