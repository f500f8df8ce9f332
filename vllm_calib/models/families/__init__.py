"""A file for each line of models. Every Family that a file here defines is found."""

from importlib import import_module
from pkgutil import iter_modules

from vllm_calib.models.families.undescribed import UNDESCRIBED
from vllm_calib.models.family import Family

FAMILIES: dict[str, Family] = {
    architecture: family
    for module in iter_modules(__path__)
    for family in vars(import_module(f"{__name__}.{module.name}")).values()
    if isinstance(family, Family)
    for architecture in family.architectures
}


def family_of(architecture: str) -> Family:
    return FAMILIES.get(architecture, UNDESCRIBED)
