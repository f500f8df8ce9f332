"""Pass the same prompts through an original and its candidates, and score each candidate."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from vllm_calib.checkpoint.files import read_config
from vllm_calib.checkpoint.plain_weights import PlainWeights, fetched
from vllm_calib.checkpoint.transformers_weights import WeightSource
from vllm_calib.config.defaults import CHUNK_SIZE
from vllm_calib.config.runner import RUN_WITH, TRANSFORMERS
from vllm_calib.config.settings import Settings
from vllm_calib.config.streaming import StreamLayers
from vllm_calib.data.spool import Spool
from vllm_calib.engine import log
from vllm_calib.engine.feed import EngineFeed, Scoring
from vllm_calib.engine.launch import Launch, read_model_config, runner_of, sized_arguments
from vllm_calib.errors import CalibError
from vllm_calib.passes.calibrator import OF_THE_CHECKPOINT
from vllm_calib.passes.scoring.candidates import GgufSource, ResultWeights, input_schemes
from vllm_calib.passes.scoring.divergence import Scorer, require_same_as_own
from vllm_calib.passes.scoring.engines import Engines
from vllm_calib.store.predictions import Predictions
from vllm_calib.system import gpus
from vllm_calib.system.scratch import temporary_folder
from vllm_calib.writers.gguf.conversion import Conversion
from vllm_calib.writers.gguf.reading import GgufWeights, is_gguf

STEP_TOKENS = 2048
"""vLLM reserves no memory for a step's log-probabilities, which take 8 bytes a token and word."""
STEP_PROMPTS = 128
"""vLLM tries its sampler on as many as it may get, which for its own 1,024 takes gigabytes."""


@dataclass
class Comparison:
    original: str
    spool: Spool
    given: dict[str, Any]
    """Engine arguments. Those that describe a checkpoint are for the original alone."""
    stream_layers: StreamLayers = "auto"
    top_k: int = 0
    llama_cpp: str | None = None
    progress: bool = True
    known: Conversion | None = None
    """The layout of all the GGUFs among the candidates, if the converter has given it already."""

    def score(self, candidates: Sequence[str]) -> list[dict[str, Any]]:
        """Give a row for the original, and one for each candidate with its scores or an `error`."""
        rows: list[dict[str, Any]] = [{"model": model} for model in (self.original, *candidates)]
        unscored: list[tuple[int, Predictions, np.ndarray]] = []

        def score_what_waits() -> None:
            while unscored:
                with self._noting_errors(rows[index := unscored[0][0]], index):
                    rows[index] |= self._score(*unscored.pop(0))

        with temporary_folder() as scratch:
            engines = Engines(self.spool, self.stream_layers, scratch, self.progress)
            with closing(engines):
                for index, row in enumerate(rows):
                    with self._noting_errors(row, index):
                        unscored.append((index, *self._predict(engines, row, index, scratch)))
                    # A head that was handed over takes memory, and vLLM's engine would leave none.
                    if engines.live is None and any(each[1].held_head for each in unscored):
                        score_what_waits()
            score_what_waits()
        return rows

    def _score(self, index: int, predictions: Predictions, own: np.ndarray) -> dict[str, Any]:
        require_same_as_own(predictions, next(iter(self.spool)).ids[1:].tolist(), own, self.device)
        if index:
            return self.scorer.score(predictions)
        self.scorer: Scorer = Scorer(self.spool, predictions, self.top_k, self.device)
        return {"perplexity": self.scorer.perplexity()}

    @cached_property
    def device(self) -> torch.device:
        return torch.device("cuda" if gpus.visible() else "cpu")

    @contextmanager
    def _noting_errors(self, row: dict[str, Any], index: int) -> Iterator[None]:
        """A candidate that fails does not stop the others."""
        try:
            yield
        except CalibError as error:
            if index == 0:
                raise
            row["error"] = str(log.explained(error))
            if self.progress:
                print(f"{row['model']}: {row['error']}", file=sys.stderr)

    def _predict(
        self, engines: Engines, row: dict[str, Any], index: int, scratch: Path
    ) -> tuple[Predictions, np.ndarray]:
        """Give a model's predictions, and its own log-probabilities for the first prompt."""
        model, place = row["model"], Predictions(scratch / str(index))
        weights: WeightSource | None = None
        given = for_candidates(self.given) if index else self.given
        if index and is_gguf(model):
            origin = fetched(self.original, self.given, self._config.dtype)
            trusts = bool(self.given.get("trust_remote_code"))
            gguf = GgufWeights(model, origin, self.llama_cpp, trusts, self.device, self.known)
            model, weights = self.original, GgufSource(gguf, self.device)
            given = self.given | {"hf_overrides": gguf.overrides, RUN_WITH: TRANSFORMERS}
        config = read_model_config(model, given) if index else self._config
        arguments = sized_arguments(config, self.spool.longest, given)
        if runner_of(config) != TRANSFORMERS:
            arguments = {"enforce_eager": True, "max_num_batched_tokens": STEP_TOKENS} | arguments
            step = arguments["max_num_batched_tokens"] or STEP_TOKENS
            arguments.setdefault("max_num_seqs", min(STEP_PROMPTS, step))
            arguments |= {"skip_tokenizer_init": True, "enable_prefix_caching": False}
            stored = read_config(model, given.get("revision"), given.get("hf_token"))
            if has_4_bit_inputs(stored):
                row["inputs_rounded"] = False
        elif index and weights is None:
            origin = fetched(model, given, config.dtype)
            weights = ResultWeights(origin, config.stored, self._original_weights)
        place.folder.mkdir()
        launch = Launch(model, arguments, Settings(()), weights)
        with engines.ready(row["model"], launch, config) as feed:
            own = self._pass_prompts(feed, row["model"], place)
            return Predictions(place.folder, feed.head), own

    def _pass_prompts(self, feed: EngineFeed, label: str, place: Predictions) -> np.ndarray:
        """The first prompt goes alone, since it makes logits too."""
        lengths = [len(prompt.ids) - 1 for prompt in self.spool]
        firsts = accumulate(lengths, initial=0)
        asked = (
            (p, "", Scoring(str(place.folder), n)) for p, n in zip(self.spool, firsts, strict=False)
        )
        sent, own = 0, None
        with tqdm(total=sum(lengths), desc=label, unit="tok", disable=not self.progress) as bar:
            while chunk := list(islice(asked, CHUNK_SIZE if sent else 1)):
                for number, output in feed.read(chunk, sent):
                    own = own if number else output.logprobs
                    bar.update(lengths[number])
                sent += len(chunk)
        assert own is not None
        return own

    @cached_property
    def _config(self) -> Any:
        return read_model_config(self.original, self.given)

    @cached_property
    def _original_weights(self) -> PlainWeights:
        return PlainWeights(fetched(self.original, self.given, self._config.dtype), self.device)


def for_candidates(given: dict[str, Any]) -> dict[str, Any]:
    """Leave out the engine arguments that describe the original's checkpoint."""
    return {name: value for name, value in given.items() if name not in OF_THE_CHECKPOINT}


def has_4_bit_inputs(config: dict[str, Any]) -> bool:
    """vLLM rounds those only on Blackwell."""
    return any(scheme.get("num_bits") == 4 for scheme in input_schemes(config))
