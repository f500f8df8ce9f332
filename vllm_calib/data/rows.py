"""The kinds of row that a data file can hold."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from vllm_calib.config.defaults import UNKNOWN_DOMAIN
from vllm_calib.data.text import MAX_ROW, too_large
from vllm_calib.errors import CalibError

PROMPT_KEYS = ("prompt", "user", "input", "question")
KEYS = ("prompt_token_ids", "messages", "text", *PROMPT_KEYS)
OTHER_KEYS = ("system_prompt", "tools", "domain")
LIST_KEYS = ("prompt_token_ids", "messages", "tools")

Record = tuple[str, Any]
"""Where a row is, for errors, and what was read there."""


@dataclass(frozen=True)
class TokenIds:
    where: str
    """File and line, for errors."""
    ids: list[int]
    domain: str = UNKNOWN_DOMAIN


@dataclass(frozen=True)
class Text:
    where: str
    text: str
    domain: str = UNKNOWN_DOMAIN


@dataclass(frozen=True)
class Corpus:
    """Running text, to be cut into windows."""

    where: str
    blocks: Callable[[], Iterator[str]]
    domain: str = UNKNOWN_DOMAIN


@dataclass(frozen=True)
class Chat:
    where: str
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    domain: str = UNKNOWN_DOMAIN


Row = TokenIds | Text | Corpus | Chat


def normal(key: Any) -> str:
    """A key or a header, whatever its letter case and spacing."""
    return "_".join(str(key).lower().split())


def parse_row(
    record: Any, where: str, columns: Mapping[str, str], prompts_first: bool = False
) -> Row | None:
    """The first of KEYS that is not empty decides the kind. None if all are empty.

    `columns` says which column stands for a key. With prompts_first, a prompt outranks the other
    kinds, and a row with none of the keys counts as empty.
    """
    if not isinstance(record, dict):
        raise CalibError(f"{where}: a row must be a JSON object, not {type(record).__name__}")
    record = _renamed({normal(key): value for key, value in record.items()}, columns, where)
    if prompts_first and any(_field(record, key, str, where).strip() for key in PROMPT_KEYS[:3]):
        record = {k: v for k, v in record.items() if k in PROMPT_KEYS or k in OTHER_KEYS}
    if not prompts_first and not any(key in record for key in KEYS):
        raise CalibError(
            f"{where}: a row needs one of {', '.join(KEYS)}, or --column; "
            f"this one has {', '.join(map(repr, record)) or 'no keys'}"
        )
    domain = _domain(record.get("domain"))
    if ids := _field(record, "prompt_token_ids", list, where):
        if not all(type(token) is int for token in ids):
            raise CalibError(f"{where}: prompt_token_ids must hold whole numbers only")
        return TokenIds(where, ids, domain)
    if messages := _field(record, "messages", list, where):
        tools = _field(record, "tools", list, where) or None
        return Chat(where, [_message(message, where) for message in messages], tools, domain)
    if (text := _field(record, "text", str, where)).strip():
        return Text(where, text, domain)
    for key in PROMPT_KEYS:
        if prompt := _field(record, key, str, where).strip():
            system = _field(record, "system_prompt", str, where).strip()
            opening = [{"role": "system", "content": system}] if system else []
            return Chat(where, [*opening, {"role": "user", "content": prompt}], domain=domain)
    return None


def _renamed(record: dict[str, Any], columns: Mapping[str, str], where: str) -> dict[str, Any]:
    chosen = {}
    for key, column in columns.items():
        if column not in record:
            raise CalibError(f"{where}: no column {column!r}; there are {', '.join(record)}")
        if key == "text" and isinstance(value := record[column], list):
            key = "messages" if value and isinstance(value[0], dict) else "prompt_token_ids"
        chosen[key] = record[column]
    if any(key in KEYS for key in chosen):
        record = {key: value for key, value in record.items() if key not in KEYS}
    return record | chosen


def _domain(value: Any) -> str:
    name = "" if value is None else str(value).strip()
    return name.encode(errors="replace").decode() or UNKNOWN_DOMAIN  # JSON allows lone surrogates


def _field(record: dict[str, Any], key: str, kind: type, where: str) -> Any:
    value = record.get(key)
    if value is None:
        return kind()
    if not isinstance(value, kind):
        wanted = "text" if kind is str else "a list"
        raise CalibError(f"{where}: {key} must be {wanted}, not {type(value).__name__}")
    if isinstance(value, str | list) and len(value) > MAX_ROW:
        raise too_large(where)
    return value


def _message(message: Any, where: str) -> dict[str, Any]:
    # A chat template would render a malformed message as nothing, or as Python's repr of it.
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise CalibError(f"{where}: each message must be an object with a role and content")
    # A table gives every message the fields of all the others, and templates test for presence.
    message = {key: value for key, value in message.items() if value is not None}
    content = message.get("content")
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        return message | {"content": "\n".join(part["text"] for part in content)}
    if isinstance(content, str):
        return message
    if content is None and message.get("tool_calls"):
        return message | {"content": ""}
    raise CalibError(f"{where}: the content of a {message['role']} message must be text")


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
