"""AutoRound's GGUF export: MODEL IDS.jsonl LLAMA_CPP WANTED OUT.gguf.

WANTED is a preset's name, or the mean bits of a weight for its AutoScheme to share out. It rounds
without tuning (`iters=0`), as its README does for GGUF, and searches the scales with an imatrix of
the same tokens as ours. LLAMA_CPP is a checkout, for its converter.
"""

import json
import os
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import AutoTokenizer

TO_CHOOSE_FROM = "GGUF:Q4_K_S", "GGUF:Q5_K_S", "GGUF:Q6_K"


def as_texts(model: str, ids: torch.Tensor, file: Path) -> str:
    """AutoScheme takes only text. It drops one that is too short, so each gets tokens to spare."""
    longer = torch.cat([ids, ids[:, :16]], 1)
    file.write_text(json.dumps(AutoTokenizer.from_pretrained(model).batch_decode(longer)))
    return str(file)


def main(model: str, data: str, checkout: str, wanted: str, out: str) -> None:
    os.environ["LLAMA_CPP_ROOT"] = checkout
    sys.path.insert(0, str(Path(checkout, "gguf-py")))  # the released gguf is too old for it
    from auto_round import AutoRound  # type: ignore[import-not-found]

    lines = Path(data).read_text().splitlines()
    ids = torch.tensor([json.loads(line)["prompt_token_ids"] for line in lines])
    with TemporaryDirectory(dir=Path(out).parent) as folder:
        choices: dict[str, Any] = {"scheme": f"GGUF:{wanted}", "dataset": list(ids.split(1))}
        if not wanted.startswith("Q"):
            texts = as_texts(model, ids, Path(folder, "texts.json"))
            choices = {"schemes": TO_CHOOSE_FROM, "bits": float(wanted), "dataset": texts}
        sizes = {"nsamples": len(ids), "seqlen": ids.shape[1], "batch_size": 1}
        rounder = AutoRound(model, iters=0, amp=torch.cuda.is_available(), **sizes, **choices)
        rounder.quantize_and_save(folder, format=choices.get("scheme", TO_CHOOSE_FROM[0]).lower())
        (file,) = Path(folder).rglob("*.gguf")
        shutil.move(file, out)


if __name__ == "__main__":
    main(*sys.argv[1:])
