"""Start and stop vLLM."""

import gc
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from vllm_calib import refusals
from vllm_calib.defaults import CPU_BATCH_TOKENS, DRIVER_KEY
from vllm_calib.driver import inspection, record, watchdog
from vllm_calib.driver.worker_calls import Workers
from vllm_calib.errors import CalibError, one_line
from vllm_calib.settings import CPU_FALLBACK

NO_START = "the engine did not start"
SHORTEST_CONTEXT = 2048


@dataclass(frozen=True)
class Engine:
    config: Any
    core: Any
    """vLLM's client for its engine core."""
    inputs: Any
    workers: Workers

    @property
    def facts(self) -> dict[str, Any]:
        return record.describe(self.config)


def require_platform() -> Any:
    import vllm.envs
    from vllm.platforms import current_platform

    if CPU_FALLBACK not in vllm.envs.environment_variables:
        raise CalibError(f"the vLLM in {vllm.__path__[0]} is not patched: run `vllm-calib doctor`")
    if current_platform.is_unspecified():
        raise CalibError(
            "vLLM found no device. With a GPU, check its driver with nvidia-smi. "
            "Without one, set VLLM_CALIB_CPU_FALLBACK=1 before vLLM is imported"
        )
    return current_platform


def read_model_config(model: str, engine_args: dict[str, Any]) -> Any:
    require_platform()
    from vllm import EngineArgs

    with _told_as(f"cannot use {model}"), inspection.by_forking():
        return EngineArgs(model=model, **engine_args).create_model_config()


def load_tokenizer(model_config: Any) -> Any:
    from transformers import AutoTokenizer

    with _told_as(f"cannot load the tokenizer of {model_config.tokenizer}"):
        return AutoTokenizer.from_pretrained(
            model_config.tokenizer,
            revision=model_config.tokenizer_revision,
            trust_remote_code=model_config.trust_remote_code,
            token=model_config.hf_token,
        )


def reasoning_config(opens: list[int], closes: list[int]) -> Any:
    """vLLM would get the tags' ids from its tokenizer, which our engine does not load."""
    from vllm.config import ReasoningConfig

    config = ReasoningConfig()
    config._reasoning_start_token_ids, config._reasoning_end_token_ids = opens, closes
    return config


def sized_arguments(model_config: Any, longest: int, given: dict[str, Any]) -> dict[str, Any]:
    """For requests of up to `longest` tokens."""
    # A model's full context can need more KV cache than there is. Rounding up keeps the compile
    # cache's key the same across similar data.
    context = min(max(1 << longest.bit_length(), SHORTEST_CONTEXT), model_config.max_model_len)
    text_only = {"language_model_only": True} if model_config.is_multimodal_model else {}
    return {"max_model_len": context} | text_only | given


def marked(arguments: dict[str, Any], key: str) -> dict[str, Any]:
    """With a mark that the workers can see."""
    extra = (arguments.get("additional_config") or {}) | {key: True}
    return arguments | {"additional_config": extra}


@contextmanager
def started(model: str, arguments: dict[str, Any], background: Executor) -> Iterator[Engine]:
    """It takes and gives token ids only. It shuts down in the background, which takes seconds."""
    arguments = marked(arguments, DRIVER_KEY) | {"skip_tokenizer_init": True}
    with refusals.raised_here(), _told_as(NO_START):
        engine = _start(model, _for_platform(arguments))
    try:
        yield engine
    finally:
        background.submit(engine.core.shutdown)


def separate_llm(model: str, arguments: dict[str, Any]) -> Any:
    """A vllm.LLM whose memory all comes back when it is shut down."""
    from vllm import LLM, envs

    if not envs.VLLM_ENABLE_V1_MULTIPROCESSING:
        raise CalibError("models are swapped by process: unset VLLM_ENABLE_V1_MULTIPROCESSING")
    with refusals.raised_here(), _told_as(NO_START):
        llm = LLM(model, **_for_platform(arguments))
    watchdog.watch(llm.llm_engine.engine_core)
    return llm


def _for_platform(arguments: dict[str, Any]) -> dict[str, Any]:
    if require_platform().is_cpu() and arguments.get("enable_chunked_prefill") is not False:
        return {"max_num_batched_tokens": CPU_BATCH_TOKENS} | arguments
    return arguments


def _start(model: str, arguments: dict[str, Any]) -> Engine:
    if arguments.get("data_parallel_size", 1) > 1:
        from vllm.v1.engine.input_processor import InputProcessor

        from vllm_calib.driver.data_parallel import DataParallelCore

        core = DataParallelCore(model, arguments)
        watchdog.watch(core.client)
        return Engine(core.config, core, InputProcessor(core.config), Workers(core.call_workers))
    from vllm import LLM

    with _heap_frozen():
        llm = LLM(model, **arguments)
    inner = llm.llm_engine
    watchdog.watch(inner.engine_core)
    return Engine(inner.vllm_config, inner.engine_core, inner.input_processor, Workers.of(llm))


@contextmanager
def _heap_frozen() -> Iterator[None]:
    """A forked engine collects garbage nine times as it starts, each time through all imports."""
    was_frozen = gc.get_freeze_count()
    gc.freeze()
    try:
        yield
    finally:
        if not was_frozen:
            gc.unfreeze()


@contextmanager
def _told_as(failure: str) -> Iterator[None]:
    try:
        yield
    except CalibError:
        raise
    except Exception as error:
        # vLLM's settings are pydantic models, whose errors bury the cause in a dump of the input.
        details = error.errors() if hasattr(error, "errors") else []
        causes = [" ".join([*map(str, item["loc"]), *item["msg"].split()]) for item in details]
        raise CalibError(f"{failure}: {'; '.join(causes) or one_line(error)}") from error
