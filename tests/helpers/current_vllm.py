"""The current vLLM, which people serve with, beside our own. It shares this environment's torch."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from helpers.processes import ROOT, TESTS, run

VERSION = "0.36.0"
PACKAGES = [
    f"vllm==={VERSION}",
    "compressed-tensors==0.20.1",
    "humming-kernels==0.1.20",
    "meteorjson",
]
STEP_TOWER = {"width": 64, "heads": 2, "layers": 1, "output_dim": None, "ls_init_value": 0.1}
STEP_TOWER |= {"use_cls_token": False, "use_ln_pre": True, "use_ln_post": False}
STEP_TOWER |= {"use_abs_posemb": True, "use_rope2d": True}


def complete_steps_config():
    """Give Transformers' class what vLLM reads from Step 3.7's own config class."""
    import transformers

    for key, value in STEP_TOWER.items():
        setattr(transformers.Step3p7VisionConfig, key, value)


def folder():
    """Give what puts it on PYTHONPATH."""
    if given := os.environ.get("CALIB_CURRENT_VLLM"):
        return Path(given)
    target = ROOT / ".work" / f"vllm-{VERSION}"
    target.parent.mkdir(exist_ok=True)
    with FileLock(f"{target}.lock"):
        if not target.exists():
            draft = tempfile.mkdtemp(dir=target.parent)
            options = (
                "--quiet",
                "--no-deps",
                "--no-compile",
                "--ignore-installed",
                "--target",
                draft,
            )
            run(sys.executable, "-m", "pip", "install", *options, *PACKAGES)
            Path(draft).rename(target)
    return target


@contextmanager
def loader(function):
    """Yields a function of current_loaders.py, which runs in a process of its own.

    vLLM changes Transformers' classes, so the two loaders cannot share one.
    """
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder()), str(TESTS)])}
    variables.pop("TRITON_INTERPRET", None)
    with subprocess.Popen(
        [sys.executable, "-m", "helpers.current_loaders", function],
        env=variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:

        def ask(*words):
            print(json.dumps(list(map(str, words))), file=process.stdin, flush=True)
            answer = json.loads(process.stdout.readline())
            assert "traceback" not in answer, answer["traceback"]
            return answer

        yield ask
