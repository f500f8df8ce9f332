"""AutoRound's GGUF export: MODEL IDS.jsonl PRESET OUT.gguf.

It rounds without tuning (`iters=0`), which its authors advise for GGUF, and searches the scales
with an imatrix of the same tokens as ours. LLAMA_CPP_ROOT names the converter's checkout.
"""

import json
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from auto_round import AutoRound  # type: ignore[import-not-found]


def main(model: str, data: str, preset: str, out: str) -> None:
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
