"""Start and stop vLLM."""

import copy
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import psutil

from vllm_calib.checkpoint.files import read_config
from vllm_calib.checkpoint.quantized import Unquantized
from vllm_calib.config import backends
from vllm_calib.config.defaults import CPU_BATCH_TOKENS, DRIVER_KEY
from vllm_calib.config.settings import variables_set
from vllm_calib.engine import log, watchdog
from vllm_calib.engine.launch import Launch, marked, require_platform, told_as, without_runner
from vllm_calib.engine.workers import Workers
from vllm_calib.models.config import stored_quantization, text_part
from vllm_calib.system import garbage, gpus, privacy, refusals
from vllm_calib.system.scratch import temporary_folder
from vllm_calib.worker.overrides import exits


@dataclass(frozen=True)
class Engine:
    config: Any
    core: Any
    """vLLM's client for its engine core."""
    inputs: Any
    workers: Workers
    llm: Any = None
    """Data-parallel engines have no vllm.LLM."""
    resources: ExitStack = field(default_factory=ExitStack)
    """The folder of its sockets."""

    def shutdown(self) -> None:
        with self.resources:
            self.core.shutdown()

    @classmethod
    def of(cls, llm: Any) -> "Engine":
        inner = llm.llm_engine
        return cls(
            inner.vllm_config, inner.engine_core, inner.input_processor, Workers.of(llm), llm
        )


def start(launch: Launch) -> Engine:
    with ExitStack() as resources:
        folder = resources.enter_context(temporary_folder())
        with variables_set(privacy.engine_variables(launch.arguments, folder)):
            engine = _start(launch, folder)
        return replace(engine, resources=resources.pop_all())


def _start(launch: Launch, folder: Path) -> Engine:
    with (
        log.ticking("Starting the engine" + " on the CPU" * (not gpus.visible())),
        log.diverted(),
        _interruptible(),
        launch.settings.exported(),
        refusals.raised_here(folder),
        told_as("the engine did not start"),
        _without_a_compiler(launch) as chosen,
    ):
        arguments = chosen | copy.deepcopy(without_runner(launch.arguments))  # vLLM writes into it
        if isinstance(arguments.get("hf_token"), str):  # it would log it, and has HF_TOKEN now
            del arguments["hf_token"]
        if require_platform().is_cpu() and arguments.get("enable_chunked_prefill") is not False:
            arguments.setdefault("max_num_batched_tokens", CPU_BATCH_TOKENS)
        is_driven = DRIVER_KEY in (arguments.get("additional_config") or {})
        if is_driven and arguments.get("data_parallel_size", 1) > 1:
            return _data_parallel(launch.model, arguments)
        with garbage.importing(), _preparing_triton():
            from vllm import LLM
        with garbage.heap_frozen():
            engine = Engine.of(LLM(launch.model, **arguments))
    watchdog.watch(engine.core)
    return engine


@contextmanager
def _preparing_triton() -> Iterator[None]:
    """Let Triton hash its own files now, in a thread. Each fork would take half a second for it."""
    with ThreadPoolExecutor(1) as pool:
        if gpus.visible():
            from triton.runtime.cache import triton_key

            pool.submit(triton_key)
        yield


@contextmanager
def driven(launch: Launch, background: Executor) -> Iterator[Engine]:
    """Start an engine that takes and gives token ids only.

    It shuts down in the background, since that takes seconds.
    """
    arguments = marked(launch.arguments, DRIVER_KEY) | {"skip_tokenizer_init": True}
    with launch.settings.exported():  # an engine in this process goes on reading them
        engine = start(replace(launch, arguments=arguments))
        try:
            yield engine
        finally:
            background.submit(engine.shutdown)


def _data_parallel(model: str, arguments: dict[str, Any]) -> Engine:
    from vllm.v1.engine.input_processor import InputProcessor

    from vllm_calib.engine.data_parallel import DataParallelCore

    core = DataParallelCore(model, arguments)
    watchdog.watch(core.client)
    return Engine(core.config, core, InputProcessor(core.config), Workers(core.call_workers))


@contextmanager
def _without_a_compiler(launch: Launch) -> Iterator[dict[str, Any]]:
    """Choose kernels that need no compiler: set variables, and yield engine arguments."""
    if not (cards := gpus.visible()):
        yield {}
        return
    given = launch.arguments
    config = read_config(launch.model, given.get("revision"), given.get("hf_token"))
    stored = stored_quantization(config)
    text = text_part(config) | {"kv_cache_scheme": stored.get("kv_cache_scheme")}
    is_expanded = isinstance(given.get("hf_overrides"), Unquantized)
    with variables_set(backends.variables(os.environ, text)):
        method = None if is_expanded else stored.get("quant_method")
        yield backends.arguments(given, cards[0].capability, text, method)


class _Interrupted(BaseException):
    """Stands in for KeyboardInterrupt while the engine starts.

    vLLM swallows a KeyboardInterrupt while it waits for its engine, and then waits forever.
    """


@contextmanager
def _interruptible() -> Iterator[None]:
    """Let Ctrl-C end the engine's start.

    An engine that is halfway up is killed, since it may not respond for minutes.
    """
    pid, others, is_asked = os.getpid(), set(psutil.Process().children()), False

    def interrupt(number: int, _: object) -> None:
        nonlocal is_asked
        if os.getpid() != pid:  # a fork that has no handlers of its own yet
            os._exit(128 + number)
        is_asked = True
        for child in set(psutil.Process().children()) - others:
            with suppress(psutil.Error):
                for process in [*child.children(recursive=True), child]:
                    process.kill()
        raise _Interrupted

    is_main = threading.current_thread() is threading.main_thread()
    ours = [
        n for n in exits.SIGNALS if is_main and signal.getsignal(n) is signal.default_int_handler
    ]
    try:
        for number in ours:
            signal.signal(number, interrupt)
        yield
    finally:
        for number in (n for n in ours if signal.getsignal(n) is interrupt):
            signal.signal(number, signal.default_int_handler)
        if is_asked:
            raise KeyboardInterrupt from None
