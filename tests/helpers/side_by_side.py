"""Run many jobs at once, each in a fork of one process, so that vLLM is imported only once.

The vLLM on PYTHONPATH does the work. Each job leaves a log, and a file of JSON if it succeeds.
"""

import json
import multiprocessing
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

SECONDS = int(os.environ.get("CALIB_JOB_SECONDS", 420))


def compress(*words):
    from vllm_calib import cli

    assert cli.main(["compress", *words]) == 0


def serve(folder, arguments):
    import vllm

    from helpers.current_vllm import complete_steps_config
    from helpers.logprobs import vllm_logprobs

    if "step3p7" in Path(folder, "config.json").read_text():
        complete_steps_config()
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    llm = vllm.LLM(
        folder,
        skip_tokenizer_init=True,
        language_model_only=True,
        enforce_eager=True,
        max_model_len=128,
        max_num_batched_tokens=128,
        max_num_seqs=1,
        max_logprobs=512,
        gpu_memory_utilization=0.03,
        kv_cache_memory_bytes=1 << 26,
        **arguments,
    )
    return {"version": vllm.__version__, "logprobs": vllm_logprobs(llm).tolist()}


def _in_a_fork(function, arguments, stem):
    os.setsid()
    with Path(f"{stem}.log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    try:
        answer = json.dumps(globals()[function](*arguments))
        Path(f"{stem}.json").write_text(answer)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)  # an engine in this process can hang as it ends


def main(function, jobs, at_once):
    import vllm.entrypoints.llm  # noqa: F401
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()
    waiting, running = list(jobs.items()), {}
    while waiting or running:
        while waiting and len(running) < at_once:
            stem, arguments = waiting.pop(0)
            fork = multiprocessing.get_context("fork").Process(
                target=_in_a_fork, args=(function, arguments, stem)
            )
            fork.start()
            running[fork] = time.monotonic() + SECONDS
        time.sleep(0.2)
        for fork in [f for f, end in running.items() if not f.is_alive() or time.monotonic() > end]:
            with suppress(ProcessLookupError):
                os.killpg(fork.pid, signal.SIGKILL)
            del running[fork]


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]), int(sys.argv[3]))
