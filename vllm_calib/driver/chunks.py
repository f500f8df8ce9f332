"""The chunk loop: run some prompts, then check the device's counts against them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from tqdm import tqdm

from vllm_calib.data.prompts import Prompt
from vllm_calib.defaults import DOMAIN_ARGUMENT
from vllm_calib.driver.worker_calls import Workers
from vllm_calib.errors import CalibError


def run_chunks(
    llm: Any, prompts: Sequence[Prompt], chunk_size: int, stop_tokens: list[int], label: str | None
) -> list[Prompt]:
    """Pass every prompt through the engine, with a progress bar if it has a label.

    Returns what the model read of each, as a prompt that would make it read the same again.
    """
    from vllm.v1.engine.exceptions import EngineDeadError

    workers = Workers.of(llm)
    tokens = workers.audit(0, "after start-up")
    total = sum(prompt.most_tokens for prompt in prompts)
    read: list[Prompt] = []
    with tqdm(total=total, desc=label, unit="tok", smoothing=0, disable=label is None) as bar:
        for number, start in enumerate(range(0, len(prompts), chunk_size), start=1):
            chunk = dict(enumerate(prompts[start : start + chunk_size], start))
            try:
                read += _run_chunk(llm.llm_engine, chunk, stop_tokens, bar)
                tokens += sum(len(prompt.ids) for prompt in read[start:])
                workers.audit(tokens, f"chunk {number}")
            except EngineDeadError as error:
                raise CalibError(f"chunk {number}: the engine died; see its log above") from error
    return read


def _run_chunk(
    engine: Any, chunk: dict[int, Prompt], stop_tokens: list[int], bar: tqdm
) -> list[Prompt]:
    """What passed through the model, judged by the requests' outputs alone."""
    from vllm import SamplingParams
    from vllm.inputs import tokens_input
    from vllm.sampling_params import RequestOutputKind

    for index, prompt in chunk.items():
        sampling = SamplingParams(
            temperature=0,
            max_tokens=max(prompt.new_tokens, 1),
            stop_token_ids=list(stop_tokens),
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
            extra_args={DOMAIN_ARGUMENT: prompt.domain},
        )
        engine.add_request(str(index), tokens_input(prompt.ids.tolist()), sampling)

    answers: dict[int, list[int]] = {index: [] for index in chunk}
    while engine.has_unfinished_requests():
        for output in engine.step():
            index, (delta,) = int(output.request_id), output.outputs
            if output.finished and delta.finish_reason not in ("stop", "length"):
                raise CalibError(f"prompt {index + 1} ended with {delta.finish_reason!r}")
            prompt, answer = chunk[index], answers[index]
            # The first sampled token took reading the prompt, and each later one a single token.
            new = len(delta.token_ids)
            if new and not answer:
                new += len(prompt.ids) - 1
            answer += delta.token_ids
            if output.finished:
                bar.total -= prompt.most_tokens - (len(prompt.ids) + len(answer) - 1)
            bar.update(new)
    return [
        replace(p, ids=np.append(p.ids, np.array(answers[i][:-1], p.ids.dtype)), new_tokens=0)
        for i, p in chunk.items()
    ]
