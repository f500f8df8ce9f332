"""The build, on the real upstream wheel, and installs of it outside the checkout."""

import base64
import csv
import hashlib
import shutil
import sys
import sysconfig
import zipfile
from email import message_from_bytes

import pytest
from packaging.requirements import Requirement

import upstream
from helpers.processes import ROOT, run, write_jsonl
from vllm_calib import __version__, open_run

pytestmark = pytest.mark.cpu

DIST_INFO = f"vllm-{__version__}.dist-info"
LINEAR = "vllm/model_executor/layers/linear.py"


def copy_sources(folder):
    for name in "build", "patches", "vllm_calib":
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in "LICENSE", "NOTICE", "README.md", "pyproject.toml", "setup.py":
        shutil.copy(ROOT / name, folder)
    return folder


def script(checkout, name, *arguments, **keywords):
    return run(sys.executable, checkout / "build" / name, *arguments, **keywords)


@pytest.fixture
def checkout(tmp_path):
    return copy_sources(tmp_path / "checkout")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    script(ROOT, "repack.py", "--out", folder)
    (path,) = folder.iterdir()
    return path


def test_the_record_lists_every_file_rightly(wheel):
    with zipfile.ZipFile(wheel) as archive:
        rows = list(csv.reader(archive.read(f"{DIST_INFO}/RECORD").decode().splitlines()))
        assert sorted(row[0] for row in rows) == sorted(set(archive.namelist()))
        assert rows.pop() == [f"{DIST_INFO}/RECORD", "", ""]
        for path, digest, size in rows:
            content = archive.read(path)
            stated = base64.urlsafe_b64decode(digest.removeprefix("sha256=") + "=")
            assert (stated, int(size)) == (hashlib.sha256(content).digest(), len(content)), path


def test_setup_py_makes_the_same_wheel_from_its_own_sdist(wheel, tmp_path):
    run(sys.executable, ROOT / "setup.py", "sdist", "--dist-dir", tmp_path)
    shutil.unpack_archive(tmp_path / f"vllm-{__version__}.tar.gz", tmp_path)
    tree = tmp_path / f"vllm-{__version__}"
    assert run(sys.executable, "setup.py", "--version", cwd=tree).stdout.strip() == __version__
    run(sys.executable, "setup.py", "bdist_wheel", cwd=tree)
    with zipfile.ZipFile(wheel) as ours, zipfile.ZipFile(tree / "dist" / wheel.name) as theirs:
        assert ours.read(f"{DIST_INFO}/RECORD") == theirs.read(f"{DIST_INFO}/RECORD")


def test_it_stands_in_for_vllm_and_carries_the_licence(wheel):
    assert wheel.name == f"vllm-{__version__}-cp38-abi3-{upstream.platform_tag()}.whl"
    with zipfile.ZipFile(wheel) as ours, zipfile.ZipFile(upstream.fetch()) as official:
        metadata = message_from_bytes(ours.read(f"{DIST_INFO}/METADATA"))
        theirs = message_from_bytes(official.read("vllm-0.21.0.dist-info/METADATA"))
        assert metadata["Version"] in Requirement("vllm==0.21.0").specifier
        assert set(metadata.get_all("Requires-Dist")) > set(theirs.get_all("Requires-Dist"))
        assert metadata["License-Expression"] == "Apache-2.0"
        assert metadata.get_all("License-File") == ["LICENSE", "NOTICE"]
        for name in "LICENSE", "NOTICE":
            assert b"Apache License" in ours.read(f"{DIST_INFO}/licenses/{name}")

        files = [i for i in official.infolist() if i.filename[:5] == "vllm/" and not i.is_dir()]
        changed = {i.filename for i in files if ours.getinfo(i.filename).CRC != i.CRC}
        changed |= {n for n in ours.namelist() if n[:5] == "vllm/"} - set(official.namelist())
        lines = "".join(path.read_text() for path in ROOT.glob("patches/*.patch")).splitlines()
        patched = {line.removeprefix("+++ b/") for line in lines if line.startswith("+++ b/")}
        assert changed == patched | {"vllm/_version.py"}
        assert all(b"Modified by vllm-calib" in ours.read(path) for path in changed)


@pytest.mark.parametrize(
    ("installer", "source"),
    [
        ("pip", "folder"),
        pytest.param("uv", "git", marks=pytest.mark.slow),
        pytest.param("pip", "wheel", marks=pytest.mark.slow),
        pytest.param("pip", "git", marks=pytest.mark.slow),
        pytest.param("uv", "wheel", marks=pytest.mark.slow),
        pytest.param("uv", "folder", marks=pytest.mark.slow),
    ],
)
def test_an_install_works_outside_the_checkout(installer, source, wheel, checkout, tiny, tmp_path):
    if source == "git":
        git = "git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.com"
        for words in ["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=all"]:
            run(*git, *words)
    requirement = {"wheel": wheel, "folder": checkout, "git": f"git+file://{checkout}"}[source]
    python = tmp_path / "venv" / "bin" / "python"
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    if installer == "pip":
        command = python, "-m", "pip", "install", "--no-compile", "--no-cache-dir"
    else:
        command = sys.executable, "-m", "uv", "pip", "install", "--no-cache", "--python", python
    run(*command, "--no-deps", requirement)
    shutil.rmtree(checkout)

    # Borrow this environment's 8 GB of dependencies. They come after the new install.
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    where = "import vllm, vllm_calib; print(vllm.__version__, *vllm.__path__, *vllm_calib.__path__)"
    found = run(python, "-c", where, cwd=tmp_path).stdout.split()[-3:]
    assert found == [__version__, str(site / "vllm"), str(site / "vllm_calib")]
    data = write_jsonl(tmp_path / "ids.jsonl", [{"prompt_token_ids": [3, 4, 5]}])
    words = "run", tiny("qwen3_moe"), "--data", data, "--out", "run"
    run(python.with_name("vllm-calib"), *words, cwd=tmp_path)
    assert open_run(tmp_path / "run").tokens == 3
    assert "--teacher" in run(python.with_name("build_self_traces_calib_vllm"), "--help").stdout
    assert list(site.glob("vllm_calib/data/mixes/*.mix.json"))
    shutil.rmtree(tmp_path / "venv")


def test_another_upstream_wheel_is_refused(checkout, tmp_path):
    other = tmp_path / "other.whl"
    other.write_bytes(b"not the pinned bytes")
    result = script(checkout, "repack.py", check=False, CALIB_UPSTREAM_WHEEL=other)
    assert result.returncode == 1
    assert "other.whl is not the official vLLM 0.21.0 wheel" in result.stdout
    assert not (checkout / "dist").exists()


def test_a_patch_that_needs_fuzz_is_refused_until_it_is_mended(checkout):
    patch = checkout / "patches" / "tap-linear-inputs.patch"
    lines = patch.read_text().splitlines(keepends=True)
    first_context = next(i for i, line in enumerate(lines) if line.startswith("@@")) + 1
    lines[first_context] = " # a line that upstream lacks\n"
    patch.write_text("".join(lines))
    result = script(checkout, "repack.py", check=False)
    assert result.returncode == 1
    assert "tap-linear-inputs.patch` failed" in result.stdout

    assert f"{LINEAR}.rej" in script(checkout, "series.py", "apply", patch.name).stdout
    assert "would be lost" in script(checkout, "series.py", "refresh", check=False).stdout
    tree, original = checkout / ".work" / "upstream", ROOT / "patches" / patch.name
    (tree / f"{LINEAR}.rej").unlink()
    run("git", "checkout", ".", cwd=tree)
    run("git", "apply", original, cwd=tree)
    script(checkout, "series.py", "refresh")
    assert patch.read_text() == original.read_text()


def test_apply_edit_refresh(checkout):
    patch = checkout / "patches" / "tap-linear-inputs.patch"
    before = patch.read_text()
    script(checkout, "series.py", "apply", patch.name)
    script(checkout, "series.py", "refresh")
    assert patch.read_text() == before

    file = checkout / ".work" / "upstream" / LINEAR
    file.write_text(file.read_text().replace("calib_tap(x)", "calib_tap(x.detach())"))
    assert (
        "edits that no patch holds"
        in script(checkout, "series.py", "apply", "new", check=False).stdout
    )
    script(checkout, "series.py", "refresh")
    assert patch.read_text() == before.replace("calib_tap(x)", "calib_tap(x.detach())")

    script(checkout, "series.py", "apply", "new")
    file.write_text(file.read_text() + "NEW = 1\n")
    script(checkout, "series.py", "refresh")
    assert (checkout / "patches" / "series").read_text().endswith("\nnew.patch\n")
    assert (checkout / "patches" / "new.patch").read_text().endswith("\n+NEW = 1\n")
