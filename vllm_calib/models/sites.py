"""What a site's name says. A site is named after the vLLM module that takes or makes its data."""

import re
from collections.abc import Mapping
from typing import TypeVar

T = TypeVar("T")


def layer_of(site: str) -> int:
    """The index of its decoder layer, or -1 if it is in none."""
    match = re.search(r"\.(\d+)\.", site)
    return int(match[1]) if match else -1


def by_site(tensors: Mapping[str, T]) -> dict[str, dict[str, T]]:
    """Group a file's tensors, which are named SITE.FIELD."""
    sites: dict[str, dict[str, T]] = {}
    for key, tensor in tensors.items():
        site, _, field = key.rpartition(".")
        sites.setdefault(site, {})[field] = tensor
    return sites
