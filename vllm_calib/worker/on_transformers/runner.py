"""Hold one stage of a Transformers model, and pass prompts through it.

It answers the same calls as a worker of vLLM. They reach it through `calib`, the stage's capture,
and `calib_stages`, which is the runner itself.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_calib.checkpoint.transformers_weights import TransformersWeights, WeightSource
from vllm_calib.config.settings import Settings
from vllm_calib.config.streaming import Stages, hidden_name
from vllm_calib.errors import CalibError
from vllm_calib.models.derived.skeleton import Skeleton
from vllm_calib.worker.on_transformers.layers import LoadedLayers
from vllm_calib.worker.on_transformers.padding import Padding
from vllm_calib.worker.on_transformers.probe import Probe
from vllm_calib.worker.on_transformers.session import TransformersSession
from vllm_calib.worker.on_transformers.staged import Outcome, Passed, StagedModel
from vllm_calib.worker.on_transformers.states import PromptStates
from vllm_calib.worker.streaming.hidden_states import RequestRows, StepRows

LONGEST_PADDED = 4096
"""Some rotary embeddings change with the longest prompt of a step, but none below this length."""


class NumberedPrompt(NamedTuple):
    number: int
    ids: np.ndarray
    domain: str


class TransformersRunner:
    def __init__(
        self,
        skeleton: Skeleton,
        probe: Probe,
        source: WeightSource,
        plan: Stages,
        settings: Settings,
        step_tokens: int,
        device: torch.device,
    ) -> None:
        self.skeleton, self.probe, self.plan, self.settings = skeleton, probe, plan, settings
        self.step_tokens, self.device = step_tokens, device
        weights = TransformersWeights(skeleton, source, plan.writes_towers)
        self.layers, self.model = LoadedLayers(weights, plan), StagedModel(skeleton)
        self.states = PromptStates(device, plan.on_device, plan.is_resumable)
        self.calib_stages, self.compressor = self, None
        self.calib: TransformersSession | None = None
        self.stage = 0
        self.calib = TransformersSession(self, step_tokens)  # so that the job can describe it

    def get_model(self) -> LoadedLayers:
        return self.layers

    def open(self, stage: int, lengths: list[int], saves: bool) -> bool:
        """Load a stage, and tell whether its input is whole. `lengths` has each prompt's tokens."""
        self.release()
        self.stage, layers, folder = stage, self.plan.layers(stage), Path(self.plan.folder)
        self.layers.load(stage)
        self.calib = TransformersSession(self, max(self.step_tokens, *lengths))
        self.calib.take_memory(self.plan.spare)
        target = None if stage == self.plan.count - 1 else folder / hidden_name(layers.stop)
        self.states.begin_stage(lengths, folder / hidden_name(layers.start), target, saves)
        return layers.start == 0 or self.states.has_whole_input()

    def release(self) -> None:
        if self.calib is not None:
            self.calib.release()
        self.calib = None
        self.layers.unload()

    def steps(self, prompts: Sequence[NumberedPrompt]) -> Iterator[list[NumberedPrompt]]:
        """Group prompts into steps, those of like length together."""
        step: list[NumberedPrompt] = []
        for prompt in sorted(prompts, key=lambda prompt: -len(prompt.ids)):
            longest = len(step[0].ids) if step else 0
            has_room = (len(step) + 1) * longest <= self.step_tokens and longest <= LONGEST_PADDED
            if step and not (self.probe.may_pad and has_room):
                yield step
                step = []
            step.append(prompt)
        yield from [step] if step else []

    def read_ahead(self, prompts: Sequence[NumberedPrompt]) -> None:
        if self.layers.loaded.start:
            self.states.read_ahead([prompt.number for prompt in prompts])

    def run_step(self, prompts: Sequence[NumberedPrompt], wants_logits: bool) -> Outcome:
        """Any tensors of the outcome are as [prompt, position, ...]."""
        session, layers = self.calib, self.layers.loaded
        assert session is not None
        padding = Padding([len(prompt.ids) for prompt in prompts], self.device)
        ids = torch.from_numpy(np.concatenate([prompt.ids for prompt in prompts]).astype(np.int64))
        self.places = self._places(prompts)
        before = self._read_states(prompts, padding) if layers.start else None
        session.begin_prompts(prompts, padding)
        outcome = self.model.run(padding.padded(ids.to(self.device)), layers, before, wants_logits)
        session.end_prompts(outcome.head_input)
        if outcome.passed is not None:
            self._write_states(prompts, outcome.passed)
        for prompt in prompts:
            self.states.has_passed[prompt.number] = True
        return outcome

    def _places(self, prompts: Sequence[NumberedPrompt]) -> StepRows:
        """Say where the step's real tokens lie among all tokens of the data."""
        ends, spans = accumulate(len(prompt.ids) for prompt in prompts), []
        for prompt, end in zip(prompts, ends, strict=True):
            spans.append(
                RequestRows(
                    slice(end - len(prompt.ids), end), int(self.states.firsts[prompt.number])
                )
            )
        ranges = [np.arange(first, first + rows.stop - rows.start) for rows, first in spans]
        rows = torch.from_numpy(np.concatenate(ranges)).to(self.device, non_blocking=True)
        return StepRows(spans, spans, rows, torch.ones_like(rows))

    def _read_states(self, prompts: Sequence[NumberedPrompt], padding: Padding) -> Passed:
        states: list[Any] = [self.states.read(prompt.number) for prompt in prompts]
        tensors: list[Tensor] = states[0]
        if len(prompts) > 1:
            tensors = [padding.padded(torch.cat(each, 1)[0]) for each in zip(*states, strict=True)]
        return Passed(tensors, self.probe.forms[self.layers.loaded.start - 1])

    def _write_states(self, prompts: Sequence[NumberedPrompt], passed: Passed) -> None:
        if passed.form != self.probe.forms[self.layers.loaded[-1]]:
            raise CalibError(
                "this model cannot be streamed: what its layers pass on varies in form"
            )
        for row, prompt in enumerate(prompts):
            own = (x[row : row + 1, : len(prompt.ids)] for x in passed.tensors)
            self.states.write(prompt.number, list(own) if len(prompts) > 1 else passed.tensors)
