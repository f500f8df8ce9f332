"""The PEP 517 and PEP 660 hooks through which pip and uv build a checkout."""

import io
import tarfile
from pathlib import Path

import repack
from series import ROOT

SOURCES = [
    "LICENSE",
    "NOTICE",
    "README.md",
    "pyproject.toml",
    "setup.py",
    "build/*.py",
    "build/card.md",
    "patches/*",
    *repack.PACKAGE_FILES,
]


def build_wheel(
    wheel_directory: str, config_settings: object = None, metadata_directory: object = None
) -> str:
    return repack.build(Path(wheel_directory)).name


def build_editable(
    wheel_directory: str, config_settings: object = None, metadata_directory: object = None
) -> str:
    return repack.build(Path(wheel_directory), editable=True).name


def build_sdist(sdist_directory: str, config_settings: object = None) -> str:
    stem = f"vllm-{repack.VERSION}"
    with tarfile.open(Path(sdist_directory) / f"{stem}.tar.gz", "w:gz") as archive:
        for pattern in SOURCES:
            for path in sorted(ROOT.glob(pattern)):
                archive.add(path, f"{stem}/{path.relative_to(ROOT)}")
        metadata = (
            f"Metadata-Version: 2.2\nName: vllm\nVersion: {repack.VERSION}\n"
            "Dynamic: Requires-Dist\nDynamic: Requires-Python\nDynamic: Provides-Extra\n"
        ).encode()
        info = tarfile.TarInfo(f"{stem}/PKG-INFO")
        info.size = len(metadata)
        archive.addfile(info, io.BytesIO(metadata))
    return f"{stem}.tar.gz"
