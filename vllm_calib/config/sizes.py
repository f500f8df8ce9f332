"""Name the results that are fitted to a size, such as gguf-12gb, and read their sizes."""

import re
from collections.abc import Iterable

from vllm_calib.errors import CalibError, TooSmallError

GGUF, MIXED = FITTED = "gguf", "mixed"
UNITS = {"kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12, "mib": 2**20, "gib": 2**30}
SIZE = re.compile(rf"(\d+(?:\.\d+)?) ?({'|'.join(UNITS)})", re.ASCII)


def with_sizes(schemes: Iterable[str], sizes: str | Iterable[str] | None) -> list[str]:
    """Replace `gguf` and `mixed` by a scheme for each size."""
    schemes, names = list(schemes), []
    for size in sizes.split(",") if isinstance(sizes, str) else sizes or ():
        if not (match := SIZE.fullmatch(str(size).strip().lower())):
            raise CalibError(
                f"--size takes a number and a unit, such as 12GB or 7.5GiB, not {size!r}"
            )
        names.append(match[1] + match[2])
    if bool(names) != any(scheme in FITTED for scheme in schemes):
        raise CalibError("--size and --scheme gguf or mixed need each other")
    return [
        name
        for scheme in schemes
        for name in ([f"{scheme}-{size}" for size in names] if scheme in FITTED else [scheme])
    ]


def fitted_size(scheme: str) -> int | None:
    """Give the bytes that a scheme's weight files may take, if it is fitted to a size."""
    kind, _, size = scheme.partition("-")
    match = SIZE.fullmatch(size) if kind in FITTED else None
    return round(float(match[1]) * UNITS[match[2]]) if match else None


def too_small(scheme: str, least: int) -> TooSmallError:
    unit = next((name for name in ("gb", "mb") if least >= UNITS[name]), "kb")
    rounded_up = -(-least * 100 // UNITS[unit]) / 100
    return TooSmallError(
        f"--size {scheme.partition('-')[2].upper()} cannot be reached: the least is "
        f"{rounded_up:g}{unit.upper()}. Only --prune goes below that"
    )
