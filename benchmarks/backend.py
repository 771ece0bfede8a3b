"""Times each op among typical neighbours, forced onto our kernel and as Inductor compiles it.

The compile backend's choice of what to replace rests on this table.
"""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.environment import describe_setup
from benchmarks.markdown import facts, table
from torch_normops._backend import policy
from torch_normops._check.measure import time_interleaved

_SECONDS = 0.3
_LATENT = (2, 320, 64, 64)
CONTEXTS: dict[str, list[tuple[int, ...]]] = {
    "F.silu(F.group_norm(x + y, 32))": [_LATENT, (2, 320, 1, 1)],
    "F.group_norm(x + y, 32)": [_LATENT, (2, 320, 1, 1)],
    "(x / 0.7).softmax(-1)": [(32, 50257)],
    "(x.softmax(-1) * y).sum(-1)": [(2048, 1000), (2048, 1000)],
    "(x @ x.mT * 0.2 + y).softmax(-1) @ x": [(4, 12, 256, 32), (4, 1, 256, 256)],
    "x.softmax(-1)": [(8, 512)],
    "x.amax(-1)": [(1024, 4096)],
    "x.abs().amax(-1)": [(1024, 4096)],
    "x.argmax(-1)": [(32, 50257)],
    "(x + y).argmax(-1)": [(32, 50257), (50257,)],
    "F.interpolate(x, 256, mode='bilinear')[0].argmax(0)": [(1, 150, 64, 64)],
    "F.normalize(x)": [(4096, 384)],
    "F.normalize(x + y) * y": [(4096, 384), (384,)],
}


def compile_both(function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> tuple[Any, bool]:
    """Returns Inductor's and the forced version, and whether the backend would have replaced."""
    decide, decisions = policy.beats_inductor, []

    def always(*arguments: Any) -> bool:
        decisions.append(decide(*arguments))
        return True

    torch.compiler.reset()
    calls = [partial(torch.compile(function, backend=b), *inputs) for b in ("inductor", "normops")]
    with mock.patch.object(policy, "beats_inductor", always):
        for call in calls:
            call()
    return calls, any(decisions)


def compare(expression: str, seconds: float) -> dict[str, str]:
    inputs = [torch.randn(shape) for shape in CONTEXTS[expression]]
    function = eval(f"lambda x, y=None: {expression}", {"F": F})
    calls, is_replaced = compile_both(function, inputs)
    inductor, forced = time_interleaved(calls, seconds)
    return {
        "Expression": f"`{expression}`",
        "x": "x".join(map(str, inputs[0].shape)),
        "Replaced": "yes" if is_replaced else "no",
        "Speedup if replaced": f"{inductor / forced:.2f}",
    }


def report(seconds: float = _SECONDS) -> str:
    return table([compare(expression, seconds) for expression in CONTEXTS], text_columns=3)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.backend", description=__doc__)
    parser.add_argument(
        "--seconds", type=float, default=_SECONDS, help="time spent timing each row"
    )
    seconds = parser.parse_args().seconds
    print(facts(describe_setup("cpu")), end="\n\n")
    print(report(seconds))


if __name__ == "__main__":
    main()
