"""The Dockerfile's steps, the check of a wheel, publishing, and the start of a source build."""

import filecmp
import hashlib
import os
import re
import shutil
import sys
import sysconfig
import zipfile
from pathlib import Path
from urllib.parse import urljoin

import pytest
import requests

import check_wheel
import series
import source
import upstream
from helpers.processes import ROOT, run
from helpers.stand_in_hub import serving
from vllm_calib import __version__
from vllm_calib.system import gpu_code

pytestmark = pytest.mark.cpu

BIN = Path(sys.executable).parent


@pytest.fixture(scope="module")
def context(tmp_path_factory):
    """What .dockerignore lets through, after the first stage's last step."""
    folder = tmp_path_factory.mktemp("context")
    for pattern in re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE):
        for path in ROOT.glob(pattern):
            target = folder / path.relative_to(ROOT)
            target.parent.mkdir(exist_ok=True)
            (shutil.copytree if path.is_dir() else shutil.copy)(path, target)
    (step,) = re.findall(r"python3 build/repack.py.*", (ROOT / "Dockerfile").read_text())
    # With nothing installed, and another clock and umask.
    step = "umask 077; " + step.replace("python3", f"{sys.executable} -S -E")
    assert "_moe_C.abi3.so: " in run("sh", "-c", step, cwd=folder, TZ="Asia/Tokyo").stdout
    return folder


@pytest.fixture(scope="module")
def wheel(context):
    (path,) = context.glob("dist/*")
    return path


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    """pip would run its setup.py, just to download it."""
    index = os.environ.get("PIP_INDEX_URL", "https://pypi.org/simple").rstrip("/") + "/vllm/"
    name = f"vllm-{upstream.VERSION}.tar.gz"
    link = re.search(f'href="([^"]*{name})', requests.get(index, timeout=300).text)[1]
    path = tmp_path_factory.mktemp("sdist") / name
    path.write_bytes(requests.get(urljoin(index, link), timeout=300).content)
    return path


@pytest.fixture
def hub(tmp_path):
    with serving(tmp_path / "home") as hub:
        yield hub


def publish(hub, wheel, *flags, **variables):
    words = sys.executable, ROOT / "build/publish.py", wheel, "--repo", "me/calib", *flags
    return run(*words, check=False, **hub.variables | variables)


def test_two_repacks_are_the_same_bytes(wheel, tmp_path):
    run(sys.executable, ROOT / "build/repack.py", "--out", tmp_path)
    assert filecmp.cmp(wheel, tmp_path / wheel.name, shallow=False)


def test_a_wheel_without_a_target_is_refused(wheel, tmp_path):
    with zipfile.ZipFile(wheel) as whole, zipfile.ZipFile(tmp_path / "a.whl", "w") as lacking:
        lacking.writestr("vllm/_C.abi3.so", whole.read("vllm/_flashmla_C.abi3.so"))
    with pytest.raises(SystemExit, match=r"no machine code for sm_80, sm_120; .* is missing"):
        check_wheel.check(tmp_path / "a.whl")
    with pytest.raises(SystemExit, match="not a readable wheel"):
        check_wheel.check(ROOT / "README.md")


def test_the_images_are_those_that_cuobjdump_lists():
    import triton

    library = upstream.unpacked() / "vllm/_moe_C.abi3.so"
    listed = run(triton.knobs.nvidia.cuobjdump.path, "--list-elf", library).stdout
    found = gpu_code.images(library.read_bytes())
    # This version of it shows no suffixes.
    ours = [name.rstrip("af") for name in found.elements() if name.startswith("sm")]
    assert sorted(ours) == sorted(re.findall(r"\.(sm_\d+)[af]?\.cubin", listed))


def test_what_is_published_sets_up_a_host(wheel, context, sdist, hub, tmp_path):
    assert "nothing was sent" in publish(hub, wheel, "--dry-run").stdout and not hub.requests
    hub.files = dict.fromkeys(["README.md", "vllm-0.21.0+calib.1-cp38-abi3-any.whl"], b"old")
    assert "Published" in publish(hub, wheel).stdout
    patch = f"vllm-{__version__}.patch"
    assert (hub.commits, set(hub.files)) == (1, {wheel.name, patch, "SHA256SUMS", "README.md"})
    for digest, name in map(str.split, hub.files["SHA256SUMS"].decode().splitlines()):
        assert hashlib.sha256(hub.files[name]).hexdigest() == digest

    run("tar", "xf", sdist, "-C", tmp_path)
    (tmp_path / patch).write_bytes(hub.files[patch])
    run("git", "apply", tmp_path / patch, cwd=(tree := tmp_path / f"vllm-{upstream.VERSION}"))
    assert filecmp.cmp(tree / "vllm_calib/errors.py", ROOT / "vllm_calib/errors.py", shallow=False)
    assert "calib_tap" in (tree / "vllm/model_executor/layers/linear.py").read_text()

    (download,) = re.findall(r"^hf download .*", hub.files["README.md"].decode(), re.MULTILINE)
    run("sh", "-c", f"{BIN}/{download}", cwd=tmp_path, **hub.variables)
    run(sys.executable, "-m", "venv", venv := tmp_path / "venv")
    (site,) = venv.glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))  # 8 GB, borrowed
    words = venv, *tmp_path.glob("wheel/*.whl"), "--no-deps", "--no-compile", "--ignore-installed"
    said = run(context / "scripts/install-wheel", *words, cwd=tmp_path).stdout
    assert f"patched, in {site}/vllm" in said

    # As `pip install --target` or `--ignore-installed` would.
    for name, cause in ("envs.py", "was overwritten"), ("_version.py", "not the patched one"):
        shutil.copy(upstream.unpacked() / "vllm" / name, site / "vllm")
        ended = run(venv / "bin/vllm-calib", "doctor", check=False, cwd=tmp_path)
        assert (
            ended.returncode == 1 and cause in ended.stdout and "--force-reinstall" in ended.stdout
        )
    shutil.rmtree(venv)


@pytest.mark.parametrize(
    ("held", "token", "cause"),
    [
        ("model.safetensors", "hf_test", "of no release"),
        pytest.param(f"vllm-{__version__}.patch", "hf_test", "already has"),
        pytest.param("vllm-0.21.0+calib.1.patch", "hf_wrong", "401"),
    ],
)
def test_publishing_harms_no_repo(held, token, cause, wheel, hub):
    hub.files = {held: b"theirs"}
    ended = publish(hub, wheel, HF_TOKEN=token)
    assert (ended.returncode, hub.commits) == (1, 0)
    assert cause in ended.stdout and "Traceback" not in ended.stdout


def test_the_series_applies_to_the_source_as_to_the_wheel(sdist, wheel, tmp_path, monkeypatch):
    monkeypatch.setattr(source, "WORK", tmp_path / "work")
    tree = source.prepare(str(sdist))
    with zipfile.ZipFile(wheel) as ours:
        for path in series.paths():
            assert ours.read(path).startswith((tree / path).read_bytes()), path
    with pytest.raises(SystemExit, match="not the official vLLM"):
        source.prepare(str(shutil.copy(ROOT / "README.md", tmp_path / "other.tar.gz")))


def test_the_source_comes_from_the_pinned_commit(tmp_path, monkeypatch):
    clone, linear = tmp_path / "clone", "vllm/model_executor/layers/linear.py"
    with zipfile.ZipFile(upstream.fetch()) as official:
        official.extractall(clone, set(series.paths()) & set(official.namelist()))
    who = "-c", "user.name=test", "-c", "user.email=test@example.com"
    for words in ["init"], ["add", "."], [*who, "commit", "--message=pinned"]:
        series.git(clone, *words)
    monkeypatch.setattr(upstream, "COMMIT", series.git(clone, "rev-parse", "HEAD").strip())
    (clone / linear).write_text("later")
    series.git(clone, *who, "commit", "--all", "--message=later")
    monkeypatch.setattr(source, "WORK", tmp_path / "work")
    assert "calib_tap" in (source.prepare(str(clone)) / linear).read_text()


@pytest.mark.parametrize(
    ("gib", "limit", "jobs"), [(3, "max", 1), (50, "max", 8), (500, 20, 3), (500, "max", 16)]
)
def test_the_jobs_fit_the_memory(gib, limit, jobs, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    (tmp_path / "meminfo").write_text(f"MemTotal: 1 kB\nMemAvailable: {gib << 20} kB\n")
    (tmp_path / "limit").write_text(f"{limit if limit == 'max' else limit << 30}\n")
    assert source.jobs(tmp_path / "meminfo", [tmp_path / "limit"]) == jobs


def test_a_missing_compiler_ends_the_build_at_once(tmp_path):
    ended = run(sys.executable, ROOT / "build/source.py", check=False, CUDA_HOME=tmp_path)
    assert ended.returncode == 1 and "is not CUDA 13.0's compiler: set CUDA_HOME" in ended.stdout
