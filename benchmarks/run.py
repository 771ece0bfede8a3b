"""Times the forward pass of each workload, interleaved with eager PyTorch."""

import argparse
import csv
import statistics
import sys
from pathlib import Path

import torch

from torch_normops._check.measure import describe_build, report
from torch_normops._check.workloads import Workload


def read_workloads() -> list[Workload]:
    with Path(__file__).with_name("workloads.csv").open(newline="") as file:
        return [
            Workload(
                row["name"],
                row["op"],
                tuple(map(int, row["shape"].split("x"))),
                tuple(map(int, row["arg"].split())),
                row["layout"] == "channels_last",
            )
            for row in csv.DictReader(file)
        ]


def main() -> int:
    """Returns the exit status: 1 if any result is wrong."""
    workloads = read_workloads()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="workloads or ops to run (default: all)")
    parser.add_argument(
        "--dtype", default="float32", choices=["float32", "bfloat16", "float16", "float64"]
    )
    parser.add_argument("--seconds", type=float, default=1.0, help="time spent on each workload")
    options = parser.parse_args()
    known = {name for workload in workloads for name in (workload.name, workload.op)}
    if unknown := set(options.names) - known:
        parser.error(
            f"unknown {', '.join(sorted(unknown))}; choose from {', '.join(sorted(known))}"
        )
    chosen = [w for w in workloads if {w.name, w.op} & set(options.names or known)]

    print(describe_build(), end="\n\n")
    results = report(chosen, getattr(torch, options.dtype), "cpu", options.seconds)
    mean = statistics.geometric_mean(result.speedup for result in results)
    least = min(results, key=lambda result: result.speedup)
    print(f"\ngeometric mean {mean:.2f}x, least {least.speedup:.2f}x ({least.workload.name})")
    return 0 if all(result.is_right for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
