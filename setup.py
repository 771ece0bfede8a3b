"""Builds the extension against the torch of the environment that it is installed into."""

import copy
import itertools
import json
import os
import platform
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup

sys.path.insert(0, str(Path(__file__).parent))  # pip leaves it out

from building import release, toolchain
from building.progress import showing_progress

release.require_supported_torch()
COMPILER = toolchain.require_compiler()

import torch  # noqa: E402 (it has just been found)

NO_CUDA = toolchain.why_no_cuda(torch.__version__, torch.version.cuda)
print(f"torch_normops: building {f'without CUDA: {NO_CUDA}' if NO_CUDA else 'with CUDA'}")

from torch.utils import cpp_extension  # noqa: E402 (it reads CUDA_HOME on import)

SOURCES = Path("csrc")
KERNELS = sorted(map(str, SOURCES.glob("cpu/kernels/*.cpp")))

# In link order. Where objects share an inline function the linker keeps the first copy, which
# must be the one that every CPU can run.
INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if platform.machine() == "x86_64" and os.environ.get("NORMOPS_PORTABLE") != "1":
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    INSTRUCTION_SETS["avx512"] = ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
    INSTRUCTION_SETS["avx512"] += INSTRUCTION_SETS["avx2"]

# As system headers, torch's are exempt from our warnings. Real paths let ccache look past links.
FLAGS = [f"-isystem{Path(path).resolve()}" for path in cpp_extension.include_paths()]
FLAGS += ["-g0", "-fvisibility=hidden", "-Wall", "-Wextra", "-Wno-psabi"]
if os.environ.get("NORMOPS_WERROR") == "1":
    FLAGS.append("-Werror")
# Results must not depend on where the compiler chooses to fuse a multiply and an add.
KERNEL_FLAGS = ["-O2", "-ffp-contract=off", "-fno-math-errno"]
# The kernels include nothing of torch's, and C++20's headers take twice as long to read.
KERNEL_FLAGS.append("-std=c++17")
OPERATOR_FLAGS = ["-O2", "-ftree-vectorize"]
if COMPILER == "gcc" and sys.platform == "linux":
    # torch's OpenMP runtime is GCC's, and lacks the symbols that Clang would call.
    OPERATOR_FLAGS.append("-fopenmp")
    # GCC reports this in torch's containers once they are inlined, system headers or not.
    OPERATOR_FLAGS.append("-Wno-maybe-uninitialized")
    # Interleaves the vectors of an unrolled loop: 10% faster where exp is taken.
    KERNEL_FLAGS += ["-fschedule-insns", "-fsched-pressure"]
    # On a Zen 3, where a short loop happened to fall cost 16-bit GroupNorm up to 10%.
    KERNEL_FLAGS.append("-falign-loops=64")
# The same goes for the GPU, where the random stream must have the CPU's bits.
NVCC_FLAGS = ["-O3", "-fmad=false", "-Xfatbin=-compress-all", "-Xcompiler=-fvisibility=hidden"]
if "-Werror" in FLAGS:
    NVCC_FLAGS.append("--Werror=all-warnings")


def default_architectures() -> str:
    """One for each generation from Turing on, which later minor versions run too, and PTX."""
    release = tuple(map(int, str(torch.version.cuda).split(".")[:2]))
    return "7.5;8.0;9.0;10.0;12.0+PTX" if release >= (12, 8) else "7.5;8.0;9.0+PTX"


class BuildKernelsPerInstructionSet(cpp_extension.BuildExtension):
    """Compiles the CPU kernels once for each instruction set, and records what was built."""

    def finalize_options(self) -> None:
        """Gives each build of torch its own objects: a stale one would link, then fail to load."""
        super().finalize_options()
        commit = torch.version.git_version[:7]
        self.build_temp: str = f"{self.build_temp}-{commit}-torch-{torch.__version__}"
        self.force = True
        # Each extension and each instruction set is one ninja run, and they run side by side.
        # MAX_JOBS limits a run, so they then take turns.
        self.parallel = "MAX_JOBS" not in os.environ

    def build_extension(self, ext: Extension) -> None:
        """Links the kernels' objects in after the operators' own."""

        def compile_kernels(name: str) -> list[str]:
            flags = [f"-DNORMOPS_ISA={name}", *INSTRUCTION_SETS[name], *FLAGS, *KERNEL_FLAGS]
            return self.compiler.compile(
                KERNELS,
                output_dir=f"{self.build_temp}/{name}",
                include_dirs=ext.include_dirs,
                extra_postargs=flags,
            )

        if ext is binding:
            apart = copy.copy(self)  # two ninja runs cannot share a folder
            apart.build_temp += "/binding"
            cpp_extension.BuildExtension.build_extension(apart, ext)
            return
        with ThreadPoolExecutor() as pool:
            objects = (pool.map if self.parallel else map)(compile_kernels, INSTRUCTION_SETS)
            # An iterator, so that only the link waits for the kernels.
            ext.extra_objects = itertools.chain.from_iterable(objects)
            super().build_extension(ext)

    def run(self) -> None:
        """Writes the record beside the library, wherever that ends up."""
        total = len(operators.sources) + len(binding.sources) + len(KERNELS) * len(INSTRUCTION_SETS)
        with showing_progress(Path(self.build_temp), total):
            super().run()
        library = Path(self.get_ext_fullpath(operators.name))
        identify = runpy.run_path("torch_normops/_torch_build.py")["identify"]
        record = {
            "torch": identify(with_cuda=not NO_CUDA),
            "library": library.name,
            "no_cuda": NO_CUDA,
        }
        library.with_name("_build.json").write_text(json.dumps(record) + "\n")


sources = [SOURCES / "operators.cpp", *SOURCES.glob("cpu/*.cpp")]
if not NO_CUDA:
    sources += [*SOURCES.glob("cuda/*.cpp"), *SOURCES.glob("cuda/**/*.cu")]
    FLAGS.append(f"-isystem{cpp_extension.CUDA_HOME}/include")
    os.environ["TORCH_CUDA_ARCH_LIST"] = (
        os.environ.get("TORCH_CUDA_ARCH_LIST") or default_architectures()
    )

MACROS = [] if NO_CUDA else [("NORMOPS_WITH_CUDA", None)]
if len(INSTRUCTION_SETS) == 1:
    MACROS.append(("NORMOPS_PORTABLE", None))
operators = (cpp_extension.CppExtension if NO_CUDA else cpp_extension.CUDAExtension)(  # type: ignore[no-untyped-call]
    "torch_normops._C",
    sources=sorted(map(str, sources)),
    include_dirs=[str(SOURCES.resolve())],
    define_macros=MACROS,
    extra_compile_args={"cxx": [*FLAGS, *OPERATOR_FLAGS], "nvcc": NVCC_FLAGS},
    py_limited_api=True,  # in fact it uses no Python API, and need not link libtorch_python
)
# Apart, so that a C++ program can load the operators without Python.
binding = cpp_extension.CppExtension(
    "torch_normops._direct",
    sources=[str(SOURCES / "binding.cpp")],
    include_dirs=[str(SOURCES.resolve())],
    define_macros=MACROS,
    extra_compile_args=[*FLAGS, *OPERATOR_FLAGS],
)

version, requirement = (
    release.source_metadata()
    if "sdist" in sys.argv
    else release.binary_metadata(None if NO_CUDA else torch.version.cuda)
)
setup(
    version=version,
    install_requires=[requirement],
    ext_modules=[operators, binding],
    cmdclass={"build_ext": BuildKernelsPerInstructionSet},
)
