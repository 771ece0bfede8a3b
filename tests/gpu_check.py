"""`make gpu-check`: builds for the card that is present, tests and benchmarks there, and reports.

It uses the Python that runs it, installs nothing, and needs only torch, nvcc, ninja and pytest.
"""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build/gpu-check"
REPORT = Path(os.environ.get("REPORT") or BUILD / "report.md").resolve()
TESTS = sorted(ROOT.glob("tests/test_*.py"))
# A test file that imports one of these is left out where it is not installed.
OPTIONAL = "expecttest|hypothesis|onnx\\w*|diffusers|transformers|matplotlib|tqdm"
SANITIZED_FILES = ["tests/test_gpu.py", "tests/test_hard_cases.py"]
SANITIZED_TESTS = "repeats_exactly or odd_rows_at_an_odd_offset"
TIME_LIMIT = 470  # seconds, for everything
BENCHMARK_TIME = 150  # of those, kept for the benchmark
STARTED = time.monotonic()


def time_left():
    return TIME_LIMIT - (time.monotonic() - STARTED)


def step(title, command, cwd=ROOT, seconds=TIME_LIMIT, **variables):
    """Returns the title, the verdict and the output."""
    limit = max(1, min(seconds, time_left()))
    result = subprocess.run(
        ["timeout", f"{limit:.0f}", *map(str, command)],
        cwd=cwd,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    # pytest exits with 5 for a file that has no GPU cases.
    verdict = {0: "passed", 5: "no cases", 124: "TIMED OUT"}.get(result.returncode, "FAILED")
    missing = re.search(f"No module named '({OPTIONAL})'", result.stdout)
    if missing and "error during collection" in result.stdout:
        verdict = f"left out, since it needs {missing[1]}"
    if "Device not supported" in result.stdout:
        verdict = "not available on this machine"
    print(f"{time.monotonic() - STARTED:4.0f} s  {title}: {verdict}", flush=True)
    return title, verdict, result.stdout


def pytest_command(*arguments):
    options = ["-v", "--tb=short", "-m", "on_cuda", "-p", "no:cacheprovider"]
    package = ["-o", "pythonpath=build/gpu-check tests"]
    return [sys.executable, "-m", "pytest", *options, *package, *arguments]


def sanitize(tool):
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
    command += [
        "--kernel-name",
        "kns=normops",
        *pytest_command(*SANITIZED_FILES, "-k", SANITIZED_TESTS),
    ]
    # With the caching allocator, an overrun would land in memory that is allocated.
    return step(
        tool, command, seconds=time_left() - BENCHMARK_TIME, PYTORCH_NO_CUDA_MEMORY_CACHING="1"
    )


def run_steps():
    architecture = "{}.{}".format(*torch.cuda.get_device_capability())
    build = step(
        "build",
        [sys.executable, "setup.py", "build", "--build-lib", BUILD],
        NORMOPS_CUDA="1",
        TORCH_CUDA_ARCH_LIST=architecture,
    )
    yield build
    if build[1] != "passed":
        return
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        has_sanitizer = shutil.which("compute-sanitizer") is not None
        jobs = [pool.submit(sanitize, tool) for tool in ("memcheck", "racecheck") if has_sanitizer]
        for path in TESTS:
            command = pytest_command(path)
            jobs.append(
                pool.submit(
                    step,
                    path.name,
                    command,
                    seconds=time_left() - BENCHMARK_TIME,
                    OMP_NUM_THREADS="2",
                )
            )
        yield from (job.result() for job in jobs)
    if not has_sanitizer:
        yield "compute-sanitizer", "not installed", ""
    # Alone on the card. From BUILD, so that the package there is the one imported.
    command = [sys.executable, "-m", "benchmarks.gpu", f"--compile-seconds={time_left() - 90:.0f}"]
    yield step("benchmark", command, cwd=BUILD, PYTHONPATH=str(ROOT))


def main():
    if not torch.cuda.is_available():
        return f"gpu-check needs a GPU, and torch {torch.__version__} sees none"
    if importlib.util.find_spec("pytest") is None:
        return f"gpu-check needs pytest, which {sys.executable} does not have"
    steps = [result for result in run_steps() if result[1] != "no cases"]
    sections = [f"# {torch.cuda.get_device_name()}, torch {torch.__version__}"]
    for title, verdict, output in steps:
        tail = "\n".join(output.splitlines()[-80 if verdict.isupper() else -1 :])
        body = output if title == "benchmark" else f"```\n{tail}\n```"
        sections.append(f"## {title}: {verdict}\n\n{body}")
    REPORT.parent.mkdir(parents=True, exist_ok=True)
    REPORT.write_text("\n\n".join(sections) + "\n")
    print(f"The report is {REPORT}")
    return int(any(verdict.isupper() for _, verdict, _ in steps))


if __name__ == "__main__":
    sys.exit(main())
