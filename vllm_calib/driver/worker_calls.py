"""The driver's side of the calls into the workers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from vllm_calib.errors import CalibError


@dataclass(frozen=True)
class Workers:
    call: Callable[..., Any]
    """Takes the name of a method of capture.session.Session, and its arguments."""

    @classmethod
    def of(cls, llm: Any) -> "Workers":
        return cls(lambda *arguments: llm.collective_rpc("calib_call", args=arguments)[0])

    def audit(self, expected_tokens: int | None, when: str) -> int:
        """Return the tokens captured, once every site has been found to hold exactly those."""
        report = self.call("audit")
        if report is None or not report["sites"]:
            raise CalibError(
                "this engine captures no statistic: set VLLM_CALIB_CAPTURE_IMATRIX=1, "
                "or another's switch, before it starts"
            )
        if report["torn"]:
            raise CalibError(f"{when}: a forward pass stopped halfway, so the statistics are torn")
        tokens = report["tokens"]
        if expected_tokens not in (None, tokens):
            raise CalibError(
                f"{when}: the requests had {expected_tokens} tokens, and capture saw {tokens}"
            )
        for statistic, site, rows_per_token, rows, finite in report["sites"]:
            if not finite:
                raise CalibError(
                    f"{when}: {statistic} at {site} holds NaN or infinity; "
                    "check the weights, or try a wider --dtype"
                )
            if rows != tokens * rows_per_token:
                raise CalibError(
                    f"{when}: {statistic} counted {rows} rows at {site}, "
                    f"where {tokens} tokens should give {tokens * rows_per_token}"
                )
        return tokens

    def describe(self) -> dict[str, Any]:
        return self.call("describe")

    def file(self, statistic: str, sites: list[str]) -> Iterator[bytes]:
        """Some sites of a statistic, as the pieces of a safetensors file."""
        self.call("open_file", statistic, sites)
        while piece := self.call("read_file"):
            yield piece
