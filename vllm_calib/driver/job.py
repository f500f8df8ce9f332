"""A whole run. Whatever can be checked is checked before the weights load."""

import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vllm_calib.data.files import DataFile, read_data
from vllm_calib.data.prompts import Encoder, Prompt, pool_rare_domains
from vllm_calib.data.rows import TokenIds
from vllm_calib.defaults import GIB, REPLAY_KEY
from vllm_calib.driver import engine, record
from vllm_calib.driver.chunks import run_chunks
from vllm_calib.driver.engine_flags import parse_engine_flags
from vllm_calib.driver.model_files import require_model
from vllm_calib.driver.worker_calls import Workers
from vllm_calib.errors import CalibError
from vllm_calib.export.gguf_names import require_known
from vllm_calib.options import Options
from vllm_calib.settings import Selection, Settings
from vllm_calib.spelling import check_spelling
from vllm_calib.store.layout import Layout
from vllm_calib.store.run import Run
from vllm_calib.store.writer import write_record


@dataclass(frozen=True)
class Job:
    model: str
    data: Path
    layout: Layout
    selection: Selection
    options: Options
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

    def settings(self, has_experts: bool) -> Settings:
        """The driver writes the files itself, so the engine gets no folder."""
        capture, taps = self.selection.statistics(has_experts), Settings.from_environment().taps
        return Settings(capture, taps, replace(self.options, output_dir=""))


def run_job(job: Job) -> Run:
    check_spelling()
    job.layout.refuse_existing()
    file = read_data(job.data)
    require_model(job.model, job.engine_args)
    with job.layout.claimed():
        with job.settings(has_experts=True).exported():  # vLLM picks its platform by the switches
            engine_args = job.engine_args | parse_engine_flags(job.engine_flags)
            config = engine.read_model_config(job.model, engine_args)
        settings = job.settings(config.is_moe)
        _check(job, settings, config)
        prompts, stop_tokens = _encode(job, file, config)
        if "input-covariance" in settings.capture:
            extra = engine_args.get("additional_config") or {}
            engine_args["additional_config"] = extra | {REPLAY_KEY: True}

        _say(job, f"Loading {job.model} for {len(prompts):,} prompts")
        longest = max(prompt.most_tokens for prompt in prompts)
        with settings.exported(), engine.started(job.model, config, longest, engine_args) as llm:
            run = _capture(job, llm, _facts(job, llm, file, prompts), prompts, stop_tokens)
        record.export_all(run, job.layout)
        return run


def _check(job: Job, settings: Settings, config: Any) -> None:
    job.layout.refuse_existing(settings)
    if "imatrix" in settings.capture:
        require_known(config.architecture)
    _require_at_least(3, config.max_model_len, "--max-model-len")  # BOS, a token, and an answer
    last = settings.last_layer(config.get_total_num_hidden_layers())
    if last is not None and job.max_new_tokens:
        raise CalibError(
            f"a model cut after layer {last} cannot generate text: "
            "leave out --max-new-tokens, or --max-layer"
        )


def _encode(job: Job, file: DataFile, config: Any) -> tuple[list[Prompt], list[int]]:
    """The prompts, and the stop tokens beyond those of the model's generation_config.json."""
    ids_only = all(isinstance(row, TokenIds) for row in file.rows)
    tokenizer = None if ids_only else engine.load_tokenizer(config)
    prompts = Encoder(
        tokenizer,
        config.get_vocab_size(),
        config.max_model_len,
        job.text_window,
        job.max_new_tokens,
    ).prompts(file.rows)
    eos = getattr(tokenizer, "eos_token_id", None)
    return pool_rare_domains(prompts), [] if eos is None else [eos]


def _facts(job: Job, llm: Any, file: DataFile, prompts: list[Prompt]) -> dict[str, Any]:
    facts = record.describe(llm.llm_engine.vllm_config)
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
    return facts


def _capture(
    job: Job, llm: Any, facts: dict[str, Any], prompts: list[Prompt], stop_tokens: list[int]
) -> Run:
    """One pass for everything, then one more for each further window of the covariance."""
    workers = Workers.of(llm)
    workers.call("use_folder", str(job.layout.folder.absolute()))
    plan = workers.describe()
    if (free := shutil.disk_usage(job.layout.folder).free) < plan["large_bytes"]:
        raise CalibError(
            f"the statistics need {plan['large_bytes'] / GIB:.1f} GiB, "
            f"and {job.layout.folder} has {free / GIB:.1f} GiB free"
        )
    passes = facts["settings"]["passes"] = plan["passes"]
    if passes > 1:
        _say(job, f"The covariance does not fit at once: making {passes} passes over the tokens")

    def one_pass(number: int, prompts: list[Prompt]) -> list[Prompt]:
        label = "Calibrating" if passes == 1 else f"Pass {number} of {passes}"
        return run_chunks(
            llm, prompts, job.chunk_size, stop_tokens, label if job.progress else None
        )

    read = one_pass(1, prompts)
    with write_record(job.layout.stats) as draft:
        record.add_all(workers, draft, facts)
        for number in range(2, passes + 1):
            workers.call("next_window")
            one_pass(number, read)
            record.add_statistics(workers, draft)
    return draft.run


def _say(job: Job, line: str) -> None:
    if job.progress:
        print(line, file=sys.stderr)


def _require_at_least(least: int, value: int, flag: str) -> None:
    if value < least:
        raise CalibError(f"{flag} must be at least {least}, not {value}")
