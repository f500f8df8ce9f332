"""Start llama.cpp's converter on a model, and wait for its answer. See probe.py."""

import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from vllm_calib.checkpoint.companions import OF_QUANTIZERS
from vllm_calib.checkpoint.files import OTHER_WEIGHTS
from vllm_calib.checkpoint.headers import Header
from vllm_calib.checkpoint.plain_weights import Origin, plain_config
from vllm_calib.errors import CalibError
from vllm_calib.models.config import stored_quantization
from vllm_calib.quantization.matrices import DOWN, GATE_UP, Matrices
from vllm_calib.system.atomic import writing
from vllm_calib.writers.gguf.conversion import Answer, Conversion, ConversionRequest

START = (
    "import sys; sys.path[:0] = {sys.argv[1]}.difference(sys.path);"
    "from vllm_calib.writers.gguf.probe import main; main(*sys.argv[2:])"
)
"""It imports this copy of the package, whose folder is its first argument."""
VARIABLES = {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "", "TOKENIZERS_PARALLELISM": "false"}
NOT_SHOWN = ("config.json", *OF_QUANTIZERS, "*.safetensors*", *OTHER_WEIGHTS)
"""The files of a model's folder that the converter must not see. It gets plain weights from us."""


@dataclass(frozen=True)
class SourceModel:
    """A model as the converter is to see it: pruned, and with plain weights."""

    name: str
    """The metadata takes it, and so do the files."""
    small_files: Path
    config: dict[str, Any]
    matrices: Matrices
    headers: Mapping[str, Header]
    """Of the tensors as `PlainWeights` gives them, with experts still stacked."""
    origin: Origin | None
    """None if the weights are not here yet, or the experts are not chosen yet."""
    trusts_remote_code: bool = False
    options: dict[str, bool] = field(default_factory=dict)
    merges_inputs: bool = False


def convert(checkout: Path, model: SourceModel) -> Conversion:
    with converting(checkout, model) as wait:
        return wait()


@contextmanager
def converting(checkout: Path, model: SourceModel) -> Iterator[Callable[[], Conversion]]:
    """Start the converter, and give a function that waits for its answer."""
    with tempfile.TemporaryDirectory(prefix="vllm-calib-") as scratch:
        request, answer, log = (Path(scratch, name) for name in (".request", ".answer", ".log"))
        folder = Path(scratch, "model", model.name)
        with writing(Path(scratch)):
            _fill_folder(folder, model)
            request.write_bytes(msgspec.msgpack.encode(_request(checkout, folder, model)))
        package = Path(__file__).parents[3]
        with log.open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, "-c", START, str(package), str(request), str(answer)],
                cwd=scratch,
                env=os.environ | VARIABLES,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

        def wait() -> Conversion:
            if status := process.wait():
                last = log.read_text(errors="replace").strip().rpartition("\n")[2]
                cause = f"llama.cpp's converter ended with status {status}: {last}"
                raise CalibError(f"no GGUF layout for {model.name}: {cause}")
            answered = msgspec.msgpack.decode(answer.read_bytes(), type=Answer)
            if answered.conversion is None:
                raise CalibError(f"no GGUF layout for {model.name}: {answered.refusal}")
            return answered.conversion

        try:
            yield wait
        finally:
            process.kill()
            process.wait()


def _fill_folder(folder: Path, model: SourceModel) -> None:
    folder.mkdir(parents=True)
    for path in model.small_files.absolute().iterdir():
        if not any(map(path.match, NOT_SHOWN)):
            (folder / path.name).symlink_to(path)
    config = plain_config(model.matrices.catalog, model.config)
    (folder / "config.json").write_text(json.dumps(config))


def _request(checkout: Path, folder: Path, model: SourceModel) -> ConversionRequest:
    catalog = model.matrices.catalog
    parts = {name for matrix in model.matrices for name in matrix.names}
    first_part = {name: next(catalog.split_header(name, h))[0] for name, h in model.headers.items()}
    packed = (name.removesuffix("qweight") for name in catalog.headers if name.endswith(".qweight"))
    return ConversionRequest(
        str(checkout),
        str(folder),
        sources={
            name: (str(dtype).removeprefix("torch."), list(shape))
            for name, (dtype, shape) in sorted(model.headers.items())
        },
        solved=[name for name in model.headers if first_part[name] in parts],
        origin=asdict(model.origin) | {"dtype": "float32"} if model.origin else None,
        doubtful_biases=[f"{module}bias" for module in packed if f"{module}bias" in model.headers],
        stacks=_stacks(model, {part: name for name, part in first_part.items()}),
        stacks_are_transposed=bool(catalog.family.moe and catalog.family.moe.is_transposed),
        was_quantized=bool(stored_quantization(catalog.config)),
        has_experts=any(matrix.is_expert for matrix in model.matrices),
        has_drafts=any(map(catalog.is_for_drafts, model.headers)),
        trusts_remote_code=model.trusts_remote_code,
        options=model.options,
        merges_inputs=model.merges_inputs,
    )


def _stacks(model: SourceModel, source_of: Mapping[str, str]) -> dict[str, list[list[str]]]:
    """Say how to stack experts that a quantizer has split, as the family's makers stack them."""
    catalog, stacks = model.matrices.catalog, defaultdict[str, list[list[str]]](list)
    if (moe := catalog.family.moe) is None or moe.is_interleaved:
        return {}
    for layer in (layer for layer in model.matrices.layers.values() if GATE_UP in layer):
        first = source_of.get(layer[DOWN].names[0])
        if not (first and len(model.headers[first].shape) == 2 and (at := catalog.parse(first))):
            continue
        for stack, parts in moe.unstacked.items():
            for expert in range(len(layer[DOWN].parts)):
                names = [f"{at.prefix}{moe.block}experts.{expert}.{p}.weight" for p in parts]
                if not all(name in source_of for name in names):
                    return {}
                stacks[f"{at.prefix}{moe.block}{stack}"].append([source_of[n] for n in names])
    return dict(stacks)
