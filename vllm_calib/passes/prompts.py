"""From a user's data to the prompts that a model will read."""

from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from tqdm import tqdm

from vllm_calib.data.files import Data
from vllm_calib.data.prompts import Encoder
from vllm_calib.data.spool import Spool
from vllm_calib.engine.launch import load_tokenizer
from vllm_calib.store.manifest import DataFacts


@dataclass(frozen=True)
class Tokenized:
    spool: Spool
    tokenizer: Any
    facts: DataFacts


def tokenized(
    data: Data,
    config: Any,
    folder: Path,
    text_window: int,
    *,
    new_tokens: int = 0,
    context: int | None = None,
    fewest_tokens: int = 1,
    progress: bool = False,
) -> Tokenized:
    """`config` is vLLM's of the model. The prompts wait in `folder`."""
    tokenizer = None if data.ids_only else load_tokenizer(config)
    sizes = config.get_vocab_size(), context or config.max_model_len, text_window
    prompts = Encoder(tokenizer, *sizes, new_tokens).prompts(data.rows)
    wanted = islice((p for p in prompts if len(p.ids) >= fewest_tokens), data.source.most)
    with tqdm(wanted, "Tokenizing", unit=" prompts", delay=3, disable=not progress) as counted:
        spool = Spool(counted, folder)
    facts = DataFacts(
        name=data.name,
        sha256=data.sha256,
        prompts=spool.count,
        prompt_tokens=spool.tokens,
        truncated_rows=spool.truncated,
        skipped_rows=data.skipped,
    )
    return Tokenized(spool, tokenizer, facts)
