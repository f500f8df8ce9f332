"""Run a command's main function in a fork of this process, which saves importing vLLM again."""

import multiprocessing
import os
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

from vllm_calib import cli

WRITES = {"open": 0, "os.rename": 1, "os.remove": 0}
"""Audit events, and which of their arguments is the path."""


def on_write(event, ending, count, action):
    """Makes a function that sets up `action` for that many such events in its own process."""

    def install():
        pid, seen = os.getpid(), []

        def hook(name, arguments):
            if name != event or os.getpid() != pid or (name == "open" and not arguments[2] & 3):
                return
            if str(arguments[WRITES[name]]).endswith(ending):
                seen.append(name)
                if len(seen) == count:
                    action()

        sys.addaudithook(hook)

    return install


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def command(*words, main=cli.main, before=lambda: None, seconds=300):
    """Returns its exit status and its output, once its engine has ended too."""
    import vllm.entrypoints.llm
    import vllm.v1.worker.gpu_worker  # noqa: F401

    def child():
        os.setsid()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.stdout = sys.stderr = Path(log.name).open("a", buffering=1)  # noqa: SIM115
        before()
        sys.exit(main([str(word) for word in words]))

    with tempfile.NamedTemporaryFile() as log:
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        try:
            # The engine inherits the pipe that this waits on.
            assert multiprocessing.connection.wait([process.sentinel], seconds)
            process.join()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        output = Path(log.name).read_text()
    print(output[-3000:])
    return SimpleNamespace(status=process.exitcode, output=output)
