"""Start whichever vLLM is importable on the model RESULT, generate, and print a line of JSON."""

import json
import os
import sys

import vllm


def main(folder: str) -> None:
    sizes = {"max_model_len": 128, "max_num_batched_tokens": 128, "max_num_seqs": 1}
    sizes |= {"kv_cache_memory_bytes": 1 << 28}
    llm = vllm.LLM(
        folder, skip_tokenizer_init=True, enforce_eager=True, gpu_memory_utilization=0.05, **sizes
    )
    asked = vllm.SamplingParams(temperature=0, max_tokens=16, logprobs=0, detokenize=False)
    (answer,) = llm.generate({"prompt_token_ids": list(range(64))}, asked)[0].outputs
    found = {"tokens": len(answer.token_ids), "logprob": answer.cumulative_logprob}
    print(json.dumps({"vllm": vllm.__version__} | found), flush=True)
    os._exit(0)  # an engine in this process can hang as it ends


if __name__ == "__main__":
    main(sys.argv[1])
