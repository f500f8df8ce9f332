"""What to capture. The VLLM_CALIB_* variables carry it to vLLM's other processes."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from vllm_calib.errors import CalibError
from vllm_calib.statistics import STATISTICS

CPU_FALLBACK = "VLLM_CALIB_CPU_FALLBACK"


@dataclass(frozen=True)
class Settings:
    capture: tuple[str, ...]
    """Names of the statistics that are on, in the registry's order."""

    @classmethod
    def from_environment(cls) -> "Settings":
        return cls(tuple(name for name, entry in STATISTICS.items() if is_on(entry.switch)))

    @classmethod
    def from_names(cls, names: str | Iterable[str] | None) -> "Settings":
        """Parse a --capture value. None gives the default statistics."""
        if names is None:
            names = ["imatrix"]
        wanted = {name.strip() for name in (names.split(",") if isinstance(names, str) else names)}
        if (unknown := wanted - {*STATISTICS, "all"}) or not wanted:
            raise CalibError(
                f"cannot capture {min(unknown, default='')!r}: "
                f"choose from {', '.join(STATISTICS)}, or all"
            )
        return cls(tuple(name for name in STATISTICS if wanted & {name, "all"}))

    @contextmanager
    def exported(self) -> Iterator[None]:
        """Set the switches for engines that start inside the block."""
        before = {entry.switch: os.environ.get(entry.switch) for entry in STATISTICS.values()}
        for name, entry in STATISTICS.items():
            os.environ[entry.switch] = str(int(name in self.capture))
        try:
            yield
        finally:
            for switch, value in before.items():
                if value is None:
                    del os.environ[switch]
                else:
                    os.environ[switch] = value


def is_on(switch: str) -> bool:
    value = os.environ.get(switch, "")
    if value not in ("", "0", "1"):
        raise CalibError(f"{switch} must be 0 or 1, not {value!r}")
    return value == "1"


def declared_variables() -> dict[str, Callable[[], bool]]:
    """Our entries in vllm.envs, which hashes them into the compile cache's key."""
    switches = [CPU_FALLBACK, *(entry.switch for entry in STATISTICS.values())]
    return {switch: partial(is_on, switch) for switch in switches}
