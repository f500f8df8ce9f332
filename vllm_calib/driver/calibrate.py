"""A whole run. Whatever can be checked is checked before the weights load."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from vllm_calib.data.files import read_data
from vllm_calib.data.prompts import Encoder
from vllm_calib.data.rows import TokenIds
from vllm_calib.defaults import CHUNK_SIZE, TEXT_WINDOW
from vllm_calib.driver import engine, model_files, worker_calls
from vllm_calib.driver.chunks import run_chunks
from vllm_calib.errors import CalibError
from vllm_calib.export.gguf_names import require_known
from vllm_calib.export.imatrix import export_imatrix
from vllm_calib.settings import Settings
from vllm_calib.store.layout import Layout
from vllm_calib.store.run import Run, write_run


def calibrate(
    model: str | os.PathLike[str],
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    capture: str | Iterable[str] | None = None,
    max_new_tokens: int = 0,
    chunk_size: int = CHUNK_SIZE,
    text_window: int = TEXT_WINDOW,
    progress: bool = True,
    **engine_args: Any,
) -> Run:
    """Pass a data file through a model, and write the run to the folder `out`.

    The arguments are those of `vllm-calib run`. Other keywords go to vLLM's EngineArgs.
    """
    settings = Settings.from_names(capture)
    _require_at_least(0, max_new_tokens, "--max-new-tokens")
    _require_at_least(1, chunk_size, "--chunk-size")
    _require_at_least(2, text_window, "--text-window")
    model, layout = os.fspath(model), Layout(Path(out))
    layout.refuse_existing()
    file = read_data(Path(data))
    model_files.require_model(
        model,
        engine_args.get("revision"),
        engine_args.get("hf_token"),
        weights=engine_args.get("load_format") != "dummy",
    )
    with layout.claimed(), settings.exported():
        config = engine.read_model_config(model, engine_args)
        require_known(config.architecture)
        ids_only = all(isinstance(row, TokenIds) for row in file.rows)
        tokenizer = None if ids_only else engine.load_tokenizer(config)
        prompts = Encoder(
            tokenizer, config.get_vocab_size(), config.max_model_len, text_window, max_new_tokens
        ).prompts(file.rows)
        # The engine adds the stop tokens of the model's generation_config.json by itself.
        eos = getattr(tokenizer, "eos_token_id", None)
        longest = max(prompt.most_tokens for prompt in prompts)

        if progress:
            print(f"Loading {model} for {len(prompts):,} prompts", file=sys.stderr)
        with engine.started(model, config, longest, engine_args) as llm:
            facts = _describe(llm)
            facts["model"]["name"] = model
            facts["settings"] |= {"max_new_tokens": max_new_tokens, "text_window": text_window}
            facts["data"] = {
                "name": file.name,
                "sha256": file.sha256,
                "prompts": len(prompts),
                "prompt_tokens": sum(len(prompt.ids) for prompt in prompts),
                "truncated_rows": sum(prompt.truncated for prompt in prompts),
                "skipped_rows": file.skipped,
            }
            stop_tokens = [] if eos is None else [eos]
            facts["tokens"] = run_chunks(llm, prompts, chunk_size, stop_tokens, progress)
            return _write(llm, layout, facts)


def save_run(llm: Any, out: str | os.PathLike[str]) -> Run:
    """Write all that a vllm.LLM has captured since it started to the folder `out`."""
    layout = Layout(Path(out))
    if llm.llm_engine.has_unfinished_requests():
        raise CalibError("cannot save while requests are running")
    tokens = worker_calls.audit(llm, None, "cannot save")
    if not tokens:
        raise CalibError("nothing to save: the engine has read no tokens yet")
    with layout.claimed():
        return _write(
            llm, layout, _describe(llm) | {"data": {"name": "requests"}, "tokens": tokens}
        )


def _describe(llm: Any) -> dict[str, Any]:
    """The manifest's sections on the model and the engine."""
    config = llm.llm_engine.vllm_config
    model = config.model_config
    return {
        "model": {
            "name": model.model,
            "architecture": model.architecture,
            "layers": model.get_total_num_hidden_layers(),
            **model_files.fingerprint(model.model, model.revision, config.load_config.download_dir),
        },
        "settings": {
            "device": config.device_config.device_type,
            "dtype": str(model.dtype).removeprefix("torch."),
            "kv_cache_dtype": config.cache_config.cache_dtype,
            "load_format": str(config.load_config.load_format),
            "max_model_len": model.max_model_len,
            "hf_overrides": model.hf_overrides if isinstance(model.hf_overrides, dict) else None,
        },
    }


def _write(llm: Any, layout: Layout, facts: dict[str, Any]) -> Run:
    # The record goes first: every export can be made again from it.
    run = write_run(layout.stats, facts, worker_calls.dump(llm))
    try:
        export_imatrix(run, [layout.imatrix_gguf, layout.imatrix_dat])
    except CalibError as error:
        raise CalibError(f"{error}. The statistics are safe in {run.path}") from error
    return run


def _require_at_least(least: int, value: int, flag: str) -> None:
    if value < least:
        raise CalibError(f"{flag} must be at least {least}, not {value}")
