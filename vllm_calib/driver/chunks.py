"""The chunk loop: run some prompts, then check the device's counts against them."""

from collections.abc import Sequence
from typing import Any

from tqdm import tqdm

from vllm_calib.data.prompts import Prompt
from vllm_calib.driver.worker_calls import audit
from vllm_calib.errors import CalibError


def run_chunks(
    llm: Any, prompts: Sequence[Prompt], chunk_size: int, stop_tokens: list[int], progress: bool
) -> int:
    """Pass every prompt through the engine, and return the number of tokens captured."""
    from vllm.v1.engine.exceptions import EngineDeadError

    tokens = audit(llm, 0, "after start-up")
    total = sum(prompt.most_tokens for prompt in prompts)
    with tqdm(
        total=total, desc="Calibrating", unit="tok", smoothing=0, disable=not progress
    ) as bar:
        for number, start in enumerate(range(0, len(prompts), chunk_size), start=1):
            chunk = dict(enumerate(prompts[start : start + chunk_size], start))
            try:
                tokens += _run_chunk(llm.llm_engine, chunk, stop_tokens, bar)
                audit(llm, tokens, f"chunk {number}")
            except EngineDeadError as error:
                raise CalibError(f"chunk {number}: the engine died; see its log above") from error
    return tokens


def _run_chunk(engine: Any, chunk: dict[int, Prompt], stop_tokens: list[int], bar: tqdm) -> int:
    """Return the tokens that passed through the model, judged by the requests' outputs alone."""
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
        )
        engine.add_request(str(index), tokens_input(prompt.ids.tolist()), sampling)

    read = dict.fromkeys(chunk, 0)
    while engine.has_unfinished_requests():
        for output in engine.step():
            index, (answer,) = int(output.request_id), output.outputs
            if output.finished and answer.finish_reason not in ("stop", "length"):
                raise CalibError(f"prompt {index + 1} ended with {answer.finish_reason!r}")
            # The first sampled token took reading the prompt, and each later one a single token.
            new = len(answer.token_ids)
            if new and not read[index]:
                new += len(chunk[index].ids) - 1
            read[index] += new
            if output.finished:
                bar.total -= chunk[index].most_tokens - read[index]
            bar.update(new)
    return sum(read.values())
