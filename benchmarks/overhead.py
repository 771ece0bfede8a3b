"""The time of one call on a 2x8 tensor, beside PyTorch's: `python -m benchmarks.overhead`.

At this size the arithmetic is nothing, and what is timed is the way to the kernel and back.
"""

import argparse
import statistics
import timeit
from collections.abc import Callable

import torch
import torch.nn.functional as F

import torch_normops
from benchmarks.markdown import table
from torch_normops import functional

# Each is timed as written, so that no wrapper is timed along with it.
CALLS = [
    "group_norm(x, 2, weight, bias)",
    "layer_norm(x, (8,), weight, bias)",
    "rms_norm(x, (8,), weight)",
    "add_layer_norm(x, x, (8,), weight, bias)",
    "add_rms_norm(x, x, (8,), weight)",
    "instance_norm(image)",
    "softmax(x, -1)",
    "softmax(x, dim=0)",
    "log_softmax(x, -1)",
    "logsumexp(x, 1)",
    "cross_entropy(x, target)",
    "normalize(x)",
    "max(x)",
    "max(x, 1)",
    "min(x)",
    "min(x, dim=1, keepdim=True)",
    "argmax(x)",
    "argmin(x, 1)",
    "amax(x)",
    "amin(x, 1)",
    "amin(x, axis=1)",
    "aminmax(x)",
    "aminmax(x, dim=1)",
    "log_probs(x, target)",
    "linear_log_probs(x, x, target)",
    "linear_cross_entropy(x, x, target)",
    "topk(x, 2)",
    "filter_logits(x)",
    "sample(x)",
    "var_mean(x, 1)",
    "var(x)",
    "std(x, dim=1)",
]
CALLS_PER_ROUND = 500
_ROUNDS = 41
# What PyTorch has no function for.
_COMPOSED: dict[str, Callable[..., object]] = {
    "add_layer_norm": lambda x, residual, *rest: F.layer_norm(x + residual, *rest),
    "add_rms_norm": lambda x, residual, *rest: F.rms_norm(x + residual, *rest),
    "log_probs": lambda x, target: x.log_softmax(1).gather(1, target[:, None]),
    "linear_log_probs": lambda x, w, target: (x @ w.T).log_softmax(1).gather(1, target[:, None]),
    "linear_cross_entropy": lambda x, w, target: F.cross_entropy(x @ w.T, target),
    "filter_logits": lambda x: x / 1.0,
    "sample": lambda x: x.softmax(1).multinomial(1),
}


def _stock(name: str) -> Callable[..., object]:
    return _COMPOSED.get(name) or getattr(F, name, None) or getattr(torch, name)


def microseconds(call: str, requires_grad: bool, rounds: int) -> tuple[float, float, float]:
    """Medians over rounds in which the two take turns: PyTorch's, ours, and the difference."""
    name = call.partition("(")[0]
    shapes = {"x": (2, 8), "weight": (8,), "bias": (8,), "image": (1, 2, 8)}
    tensors = {
        key: torch.randn(shape, requires_grad=requires_grad) for key, shape in shapes.items()
    } | {"target": torch.tensor([1, 0])}
    timers = [
        timeit.Timer(call, globals={name: function, **tensors})
        for function in (_stock(name), getattr(functional, name))
    ]
    times = [
        [timer.timeit(CALLS_PER_ROUND) / CALLS_PER_ROUND * 1e6 for timer in timers]
        for _ in range(rounds)
    ]
    return (
        statistics.median(stock for stock, _ in times),
        statistics.median(ours for _, ours in times),
        statistics.median(ours - stock for stock, ours in times),
    )


def report(rounds: int = _ROUNDS) -> str:
    records = []
    for call in CALLS:
        with torch_normops.strict():
            stock, ours, extra = microseconds(call, False, rounds)
            *_, extra_if_recorded = microseconds(call, True, rounds)
        records.append(
            {"Call": f"`{call}`", "PyTorch, us": f"{stock:.1f}", "Ours": f"{ours:.1f}"}
            | {"Difference": f"{extra:+.1f}", "With `requires_grad`": f"{extra_if_recorded:+.1f}"}
        )
    return table(records)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rounds", type=int, default=_ROUNDS, help=f"of {CALLS_PER_ROUND} calls each"
    )
    rounds = parser.parse_args().rounds
    if rounds < 1:
        parser.error(f"--rounds must be at least 1, but got {rounds}")
    print(report(rounds))


if __name__ == "__main__":
    main()
