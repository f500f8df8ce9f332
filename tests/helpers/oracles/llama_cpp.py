"""conda-forge's build of llama.cpp: the real consumer of an imatrix, and a second oracle."""

import importlib.util
import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from helpers import forked
from helpers.processes import ROOT, run

# The newer build has no converter script.
TOOLS, CONVERTER = "llama.cpp=9222=cpu*", "llama.cpp=8646=cpu*"


def _installed(package, program, *options):
    prefix = ROOT / ".work" / f"llama.cpp-{package.split('=')[1]}"
    if not (prefix / "bin" / program).exists():
        if not shutil.which("micromamba"):
            give_up = pytest.fail if os.environ.get("CI") else pytest.skip
            give_up("needs micromamba, to install llama.cpp from conda-forge")
        channel = "--override-channels", "--channel", "conda-forge"
        run("micromamba", "create", "--yes", "--prefix", prefix, *channel, *options, package)
    return prefix / "bin" / program


def convert(model, target: Path, *flags):
    script = _installed(CONVERTER, "convert_hf_to_gguf.py", "--no-deps")

    def main(words):
        spec = importlib.util.spec_from_file_location("converter", script)
        spec.loader.exec_module(converter := importlib.util.module_from_spec(spec))
        # Most want their own tokenizers, and all tiny models have granite's.
        for kind in converter.ModelBase._model_classes[converter.ModelType.TEXT].values():
            kind.set_vocab = converter.TextModel._set_vocab_gpt2
        converter.TextModel.get_vocab_base_pre = lambda *_: "refact"
        parsed = converter.ModelBase.load_hparams

        def with_published_keys(folder, *rest, **more):
            """It is older than the Transformers that drops or adds keys for these."""
            published = json.loads((folder / "config.json").read_text())
            is_changed = published["model_type"] in ("gemma4", "nemotron_h")
            return published if is_changed else parsed(folder, *rest, **more)

        converter.ModelBase.load_hparams = staticmethod(with_published_keys)
        sys.argv[1:] = words
        converter.main()

    found = forked.command(model, "--outtype", "f32", "--outfile", target, *flags, main=main)
    assert found.status == 0, found.output
    return target


def imatrix(*arguments):
    return run(_installed(TOOLS, "llama-imatrix"), *arguments).stdout


def quantize(*arguments, check=True):
    return run(_installed(TOOLS, "llama-quantize"), *arguments, check=check).stdout
