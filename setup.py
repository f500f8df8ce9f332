"""setup.py's usual commands. They all end in build/backend.py, as pip and uv do."""

import argparse
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT / "build"))

import backend  # noqa: E402
import repack  # noqa: E402
from upstream import BuildError  # noqa: E402

BUILDS: dict[str, Callable[[str], str]] = {
    "bdist_wheel": backend.build_wheel,
    "sdist": backend.build_sdist,
}
INSTALLS = {"install": [], "develop": ["--editable"]}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commands", nargs="+", choices=[*BUILDS, *INSTALLS])
    parser.add_argument("-d", "--dist-dir", type=Path, default=ROOT / "dist")
    parser.add_argument("--version", action="version", version=repack.VERSION)
    arguments = parser.parse_args()
    for command in arguments.commands:
        if command in INSTALLS:
            pip = sys.executable, "-m", "pip", "install", *INSTALLS[command], str(ROOT)
            if status := subprocess.call(pip):
                return status
        else:
            arguments.dist_dir.mkdir(parents=True, exist_ok=True)
            print(arguments.dist_dir / BUILDS[command](str(arguments.dist_dir)))
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except BuildError as error:
        sys.exit(f"error: {error}")
