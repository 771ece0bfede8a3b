"""Random cases for the property tests.

Hypothesis draws a small recipe rather than the elements. That is fast, it shrinks to the plainest
case that still fails, and the printed recipe can be pasted into a test: `Recipe(...).build()`.

The cases are the same on every run, and differ between instruction sets. NORMOPS_TEST_CASES sets
how many there are in all, and NORMOPS_TEST_SEED chooses others: see `make test-long`.
NORMOPS_TEST_SHRINK=0 reports the first failure as it is, which is quicker.
"""

import bisect
import math
import os
from dataclasses import dataclass, fields

import torch
from hypothesis import HealthCheck, Phase, given, seed, settings, strategies
from hypothesis.internal.conjecture import providers
from support import DTYPES, NAN_BITS, exponent_range, ops, seed_devices, special_value

CASES = int(os.environ.get("NORMOPS_TEST_CASES", "1500"))
SHRINKS = os.environ.get("NORMOPS_TEST_SHRINK") != "0"
SEED = os.environ.get("NORMOPS_TEST_SEED", "0")

# Hypothesis would mix in numbers from the source of every module that has been imported. The cases
# would then change with any edit, and with the tests that a worker happened to run first.
providers.is_local_module_file = lambda _: False

RANKS = [1, 0, 2, 2, 2, 3, 3, 3, 4, 4, 5, 6]
# Every vector width, block size and threshold of the kernels is 1, 3, 7 or 9 times a power of 2.
EDGES = sorted(
    {(odd << n) + step for odd in (1, 3, 7, 9) for n in range(18) for step in (-1, 0, 1)}
)
# Most faults show in small tensors, which are also the cheapest. The largest are cut into chunks.
ELEMENT_LIMITS = [2**7] * 3 + [2**10] * 5 + [2**13] * 6 + [2**15, 70_000]


def noise(shape):
    return torch.randn(shape, dtype=torch.float64).clamp_(-4, 4) / 4


def ramp(shape):
    """Rises along every dim."""
    return torch.linspace(-1, 1, math.prod(shape), dtype=torch.float64).view(shape)


def chosen(shape, share):
    return torch.rand(shape) < share


# Each makes float64 values in [-1, 1].
PATTERNS = {
    "noise": noise,
    "ties": lambda shape: (2 * noise(shape)).round() / 2,  # both zeros are among them
    "constant": lambda shape: torch.rand(()).double().expand(shape),
    "rising": ramp,
    "falling": lambda shape: -ramp(shape),
    "far from zero": lambda shape: 0.999 + noise(shape) / 1000,
    "outliers": lambda shape: (noise(shape) / 1000).masked_fill(chosen(shape, 0.01), 1),
    "many scales": lambda shape: noise(shape) * (-40 * torch.rand(shape)).exp2(),
}


class Terse:
    """Prints as its constructor call, less the defaults."""

    def __repr__(self):
        given = ((field.name, getattr(self, field.name), field.default) for field in fields(self))
        arguments = (f"{name}={value!r}" for name, value, default in given if value != default)
        return f"{type(self).__name__}({', '.join(arguments)})"

    def _repr_pretty_(self, printer, _cycle):
        printer.text(repr(self))


@dataclass(frozen=True, repr=False)
class Layout(Terse):
    """Where a tensor's elements lie. Whatever lies between and around them is NaN."""

    order: tuple[int, ...] | None = None  # the dims from outermost to innermost in memory
    stepped: int | None = None  # a dim of which every other element is taken
    padded: int | None = None  # a dim that is cut from a longer one
    expanded: int | None = None  # a dim of stride 0, along which the first values repeat
    offset: int = 0
    negated: bool = False  # lazily, as the imaginary part of a conjugate is

    def place(self, values):
        if self.expanded is not None and values.size(self.expanded):
            source = values.narrow(self.expanded, 0, 1)
        else:
            source = values
        strides, span = [0] * values.dim(), 1
        for dim in reversed(self.order or range(values.dim())):
            strides[dim] = span * (2 if dim == self.stepped else 1)
            span = strides[dim] * max(1, source.size(dim) + (3 if dim == self.padded else 0))
        storage = values.new_full([self.offset + span], math.nan)
        view = storage.as_strided(source.shape, strides, self.offset)
        return (torch._neg_view(view) if self.negated else view).copy_(source).expand(values.shape)


@dataclass(frozen=True, repr=False)
class Recipe(Terse):
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    pattern: str = "noise"
    exponent: int = 0  # the pattern is scaled by 2^exponent
    specials: tuple[tuple[str, float], ...] = ()  # each takes a share of the elements, at least one
    seed: int = 0
    layout: Layout = Layout()

    def build(self):
        seed_devices(self.seed)
        half = self.exponent // 2  # 2^1024 is no float
        values = PATTERNS[self.pattern](self.shape) * 2.0**half * 2.0 ** (self.exponent - half)
        info = torch.finfo(self.dtype)
        values = values.clamp(info.min, info.max).to(self.dtype).contiguous()
        for name, share in self.specials if values.numel() else ():
            where = torch.randint(values.numel(), [max(1, int(share * values.numel()))])
            values.view(-1)[where] = special_value(name, self.dtype)
        return self.layout.place(values)


NOT_FINITE = ("nan", "inf", "-inf", *NAN_BITS)
SPECIALS = (*NOT_FINITE, "0", "-0", "least", "max", "-max")


class Chooser:
    """Draws the parts of a case. Hypothesis shrinks each choice towards the first on offer.

    Plain choices cost half as much as nested strategies, and Hypothesis does not then spend most
    cases on small variations of earlier ones.
    """

    def __init__(self, random):
        self.one_of, self.between = random.choice, random.randint

    def one_in(self, count):
        return self.between(1, count) == count

    def shuffled(self, items):
        left = list(items)
        return tuple(left.pop(self.between(0, len(left) - 1)) for _ in range(len(left)))

    def dtype(self):
        return self.one_of(DTYPES)

    def size(self, most):
        edges = EDGES[1 : bisect.bisect_right(EDGES, most)]
        return self.one_of(self.one_of([edges[:5], edges, edges[-9:], range(1, most + 1)]))

    def shape(self, least_rank=0, most_elements=None, may_be_empty=True):
        rank = self.one_of([rank for rank in RANKS if rank >= least_rank])
        room, sizes = most_elements or self.one_of(ELEMENT_LIMITS), []
        for remaining in reversed(range(rank)):
            # Each dim still to come keeps room to be longer than 1.
            sizes.append(self.size(max(1, room >> remaining)))
            room //= sizes[-1]
        if may_be_empty and rank and self.one_in(40):
            sizes[0] = 0
        return self.shuffled(sizes)

    def layout(self, rank, may_overlap=True):
        def some_dim():
            return self.between(0, rank - 1) if rank and self.one_in(8) else None

        channels_last = (0, *range(2, rank), 1) if rank > 2 else None
        return Layout(
            order=self.shuffled(range(rank))
            if self.one_in(3)
            else self.one_of([None, channels_last]),
            stepped=some_dim(),
            padded=some_dim(),
            expanded=some_dim() if may_overlap else None,
            offset=self.between(1, 17) if self.one_in(2) else 0,
            negated=self.one_in(10),
        )

    def tensor(self, shape, dtype, exponents=None, specials=SPECIALS, may_overlap=True):
        """`exponents` narrows the magnitudes, which otherwise cover the dtype's whole range."""
        low, high = exponent_range(dtype)
        if exponents:
            low, high = max(low, exponents[0]), min(high, exponents[1])
        ordinary = [exponent for exponent in (0, 2, 4, 7, -2) if low <= exponent <= high]
        ends = [low + 2, min(low + 12, high), high - 1, high]
        special_count = self.one_of([0, 0, 0, 0, 0, 1, 1, 2]) if specials else 0
        return Recipe(
            shape,
            dtype,
            self.one_of(["noise", *PATTERNS]),
            self.one_of(self.one_of([ordinary] * 4 + [range(low, high + 1), ends])),
            tuple((self.one_of(specials), self.one_of([0, 0.01, 3])) for _ in range(special_count)),
            self.between(0, 999),
            self.layout(len(shape), may_overlap),
        )

    def dims(self, rank):
        """Distinct dims in any order and of either sign, or None for all of them."""
        extent, count = max(rank, 1), self.one_of([1, 1, 1, 2, 2, 3, 5, None])
        if count is None:
            return None
        return [dim - extent * self.one_in(2) for dim in self.shuffled(range(extent))[:count]]

    def axes(self, rank):
        last = max(rank, 1) - 1
        first = self.between(-1, last)
        if first == -1 or not self.one_in(2):
            return [first]
        return [*range(first, self.between(first, last) + 1)]

    def divisor(self, count):
        small = [d for d in range(1, math.isqrt(count) + 1) if count % d == 0]
        return self.one_of(sorted({*small, *(count // d for d in small)}) or [1, 3])


def for_all(draw_case, share):
    """Runs a test on its share of the cases. `draw_case(chooser)` gives the test's `case`."""
    options = settings(
        max_examples=math.ceil(CASES * share),
        deadline=None,
        database=None,
        phases=[Phase.generate, Phase.shrink] if SHRINKS else [Phase.generate],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),  # about speed, and the unchanging `device`
    )
    cases = strategies.randoms(use_true_random=False).map(lambda random: draw_case(Chooser(random)))
    seeded = seed(f"{SEED} {ops._cpu_instruction_set()}")
    return lambda test: seeded(options(given(case=cases)(test)))


def built(case):
    return {name: part.build() if isinstance(part, Recipe) else part for name, part in case.items()}
