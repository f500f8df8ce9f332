"""The files beside a checkpoint's weights that belong with a changed copy of it."""

import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from vllm_calib.models.files import MISTRAL_WEIGHTS, OTHER_WEIGHTS

ALWAYS = ["*tokenizer*", "*processor*", "*chat_template*", "encoding"]
"""Whatever their ending. No other folder comes along."""
NEVER = [
    *("*.safetensors", "*.index.json", *OTHER_WEIGHTS),
    *(MISTRAL_WEIGHTS, "params.json"),  # the original in Mistral's form, which vLLM would prefer
    *("README*", "*.png", "*.jpg", "*.pdf"),  # its card
    *("*.imatrix.*", "*.tmp", "*.lock", "*.log", "*.html"),  # a run's
    *("*.jsonl", "*.jsonl.*", "*.parquet", "*.csv", "*.tsv"),  # its data and its answers
]


def copy_companions(source: Path, target: Path, data: Collection[str]) -> None:
    """`data` names the files that the run read. Copies get the modes of new files."""
    for path in _companions(source, data):
        copy = target / path.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)


def _companions(folder: Path, data: Collection[str]) -> Iterator[Path]:
    for path in folder.iterdir():
        if path.name.startswith(".") or path.name in data:
            continue
        is_tokenizers = any(map(path.match, ALWAYS))
        if path.is_dir() and is_tokenizers:
            yield from (inner for inner in path.rglob("*") if inner.is_file())
        elif path.is_file() and (is_tokenizers or not any(map(path.match, NEVER))):
            yield path
