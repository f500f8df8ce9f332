"""Requests into the engine, and tokens out of it.

This talks to vLLM's engine core. The layer above it would make an object of each log-probability.
"""

from collections.abc import Iterator
from typing import Any

from vllm_calib.data.prompts import Prompt
from vllm_calib.defaults import DOMAIN_ARGUMENT, PLACE_ARGUMENT
from vllm_calib.driver.job import Generation
from vllm_calib.store.progress import Open


class Feed:
    def __init__(self, llm: Any, generation: Generation, stop_tokens: list[int]) -> None:
        self.generation, self.stop_tokens = generation, stop_tokens
        self.core, self.inputs = llm.llm_engine.engine_core, llm.llm_engine.input_processor
        config = llm.llm_engine.vllm_config
        self.batch_size = config.scheduler_config.max_num_seqs
        self.top_k = min(generation.logits_top_k, config.model_config.get_vocab_size())
        self.thinks = config.reasoning_config is not None
        self.paused = False

    def send(self, name: str, index: int, prompt: Prompt, domain: str, begun: Open) -> None:
        from vllm import SamplingParams
        from vllm.inputs import tokens_input

        generation = self.generation
        sampling = SamplingParams(
            temperature=generation.temperature,
            top_p=generation.top_p,
            seed=generation.seed % 2**63,
            max_tokens=max(prompt.new_tokens - len(begun.answer), 1),
            stop_token_ids=list(self.stop_tokens),
            logprobs=self.top_k if self.top_k and prompt.new_tokens else None,
            # On every request: vLLM mixes up the budgets in a batch where only some have one.
            thinking_token_budget=generation.reasoning_budget if self.thinks else None,
            detokenize=False,
            extra_args={
                DOMAIN_ARGUMENT: domain,
                PLACE_ARGUMENT: [index, begun.captured, len(prompt.ids)],
            },
        )
        tokens = tokens_input(prompt.ids.tolist() + begun.answer)
        self.core.add_request(self.inputs.process_inputs(name, tokens, sampling, ("generate",)))

    def next_outputs(self) -> list[Any]:
        """Those of one step. It waits for them."""
        return self.core.get_output().outputs

    def pause(self) -> Iterator[Any]:
        """Stop between two steps, keeping all requests. Yields the outputs that were under way."""
        self.core.sleep(0, "keep")
        self.paused = True
        in_this_process = getattr(self.core, "engine_core", None)
        while in_this_process.batch_queue if in_this_process else self.core.outputs_queue.qsize():
            yield from self.next_outputs()

    def go_on(self) -> None:
        if self.paused:
            self.core.wake_up(["scheduling"])
            self.paused = False
