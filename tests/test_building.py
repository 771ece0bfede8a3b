"""What setup.py refuses, what it says of a build, and which torch a build loads under."""

import json
import re
import sys
import threading
from importlib import metadata

import pytest
import torch
from processes import ROOT, attempt

import torch_normops
from building import progress, release, toolchain
from torch_normops import _library
from torch_normops._torch_build import identify


@pytest.mark.parametrize("version", ["2.10.0", "2.9.1+cpu", "2.17.0.dev20270101+cu132", "3.0.0"])
def test_another_torch_is_refused_before_anything_else(version, tmp_path):
    (tmp_path / "torch.py").write_text(f"__version__ = {version!r}")
    result = attempt(sys.executable, "setup.py", "build", PYTHONPATH=tmp_path)
    assert result.returncode == 1
    assert result.stdout.startswith(
        f"torch_normops supports torch 2.11 to 2.16, but this is torch {version}."
    )


@pytest.mark.parametrize("version", ["2.11.0", "2.16.1+cu132", "2.16.0a0+git3136e67"])
def test_a_supported_torch_is_accepted(version, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    assert release.require_supported_torch() is None


def test_the_matrix_runs_the_oldest_and_the_newest_torch():
    rows = re.findall(r'^  "\S+ (\d+)\.(\d+)\.', (ROOT / ".ci/matrix").read_text(), re.MULTILINE)
    releases = [tuple(map(int, row)) for row in rows]
    assert (min(releases), max(releases)) == (release.OLDEST, release.NEWEST)


@pytest.mark.parametrize(
    ("installed", "cuda", "local", "requirement"),
    [
        ("2.13.0+cpu", None, "torch2.13.0.cpu", "torch==2.13.0"),
        ("2.16.0", "13.2", "torch2.16.0.cu132", "torch==2.16.0"),
        ("2.16.0a0+git3136e67", None, "torch2.16.0a0.cpu", "torch==2.16.0a0"),
    ],
)
def test_a_wheel_names_its_torch(installed, cuda, local, requirement, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(metadata, "version", {"torch": installed}.get)
    assert release.binary_metadata(cuda) == (f"{torch_normops.__version__}+{local}", requirement)


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Makes CXX a program of the given name, which predefines the given macros."""

    def install(name, **macros):
        path = tmp_path / name
        lines = [f"echo '#define {macro} {value}'" for macro, value in macros.items()]
        path.write_text("\n".join(["#!/bin/sh", *lines]))
        path.chmod(0o755)
        monkeypatch.setenv("CXX", str(path))

    return install


def test_a_compiler_is_known_by_its_macros_and_not_by_its_name(compiler):
    compiler("g++", __GNUC__=4, __clang__=1, __FINITE_MATH_ONLY__=0)
    assert toolchain.require_compiler() == "clang"
    compiler("not-clang", __GNUC__=12)
    assert toolchain.require_compiler() == "gcc"


@pytest.mark.parametrize(
    ("macros", "complaint"),
    [
        ({}, "vector types that MSVC lacks"),
        ({"_MSC_VER": 1940, "__clang__": 1}, "vector types that MSVC lacks"),
        ({"__GNUC__": 12, "__FAST_MATH__": 1}, "fast math"),
        ({"__GNUC__": 12, "__FINITE_MATH_ONLY__": 1}, "fast math"),
    ],
)
def test_an_unsuitable_compiler_is_refused(macros, complaint, compiler):
    compiler("c++", **macros)
    with pytest.raises(SystemExit, match=complaint):
        toolchain.require_compiler()


def test_windows_and_a_missing_or_broken_compiler_are_refused(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(SystemExit, match="cannot run 'no-such-compiler'"):
        toolchain.require_compiler()
    monkeypatch.setenv("CXX", "sh -c 'echo no cc1plus >&2; exit 1'")
    with pytest.raises(SystemExit, match="failed:\nno cc1plus"):
        toolchain.require_compiler()
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(SystemExit, match="MSVC"):
        toolchain.require_compiler()


@pytest.mark.parametrize(
    ("variable", "flag"),
    [
        ("CXXFLAGS", "-ffast-math"),
        ("CFLAGS", "-Ofast"),
        ("CPPFLAGS", "-funsafe-math-optimizations"),
        ("LDFLAGS", "-ffast-math"),
        ("CXX", "-ffinite-math-only"),
        ("NVCC_APPEND_FLAGS", "--use_fast_math"),
    ],
)
def test_fast_math_is_refused(variable, flag, monkeypatch):
    monkeypatch.setenv(variable, f"-O2 {flag} -g")
    with pytest.raises(SystemExit, match=f"Remove {flag} from {variable}"):
        toolchain.require_compiler()


def test_a_flag_that_turns_fast_math_off_is_accepted(monkeypatch):
    monkeypatch.setenv("CXXFLAGS", "-fno-fast-math -fno-finite-math-only -O3")
    assert toolchain.require_compiler() in ("gcc", "clang")


def test_progress_counts_objects_until_all_are_there(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0.001)
    (tmp_path / "first.o").touch()
    threads = threading.active_count()
    with progress.showing_progress(tmp_path, total=3):
        pass
    assert "0:00  compiled 1 of 3 files" in capsys.readouterr().err
    with progress.showing_progress(tmp_path, total=1):
        pass
    assert capsys.readouterr().err == ""
    assert threading.active_count() == threads


@pytest.mark.parametrize(
    ("owner", "fact", "value"),
    [
        (torch, "__version__", "2.0.1+cpu"),
        (torch, "__version__", torch.__version__.partition("+")[0] + "+eb65b36.nv26.02"),
        (torch.version, "git_version", "0123456789abcdef"),
        (torch, "compiled_with_cxx11_abi", lambda: False),
    ],
    ids=["release", "vendor", "commit", "ABI"],
)
def test_a_build_for_another_torch_is_not_loaded(owner, fact, value, monkeypatch):
    monkeypatch.setattr(owner, fact, value)
    with pytest.raises(ImportError, match=r"(?s)built for torch .*, but this is .*pip install"):
        _library._load(_library.LIBRARY.parent)


def test_only_cuda_kernels_depend_on_torchs_cuda(monkeypatch):
    def identities(with_cuda, *versions):
        for version in versions:
            monkeypatch.setattr(torch.version, "cuda", version)
            yield identify(with_cuda)

    assert len(set(identities(False, None, "12.8", "13.0"))) == 1
    assert len(set(identities(True, None, "12.8", "13.0", "13.2"))) == 3


def test_a_missing_or_damaged_build_says_how_to_rebuild(tmp_path):
    with pytest.raises(ImportError, match=r"(?s)has not been built.*pip install"):
        _library._load(tmp_path)
    record = {"torch": identify(with_cuda=False), "library": "_C.so", "no_cuda": "no nvcc"}
    (tmp_path / "_build.json").write_text(json.dumps(record))
    (tmp_path / "_C.so").write_text("no library")
    with pytest.raises(ImportError, match=r"(?s)could not be loaded.*pip install"):
        _library._load(tmp_path)
