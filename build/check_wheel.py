"""List the GPU code in each of a wheel's libraries, and fail if a target has none."""

import argparse
import runpy
import struct
import zipfile
import zlib
from collections import Counter
from pathlib import Path

from series import ROOT
from upstream import BuildError

images = runpy.run_path(str(ROOT / "vllm_calib" / "system" / "gpu_code.py"))["images"]
TARGETS = ("8.0", "9.0a", "10.0", "12.0")
# Upstream writes its attention libraries for some architectures only.
REQUIRED = {
    "vllm/_C.abi3.so": TARGETS,
    "vllm/_C_stable_libtorch.abi3.so": TARGETS,
    "vllm/_moe_C.abi3.so": TARGETS,
    "vllm/_flashmla_C.abi3.so": ("9.0a", "10.0"),
    "vllm/_flashmla_extension_C.abi3.so": ("9.0a", "10.0"),
    "vllm/vllm_flash_attn/_vllm_fa2_C.abi3.so": ("8.0",),
    "vllm/vllm_flash_attn/_vllm_fa3_C.abi3.so": ("9.0a",),
}


def check(path: Path) -> dict[str, Counter[str]]:
    """Each library's images, if none lacks a target."""
    try:
        with zipfile.ZipFile(path) as wheel:
            libraries = [name for name in wheel.namelist() if name.endswith(".so")]
            found = {name: images(wheel.read(name)) for name in libraries}
    except (OSError, ValueError, struct.error, zipfile.BadZipFile, zlib.error) as error:
        raise BuildError(f"{path} is not a readable wheel: {error}") from None
    faults = []
    for library, targets in REQUIRED.items():
        if library not in found:
            faults.append(f"{library} is missing")
            continue
        # sm_100a and sm_100f run on an sm_100 card too. But sm_90 is no stand-in for sm_90a.
        held = {*found[library], *(name.rstrip("af") for name in found[library])}
        names = ("sm_" + target.replace(".", "") for target in targets)
        if lacking := [name for name in names if name not in held]:
            faults.append(f"{library} has no machine code for {', '.join(lacking)}")
    if faults:
        raise BuildError(f"{path.name}: {'; '.join(faults)}")
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    for library, counts in check(parser.parse_args().wheel).items():
        listed = ", ".join(f"{name} ({count})" for name, count in counts.items())
        print(f"{library}: {listed or 'no GPU code'}")
