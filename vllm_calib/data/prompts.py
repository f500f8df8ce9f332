"""Turn rows into the token ids that the model will read."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from vllm_calib.data.rows import Chat, Corpus, Row, Text, TokenIds
from vllm_calib.errors import CalibError, one_line

OVERLAP = 256


@dataclass(frozen=True)
class Prompt:
    ids: np.ndarray
    new_tokens: int
    """The most tokens to generate after it."""
    truncated: bool
    domain: str
    messages: list[dict[str, Any]] | None = None
    """What a trace opens with, if traces are written."""

    @property
    def most_tokens(self) -> int:
        """The most tokens it can pass through the model. The last generated one never does."""
        return len(self.ids) + max(self.new_tokens - 1, 0)


@dataclass(frozen=True)
class Encoder:
    tokenizer: Any
    """None if every row holds token ids."""
    vocabulary: int
    context: int
    text_window: int
    max_new_tokens: int

    def prompts(self, rows: Iterable[Row]) -> Iterator[Prompt]:
        return (self._prompt(row, ids) for row in rows for ids in self._sequences(row))

    def _prompt(self, row: Row, ids: list[int]) -> Prompt:
        if not ids:
            raise CalibError(f"{row.where}: the tokenizer makes no tokens of this row")
        for token in min(ids), max(ids):
            if not 0 <= token < self.vocabulary:
                raise CalibError(
                    f"{row.where}: token id {token} is outside the model's "
                    f"vocabulary of {self.vocabulary}"
                )
        kept = ids[: self.context - 1]  # vLLM samples one token even if nobody wants it
        wanted = 0 if _is_answered(row) else self.max_new_tokens
        new_tokens = min(wanted, self.context - len(kept))
        messages = self._messages(row, kept) if self.max_new_tokens else None
        truncated = len(kept) < len(ids)
        return Prompt(np.array(kept, dtype=np.int32), new_tokens, truncated, row.domain, messages)

    def _messages(self, row: Row, ids: list[int]) -> list[dict[str, Any]] | None:
        if isinstance(row, Chat):
            return row.messages
        if self.tokenizer is None:
            return None
        text = row.text if isinstance(row, Text) else self.tokenizer.decode(ids)
        return [{"role": "user", "content": text}]

    def _sequences(self, row: Row) -> Iterator[list[int]]:
        if isinstance(row, TokenIds):
            yield row.ids
            return
        if isinstance(row, Chat) and not self.tokenizer.chat_template:
            raise CalibError(
                f"{row.where}: this row needs a chat template, and the model has none: "
                'use "text" rows'
            )
        try:
            if isinstance(row, Corpus):
                yield from self._windows(row)
            else:
                yield self._text(row.text) if isinstance(row, Text) else self._chat(row)
        except Exception as error:  # templates raise whatever they like
            raise CalibError(f"{row.where}: cannot tokenize: {one_line(error)}") from error

    def _text(self, text: str) -> list[int]:
        ids = self.tokenizer.encode(text, verbose=False)
        doubled = self._bos and ids[:2] == self._bos * 2  # the text spelled out its own BOS
        return ids[1:] if doubled else ids

    def _windows(self, corpus: Corpus) -> Iterator[list[int]]:
        ids: list[int] = []
        bos, before = self._bos, ""
        step = min(self.text_window, self.context - 1) - len(bos)
        for block in corpus.blocks():
            # Some tokenizers treat the start of a text specially, so a block gets some context.
            context, joined = self._bare(before), self._bare(before + block)
            if not before and joined[: len(bos)] == bos:
                context = bos
            ids += (
                joined[len(context) :] if joined[: len(context)] == context else self._bare(block)
            )
            whole = len(ids) - len(ids) % step
            yield from (bos + ids[start : start + step] for start in range(0, whole, step))
            ids, before = ids[whole:], block[-OVERLAP:]
        if ids:
            yield bos + ids

    def _bare(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _chat(self, chat: Chat) -> list[int]:
        return self.tokenizer.apply_chat_template(
            chat.messages,
            tools=chat.tools,
            add_generation_prompt=not _is_answered(chat),
            enable_thinking=True,
            tokenize=True,
            return_dict=False,
        )

    @cached_property
    def _bos(self) -> list[int]:
        """The BOS token, if the tokenizer starts a text with one."""
        first = self.tokenizer.encode("")[:1]
        return first if first == [self.tokenizer.bos_token_id] else []


def _is_answered(row: Row) -> bool:
    return isinstance(row, Chat) and row.messages[-1]["role"] == "assistant"
