"""All that decides a run's results. A run resumes only where none of it has changed."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from vllm_calib.data.spool import Spool
from vllm_calib.driver.job import Job
from vllm_calib.driver.model_files import fingerprint
from vllm_calib.errors import CalibError
from vllm_calib.settings import Settings
from vllm_calib.store.merge import DATA_HASH
from vllm_calib.store.run import Run

ENGINE_SETTINGS = ("kv_cache_dtype", "load_format", "hf_overrides", "logprobs_mode")


def identify(
    job: Job, settings: Settings, config: Any, engine_args: dict[str, Any], spool: Spool
) -> dict[str, Any]:
    """By the name that an error would use. The data comes last: the rest can change its tokens."""
    flags = asdict(job.generation) | settings.options.recorded(settings.capture)
    flags |= {name: engine_args.get(name) or None for name in ENGINE_SETTINGS}
    flags |= {
        "capture": ",".join(settings.capture),
        "max_layer": settings.last_layer(config.get_total_num_hidden_layers()),
        "dtype": str(config.dtype).removeprefix("torch."),
        "quantization": config.quantization,
        "max_model_len": config.max_model_len,
        "text_window": job.text_window,
    }
    if job.replicas is not None and engine_args.get("dtype", "auto") == "auto":
        del flags["dtype"]  # it depends on their devices, which this host may lack
    found = {"the model's architecture": config.architecture}
    if Path(job.model).exists():  # a hub's files may not be here until the engine has started
        found |= of_model(fingerprint(job.model, None, None))
    if job.generation.max_new_tokens:
        found["the model's stop tokens"] = config.try_get_generation_config().get("eos_token_id")
    found |= {f"--{name.replace('_', '-')}": value for name, value in flags.items()}
    found[DATA_HASH] = spool.sha256
    return json.loads(json.dumps(found, default=repr))


def of_engine(facts: dict[str, Any]) -> dict[str, Any]:
    return of_model(facts["model"]) | {"--dtype": facts["settings"]["dtype"]}


def of_model(hashes: dict[str, Any]) -> dict[str, Any]:
    return {
        "the model's config.json": hashes["config_sha256"],
        "the model's weights": hashes["weights_sample_sha256"],
    }


def require_same(identity: dict[str, Any], run: Run) -> None:
    if not isinstance(before := run.manifest.get("identity"), dict):
        raise CalibError(f"{run.path} already exists, and is not a run that can be resumed")
    for name, now in identity.items():
        if (was := before.get(name)) != now:
            change = f" was {was}, and is now {now}" if name.startswith("--") else " changed"
            raise CalibError(f"cannot resume {run.path}: {name}{change}")
