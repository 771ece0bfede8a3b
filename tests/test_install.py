"""Each way of installing, into an environment of its own, then used from outside the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.install
ROOT = Path(__file__).parents[1]


def run(*command, cwd):
    result = subprocess.run([*map(str, command)], cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository that holds the checkout's files and none of its build products."""
    directory = tmp_path_factory.mktemp("source")
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, directory / name)
    run("git", "init", cwd=directory)
    run("git", "add", ".", cwd=directory)
    run("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-m", "test", cwd=directory)
    return directory


@pytest.fixture
def install(tmp_path):
    """Installs into a new environment, which links to this one's packages to share its torch."""
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    packages = run(
        python, "-c", "import site; print(site.getsitepackages()[0])", cwd=tmp_path
    ).strip()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "normops" not in entry.name:
            Path(packages, entry.name).symlink_to(entry)

    def install_and_check(*arguments):
        run(python, "-m", "pip", "install", "--no-cache-dir", *arguments, cwd=tmp_path)
        where = run(
            python, "-c", "import torch_normops; print(torch_normops.__file__)", cwd=tmp_path
        )
        assert where.startswith(packages)
        assert "Every result agrees" in run(python, "-m", "torch_normops", cwd=tmp_path)

    return install_and_check


def test_wheel_built_from_the_sdist(source, install, tmp_path):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source, cwd=tmp_path)
    install(*tmp_path.glob("*.whl"))


def test_sdist(source, install, tmp_path):
    run(
        sys.executable,
        "-m",
        "build",
        "--no-isolation",
        "--sdist",
        "--outdir",
        tmp_path,
        source,
        cwd=tmp_path,
    )
    install("--no-build-isolation", *tmp_path.glob("*.tar.gz"))


def test_path_with_build_isolation(source, install):
    install(source)


def test_git_url(source, install):
    install("--no-build-isolation", f"git+{source.as_uri()}")
