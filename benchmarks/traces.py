"""A whole run with traces, top-50 logits and the default statistics, beside one LLM.generate.

Both are timed from their first step: the run until its last file, and stock vLLM until it returns.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import quantiles
from typing import Any

from throughput import HERE, clean_environment

EOS, PROMPT_TOKENS, NEW_TOKENS, TOP_K = 2, 32, 512, 50
ENGINE: dict[str, Any] = {
    "load_format": "dummy",
    "worker_cls": "traces_worker.SeededWorker",
    "enable_prefix_caching": False,
    "max_logprobs": TOP_K,
    "max_model_len": 2048,
    "max_num_batched_tokens": 16384,
    "max_num_seqs": 256,
    "kv_cache_memory_bytes": 14 << 30,
    "compilation_config": {"cudagraph_capture_sizes": [4, 16, 64, 128, 192, 256, 320, 384, 512]},
}


def ours(folder: Path) -> dict[str, Any]:
    from vllm_calib import calibrate

    out = folder / "run"
    run = calibrate(
        folder, folder / "ids.jsonl", out, max_new_tokens=NEW_TOKENS, logits_top_k=TOP_K, **ENGINE
    )
    rows = map(json.loads, (out / "calib.jsonl").read_text().splitlines())
    return {
        "ended": time.time(),
        "lengths": [row["n_gen_tokens"] for row in rows],
        "checkpoints": run.manifest["commit"],
        "logit_files": len(list(out.glob("calib_logits/*"))),
    }


def stock(folder: Path) -> dict[str, Any]:
    from vllm import LLM, SamplingParams

    llm = LLM(str(folder), skip_tokenizer_init=True, **ENGINE)
    prompts = list(map(json.loads, (folder / "ids.jsonl").read_text().splitlines()))
    # Flat log-probabilities and no detokenizing are stock's fastest form.
    greedy = SamplingParams(
        temperature=0, max_tokens=NEW_TOKENS, logprobs=TOP_K, flat_logprobs=True, detokenize=False
    )
    outputs = llm.generate(prompts, greedy, use_tqdm=False)
    return {"ended": time.time(), "lengths": [len(o.outputs[0].token_ids) for o in outputs]}


def measure(side: str, folder: Path) -> dict[str, Any]:
    launched = time.time()
    command = [sys.executable, __file__, "--side", side, "--folder", str(folder)]
    subprocess.run(command, env=clean_environment(side == "stock"), check=True, stdout=sys.stderr)
    found = json.loads((folder / "result.json").read_text())
    first_step, lengths = float((folder / "first-step").read_text()), found.pop("lengths")
    seconds = found.pop("ended") - first_step
    found |= {
        "start_up_seconds": round(first_step - launched),
        "seconds": round(seconds, 1),
        "new_tokens": sum(lengths),
        "length_quartiles": quantiles(lengths),
        "new_tokens_per_second": round(sum(lengths) / seconds),
    }
    print(side, found, file=sys.stderr)  # kept if the other engine fails
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=3072)
    parser.add_argument("--side", choices=["ours", "stock"], help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.side:
        import vllm

        found = {"ours": ours, "stock": stock}[arguments.side](arguments.folder)
        (arguments.folder / "result.json").write_text(
            json.dumps(found | {"vllm": vllm.__version__})
        )
        return
    with tempfile.TemporaryDirectory() as name:
        folder, rng = Path(name), random.Random(1)
        shutil.copy(HERE / "qwen3-30b-a3b-shape" / "config.json", folder)
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": EOS}))
        with (folder / "ids.jsonl").open("w") as file:
            for _ in range(arguments.prompts):
                ids = rng.choices(range(150_000), k=PROMPT_TOKENS)
                print(json.dumps({"prompt_token_ids": ids}), file=file)
        results = {side: measure(side, folder) for side in ("ours", "stock")}
    speeds = [result["new_tokens_per_second"] for result in results.values()]
    print(json.dumps({"ratio": round(speeds[0] / speeds[1], 3)} | results, indent=2))


if __name__ == "__main__":
    main()
