"""The import path that released copies of scripts/build_self_traces_calib_vllm.py use."""

from vllm_calib.cli.self_traces import main

__all__ = ["main"]
