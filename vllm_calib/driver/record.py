"""From a live engine to a run's files."""

from typing import Any

from vllm_calib.driver import worker_calls
from vllm_calib.driver.model_files import fingerprint
from vllm_calib.errors import CalibError
from vllm_calib.export.imatrix import export_imatrix
from vllm_calib.store.layout import Layout
from vllm_calib.store.run import Run, write_run


def describe(llm: Any) -> dict[str, Any]:
    """The manifest's sections on the model and the engine."""
    config = llm.llm_engine.vllm_config
    model = config.model_config
    return {
        "model": {
            "name": model.model,
            "architecture": model.architecture,
            "layers": model.get_total_num_hidden_layers(),
            **fingerprint(model.model, model.revision, config.load_config.download_dir),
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


def write(llm: Any, layout: Layout, facts: dict[str, Any]) -> Run:
    # The record goes first: every export can be made again from it.
    run = write_run(layout.stats, facts, worker_calls.dump(llm))
    try:
        export_imatrix(run, [layout.imatrix_gguf, layout.imatrix_dat])
    except CalibError as error:
        raise CalibError(f"{error}. The statistics are safe in {run.path}") from error
    return run
