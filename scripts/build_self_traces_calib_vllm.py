#!/usr/bin/env python3
"""The same as the installed command build_self_traces_calib_vllm."""

import sys

from vllm_calib.cli.self_traces import main

if __name__ == "__main__":
    sys.exit(main())
