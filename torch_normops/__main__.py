"""``python -m torch_normops``: says what was built, then checks and times every op."""

import argparse
import itertools
import sys

import torch

from torch_normops import __version__
from torch_normops._check.measure import describe_build, devices, report
from torch_normops._check.workloads import Workload

WORKLOADS = [
    Workload("group_norm", "group_norm", (2, 320, 32, 32), (32,)),
    Workload("group_norm, channels last", "group_norm", (2, 320, 32, 32), (32,), True),
    Workload("group_norm + silu", "group_norm_silu", (2, 320, 32, 32), (32,)),
    Workload("group_norm + gelu", "group_norm_gelu", (1, 512, 999), (512,)),
    Workload("softmax", "softmax", (2, 12, 197, 197), (3,)),
    Workload("softmax, two axes", "softmax", (8, 17, 64, 48), (2, 3)),
    Workload("log_softmax", "log_softmax", (16, 50257), (1,)),
    Workload("l2_normalize", "l2_normalize", (2048, 384), (1,)),
    Workload("max", "max", (16, 50257), (1,)),
    Workload("min, first axis", "min", (150, 64, 64), (0,)),
    Workload("minmax", "minmax", (256, 4096), (1,)),
    Workload("truncated_normal", "truncated_normal", (512, 512), ()),
]


def main(seconds_per_row: float = 0.2) -> int:
    """Returns the exit status: 1 if any result is wrong."""
    print(f"torch_normops    {__version__}\n{describe_build()}")
    wrong = 0
    for device, dtype in itertools.product(devices(), (torch.float32, torch.bfloat16)):
        print()
        rows = report(WORKLOADS, dtype, device, seconds_per_row)
        wrong += sum(not row.is_right for row in rows)
    print(f"\n{wrong} WRONG results." if wrong else "\nEvery result agrees with float64.")
    return 1 if wrong else 0


if __name__ == "__main__":
    argparse.ArgumentParser("python -m torch_normops", description=__doc__).parse_args()
    sys.exit(main())
