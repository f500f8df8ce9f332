"""The engine core's way in. With several workers, it has a process without a model."""

import os
from typing import Any

from vllm_calib.capture import calls
from vllm_calib.capture.overrides import exits
from vllm_calib.config.settings import Settings
from vllm_calib.system.refusals import FILE_VARIABLE


def engine_call(core: Any, message: dict[str, Any]) -> list[Any]:
    """A worker call, with each worker's answer."""
    if isinstance(call := calls.received(message), calls.Shield):
        exits.shield(call.on)
    return call_workers(core, message)


def call_workers(core: Any, message: dict[str, Any]) -> list[Any]:
    return core.collective_rpc("calib_call", args=(message,))


def end_with_driver() -> None:
    if Settings.from_environment().capturing or FILE_VARIABLE in os.environ:
        exits.end_with_parent()
