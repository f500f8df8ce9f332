"""llm-compressor's GPTQ: MODEL IDS.jsonl SCHEME OBSERVER ALL_EXPERTS OUT [BATCH].

OUT gets the rounded weights in float32, or if it has no suffix, the compressed model. It prints its
seconds, and those at the end of each layer's solving, as JSON.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.utils import load_context
from safetensors.torch import save_file
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM


def main(
    folder: str, data: str, name: str, observer: str, all_experts: str, out: str, batch: str = "1"
) -> None:
    began, dtype = time.perf_counter(), "auto" if torch.cuda.is_available() else torch.float32
    with load_context():
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    scheme = preset_name_to_scheme(name.upper(), ["Linear"])
    if observer != "default":
        scheme.weights.observer = observer
    lines = Path(data).read_text().splitlines()
    ids = torch.tensor([json.loads(line)["prompt_token_ids"] for line in lines])
    rows: Any = [{"input_ids": some} for some in ids.split(int(batch))]
    ignored = ["lm_head", "re:.*mlp.gate$", "re:.*router.*"]
    solved_at, solve = [], GPTQModifier.compress_modules

    def noted(modifier: Any) -> None:
        has_work = bool(modifier._hessians)
        solve(modifier)
        solved_at.extend([round(time.perf_counter() - began, 1)] * has_work)

    GPTQModifier.compress_modules = noted
    oneshot(
        model,
        processor=object(),  # the data is already token ids
        dataset=DataLoader(rows, batch_size=None),
        recipe=GPTQModifier(config_groups={"group_0": scheme}, ignore=ignored),
        moe_calibrate_all_experts=all_experts == "true",
    )
    if Path(out).suffix:
        modules = ((n, m) for n, m in model.named_modules() if hasattr(m, "weight_scale"))
        save_file(
            {f"{n}.weight": m.weight.data.float().cpu().contiguous() for n, m in modules}, out
        )
    else:
        model.save_pretrained(out, save_compressed=True)
    print(json.dumps({"seconds": round(time.perf_counter() - began, 1), "solved_at": solved_at}))


if __name__ == "__main__":
    main(*sys.argv[1:])
