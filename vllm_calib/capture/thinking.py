"""Find a think tag in a growing answer, without reading all of it again at every step."""

from typing import Any

UNSETTLED = 8
"""The last tokens of an answer may be placeholders, or drafts, and change."""


def unsearched(state: dict[str, Any], tag: list[int]) -> int:
    """Where a tag that earlier steps have not found can begin, in a request's budget state."""
    key, length = f"calib_searched_{tag}", len(state.get("output_tok_ids", []))
    searched, state[key] = min(state.get(key, 0), length), length
    return max(searched - len(tag) - UNSETTLED, 0)
