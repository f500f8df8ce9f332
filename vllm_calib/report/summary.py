"""The lines that close a run."""

import re
import shlex

import numpy as np

from vllm_calib.store.layout import Layout
from vllm_calib.store.run import Run

LISTED_LAYERS = 8
LISTED_EXPERTS = 12


def summary(run: Run, layout: Layout) -> str:
    data = run.manifest["data"]
    lines = [f"Tokens:   {run.tokens:,} from {data['prompts']:,} prompts, each counted once"]
    if data["truncated_rows"]:
        limit = run.manifest["settings"]["max_model_len"] - 1
        lines.append(f"Cut:      {data['truncated_rows']:,} rows, to their first {limit:,} tokens")
    if data["skipped_rows"]:
        lines.append(f"Skipped:  {data['skipped_rows']:,} empty rows")
    lines += _expert_lines(run)
    imatrix = shlex.quote(str(layout.imatrix_gguf))
    lines += [
        f"Files:    {layout.imatrix_gguf}",
        f"          {layout.imatrix_dat}",
        f"          {layout.stats}",
        "Next, with the model converted by llama.cpp's convert_hf_to_gguf.py:",
        f"  llama-quantize --imatrix {imatrix} model.gguf model-Q4_K_M.gguf Q4_K_M",
    ]
    return "\n".join(lines)


def _expert_lines(run: Run) -> list[str]:
    counts = {
        int(match[1]): fields["counts"]
        for site, fields in run.statistic("imatrix").items()
        if (match := re.search(r"\.(\d+)\..*\.experts\.down_proj$", site))
    }
    if not counts:
        return []
    every = np.concatenate(list(counts.values()))
    lines = [
        f"Experts:  {np.count_nonzero(every):,} of {len(every):,} reached; "
        f"tokens each: fewest {every.min():,}, median {int(np.median(every)):,}"
    ]
    unreached = [
        (layer, np.flatnonzero(row == 0)) for layer, row in sorted(counts.items()) if not row.all()
    ]
    if unreached:
        lines.append(
            "          These got no token, so llama.cpp will weight their channels equally:"
        )
    for layer, experts in unreached[:LISTED_LAYERS]:
        rest = len(experts) - LISTED_EXPERTS
        listed = ", ".join(map(str, experts[:LISTED_EXPERTS]))
        lines.append(
            f"          layer {layer}: {listed}" + (f" and {rest} more" if rest > 0 else "")
        )
    if len(unreached) > LISTED_LAYERS:
        lines.append(f"          and some in {len(unreached) - LISTED_LAYERS} more layers")
    return lines
