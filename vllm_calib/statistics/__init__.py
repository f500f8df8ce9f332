"""What each statistic holds. These files import no torch: the store and the plan read them too."""

from collections.abc import Iterable
from importlib import import_module

from vllm_calib.config.registry import STATISTICS
from vllm_calib.statistics.fields import Statistic

DECLARED: dict[str, Statistic] = {
    name: import_module(f"{__name__}.{entry.module}").STATISTIC
    for name, entry in STATISTICS.items()
}
HALVED = tuple(name for name, statistic in DECLARED.items() if statistic.halved)


def has_sidecar(names: Iterable[str]) -> bool:
    return any(DECLARED[name].sidecar for name in names if name in DECLARED)
