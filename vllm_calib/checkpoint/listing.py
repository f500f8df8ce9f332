"""List a model's tensors without reading or downloading its weights."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError, NotASafetensorsRepoError

from vllm_calib.checkpoint import files
from vllm_calib.checkpoint.catalog import Catalog
from vllm_calib.checkpoint.estimate import estimated_headers
from vllm_calib.checkpoint.headers import Header, header_of, stored_tensors
from vllm_calib.checkpoint.quantized import MODELOPT_CONFIG, quantization_of
from vllm_calib.checkpoint.tensors import shards_in
from vllm_calib.errors import CalibError, one_line
from vllm_calib.models.shape import Shape


class Listing(NamedTuple):
    catalog: Catalog
    quantization: dict[str, Any]
    """The quantization_config that describes the catalog's tensors."""
    is_estimate: bool = False
    """Whether there was only a config, from which the tensors were worked out."""


def list_tensors(model: str, config: dict[str, Any], engine_args: dict[str, Any]) -> Listing:
    """List a model's tensors. `model` is a folder, a config.json or a model of the hub."""
    shape = Shape(config)
    place = engine_args.get("revision"), engine_args.get("download_dir")
    if folders := files.complete_folders(model, *place):
        headers = {tensor.name: tensor.header for tensor in stored_tensors(shards_in(folders[1]))}
        modelopt_file: Path | None = folders[0] / MODELOPT_CONFIG
        if not headers:
            raise CalibError(f"{model} has no safetensors files in the form of Transformers")
    elif Path(model).exists():
        family = replace(shape.family, with_names=None)  # those of an estimate are the usual ones
        catalog = Catalog(model, config, family, len(shape.layers), estimated_headers(shape))
        return Listing(catalog, {}, is_estimate=True)
    else:
        headers, modelopt_file = _listed_on_hub(model, place[0], engine_args.get("hf_token"))
    catalog = Catalog(model, config, shape.family, len(shape.layers), headers)
    return Listing(catalog, quantization_of(config, modelopt_file))


def _listed_on_hub(
    model: str, revision: str | None, token: str | bool | None
) -> tuple[dict[str, Header], Path | None]:
    """Fetch the headers of a hub model's shards, and ModelOpt's config if it has one."""
    place: dict[str, Any] = {"revision": revision, "token": token}
    modelopt_file = None
    try:
        shards = huggingface_hub.get_safetensors_metadata(model, **place).files_metadata
        with suppress(EntryNotFoundError):
            modelopt_file = Path(huggingface_hub.hf_hub_download(model, MODELOPT_CONFIG, **place))
    except NotASafetensorsRepoError:
        raise CalibError(f"{model} has no safetensors files in the form of Transformers") from None
    except Exception as error:  # the hub's HTTP library, and so its errors, vary by version
        raise CalibError(f"cannot list the tensors of {model}: {one_line(error)}") from error
    tensors = (pair for shard in shards.values() for pair in shard.tensors.items())
    return {name: header_of(name, x.dtype, x.shape) for name, x in tensors}, modelopt_file
