"""How `compress` is asked to quantize."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from vllm_calib.errors import CalibError

SCHEMES = {"w4a16": "int4", "nvfp4": "e2m1", "nvfp4a16": "e2m1", "fp8": "e4m3"}
"""With the number format of each one's weights."""
METHODS = ("gptq", "nearest")
GROUP_SIZES = (128, 64, 32)
"""Those of INT4 that vLLM's kernels take."""
NVFP4_GROUP = 16


@dataclass(frozen=True)
class Recipe:
    scheme: str
    method: str = "gptq"
    group_size: int | None = None
    """None is the largest that fits."""
    only: str | None = None
    ignore: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        sizes = {"int4": GROUP_SIZES, "e2m1": (NVFP4_GROUP,)}.get(SCHEMES.get(self.scheme, ""), ())
        if self.group_size is not None and self.scheme == "fp8":
            raise CalibError("--scheme fp8 has one scale for each output, and no --group-size")
        for flag, value, choices in [
            ("--scheme", self.scheme, tuple(SCHEMES)),
            ("--method", self.method, METHODS),
            ("--only", self.only or "experts", ("experts",)),
            *[(f"--group-size of {self.scheme}", self.group_size, sizes)]
            * (self.group_size is not None),
        ]:
            if value not in choices:
                raise CalibError(f"{flag} takes {', '.join(map(str, choices))}, not {value!r}")
        for pattern in self.ignore:
            try:
                re.compile(pattern)
            except re.error as error:
                raise CalibError(
                    f"--ignore {pattern!r} is no regular expression: {error}"
                ) from None

    @classmethod
    def of(
        cls,
        scheme: str | None,
        method: str | None,
        group_size: int | None,
        only: str | None,
        ignore: str | Iterable[str] | None,
    ) -> "Recipe | None":
        if scheme is None and (method or group_size or only or ignore):
            raise CalibError("--method, --group-size, --only and --ignore need --scheme")
        patterns = (ignore,) if isinstance(ignore, str) else tuple(ignore or ())
        return None if scheme is None else cls(scheme, method or "gptq", group_size, only, patterns)

    @property
    def number_format(self) -> str:
        return SCHEMES[self.scheme]
