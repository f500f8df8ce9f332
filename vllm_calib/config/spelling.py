"""Catch a misspelt variable, which would otherwise cost a whole run."""

import difflib
import os

from vllm_calib.config.settings import VARIABLES
from vllm_calib.errors import CalibError

PREFIX = "VLLM_CALIB_"
# Variables of other calibration builds of vLLM.
REFUSED = {
    "VLLM_CALIB_CAPTURE_STAGE2_PROFILE": "use VLLM_CALIB_CAPTURE_INPUT_COV=1 with "
    "VLLM_CALIB_INPUT_COV_DOWN=1, and callbacks for the rest",
}
IGNORED = {
    "VLLM_CALIB_IMATRIX_MIN_TOKENS": "batches of every size count",
    "VLLM_CALIB_LAYER_INPUT_MAX_SAMPLES": "VLLM_CALIB_RAW_MAX_TOKENS limits raw tensors",
}
MISSPELT = 0.8
"""A name less like ours than this may be the user's own, and gets a warning only."""


def check_spelling() -> list[str]:
    """Refuse names that are nearly ours. Returns warnings about the other unknown ones."""
    warnings = []
    for name, value in sorted(os.environ.items()):
        if not name.upper().startswith(PREFIX) or name in VARIABLES:
            continue
        if name in REFUSED:
            if value not in ("", "0"):
                raise CalibError(f"{name} is not supported: {REFUSED[name]}")
        elif name in IGNORED:
            warnings.append(f"{name} has no effect: {IGNORED[name]}.")
        else:
            likeness, nearest = max((_likeness(name, known), known) for known in VARIABLES)
            message = f"{name} is not a variable of vllm-calib: did you mean {nearest}?"
            if likeness >= MISSPELT or name.startswith(f"{PREFIX}CAPTURE"):
                raise CalibError(message)
            warnings.append(message)
    return warnings


def _likeness(name: str, known: str) -> float:
    given, right = name.upper().removeprefix(PREFIX), known.removeprefix(PREFIX)
    if not given.startswith("CAP"):
        right = right.removeprefix("CAPTURE_")
    return difflib.SequenceMatcher(None, given, right).ratio()
