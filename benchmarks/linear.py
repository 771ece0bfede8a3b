"""A training step of a linear layer and its loss: ours, plain, and in PyTorch's chunks."""

import argparse
import timeit
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.markdown import table
from benchmarks.memory import peak_memory
from torch_normops import functional

Way = Callable[[Tensor, Tensor, Tensor], Tensor]
WIDTH = 640


def _chunked(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """By default it would take 8 positions at a time, and far longer."""
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=128)
    return F.linear_cross_entropy(x, weight, target, options=options)


WAYS: dict[str, Way] = {
    "ours": functional.linear_cross_entropy,
    "plain": lambda x, weight, target: F.cross_entropy(F.linear(x, weight), target),
    **({"chunked": _chunked} if hasattr(F, "linear_cross_entropy") else {}),
}


def _gradients(way: Way, x: Tensor, weight: Tensor, target: Tensor) -> Sequence[Tensor]:
    return torch.autograd.grad(way(x, weight, target), [t for t in (x, weight) if t.requires_grad])


def _exact_gradients(x: Tensor, weight: Tensor, target: Tensor) -> Sequence[Tensor]:
    """The plain formula in a wider dtype, a few positions at a time."""
    wide = torch.float32 if x.element_size() == 2 else torch.float64
    x, weight = (t.detach().to(wide).requires_grad_() for t in (x, weight))
    for rows in torch.arange(len(x)).split(512):
        (F.cross_entropy(x[rows] @ weight.T, target[rows], reduction="sum") / len(x)).backward()
    return [t.grad for t in (x, weight) if t.grad is not None]


def _measure(way: Way, operands: Sequence[Tensor], exact: Sequence[Tensor]) -> dict[str, str]:
    found: list[Tensor] = []
    _, peak = peak_memory(lambda: found.extend(_gradients(way, *operands)), "cpu")
    seconds = timeit.timeit(lambda: _gradients(way, *operands), number=1)  # with no profiler
    errors = [(a - b).norm() / b.norm() for a, b in zip(found, exact, strict=False)]
    return {
        "Seconds": f"{seconds:.2f}",
        "MB beyond the gradients": f"{(peak - sum(t.nbytes for t in found)) / 1e6:.0f}",
        "Gradients' error": " / ".join(f"{error:.1e}" for error in errors) or "-",
    }


def report(arguments: Sequence[str] | None = None) -> str:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.linear", description=__doc__)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--classes", type=int, default=262_144)
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="bfloat16")
    parser.add_argument("--ways", nargs="+", choices=list(WAYS), default=list(WAYS))
    parser.add_argument("--no-check", action="store_true", help="leave out the exact gradients")
    options = parser.parse_args(arguments)
    if min(options.tokens, options.classes) < 1:
        parser.error("--tokens and --classes must be at least 1")
    torch.manual_seed(0)
    x = torch.randn(options.tokens, WIDTH).to(getattr(torch, options.dtype)).requires_grad_()
    weight = (torch.randn(options.classes, WIDTH) * 2 / WIDTH**0.5).to(x.dtype)
    target = torch.randint(options.classes, [options.tokens])
    exact = [] if options.no_check else _exact_gradients(x, weight, target)
    rows = [
        {"Weight": "trained" if is_trained else "frozen", "Way": name}
        | _measure(WAYS[name], (x, weight.requires_grad_(is_trained), target), exact)
        for is_trained in (True, False)
        for name in options.ways
    ]
    return table(rows, text_columns=2)


if __name__ == "__main__":
    print(report())
