"""Builds the extension against the torch of the environment that it is installed into."""

import importlib.util
import json
import os
import platform
import site
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup

# pip's build isolation hides the user's torch. Listing torch as a build requirement would fetch
# another one, and the result would not load.
if importlib.util.find_spec("torch") is None:
    sys.path += [site.getusersitepackages(), *site.getsitepackages()]
if importlib.util.find_spec("torch") is None:
    sys.exit(
        "torch_normops is compiled against your torch, so install that first, then run: "
        "pip install --no-build-isolation ."
    )

import torch
from torch.utils import cpp_extension

SOURCES = Path("csrc")
KERNELS = SOURCES / "cpu" / "kernels"

# In link order. Where objects share an inline function the linker keeps the first copy, which
# must be the one that every CPU can run.
INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    INSTRUCTION_SETS["avx512"] = ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
    INSTRUCTION_SETS["avx512"] += INSTRUCTION_SETS["avx2"]

# As system headers, torch's are exempt from our warnings.
FLAGS = [f"-isystem{path}" for path in cpp_extension.include_paths()]
FLAGS += ["-g0", "-fvisibility=hidden", "-Wall", "-Wextra", "-Wno-psabi"]
if os.environ.get("NORMOPS_WERROR") == "1":
    FLAGS.append("-Werror")
# Results must not depend on where the compiler chooses to fuse a multiply and an add.
KERNEL_FLAGS = ["-O3", "-ffp-contract=off", "-fno-math-errno"]
OPERATOR_FLAGS = ["-O2"]
if sys.platform == "linux":
    # Without OpenMP, at::parallel_for is silently serial. torch's own runtime has the symbols.
    OPERATOR_FLAGS.append("-fopenmp")
if "clang" not in os.environ.get("CXX", "") and sys.platform == "linux":
    # GCC reports this in torch's containers once they are inlined, system headers or not.
    OPERATOR_FLAGS.append("-Wno-maybe-uninitialized")


class BuildKernelsPerInstructionSet(cpp_extension.BuildExtension):
    """Compiles the CPU kernels once for each instruction set, and records what was built."""

    def finalize_options(self) -> None:
        """Gives each torch release its own objects: a stale one would link, then fail to load."""
        super().finalize_options()
        self.build_temp: str = f"{self.build_temp}-torch-{torch.__version__}"
        self.force = True

    def build_extension(self, ext: Extension) -> None:
        """Links the kernels' objects in after the extension's own."""

        def compile_kernels(name: str) -> list[str]:
            flags = [f"-DNORMOPS_ISA={name}", *INSTRUCTION_SETS[name], *FLAGS, *KERNEL_FLAGS]
            return self.compiler.compile(
                sorted(map(str, KERNELS.glob("*.cpp"))),
                output_dir=f"{self.build_temp}/{name}",
                include_dirs=ext.include_dirs,
                extra_postargs=flags,
            )

        # Each set is one parallel ninja run. MAX_JOBS limits a run, so they then take turns.
        with ThreadPoolExecutor(1 if "MAX_JOBS" in os.environ else None) as pool:
            objects = pool.map(compile_kernels, INSTRUCTION_SETS)
            ext.extra_objects = [path for paths in objects for path in paths]
        super().build_extension(ext)

    def run(self) -> None:
        """Writes the record beside the library, wherever that ends up."""
        super().run()
        library = Path(self.get_ext_fullpath(self.extensions[0].name))
        record = {"torch": torch.__version__, "library": library.name}
        library.with_name("_build.json").write_text(json.dumps(record) + "\n")


extension = cpp_extension.CppExtension(
    "torch_normops._C",
    sources=sorted(str(path) for path in SOURCES.rglob("*.cpp") if path.parent != KERNELS),
    include_dirs=[str(SOURCES.resolve())],
    extra_compile_args=[*FLAGS, *OPERATOR_FLAGS],
    py_limited_api=True,  # in fact it uses no Python API, and need not link libtorch_python
)

setup(ext_modules=[extension], cmdclass={"build_ext": BuildKernelsPerInstructionSet})
