"""What a site's name says. A site is named after the vLLM module that takes or makes its data."""

import re


def layer_of(site: str) -> int:
    """The index of its decoder layer, or -1 if it is in none."""
    match = re.search(r"\.(\d+)\.", site)
    return int(match[1]) if match else -1
