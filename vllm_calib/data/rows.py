"""The kinds of row that a data file can hold."""

from dataclasses import dataclass
from typing import Any

from vllm_calib.defaults import UNKNOWN_DOMAIN
from vllm_calib.errors import CalibError

PROMPT_KEYS = ("prompt", "user", "input", "question")
KEYS = ("prompt_token_ids", "messages", "text", *PROMPT_KEYS)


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
    text: str
    domain: str = UNKNOWN_DOMAIN


@dataclass(frozen=True)
class Chat:
    where: str
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    domain: str = UNKNOWN_DOMAIN


Row = TokenIds | Text | Corpus | Chat


def parse_row(record: Any, where: str) -> Row | None:
    """The first of KEYS that is not empty decides the kind. None if all are empty."""
    if not isinstance(record, dict):
        raise CalibError(f"{where}: a row must be a JSON object, not {type(record).__name__}")
    record = {key.strip().lower(): value for key, value in record.items()}
    if not any(key in record for key in KEYS):
        raise CalibError(
            f"{where}: a row needs one of {', '.join(KEYS)}; "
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
    return value


def _message(message: Any, where: str) -> dict[str, Any]:
    # A chat template would render a malformed message as nothing, or as Python's repr of it.
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise CalibError(f"{where}: each message must be an object with a role and content")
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
