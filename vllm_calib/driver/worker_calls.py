"""The driver's side of the calls into the workers."""

from typing import Any

from vllm_calib.errors import CalibError


def audit(llm: Any, expected_tokens: int | None, when: str) -> int:
    """Return the tokens captured, once every site has been found to hold exactly those."""
    report = _call(llm, "audit")
    tokens = report["tokens"]
    if expected_tokens not in (None, tokens):
        raise CalibError(
            f"{when}: the requests had {expected_tokens} tokens, and capture saw {tokens}"
        )
    for statistic, site, rows_per_token, rows, finite in report["sites"]:
        if not finite:
            raise CalibError(
                f"{when}: the input of {site} holds NaN or infinity; "
                "check the weights, or try a wider --dtype"
            )
        if rows != tokens * rows_per_token:
            raise CalibError(
                f"{when}: {statistic} counted {rows} rows at {site}, "
                f"where {tokens} tokens should give {tokens * rows_per_token}"
            )
    return tokens


def dump(llm: Any) -> dict[str, bytes]:
    return _call(llm, "dump")


def _call(llm: Any, method: str) -> Any:
    (result,) = llm.collective_rpc("calib_call", args=(method,))
    if result is None:
        raise CalibError(
            "this engine captures nothing: set VLLM_CALIB_CAPTURE_IMATRIX=1 before it starts"
        )
    return result
