"""A whole run. Whatever can be checked is checked before the weights load."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_calib.data.files import read_data
from vllm_calib.data.prompts import Encoder
from vllm_calib.data.rows import TokenIds
from vllm_calib.driver import engine, record
from vllm_calib.driver.chunks import run_chunks
from vllm_calib.driver.engine_flags import parse_engine_flags
from vllm_calib.driver.model_files import require_model
from vllm_calib.errors import CalibError
from vllm_calib.export.gguf_names import require_known
from vllm_calib.settings import Settings
from vllm_calib.store.layout import Layout
from vllm_calib.store.run import Run


@dataclass(frozen=True)
class Job:
    model: str
    data: Path
    layout: Layout
    settings: Settings
    max_new_tokens: int
    chunk_size: int
    text_window: int
    progress: bool
    engine_args: dict[str, Any]
    engine_flags: Sequence[str] = ()
    """More engine arguments. Parsing them imports vLLM, so that waits for the quick checks."""

    def __post_init__(self) -> None:
        _require_at_least(0, self.max_new_tokens, "--max-new-tokens")
        _require_at_least(1, self.chunk_size, "--chunk-size")
        _require_at_least(2, self.text_window, "--text-window")


def run_job(job: Job) -> Run:
    job.layout.refuse_existing()
    file = read_data(job.data)
    require_model(job.model, job.engine_args)
    with job.layout.claimed(), job.settings.exported():
        engine_args = job.engine_args | parse_engine_flags(job.engine_flags)
        config = engine.read_model_config(job.model, engine_args)
        require_known(config.architecture)
        context = config.max_model_len
        _require_at_least(3, context, "--max-model-len")  # BOS, a token, and an answer

        ids_only = all(isinstance(row, TokenIds) for row in file.rows)
        tokenizer = None if ids_only else engine.load_tokenizer(config)
        prompts = Encoder(
            tokenizer, config.get_vocab_size(), context, job.text_window, job.max_new_tokens
        ).prompts(file.rows)
        longest = max(prompt.most_tokens for prompt in prompts)
        # The engine adds the stop tokens of the model's generation_config.json by itself.
        eos = getattr(tokenizer, "eos_token_id", None)
        stop_tokens = [] if eos is None else [eos]

        if job.progress:
            print(f"Loading {job.model} for {len(prompts):,} prompts", file=sys.stderr)
        with engine.started(job.model, config, longest, engine_args) as llm:
            facts = record.describe(llm)
            facts["model"]["name"] = job.model
            facts["settings"].update(max_new_tokens=job.max_new_tokens, text_window=job.text_window)
            facts["data"] = {
                "name": file.name,
                "sha256": file.sha256,
                "prompts": len(prompts),
                "prompt_tokens": sum(len(prompt.ids) for prompt in prompts),
                "truncated_rows": sum(prompt.truncated for prompt in prompts),
                "skipped_rows": file.skipped,
            }
            facts["tokens"] = run_chunks(llm, prompts, job.chunk_size, stop_tokens, job.progress)
            return record.write(llm, job.layout, facts)


def _require_at_least(least: int, value: int, flag: str) -> None:
    if value < least:
        raise CalibError(f"{flag} must be at least {least}, not {value}")
