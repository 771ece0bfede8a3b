"""Times whole models and measures their peak training memory, stock beside switched."""

import argparse
import statistics
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from benchmarks import language
from benchmarks.architectures import ARCHITECTURES, Task
from benchmarks.environment import describe_provenance, describe_setup
from benchmarks.markdown import NOTHING, facts, table
from benchmarks.memory import peak_memory
from torch_normops._check.measure import devices, sample_interleaved

JOBS = [*language.SHAPES, *ARCHITECTURES]
LEGEND = "Pairs are stock / switched. A speedup is the median of the rounds, with its quartiles."


@dataclass(frozen=True)
class Comparison:
    model: str
    dtype: str
    work: str
    stock: Sequence[float]  # seconds, in each round
    switched: Sequence[float]
    peaks: Sequence[int] = ()  # bytes, of the same two

    def speedup_quartiles(self) -> list[float]:
        """A speedup is taken within each round, where both sides met the same disturbances."""
        speedups = [before / after for before, after in zip(self.stock, self.switched, strict=True)]
        return statistics.quantiles(speedups, method="inclusive")

    def record(self) -> dict[str, str]:
        times = (statistics.median(side) for side in (self.stock, self.switched))
        return {
            "Model": self.model,
            "dtype": self.dtype,
            "Work": self.work,
            "ms": " / ".join(f"{seconds * 1e3:.0f}" for seconds in times),
            "Speedup": "{1:.2f} ({0:.2f} to {2:.2f})".format(*self.speedup_quartiles()),
            "Peak MB": " / ".join(f"{peak / 1e6:.0f}" for peak in self.peaks) or NOTHING,
        }


def render(comparisons: Sequence[Comparison]) -> str:
    return f"{LEGEND}\n\n{table([each.record() for each in comparisons], text_columns=3)}"


def compare_all(options: argparse.Namespace) -> Iterator[Comparison]:
    for position, name in enumerate(options.names, 1):
        print(f"Timing {name}, {position} of {len(options.names)}", file=sys.stderr)
        torch.manual_seed(0)
        yield from (_compare_language if name in language.SHAPES else _compare)(name, options)


def _compare_language(name: str, options: argparse.Namespace) -> Iterator[Comparison]:
    dtype = options.dtype or language.usual_dtype(options.device)
    stock = language.Job.build(name, options.small, getattr(torch, dtype), options.device)
    switched = stock.switched()
    calls = stock.sample, switched.sample, stock.decode_greedily
    before, after, greedy = sample_interleaved(calls, 0, options.rounds)
    yield Comparison(stock.title, dtype, "sampling", before, after)
    yield Comparison(stock.title, dtype, "sampling, beside stock's greedy decoding", greedy, after)
    if not options.no_training:
        tasks = stock.with_lora(), switched.with_lora()
        yield Comparison(stock.title, dtype, "LoRA step", *_train(tasks, options))


def _compare(name: str, options: argparse.Namespace) -> Iterator[Comparison]:
    dtype = options.dtype or "float32"
    stock = ARCHITECTURES[name](options.small).to(getattr(torch, dtype), options.device)
    if options.compile:
        torch.compiler.reset()
        tasks = [stock.compiled("inductor"), stock.compiled("normops")]
    else:
        tasks = [stock, stock.switched()]
    before, after = sample_interleaved([task.infer for task in tasks], 0, options.rounds)
    yield Comparison(stock.title, dtype, "inference", before, after)
    if not options.no_training:
        yield Comparison(stock.title, dtype, "training", *_train(tasks, options))


def _train(
    tasks: Sequence[Task | language.Job], options: argparse.Namespace
) -> tuple[list[float], list[float], list[int]]:
    before, after = sample_interleaved([task.backpropagate for task in tasks], 0, options.rounds)
    peaks = []
    for task in tasks:
        task.model.zero_grad()
        peaks.append(peak_memory(task.backpropagate, options.device)[1])
    return before, after, peaks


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
    comparisons: list[Comparison] = []
    try:
        comparisons.extend(compare_all(options))
    finally:  # what was measured before an interruption is still worth seeing
        print(render(comparisons))


if __name__ == "__main__":
    main()
