"""AutoRound's GGUF export: MODEL IDS.jsonl LLAMA_CPP PRESET OUT.gguf.

It rounds without tuning (`iters=0`), which its authors advise for GGUF, and searches the scales
with an imatrix of the same tokens as ours. LLAMA_CPP is a checkout, for its converter.
"""

import json
import os
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch


def main(model: str, data: str, checkout: str, preset: str, out: str) -> None:
    os.environ["LLAMA_CPP_ROOT"] = checkout
    sys.path.insert(0, str(Path(checkout, "gguf-py")))  # the released gguf is too old for it
    from auto_round import AutoRound  # type: ignore[import-not-found]

    lines = Path(data).read_text().splitlines()
    ids = torch.tensor([json.loads(line)["prompt_token_ids"] for line in lines])
    rounder = AutoRound(
        model,
        scheme=f"GGUF:{preset}",
        iters=0,
        dataset=list(ids.split(1)),
        nsamples=len(ids),
        seqlen=ids.shape[1],
        batch_size=1,
        amp=torch.cuda.is_available(),
    )
    with TemporaryDirectory(dir=Path(out).parent) as folder:
        rounder.quantize_and_save(folder, format=f"gguf:{preset.lower()}")
        (file,) = Path(folder).rglob("*.gguf")
        shutil.move(file, out)


if __name__ == "__main__":
    main(*sys.argv[1:])
