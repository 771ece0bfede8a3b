"""Each way of installing, into a clean environment, then used from outside the checkout."""

import shutil
import sys
import venv
from functools import partial
from importlib import metadata
from pathlib import Path

import pytest
from manual import examples_of
from packaging.requirements import Requirement
from processes import ROOT, run

import torch_normops

pytestmark = pytest.mark.install
TORCH = metadata.version("torch").partition("+")[0]
UNTIMED = "-c", "from torch_normops.__main__ import main; exit(main(seconds_per_row=0))"


def with_dependencies(names):
    distributions, waiting = {}, list(names)
    while waiting:
        distribution = metadata.distribution(waiting.pop())
        if distributions.setdefault(distribution.name, distribution) is distribution:
            needs = map(Requirement, distribution.requires or [])
            waiting += [n.name for n in needs if not n.marker or n.marker.evaluate({"extra": ""})]
    return distributions.values()


class Environment:
    """Holds pip, torch and what torch needs, as links to this environment's, and nothing else."""

    def __init__(self, directory):
        self.directory, self.prefix = directory, directory / "env"
        venv.create(self.prefix)
        self.python = self.prefix / "bin/python"
        ask = "import sysconfig; print(sysconfig.get_path('platlib'))"
        self.packages = Path(self.run(self.python, "-c", ask).strip())
        for distribution in with_dependencies(["pip", "torch"]):
            for entry in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
                if not (self.packages / entry).exists():
                    (self.packages / entry).symlink_to(distribution.locate_file(entry))

    def run(self, *command, **variables):
        # pip and build work in temporary directories. ccache, if in use, looks past their names.
        variables |= {"TMPDIR": self.directory, "CCACHE_BASEDIR": self.directory}
        return run(*command, **{"cwd": self.directory} | variables)

    def install(self, *arguments):
        self.run(self.python, "-m", "pip", "install", "--no-cache-dir", *arguments)

    def install_without_isolation(self, source):
        """Built by this environment's pip, since the clean one has no ninja."""
        options = "--no-cache-dir", "--no-build-isolation", "--no-deps", f"--prefix={self.prefix}"
        self.run(sys.executable, "-m", "pip", "install", "--ignore-installed", *options, source)

    def check(self, self_check=UNTIMED):
        """With no compiler, nor any other program, on the path."""
        python = partial(self.run, self.python, PATH=self.python.parent, PYTHONPATH="")
        example = examples_of(ROOT / "README.md")[0]
        printed = python("-c", f"{example}\nprint(torch_normops.__file__)")
        assert "1 switched (1 fused)" in printed
        assert printed.splitlines()[-1].startswith(str(self.packages))
        assert "Every result agrees" in python(*self_check)

        (installed,) = metadata.distributions(name="torch_normops", path=[str(self.packages)])
        assert installed.version.startswith(f"{torch_normops.__version__}+torch{TORCH}.")
        assert installed.requires == [f"torch=={TORCH}"]


@pytest.fixture
def clean(tmp_path):
    return Environment(tmp_path)


@pytest.fixture
def source(tmp_path):
    """A repository that holds the checkout's files and none of its build products."""
    directory = tmp_path / "source"
    for name in run("git", "ls-files", "-co", "--exclude-standard").splitlines():
        if (ROOT / name).exists():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, directory / name)
    run("git", "init", cwd=directory)
    run("git", "add", ".", cwd=directory)
    run("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-m", "test", cwd=directory)
    return directory


def test_wheel(source, clean):
    clean.run(sys.executable, "-m", "building.wheel", f"--out={clean.directory}", cwd=source)
    (wheel,) = clean.directory.glob("*.whl")
    assert "-manylinux_2_" in wheel.name
    clean.install("--no-index", wheel)
    clean.check(self_check=("-m", "torch_normops"))
    libraries = list(clean.packages.glob("torch_normops*/**/*.so*"))
    assert len(libraries) == 2
    for library in libraries:
        assert ".symtab" not in run("readelf", "--sections", library)


def test_sdist(source, clean):
    clean.run(sys.executable, "-m", "build", "--no-isolation", "--sdist", "--outdir=.", source)
    clean.install_without_isolation(f"./torch_normops-{torch_normops.__version__}.tar.gz")
    clean.check()


def test_git_url(source, clean):
    clean.install_without_isolation(f"git+{source.as_uri()}")
    clean.check()


def test_path_with_build_isolation(source, clean):
    clean.install(source)
    clean.check()
