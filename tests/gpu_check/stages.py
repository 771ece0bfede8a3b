"""What each stage of the check runs."""

import os
import re
import shutil
import sys
from pathlib import Path

from steps import FAILED, PASSED

ROOT = Path(__file__).resolve().parents[2]
REGIMES = ROOT / "tests/test_regimes.py"
THRESHOLDS = ROOT / "tests/test_thresholds.py"
PAST_32_BITS = ROOT / "tests/test_past_32_bits.py"
HEADLINES = [
    *("vae_mid", "vae_up", "unet_down_cl", "vae_silu", "attention", "vocabulary_log"),
    *("segmentation", "embeddings", "vector", "greedy", "class_map", "weights"),
    *("llama_norm", "llama_residual", "bert_norm", "convnext_norm"),
    *("language_loss", "candidates", "chat"),
]
MOST_FAILURES = 40
LEAST_COMPILE_SECONDS = 60


def build(stage, options):
    """For this card alone, and with only the portable CPU kernels."""
    import torch

    command = [sys.executable, "setup.py", "build", "--build-lib", options.package]
    command += ["--build-temp", f"{options.package}-objects"]
    variables = {
        "NORMOPS_CUDA": "1",
        "NORMOPS_PORTABLE": "1",
        "TORCH_CUDA_ARCH_LIST": "{}.{}".format(*torch.cuda.get_device_capability()),
    }
    outcome = stage.run("build", command, ROOT, variables, excerpt=compiler_errors)
    return outcome.verdict == PASSED


def smoke(stage, options):
    if _test(stage, options, "every regime", options.tests or [REGIMES], spare=0.5):
        chosen = ["--forward", "--dtypes", "bfloat16"]
        chosen += [] if options.workloads else ["--only", *HEADLINES]
        # Compiling may take all the time that is left, so there is a table without it first.
        quick = [peer for peer in options.peers if peer != "compile"]
        _time(stage, options, "headlines", "gpu", *chosen, "--peers", *quick)
        if quick != options.peers and stage.seconds_left() > LEAST_COMPILE_SECONDS:
            _time(stage, options, "with torch.compile", "gpu", *chosen, "--peers", *options.peers)


def tests(stage, options):
    _test(stage, options, "tests", options.tests or _files_with_gpu_tests(), spare=0.25)
    if not options.tests:
        # In one process, for their memory.
        command = _pytest(options, PAST_32_BITS, "--exitfirst", size="large")
        stage.run("past 2^31 elements", command, ROOT, {}, excerpt=test_summary)


def sanitizer(stage, options):
    if not shutil.which("compute-sanitizer"):
        stage.report("\nsanitizer: FAILED, since compute-sanitizer is not on PATH\n")
        stage.is_good = False
        return
    files = options.tests or [REGIMES, THRESHOLDS]
    tools = ["memcheck", "racecheck", "synccheck"]
    for position, tool in enumerate(tools):
        command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        # Importing torch outlasts the usual timeout, and torch probes with calls that may fail.
        command += ["--launch-timeout", "0", "--report-api-errors", "no"]
        command += ["--kernel-name", "kns=normops", "--target-processes", "all"]
        command += _pytest(options, *files, "-k", "bfloat16", *_workers(options))
        # With the caching allocator, an overrun would land in memory that is allocated.
        variables = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "1"}
        spare = 1 - 1 / (len(tools) - position)
        stage.run(tool, command, ROOT, variables, spare=spare, excerpt=sanitizer_findings)


def benchmark(stage, options):
    _time(stage, options, "benchmark", "gpu", "--peers", *options.peers, spare=0.3)
    # In two processes, so that a fault in a feature that is off by default costs only its own.
    _time(stage, options, "thresholds", "gpu_sweep", spare=0.4)
    _time(stage, options, "Hopper's features", "gpu_sweep", "--hopper")


# Each with its time in seconds. The first one's includes the build.
STAGES = {
    "smoke": (smoke, 240),
    "tests": (tests, 450),
    "sanitizer": (sanitizer, 450),
    "benchmark": (benchmark, 450),
}


def _files_with_gpu_tests():
    """Others need packages that a GPU machine may lack, and would only slow each worker's start."""
    takes_device = re.compile(r'on_cuda|usefixtures\("device"\)|def test\w+\([^)]*\bdevice\b')
    files = sorted(ROOT.glob("tests/test_*.py"))
    return [path for path in files if takes_device.search(path.read_text())]


def _pytest(options, *arguments, size="not large"):
    command = [sys.executable, "-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider"]
    command += ["-m", f"on_{options.device} and {size}", "--rootdir", ROOT]
    return [*command, "-o", f"pythonpath={options.package} tests .", *arguments]


def _workers(options):
    return ["-n", options.workers, "--dist", "worksteal"] if options.workers > 1 else []


def _test(stage, options, title, files, spare):
    """A kernel's fault is reported by some later call, so the first failure is run again."""
    command = _pytest(options, *files, f"--maxfail={MOST_FAILURES}", "--durations=10")
    variables = {"OMP_NUM_THREADS": "1", "NORMOPS_TEST_SHRINK": "0"}
    outcome = stage.run(
        title, command + _workers(options), ROOT, variables, spare=spare, excerpt=test_summary
    )
    if failures := _failures(outcome):
        variables["CUDA_LAUNCH_BLOCKING"] = "1"
        rerun = _pytest(options, failures[0])
        stage.run("the first failure, alone", rerun, ROOT, variables, excerpt=_last_lines)
    return outcome.verdict == PASSED


def _time(stage, options, title, module, *arguments, spare=0.0):
    command = [sys.executable, "-m", f"benchmarks.{module}", "--device", options.device]
    command += ["--workloads", options.workloads] if options.workloads else []
    if module == "gpu":
        command += ["--json", stage.folder / f"{stage.name}.json"]
        command += ["--compile-seconds", stage.seconds_left() * (1 - spare) * 0.7]
    # From the package's folder, so that the package there is the one imported.
    variables = {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path[1:]])}
    stage.run(title, [*command, *arguments], options.package, variables, spare=spare)


def _failures(outcome):
    """In the order in which they happened, also if the run was cut short."""
    alone, by_worker = r"^(\S+::.*) (?:FAILED|ERROR) +\[", r"^\[gw\d+\].* (?:FAILED|ERROR) (.*\S)"
    found = re.findall(f"{alone}|{by_worker}", outcome.output, re.MULTILINE)
    return list(dict.fromkeys(first or second for first, second in found))


def _last_lines(outcome, count=60):
    return "\n".join(outcome.output.splitlines()[-count:])


def test_summary(outcome):
    failures = _failures(outcome)
    if outcome.verdict == FAILED and not failures:
        return _last_lines(outcome)
    return "\n".join([*(f"FAILED {test}" for test in failures), _last_lines(outcome, 1)])


def sanitizer_findings(outcome):
    findings = [line for line in outcome.output.splitlines() if line.startswith("========= ")]
    return "\n".join([*findings[:60], test_summary(outcome)])


def compiler_errors(outcome):
    """All that each failed command printed. The log also has the commands, which are long."""
    if outcome.verdict == PASSED:
        return "no errors"
    errors = re.findall(
        r"(?ms)^(FAILED: .*?\n).*?\n(.*?)(?=^\[\d+/\d+\] |^ninja: )", outcome.output
    )
    return "".join(map("".join, errors)) or _last_lines(outcome)
