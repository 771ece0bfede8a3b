"""Builds for the card that is present, and tests and times the kernels there.

It uses the Python that runs it, and installs nothing. It needs torch, nvcc, ninja, pytest,
pytest-xdist and hypothesis. docs/cuda.md describes the stages.
"""

import argparse
import os
import sys
from pathlib import Path

import stages
import torch
from steps import Stage

BUILD = stages.ROOT / "build/gpu-check"


def absolute(path):
    return Path(path).resolve()


def parse_options():
    parser = argparse.ArgumentParser("python tests/gpu_check", description=__doc__)
    add = parser.add_argument
    add("stages", nargs="*", help=f"any of {', '.join(stages.STAGES)}; by default, all")
    add("--out", type=absolute, default=os.environ.get("OUT") or BUILD)
    add("--seconds", type=float, help="the time that each stage may take")
    add("--package", type=absolute, help="a folder with a built torch_normops; skips the build")
    add("--device", default="cuda", choices=["cuda", "cpu"], help="cpu rehearses the check")
    add("--workers", type=int, default=min(os.cpu_count(), 8), help="processes that run tests")
    add("--tests", type=absolute, nargs="+", help="test files in place of the usual ones")
    add("--workloads", type=absolute, help="a CSV file in place of the usual workloads")
    add("--peers", nargs="*", default=["eager", "compile"])
    options = parser.parse_args()
    if unknown := set(options.stages) - set(stages.STAGES):
        parser.error(f"the stages are {', '.join(stages.STAGES)}, but got {', '.join(unknown)}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"this needs a GPU, and torch {torch.__version__} sees none")
    if options.device == "cpu" and options.package is None:
        parser.error("--device cpu needs --package")
    return options


def main():
    options = parse_options()
    options.out.mkdir(parents=True, exist_ok=True)
    is_built, options.package = options.package is not None, options.package or BUILD
    card = torch.cuda.get_device_name() if options.device == "cuda" else "no GPU"
    verdicts = []
    for name in options.stages or stages.STAGES:
        run, seconds = stages.STAGES[name]
        stage = Stage(name, options.out, options.seconds or seconds)
        stage.report(f"\n# {name}: {card}, torch {torch.__version__}\n")
        is_built = is_built or stages.build(stage, options)
        if is_built:
            run(stage, options)
        verdicts.append(f"{name} {'passed' if stage.is_good else 'FAILED'}")
        if not is_built:
            break
    if copy := os.environ.get("REPORT"):
        Path(copy).parent.mkdir(parents=True, exist_ok=True)
        Path(copy).write_bytes((options.out / "report.md").read_bytes())
    print(f"\n{', '.join(verdicts)}. The report and the logs are in {options.out}")
    return int(any("FAILED" in verdict for verdict in verdicts))


sys.exit(main())
