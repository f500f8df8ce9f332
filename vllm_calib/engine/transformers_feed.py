"""Give prompts to the Transformers runner, which works in this process."""

import gc
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_calib.checkpoint.plain_weights import Origin, PlainWeights, fetched
from vllm_calib.config.runner import TRANSFORMERS
from vllm_calib.config.streaming import STAGES_KEY, Stages
from vllm_calib.data.prompts import Prompt
from vllm_calib.engine.facts import describe_model
from vllm_calib.engine.feed import EngineFeed, Output, Request, Scoring
from vllm_calib.engine.launch import Launch, told_as
from vllm_calib.engine.transformers_config import TransformersConfig
from vllm_calib.engine.workers import Workers
from vllm_calib.models.derived.skeleton import Skeleton
from vllm_calib.store.manifest import DataFacts, Facts, RunSettings
from vllm_calib.store.predictions import Head, Predictions
from vllm_calib.store.progress import Open
from vllm_calib.worker import calls
from vllm_calib.worker.on_transformers.runner import NumberedPrompt, TransformersRunner
from vllm_calib.worker.on_transformers.staged import Outcome


class TransformersFeed(EngineFeed):
    """Feeds the Transformers runner.

    A step runs only while its outputs are asked for, so there is nothing to pause.
    """

    def __init__(self, launch: Launch, config: TransformersConfig) -> None:
        given = launch.arguments
        plan = Stages(**given["additional_config"][STAGES_KEY])
        weights = launch.weights
        if weights is None:
            stored = Origin(**plan.origin) if plan.origin else None
            weights = PlainWeights(
                stored or fetched(config.model, given, config.dtype), config.device
            )
        step_tokens = given["max_num_batched_tokens"]
        with torch.inference_mode():
            self.runner = TransformersRunner(
                config.skeleton,
                config.probe,
                weights,
                plan,
                launch.settings,
                step_tokens,
                config.device,
            )
        self.workers, self.batch_size, self.paused = Workers(self._answer), step_tokens, False
        self.waiting: dict[int, Request] = {}
        self.steps: deque[list[NumberedPrompt]] = deque()
        self.config, self.given = config, given

    @cached_property
    def facts(self) -> Facts:
        config, given = self.config, self.given
        place = config.model, config.revision, given.get("download_dir")
        layers = config.get_total_num_hidden_layers()
        return Facts(
            model=describe_model(config.stored, config.hf_text_config, layers, *place),
            settings=RunSettings(
                device=config.device.type,
                dtype=str(config.dtype).removeprefix("torch."),
                quantization=config.quantization,
                max_model_len=config.max_model_len,
                hf_overrides=given.get("hf_overrides") or {},
                runner=TRANSFORMERS,
            ),
            data=DataFacts(name="requests"),
            tokens=0,
        )

    def read(
        self, prompts: Iterable[tuple[Prompt, str, Scoring | None]], first: int = 0
    ) -> Iterator[tuple[int, Output]]:
        for number, (prompt, domain, scoring) in enumerate(prompts, first):
            self.send(Request(str(number), number, prompt, domain, Open(), scoring))
        while self.waiting:
            yield from ((int(output.name), output) for output in self.next_outputs())

    def send(self, request: Request) -> None:
        self.waiting[request.number] = request

    def next_outputs(self) -> list[Output]:
        if not self.steps:
            waiting = self.waiting.values()
            prompts = [
                NumberedPrompt(each.number, each.prompt.ids, each.domain) for each in waiting
            ]
            self.steps.extend(self.runner.steps(prompts))
        step = self.steps.popleft()
        requests = [self.waiting.pop(prompt.number) for prompt in step]
        with torch.inference_mode(), told_as("the model's code failed"):
            self.runner.read_ahead([*step, *(self.steps[0] if self.steps else ())])
            has_head = any(each.scoring and not each.scoring.first_row for each in requests)
            outcome = self.runner.run_step(step, wants_logits=has_head)
            # Like vLLM, it ends each prompt with one token, which nobody reads.
            outputs = [Output(request.name, [0], b"", b"", "length") for request in requests]
            for row, (request, output) in enumerate(zip(requests, outputs, strict=True)):
                if request.scoring:
                    output.logprobs = self._keep_predictions(request, outcome, row)
        return outputs

    def pause(self) -> Iterator[Output]:
        return iter(())

    def close(self) -> None:
        """Give the device's memory back."""
        with torch.inference_mode():
            self.runner.release()
            self.runner.layers.weights.unload(self.runner.layers.outer_keys)
        self.runner.states.on_device.clear()
        gc.collect()
        torch.cuda.empty_cache()

    def _keep_predictions(self, request: Request, outcome: Outcome, row: int) -> np.ndarray | None:
        assert request.scoring is not None and outcome.head_input is not None
        predictions, targets = Predictions(Path(request.scoring.folder)), request.prompt.ids[1:]
        head = self.runner.skeleton.head
        rows = outcome.head_input[row, : len(targets)].to(head.weight.dtype)
        predictions.write_rows(request.scoring.first_row, rows)
        if request.scoring.first_row or outcome.logits is None:
            return None
        logits = outcome.logits[row, : len(targets)].float()
        count = len(logits)
        self.head = _head_of(self.runner.skeleton, rows[count - 1], logits[-1])
        return logits.log_softmax(1)[range(count), targets[:count].tolist()].cpu().numpy()

    @torch.inference_mode()
    def _answer(self, message: dict[str, Any]) -> list[Any]:
        return [calls.plain(calls.received(message).answer(self.runner))]


def _head_of(skeleton: Skeleton, row: Tensor, logits: Tensor) -> Head:
    """Describe the head. One token's logits show by how much the model scales its product."""
    weight, bias = skeleton.head.weight.detach()[: len(logits)], skeleton.head.bias
    bias = torch.zeros_like(logits) if bias is None else bias.detach()[: len(logits)].float()
    cap = getattr(skeleton.text_config, "final_logit_softcapping", None) or 0
    product = (weight @ row).float() + bias
    ratios = (cap * (logits / cap).atanh() if cap else logits) / product
    return Head(weight, bias, float(ratios.nanmedian()), cap)
