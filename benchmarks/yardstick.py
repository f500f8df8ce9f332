"""Time whichever vLLM is importable on Qwen3-30B-A3B's shape. throughput.py runs it."""

import argparse
import json
import os
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import torch

from step_times import StepTimer

MODEL = Path(__file__).with_name("qwen3-30b-a3b-shape")
ENGINE = {
    "model": str(MODEL),
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "enable_prefix_caching": False,
    "max_model_len": 4096,
    "max_num_batched_tokens": 16384,
    "max_num_seqs": 256,
    "worker_extension_cls": "yardstick.WorkerCalls",
}
# Requests, tokens in each prompt, and tokens generated after it.
WORKLOADS = {"prefill": (128, 2048, 1), "decode": (256, 16, 256)}
FURTHER = {
    "decode-16": (16, 16, 96),
    "decode-1": (1, 16, 192),
    "skewed-prefill": (48, 2048, 1),
    "skewed-decode": (256, 16, 96),
}
PROFILED = {"prefill": (8, 2048, 1), "decode": (256, 16, 8), "decode-1": (1, 16, 8)}
# vLLM's dummy weights are almost zero, and would send all tokens to the same experts.
# Small writes to the residual stream keep the tokens distinct through every layer.
WEIGHT_SCALES = {"embed": 1.0, "o_proj": 0.002, "w2_weight": 0.002, "down": 0.002, "": 0.02}
FP8_SPREAD = 64
"""Of an FP8 matrix, whose scales make up for it."""
STOP_TOKENS = [151_643, 151_645]
SKEW = 0.5
"""A part that all embeddings share, which makes the routers favour some experts."""


def seed(model: torch.nn.Module, skewed: bool = False) -> None:
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        scale = next(scale for part, scale in WEIGHT_SCALES.items() if part in name)
        if name.endswith("scale_inv"):
            parameter.data.fill_(scale / FP8_SPREAD)
        elif parameter.dtype == torch.float8_e4m3fn:
            parameter.data.copy_(FP8_SPREAD * torch.randn_like(parameter, dtype=torch.bfloat16))
        elif name.endswith("bias"):
            torch.nn.init.zeros_(parameter)
        elif parameter.dim() == 1:
            torch.nn.init.ones_(parameter)
        else:
            torch.nn.init.normal_(parameter, SKEW * (skewed and "embed_tokens" in name), scale)


class WorkerCalls:
    model_runner: Any

    def seed_weights(self, skewed: bool = False) -> None:
        seed(self.model_runner.get_model(), skewed)

    def expert_load(self) -> list[list[int]]:
        sites = self.model_runner.calib.statistics["routing-stats"].sites.values()
        return [site.fields["counts"].sum((0, 1)).tolist() for site in sites]

    def watch_steps(self) -> None:
        self.step_timer = StepTimer(self.model_runner)

    def watched_steps(self) -> dict[str, float]:
        return self.step_timer.stop()

    def watch_kernels(self) -> None:
        self.watcher = torch.profiler.profile(activities=torch.profiler.supported_activities())
        self.watcher.start()

    def watched_kernels(self) -> dict[str, list[float]]:
        """For each kernel and grid that runs in every layer: its calls and median microseconds."""
        self.watcher.stop()
        with tempfile.TemporaryDirectory() as folder:
            self.watcher.export_chrome_trace(f"{folder}/trace.json")
            events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
        times, layers = defaultdict(list), len(self.model_runner.kv_caches)
        for event in (event for event in events if event.get("cat") == "kernel"):
            times[f"{event['name'][:60]} {event['args'].get('grid')}"].append(event["dur"])
        return {k: [len(v), round(median(v), 1)] for k, v in times.items() if len(v) >= layers}

    def describe(self) -> dict[str, Any]:
        runner = self.model_runner
        experts = next(m for m in runner.get_model().modules() if hasattr(m, "w2_weight"))
        method = experts.quant_method
        backend = getattr(method, "fp8_backend", None) or method.unquantized_backend
        found = {
            "moe_backend": backend.value,
            "weights_mib": sum(weight.nbytes for weight in runner.get_model().parameters()) >> 20,
            "kv_cache_layers": len(runner.kv_caches),
        }
        if runner.device.type != "cuda":
            return found
        # vLLM gives the KV cache whatever is left, so the cost of capture is in the remainder.
        kv_cache = sum(tensor.size for tensor in runner.kv_cache_config.kv_cache_tensors)
        free, total = torch.cuda.mem_get_info()
        return found | {
            "gpu": torch.cuda.get_device_name(),
            "kv_cache_mib": kv_cache >> 20,
            "allocated_mib": (torch.cuda.memory_allocated() - kv_cache) >> 20,
            "other_memory_mib": (total - free - kv_cache) >> 20,
        }


def generate(llm: Any, requests: int, prompt_tokens: int, new_tokens: int) -> tuple[int, float]:
    """The tokens that passed through the model, and the seconds that took."""
    from vllm import SamplingParams

    seeded = torch.Generator().manual_seed(1)
    ids = torch.randint(150_000, (requests, prompt_tokens), generator=seeded).tolist()
    prompts = [{"prompt_token_ids": row} for row in ids]
    greedy = SamplingParams(
        temperature=0, max_tokens=new_tokens, stop_token_ids=STOP_TOKENS, detokenize=False
    )
    # Queue all requests first. If they raced the scheduler, each run would form other batches,
    # and Triton would stop to compile vLLM's MoE kernel for them, for seconds.
    llm.sleep(level=0)
    llm.enqueue(prompts, greedy, use_tqdm=False)
    started = time.perf_counter()
    llm.wake_up(tags=["scheduling"])
    outputs = llm.wait_for_completion(use_tqdm=False)
    seconds = time.perf_counter() - started
    return sum(prompt_tokens + len(output.outputs[0].token_ids) - 1 for output in outputs), seconds


def measure(
    repeats: int,
    engine_arguments: dict[str, Any],
    workloads: Sequence[str] = tuple(WORKLOADS),
    profile: bool = False,
    when_ready: Callable[[], object] = bool,
) -> dict[str, Any]:
    import vllm

    def call(method: str, *arguments: Any) -> Any:
        return llm.collective_rpc(method, args=arguments)[0]

    started = time.perf_counter()
    llm = vllm.LLM(**ENGINE | engine_arguments)
    config = llm.llm_engine.vllm_config
    result = {
        "vllm": vllm.__version__,
        "torch": torch.__version__,
        "cudagraph_mode": config.compilation_config.cudagraph_mode.name,
        "async_scheduling": config.scheduler_config.async_scheduling,
        "start_up_seconds": round(time.perf_counter() - started),
        "tokens": 0,
    }
    when_ready()
    counts_load = "VLLM_CALIB_CAPTURE_ROUTING_STATS" in os.environ
    for name in workloads:
        call("seed_weights", name.startswith("skewed"))
        before = torch.tensor(call("expert_load")) if counts_load else None
        shape = (WORKLOADS | FURTHER)[name]
        runs = [generate(llm, *shape) for _ in range(1 + repeats)]  # the first one warms up
        result[name] = [round(tokens / seconds) for tokens, seconds in runs[1:]]
        result["tokens"] += sum(tokens for tokens, _ in runs)
        if before is not None:
            load = (torch.tensor(call("expert_load")) - before).double()
            result[f"{name}_peak_load"] = round(float((load.amax(1) / load.mean(1)).mean()), 1)
        print(name, result[name], file=sys.stderr)
    if any(name.startswith("VLLM_CALIB_CAPTURE_") for name in os.environ):
        from vllm_calib.engine.workers import Workers

        result["tokens_captured"] = Workers.of(llm).audit(result["tokens"], "after the benchmark")
    result |= call("describe")
    if profile:
        call("seed_weights")
        for name in filter(workloads.__contains__, ("decode", "decode-1")):
            call("watch_steps")
            generate(llm, *(WORKLOADS | FURTHER)[name])
            result[f"{name}_step_ms"] = call("watched_steps")
        if "decode" in workloads:
            first_steps = [generate(llm, *WORKLOADS["decode"][:2], 1)[1] for _ in range(9)]
            result["decode_prompts_ms"] = round(1000 * median(first_steps))
        for name in filter(workloads.__contains__, PROFILED):  # last, since it slows what follows
            call("watch_kernels")
            generate(llm, *PROFILED[name])
            result[f"{name}_kernels"] = call("watched_kernels")
    llm.llm_engine.engine_core.shutdown()
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("result", type=Path, help="a JSON file to write")
    parser.add_argument("repeats", type=int)
    parser.add_argument("engine", type=json.loads, help="further LLM keywords, as JSON")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS | FURTHER, default=WORKLOADS)
    parser.add_argument("--profile", action="store_true", help="also time steps and kernels")
    parser.add_argument("--ready", type=Path, help="once started, make this file and await a line")
    given = parser.parse_args()

    def wait() -> None:
        if given.ready:
            given.ready.touch()
            input()

    result = measure(given.repeats, given.engine, given.workloads, given.profile, wait)
    given.result.write_text(json.dumps(result))


if __name__ == "__main__":
    main()
