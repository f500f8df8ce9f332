"""Start and stop vLLM."""

from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from typing import Any

from vllm_calib.errors import CalibError, one_line

SHORTEST_CONTEXT = 2048
CPU_BATCH_TOKENS = 1024  # so that the progress bar moves several times a minute


def require_platform() -> Any:
    from vllm.platforms import current_platform

    if current_platform.is_unspecified():
        raise CalibError(
            "vLLM found no device. With a GPU, check its driver with nvidia-smi. "
            "Without one, set VLLM_CALIB_CPU_FALLBACK=1 before vLLM is imported"
        )
    return current_platform


def read_model_config(model: str, engine_args: dict[str, Any]) -> Any:
    require_platform()
    from vllm import EngineArgs

    with _told_as(f"cannot use {model}"):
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


@contextmanager
def started(
    model: str, model_config: Any, longest: int, engine_args: dict[str, Any], background: Executor
) -> Iterator[Any]:
    """An engine for requests of up to `longest` tokens. It takes and gives token ids only.

    It shuts down in the background, which takes seconds.
    """
    from vllm import LLM

    # A model's full context can need more KV cache than there is. Rounding up keeps the compile
    # cache's key the same across similar data.
    context = min(max(1 << longest.bit_length(), SHORTEST_CONTEXT), model_config.max_model_len)
    arguments: dict[str, Any] = {"max_model_len": context}
    if require_platform().is_cpu() and engine_args.get("enable_chunked_prefill") is not False:
        arguments["max_num_batched_tokens"] = CPU_BATCH_TOKENS
    arguments |= engine_args | {"dtype": model_config.dtype, "skip_tokenizer_init": True}
    with _told_as("the engine did not start"):
        llm = LLM(model, **arguments)
    try:
        yield llm
    finally:
        background.submit(llm.llm_engine.engine_core.shutdown)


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
