"""Find a model's files without vLLM, and fingerprint them."""

import errno
import hashlib
import json
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
)

from vllm_calib.errors import CalibError, one_line
from vllm_calib.system.overlap import Threads

WEIGHT_PATTERNS = ("*.safetensors", "*.bin", "*.pt")
MISTRAL_WEIGHTS = "consolidated*"
"""Mistral's repositories hold the weights twice. vLLM reads these, and Transformers the others."""
OTHER_WEIGHTS = ["*.bin", "*.pt", "*.pth", "*.gguf", "*.onnx", "*.h5", "*.msgpack"]
SAMPLES, SAMPLE_BYTES = 256, 4096
SAMPLING_THREADS = 16
LARGEST_CONFIG = 1 << 26


def require_model(model: str, engine_args: dict[str, Any]) -> None:
    """Fail now, in one line, if vLLM would fail later for want of files."""
    folder = Path(model)
    if not folder.exists():
        _config_on_hub(model, engine_args.get("revision"), engine_args.get("hf_token"))
    elif not (folder / "config.json").is_file():
        raise CalibError(f"{model} is not a model folder: it has no config.json")
    elif engine_args.get("load_format") != "dummy":
        _require_weights(folder)


def read_config(model: str, revision: str | None, token: str | bool | None) -> dict[str, Any]:
    """Read the config.json of a folder or a hub model. `model` may also be the file itself."""
    path = Path(model) if Path(model).exists() else _config_on_hub(model, revision, token)
    path = path / "config.json" if path.is_dir() else path
    try:
        with path.open("rb") as file:
            config = json.loads(file.read(LARGEST_CONFIG))
    except (OSError, ValueError, RecursionError) as error:
        raise CalibError(f"cannot read {path}: {one_line(error)}") from error
    if not isinstance(config, dict):
        raise CalibError(f"{path} is not a model's config: it holds no JSON object")
    return config


def _config_on_hub(model: str, revision: str | None, token: str | bool | None) -> Path:
    try:
        return Path(
            huggingface_hub.hf_hub_download(model, "config.json", revision=revision, token=token)
        )
    except HFValidationError:
        raise CalibError(f"model {model} not found: there is no such folder") from None
    except Exception as error:  # the hub's HTTP library, and so its errors, vary by version
        _raise_if_of_the_disk(error, model, None)
        causes = {
            GatedRepoError: "it is gated; request access, then run `hf auth login`",
            RepositoryNotFoundError: "the Hugging Face Hub has no such model, or it is private",
            LocalEntryNotFoundError: "the Hugging Face Hub is out of reach or refuses it",
            EntryNotFoundError: "its repository has no config.json",
        }
        cause = next((c for kind, c in causes.items() if isinstance(error, kind)), one_line(error))
        raise CalibError(f"model {model} not found: it is not a folder, and {cause}") from error


def _require_weights(folder: Path) -> None:
    if not weight_files(folder):
        raise CalibError(f"{folder} holds no weights ({', '.join(WEIGHT_PATTERNS)})")
    index = folder / "model.safetensors.index.json"
    if index.exists():
        try:
            shards = set(json.loads(index.read_bytes())["weight_map"].values())
        except (OSError, ValueError, KeyError) as error:
            raise CalibError(f"cannot read {index}: {one_line(error)}") from error
        if missing := sorted(shard for shard in shards if not (folder / shard).exists()):
            raise CalibError(f"{folder} is incomplete: {missing[0]} is missing")


def local_folder(
    model: str,
    revision: str | None = None,
    token: str | bool | None = None,
    download_dir: str | None = None,
) -> Path:
    """Return a model's folder.

    A hub model is downloaded, with only the safetensors form of its weights.
    """
    if Path(model).exists():
        return Path(model)
    wanted = {"ignore_patterns": [*OTHER_WEIGHTS, "*/*"]}
    return _snapshot(model, revision, token, download_dir, wanted)


def hub_small_files(model: str, commit: str | None, token: str | bool | None = None) -> Path:
    """Fetch a hub model's config, tokenizer and other small files, and give their folder."""
    large = ["*.safetensors", *OTHER_WEIGHTS, "original/*", "onnx/*"]
    return _snapshot(model, commit, token, None, {"ignore_patterns": large})


def hub_folders(
    model: str, commit: str | None, download_dir: str | None, token: str | bool | None = None
) -> tuple[Path, Path]:
    """Return the folders of a hub model's small files and of its shards.

    vLLM keeps them apart if it has a download_dir.
    """
    small = hub_small_files(model, commit, token)
    wanted = {
        "allow_patterns": ["*.safetensors", "*.safetensors.index.json"],
        "ignore_patterns": [MISTRAL_WEIGHTS, "*/*"],
    }
    return small, _snapshot(model, small.name, token, download_dir, wanted)


def _snapshot(
    model: str,
    revision: str | None,
    token: str | bool | None,
    download_dir: str | None,
    wanted: dict[str, Any],
) -> Path:
    """Download a hub model's files, or use the cache if the hub is out of reach.

    The cache may lack files that vLLM leaves out, such as the README.
    """
    try:
        place: dict[str, Any] = {"revision": revision, "token": token, "cache_dir": download_dir}
        return Path(huggingface_hub.snapshot_download(model, **place, **wanted))
    except Exception as error:  # the hub's HTTP library, and so its errors, vary by version
        _raise_if_of_the_disk(error, model, download_dir)
        if not _is_out_of_reach(error):
            raise CalibError(f"cannot download {model}: {one_line(error)}") from error
        with suppress(Exception):
            if (cached := _cached_folders(model, revision, download_dir)[1]).is_dir():
                if "*.safetensors" in wanted.get("allow_patterns", ()):
                    _require_weights(cached)
                print(f"The hub did not answer, so {cached} is used as it is.", file=sys.stderr)
                return cached
        raise CalibError(f"model {model} not found ({one_line(error)})") from error


def _raise_if_of_the_disk(error: BaseException, model: str, download_dir: str | None) -> None:
    """Raise a plain error if a download failed because of the disk.

    The error's text is searched too: the hub's fast downloader passes on only the system's message.
    """
    for number in errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES:
        if (cause := os.strerror(number)) in str(error):
            place = download_dir or huggingface_hub.constants.HF_HUB_CACHE
            raise CalibError(
                f"cannot download {model} to {place}: {cause}. "
                f"{'--download-dir' if download_dir else 'HF_HUB_CACHE'} can name another place"
            ) from error


def _is_out_of_reach(error: BaseException) -> bool:
    """Tell whether the hub gave no answer or failed itself, and did not refuse the request."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    return status is None or status == HTTPStatus.TOO_MANY_REQUESTS or status >= 500


def _cached_folders(
    model: str, revision: str | None, download_dir: str | None
) -> tuple[Path, Path]:
    """Find the folders in which vLLM has put a hub model's config.json and its weights."""
    config = huggingface_hub.hf_hub_download(
        model, "config.json", revision=revision, local_files_only=True
    )
    folder = Path(config).parent
    return folder, Path(download_dir, *folder.parts[-3:]) if download_dir else folder


def offline_snapshot(model: str, revision: str | None) -> str | None:
    """Find a model's folder in the cache, if all its weights are there.

    The hub's own client would want every file.
    """
    with suppress(CalibError, OSError, ValueError):
        folder = _cached_folders(model, revision, None)[0]
        _require_weights(folder)
        return str(folder)
    return None


def complete_folders(
    model: str, revision: str | None, download_dir: str | None
) -> tuple[Path, Path] | None:
    """Find a model's config and its weights, if all of them are on this machine."""
    if Path(model).exists():
        return (Path(model), Path(model)) if weight_files(Path(model)) else None
    with suppress(CalibError, OSError, ValueError):
        small, large = _cached_folders(model, revision, download_dir)
        _require_weights(large)
        if any(not path.match(MISTRAL_WEIGHTS) for path in weight_files(large)):
            return small, large
    return None


class Download(NamedTuple):
    """Describes the weights that a job must fetch first."""

    size: int = 0
    folder: Path = Path()


def pending_download(model: str, engine_args: dict[str, Any]) -> Download:
    """Ask the hub for the size of a model's weights, less those that are in the cache."""
    revision, download_dir = engine_args.get("revision"), engine_args.get("download_dir")
    is_needed = not Path(model).exists() and engine_args.get("load_format") != "dummy"
    if not is_needed or complete_folders(model, revision, download_dir):
        return Download()
    try:
        token = engine_args.get("hf_token")
        tree = huggingface_hub.list_repo_tree(model, revision=revision, token=token)
        sizes = {Path(entry.path): getattr(entry, "size", 0) for entry in tree}
    except Exception:  # the download itself will name the cause
        return Download()
    files = [path for path in sizes if not path.match(MISTRAL_WEIGHTS)] or list(sizes)
    kinds = ([path for path in files if path.match(pattern)] for pattern in WEIGHT_PATTERNS)
    folder = download_dir or huggingface_hub.constants.HF_HUB_CACHE
    size = 0
    for path in next(filter(None, kinds), []):
        cached = huggingface_hub.try_to_load_from_cache(model, str(path), folder, revision)
        size += 0 if isinstance(cached, str) else sizes[path]
    return Download(size, Path(folder))


def origin(model: str, revision: str | None, download_dir: str | None) -> dict[str, str]:
    """Return what is needed to find a loaded hub model's files after its branch has moved on."""
    if Path(model).exists():
        return {}
    commit = {"commit": _cached_folders(model, revision, None)[0].name}
    return commit | ({"download_dir": str(Path(download_dir).absolute())} if download_dir else {})


def pinned(model: str, arguments: dict[str, Any], begun_at: str | None = None) -> dict[str, Any]:
    """Give engine arguments that name one commit of a hub model, so that its branch may move.

    Without a revision, a job that is resumed goes on with the commit that it was `begun_at`.
    """
    if Path(model).exists() or arguments.get("hf_config_path"):
        return arguments
    asked = arguments.get("revision")
    commit = _config_on_hub(model, asked or begun_at, arguments.get("hf_token")).parent.name
    # vLLM would look for that commit in another repository's tokenizer too.
    apart = {"tokenizer_revision": asked or "main"} if arguments.get("tokenizer") else {}
    return apart | arguments | {"revision": commit}


def model_folders(model: str, revision: str | None, download_dir: str | None) -> tuple[Path, Path]:
    """Find a model's config.json and its weights on this machine, without downloading any."""
    if Path(model).exists():
        return Path(model), Path(model)
    return _cached_folders(model, revision, download_dir)


def fingerprint(model: str, revision: str | None, download_dir: str | None) -> dict[str, str]:
    """Hash a loaded model's content, so that it is recognized wherever its files lie."""
    small, large = model_folders(model, revision, download_dir)
    return {
        "config_sha256": config_hash(small),
        "weights_sample_sha256": weights_hash(weight_files(large)),
    }


def config_hash(folder: Path) -> str:
    return hashlib.sha256((folder / "config.json").read_bytes()).hexdigest()


def recorded_weights(folder: Path, hashed: str | None) -> list[Path] | None:
    """Find the files that have a run's sample. It may have seen either or both of two forms."""
    files = weight_files(folder)
    forms = ([p for p in files if p.match(MISTRAL_WEIGHTS) is wanted] for wanted in (True, False))
    return next((form for form in (files, *forms) if form and weights_hash(form) == hashed), None)


def first_difference(one: Mapping[str, str], other: Mapping[str, str]) -> str | None:
    """Say where two models' digests differ, among the layers that both have a digest of."""
    layers = [int(layer) for layer in one if other.get(layer, one[layer]) != one[layer]]
    if not layers:
        return None
    return "outside the layers" if min(layers) < 0 else f"in layer {min(layers)}"


def weights_hash(files: Sequence[Path]) -> str:
    """Hash samples of the files, which tells most models apart at once. See `WeightDigests`."""
    weights = hashlib.sha256()
    with Threads(SAMPLING_THREADS) as pool:
        for samples in [pool.submit(_samples_of, path) for path in files]:
            weights.update(samples.result())
    return weights.hexdigest()


def _samples_of(path: Path) -> bytes:
    with path.open("rb") as file:
        size, descriptor = os.fstat(file.fileno()).st_size, file.fileno()
        samples = (os.pread(descriptor, SAMPLE_BYTES, n * size // SAMPLES) for n in range(SAMPLES))
        return f"{path.name}:{size}:".encode() + b"".join(samples)


def weight_files(folder: Path) -> list[Path]:
    """List the weight files of the first kind that is present, which is vLLM's choice too."""
    return next(filter(None, (sorted(folder.glob(pattern)) for pattern in WEIGHT_PATTERNS)), [])
