"""The checkpoint that a run was made of."""

import json
from pathlib import Path
from typing import Any

from vllm_calib.errors import CalibError
from vllm_calib.models.checkpoint import Checkpoint
from vllm_calib.models.families import family_of
from vllm_calib.models.files import fingerprint, local_folder
from vllm_calib.store.run import Run


def checkpoint_of(run: Run, model: str | None) -> Checkpoint:
    facts = run.facts.model
    return Checkpoint(*model_of(run, model), family_of(facts.architecture), facts.layers)


def model_of(run: Run, model: str | None) -> tuple[Path, dict[str, Any]]:
    """The folder and config of a run's model. `model` says where it is, if it has moved."""
    facts, settings = run.facts.model, run.facts.settings
    if settings.max_layer is not None:
        raise CalibError(f"{run.path} covers only the first layers: run without --max-layer")
    if settings.load_format == "dummy" or settings.hf_overrides:
        raise CalibError(f"{run.path} was made with dummy weights or --hf-overrides")
    folder = _folder(model or facts.name)
    for key, found in fingerprint(str(folder), None, None).items():
        if getattr(facts, key) != found:
            part = "config.json" if key.startswith("config") else "weights"
            raise CalibError(
                f"{folder} is not the model of {run.path}: they differ in their {part}. "
                "Give its folder with --model"
            )
    return folder, json.loads((folder / "config.json").read_bytes())


def _folder(model: str) -> Path:
    try:
        folder = local_folder(model)
    except CalibError as error:
        raise CalibError(f"{error}: give its folder with --model") from error
    if not (folder / "config.json").is_file():
        raise CalibError(f"{model} is not a model folder: it has no config.json")
    return folder
