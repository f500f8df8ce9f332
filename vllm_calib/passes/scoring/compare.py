"""The command `compare`: check that the models are comparable, read the data, and score them."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from vllm_calib.checkpoint.files import read_config, require_model
from vllm_calib.checkpoint.runner_choice import choose_runner
from vllm_calib.config.options import require_at_least
from vllm_calib.config.runner import AUTO, RUN_WITH, TRANSFORMERS
from vllm_calib.config.streaming import StreamLayers
from vllm_calib.data.files import Data, Source
from vllm_calib.data.spool import Spool
from vllm_calib.data.tokenizer import load_tokenizer
from vllm_calib.engine.launch import read_model_config
from vllm_calib.errors import CalibError
from vllm_calib.models.config import stored_quantization
from vllm_calib.passes.prompts import tokenized
from vllm_calib.passes.scoring.models import Comparison, for_candidates, has_4_bit_inputs
from vllm_calib.writers.gguf.reading import is_gguf


def compare(
    models: Sequence[str],
    source: Source,
    text_window: int,
    top_k: int,
    given: dict[str, Any],
    stream_layers: StreamLayers,
    progress: bool = True,
    llama_cpp: str | None = None,
) -> dict[str, Any]:
    """`given` are engine arguments. A candidate that cannot be scored gets an `error`."""
    require_at_least(0, top_k, "--top-k")
    require_at_least(2, text_window, "--text-window")
    if source.most is not None:
        require_at_least(1, source.most, "--max-prompts")
    if is_gguf(models[0]):
        raise CalibError(f"{models[0]} is a GGUF: give the original checkpoint first")
    data, checkpoints = Data(source), [model for model in models if not is_gguf(model)]
    for model, arguments in _with_arguments(checkpoints, given):
        require_model(model, arguments)
    configs = _comparable(checkpoints, given, data.ids_only)
    context = min(config.max_model_len for config in configs)
    spool = prompts_to_score(data, configs[0], text_window, context, progress)

    def score(arguments: dict[str, Any]) -> list[dict[str, Any]]:
        options = stream_layers, top_k, llama_cpp, progress
        return Comparison(models[0], spool, arguments, *options).score(models[1:])

    wants_transformers = len(checkpoints) < len(models) or any(map(_lacks_kernels, checkpoints[1:]))
    *preferred, last = runners_to_try(models[0], given) if wants_transformers else [given]
    rows = None
    with suppress(CalibError):
        rows = next(map(score, preferred), None)
    rows = rows or score(last)
    for row in rows[1:]:
        hashes = _calibrated_on(Path(row["model"]))
        row["was_in_calibration"] = data.sha256 is not None and data.sha256 in hashes
    facts = {"name": data.name, "sha256": data.sha256, "prompts": spool.count}
    facts |= {"scored_tokens": scored_tokens(spool), "truncated_rows": spool.truncated}
    facts |= {"chats": sum(bool(prompt.answers) for prompt in spool)}
    is_whole = not 0 < top_k < configs[0].get_vocab_size()
    return {"data": facts, "kl_top_k": None if is_whole else top_k, "models": rows}


def prompts_to_score(
    data: Data, config: Any, text_window: int, context: int | None, progress: bool
) -> Spool:
    spool = tokenized(
        data,
        config,
        Path(tempfile.gettempdir()),
        text_window,
        context=context,
        fewest_tokens=2,
        progress=progress,
        may_be_scored=lambda ids: True,
    ).spool
    if not spool.count:
        raise CalibError(f"{data.name} has no row of two tokens or more")
    if not scored_tokens(spool):
        raise CalibError(f"the prompts of {data.name} are cut before their answers begin")
    return spool


def scored_tokens(spool: Spool) -> int:
    return sum(int(prompt.scored.sum()) for prompt in spool)


def runners_to_try(model: str, given: dict[str, Any]) -> list[dict[str, Any]]:
    """List engine arguments: first for Transformers, if the choice is open, and then as given.

    Only Transformers reads a GGUF or rounds to NVFP4, and it needs no engine to start. But it may
    not read the original's layout.
    """
    if (given.get(RUN_WITH) or AUTO) == AUTO:
        config = read_config(model, given.get("revision"), given.get("hf_token"))
        with suppress(CalibError):
            forced = given | {RUN_WITH: TRANSFORMERS}
            if choose_runner(config, forced).name != choose_runner(config, given).name:
                return [forced, given]
    return [given]


def _lacks_kernels(model: str) -> bool:
    """Tell whether our vLLM could not run a result as a server will."""
    try:
        config = read_config(model, None, None)
    except CalibError:  # scoring it will say so
        return False
    groups = (stored_quantization(config).get("config_groups") or {}).values()
    has_few_bits = any((group.get("weights") or {}).get("num_bits") in (2, 3) for group in groups)
    return has_few_bits or has_4_bit_inputs(config)


def _with_arguments(
    models: Sequence[str], given: dict[str, Any]
) -> Iterator[tuple[str, dict[str, Any]]]:
    return (
        (model, for_candidates(given) if index else given) for index, model in enumerate(models)
    )


def _comparable(models: Sequence[str], given: dict[str, Any], ids_only: bool) -> list[Any]:
    """Give their configurations, once it is clear that a token id means the same to all."""
    configs, words = [], []
    for model, arguments in _with_arguments(models, given):
        configs.append(read_model_config(model, arguments))
        try:
            words.append(load_tokenizer(configs[-1]).get_vocab())
        except CalibError:
            if not (ids_only or words):
                raise
        if configs[-1].get_vocab_size() != configs[0].get_vocab_size() or words[-1:] != words[:1]:
            raise CalibError(f"{model} and {models[0]} have different vocabularies")
    return configs


def _calibrated_on(result: Path) -> Iterator[str | None]:
    """Yield the hash of the data that made one of our results, from each record beside it."""
    folder = result if result.is_dir() else result.parent
    for file in [*folder.glob("compression*.json"), *folder.glob("pruning.json")] * result.exists():
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            record = json.loads(file.read_bytes())
            yield record.get("data_sha256") or record["data"]["sha256"]
