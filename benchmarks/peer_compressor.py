"""llm-compressor's calibration pass, for the default statistics that it has: imatrix and REAP.

python benchmarks/peer_compressor.py RESULT.json REPEATS

Only the model's forward passes are timed, without lm_head. throughput.py runs it.
"""

import json
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from compressed_tensors.quantization import QuantizationArgs
from llmcompressor import oneshot
from llmcompressor.modeling.moe.linearize import linearize_moe
from llmcompressor.modifiers.pruning import REAPPruningModifier
from llmcompressor.observers import IMatrixMSEObserver
from torch.utils.data import DataLoader

from peer import BATCH, BATCHES
from yardstick import MODEL, seed


class Pass(NamedTuple):
    seconds: list[float]
    """For each batch."""
    observers: dict[str, Any]
    reap: dict[str, list[list[float]]]


def observe_inputs(model: Any) -> dict[str, Any]:
    """Without a modifier, which would also quantize. Layers with one input share an observer."""
    observers = {}
    for name, module in model.named_modules():
        if name.endswith(("q_proj", "o_proj", "gate_proj", "down_proj")):
            observers[name] = IMatrixMSEObserver("weight", QuantizationArgs())
            observers[name].attach(module)
    return observers


def calibrate(model: Any, batches: torch.Tensor) -> Pass:
    def note_time(*_: Any) -> None:
        torch.get_device_module().synchronize()
        times.append(time.perf_counter())

    times: list[float] = []
    linearize_moe(model)
    observers = observe_inputs(model)
    model.model.embed_tokens.register_forward_pre_hook(note_time)
    model.model.norm.register_forward_hook(note_time)
    rows: Any = [{"input_ids": ids} for ids in batches]
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "reap.json")
        oneshot(
            model,
            processor=object(),  # the data is already token ids
            dataset=DataLoader(rows, batch_size=None),
            recipe=REAPPruningModifier(report_path=str(report)),
            # Its defaults run each layer twice, and send every token to every expert.
            pipeline="basic",
            moe_calibrate_all_experts=False,
        )
        reap = json.loads(report.read_text())
    seconds = [end - start for start, end in zip(times[::2], times[1::2], strict=True)]
    return Pass(seconds, observers, reap)


def measure(repeats: int) -> dict[str, Any]:
    config = transformers.AutoConfig.from_pretrained(MODEL)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    seed(model)
    found = calibrate(model, torch.randint(150_000, ((1 + repeats) * BATCHES, *BATCH)))
    seconds = torch.tensor(found.seconds).view(1 + repeats, BATCHES).sum(1)[1:].tolist()
    rates = [round(BATCHES * BATCH[0] * BATCH[1] / taken) for taken in seconds]
    return {name: version(name) for name in ("llmcompressor", "transformers")} | {"prefill": rates}


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(measure(int(sys.argv[2]))))
