"""A class for each format that weights can be stored in."""

from pkgutil import resolve_name

from vllm_calib.config.recipe import SCHEMES
from vllm_calib.config.sizes import MIXED
from vllm_calib.quantization.formats.base import Format


def format_class(scheme: str) -> type[Format]:
    """Give a scheme's format. In `mixed`, that is the one of any matrix with no other bits."""
    name = "w4a16" if scheme.startswith(MIXED) else scheme
    return resolve_name(f"{__name__}.{SCHEMES[name]}")
