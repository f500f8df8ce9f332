#!/usr/bin/env bash
# Calibrate a model for FP8 on Intel Gaudi. -h lists the flags, and docs/shrink/gaudi.md has the rest.
set -euo pipefail
python="$(dirname "$0")/../.venv/bin/python"
if [[ -n ${VIRTUAL_ENV:-} || ! -x $python ]]; then
  python=python3
fi
exec "$python" -m vllm_calib.calibrate_model "$@"
