"""The module that scripts/calibrate_model.sh runs."""

from vllm_calib.cli.calibrate_model import main

if __name__ == "__main__":
    raise SystemExit(main())
