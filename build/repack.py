"""Build the wheel: the official one, with the series applied and vllm_calib added."""

import argparse
import base64
import copy
import csv
import hashlib
import io
import runpy
import struct
import zipfile
from pathlib import Path

import series
import upstream
from series import ROOT

VERSION: str = runpy.run_path(str(ROOT / "vllm_calib" / "version.py"))["VERSION"]
DIST_INFO = f"vllm-{VERSION}.dist-info"
UPSTREAM_DIST_INFO = f"vllm-{upstream.VERSION}.dist-info"
# Section 4(b) of the Apache licence asks for this in each changed file.
CHANGE_NOTICE = b"\n# Modified by vllm-calib. See NOTICE in this distribution's licence folder.\n"
COMMANDS = """vllm-calib = vllm_calib.cli:main
build_self_traces_calib_vllm = vllm_calib.cli.self_traces:main
"""
# pyproject.toml repeats these, for uv's cache.
PACKAGE_FILES = [
    f"vllm_calib/**/*.{ending}" for ending in ("py", "json", "html", "css", "js", "txt")
]
REGULAR_FILE = 0o100644
LOCAL_HEADER = struct.Struct("<26xHH")  # of a zip member: the lengths of two fields that follow it
# Beyond what upstream asks for.
REQUIREMENTS = [
    "datasets>=3",
    "gguf>=0.19",
    "huggingface_hub",
    "ml_dtypes",
    "nvidia-ml-py",
    "pyarrow",
    "pydantic>=2",
    "safetensors>=0.6",
    "transformers>=5.20",  # before it, DeepSeek-V4 fails in 16 bits
]
RAY_EXTRA = b'\nProvides-Extra: ray\nRequires-Dist: ray>=2.48; extra == "ray"'


def build(folder: Path, editable: bool = False) -> Path:
    """Write the wheel. An editable one imports vllm_calib from this checkout."""
    with zipfile.ZipFile(upstream.fetch()) as official:
        patched = series.patched_files(official)
        return assemble(official, patched, upstream.platform_tag(), folder, editable)


def assemble(
    base: zipfile.ZipFile,
    patched: dict[str, bytes],
    platform_tag: str,
    folder: Path,
    editable: bool = False,
) -> Path:
    """Write our wheel from one that upstream's build made, official or compiled here."""
    tag = f"cp38-abi3-{platform_tag}"
    target = folder / f"vllm-{VERSION}-{tag}.whl"
    partial = target.with_suffix(".partial")
    package = {"vllm_calib.pth": f"{ROOT}\n".encode()} if editable else package_files()
    ours = _changed_files(base, patched) | package | _dist_info(base, tag)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        _write(partial, base, ours)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
    return target


def package_files() -> dict[str, bytes]:
    paths = sorted(path for pattern in PACKAGE_FILES for path in ROOT.glob(pattern))
    return {path.relative_to(ROOT).as_posix(): path.read_bytes() for path in paths}


def _changed_files(base: zipfile.ZipFile, patched: dict[str, bytes]) -> dict[str, bytes]:
    # vLLM's compile cache is keyed by this version, so each release gets its own graphs.
    version = _replace_once(base.read("vllm/_version.py"), f"'{upstream.VERSION}'", f"'{VERSION}'")
    files = patched | {"vllm/_version.py": version}
    return {path: content + CHANGE_NOTICE for path, content in files.items()}


def _dist_info(base: zipfile.ZipFile, tag: str) -> dict[str, bytes]:
    def read(name: str) -> bytes:
        return base.read(f"{UPSTREAM_DIST_INFO}/{name}")

    headers = read("METADATA").partition(b"\n\n")[0]
    headers = _replace_once(headers, f"\nVersion: {upstream.VERSION}\n", f"\nVersion: {VERSION}\n")
    headers += b"\nLicense-File: NOTICE"
    headers += "".join(f"\nRequires-Dist: {name}" for name in REQUIREMENTS).encode()
    headers += RAY_EXTRA
    scripts = "[console_scripts]\n"
    wheel = f"Wheel-Version: 1.0\nGenerator: vllm-calib\nRoot-Is-Purelib: false\nTag: {tag}\n"
    files = {
        "METADATA": headers + b"\n\n" + (ROOT / "README.md").read_bytes(),
        "WHEEL": wheel.encode(),
        "entry_points.txt": _replace_once(read("entry_points.txt"), scripts, scripts + COMMANDS),
        "top_level.txt": b"vllm\nvllm_calib\n",
        "licenses/LICENSE": read("licenses/LICENSE"),
        "licenses/NOTICE": (ROOT / "NOTICE").read_bytes(),
    }
    return {f"{DIST_INFO}/{name}": content for name, content in files.items()}


def _write(target: Path, base: zipfile.ZipFile, ours: dict[str, bytes]) -> None:
    listed = base.read(f"{UPSTREAM_DIST_INFO}/RECORD").decode().splitlines()
    upstream_rows = {row[0]: row for row in csv.reader(listed)}
    record = io.StringIO()
    rows = csv.writer(record, lineterminator="\n")
    with zipfile.ZipFile(target, "w") as wheel:
        for info in base.infolist():
            path = info.filename
            if not (info.is_dir() or path in ours or path.startswith(UPSTREAM_DIST_INFO)):
                _copy(base, info, wheel)
                rows.writerow(upstream_rows[path])
        for path, content in ours.items():
            _add(wheel, path, content)
            digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=")
            rows.writerow([path, f"sha256={digest.decode()}", len(content)])
        rows.writerow([f"{DIST_INFO}/RECORD", "", ""])
        _add(wheel, f"{DIST_INFO}/RECORD", record.getvalue().encode())


def _add(wheel: zipfile.ZipFile, path: str, content: bytes) -> None:
    """With a fixed date, and stored, so that the bytes depend on no clock and on no zlib."""
    info = zipfile.ZipInfo(path)
    info.external_attr = REGULAR_FILE << 16
    wheel.writestr(info, content)


def _copy(base: zipfile.ZipFile, info: zipfile.ZipInfo, wheel: zipfile.ZipFile) -> None:
    """zipfile has no call that leaves a member compressed, and recompressing takes 30 s."""
    assert base.fp and wheel.fp
    base.fp.seek(info.header_offset)
    base.fp.seek(sum(LOCAL_HEADER.unpack(base.fp.read(LOCAL_HEADER.size))), io.SEEK_CUR)
    copied = copy.copy(info)
    copied.header_offset = wheel.start_dir
    wheel.fp.write(copied.FileHeader())
    wheel.fp.write(base.fp.read(info.compress_size))
    wheel.filelist.append(copied)
    wheel.start_dir = wheel.fp.tell()


def _replace_once(content: bytes, old: str, new: str) -> bytes:
    if content.count(old.encode()) != 1:
        raise upstream.BuildError(f"expected {old!r} exactly once in upstream's file")
    return content.replace(old.encode(), new.encode())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "dist", help="folder (default: dist)")
    print(build(parser.parse_args().out))
