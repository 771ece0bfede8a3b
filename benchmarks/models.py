"""Times whole models and measures their peak training memory, stock beside switched."""

import argparse
import statistics
from collections.abc import Callable, Sequence

import torch

from benchmarks import language
from benchmarks.architectures import ARCHITECTURES, Task
from benchmarks.environment import describe_provenance, describe_setup
from benchmarks.markdown import facts, table
from benchmarks.memory import peak_memory
from torch_normops._check.measure import devices, sample_interleaved

Row = dict[str, str]
JOBS = [*language.SHAPES, *ARCHITECTURES]


def speedup(stock: Sequence[float], switched: Sequence[float]) -> str:
    """It is taken within each round, where both sides met the same disturbances."""
    speedups = [before / after for before, after in zip(stock, switched, strict=True)]
    low, median, high = statistics.quantiles(speedups, method="inclusive")
    return f"{median:.2f} ({low:.2f} to {high:.2f})"


def time_columns(title: str, stock: Sequence[float], switched: Sequence[float]) -> Row:
    times = (f"{statistics.median(side) * 1e3:.0f}" for side in (stock, switched))
    return {f"{title}, ms": " / ".join(times), f"{title} speedup": speedup(stock, switched)}


def compare_times(title: str, calls: Sequence[Callable[[], object]], rounds: int) -> Row:
    return time_columns(title, *sample_interleaved(calls, 0, rounds))


def compare_training(tasks: Sequence[Task | language.Job], options: argparse.Namespace) -> Row:
    row = compare_times("Training", [task.backpropagate for task in tasks], options.rounds)
    peaks = []
    for task in tasks:
        task.model.zero_grad()
        peaks.append(peak_memory(task.backpropagate, options.device)[1])
    return row | {"Peak memory, MB": " / ".join(f"{peak / 1e6:.0f}" for peak in peaks)}


def compare_language(name: str, options: argparse.Namespace) -> Row:
    torch.manual_seed(0)
    dtype = options.dtype or language.usual_dtype(options.device)
    stock = language.Job.build(name, options.small, getattr(torch, dtype), options.device)
    print(f"{name}: {stock.description}", flush=True)
    switched = stock.switched()
    calls = stock.sample, switched.sample, stock.decode_greedily
    before, after, greedy = sample_interleaved(calls, 0, options.rounds)
    row = {"Model": name, "dtype": dtype} | time_columns("Sampling", before, after)
    row["Stock's greedy, ms"] = f"{statistics.median(greedy) * 1e3:.0f}"
    row["Speedup over greedy"] = speedup(greedy, after)
    if not options.no_training:
        row |= compare_training([stock.with_lora(), switched.with_lora()], options)
    return row


def compare(name: str, options: argparse.Namespace) -> Row:
    torch.manual_seed(0)
    dtype = options.dtype or "float32"
    stock = ARCHITECTURES[name](options.small).to(getattr(torch, dtype), options.device)
    print(f"{name}: {stock.description}", flush=True)
    if options.compile:
        torch.compiler.reset()
        way, tasks = "backend", [stock.compiled("inductor"), stock.compiled("normops")]
    else:
        way, tasks = stock.way, [stock, stock.switched()]
    row = {"Model": name, "dtype": dtype, "Way": way}
    row |= compare_times("Inference", [task.infer for task in tasks], options.rounds)
    if not options.no_training:
        row |= compare_training(tasks, options)
    return row


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(JOBS)} (default: all)")
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="default: float32, but bfloat16 for a language model where that is fast",
    )
    parser.add_argument("--device", default="cpu", choices=devices())
    parser.add_argument("--rounds", type=int, default=5, help="timed calls of each side")
    parser.add_argument(
        "--compile", action="store_true", help='compare the "inductor" and "normops" backends'
    )
    parser.add_argument("--no-training", action="store_true", help="time inference only")
    parser.add_argument("--small", action="store_true", help="use the sizes that the tests do")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.names if name not in JOBS]:
        parser.error(f"unknown {', '.join(unknown)}; choose from {', '.join(JOBS)}")
    if options.compile and set(options.names) & set(language.SHAPES):
        parser.error(f"--compile is for {', '.join(ARCHITECTURES)}")
    options.names = options.names or list(ARCHITECTURES if options.compile else JOBS)
    if options.rounds < 2:
        parser.error(f"--rounds must be at least 2, but got {options.rounds}")
    return options


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse_arguments(arguments)
    setup = describe_setup(options.device) | describe_provenance()
    print(facts(setup), end="\n\n")
    languages = [compare_language(n, options) for n in options.names if n in language.SHAPES]
    others = [compare(name, options) for name in options.names if name in ARCHITECTURES]
    print("\nPairs are stock / switched. A speedup is the median, with its quartiles.")
    for rows, text_columns in ((languages, 2), (others, 3)):
        if rows:
            print(f"\n{table(rows, text_columns=text_columns)}")


if __name__ == "__main__":
    main()
