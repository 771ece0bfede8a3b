"""The stateless truncated normal."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_normops._check import accuracy, reference
from torch_normops._check.contest import Contest, public_call
from torch_normops._ops._description import Family, Lines, Operator, Role
from torch_normops._philox import WORD_MASK, philox

# Drawn for each group of the random stream. That too few are kept has a chance below 1e-24.
_CANDIDATES = 24


def _formula(
    shape: list[int],
    key: Tensor,
    counter: Tensor,
    alg: int = 1,
    dtype: torch.dtype | None = None,
    *,
    mean: float = 0.0,
    std: float = 1.0,
    offset: int = 0,
) -> Tensor:
    """The stream of docs/random.md, with PyTorch's logarithm, sine and cosine."""
    dtype = dtype or torch.float32
    group_size = 2 if dtype == torch.float64 else 4
    count, skipped = math.prod(shape), offset % group_size
    groups = torch.arange((skipped + count + group_size - 1) // group_size, device=key.device)
    words = _blocks(key, counter, groups + offset // group_size, group_size)
    candidates = _candidates(words, dtype).flatten(-2)
    order = (candidates.abs() >= 2).int().argsort(dim=-1, stable=True)
    stream = candidates.gather(-1, order[..., :group_size]).flatten(-2)
    z = stream.narrow(-1, skipped, count).reshape([*key.shape[:-1], *shape]).to(dtype)
    return z * z.new_full([], std) + z.new_full([], mean)


def _blocks(key: Tensor, counter: Tensor, groups: Tensor, group_size: int) -> list[Tensor]:
    """The four words of each group's first blocks, each of shape ``[*, groups, blocks]``."""
    shift = 8 if group_size == 4 else 7  # groups are 64 * group_size counter steps apart
    steps = torch.arange(_CANDIDATES // group_size, device=key.device)
    groups = groups[:, None]
    advances = [
        (groups << shift) + steps,
        groups >> (32 - shift),
        groups >> (64 - shift),
        0 * steps,
    ]
    halves = counter.view(torch.int64)[..., None, None].unbind(-3)
    starts = [half >> bits for half in halves for bits in (0, 32)]
    words, carry = [], torch.zeros_like(steps)
    for start, advance in zip(starts, advances, strict=True):
        total = (start & WORD_MASK) + (advance & WORD_MASK) + carry
        words.append(total & WORD_MASK)
        carry = total >> 32
    return philox(key.view(torch.int64)[..., None], words)


def _candidates(words: list[Tensor], dtype: torch.dtype) -> Tensor:
    """Each block's Box-Muller pairs, along a new last dim."""
    if dtype == torch.float64:
        bits = [((words[i] & (2**20 - 1)) << 32) | words[i + 1] for i in (0, 2)]
        fractions, rounded = [b.double() / 2**52 for b in bits], torch.float64
    else:
        fractions, rounded = [(w & (2**23 - 1)).double() / 2**23 for w in words], torch.float32
    candidates = []
    for u, turn in zip(fractions[::2], fractions[1::2], strict=True):
        # Taken in float64 and rounded, the functions decide those near 2 as the kernels do.
        radius = (u.to(rounded).clamp_min(1e-7).double().log().to(rounded) * -2).sqrt()
        angle = (turn * math.tau).to(rounded).double()
        candidates += [angle.sin().to(rounded) * radius, angle.cos().to(rounded) * radius]
    return torch.stack(candidates, -1)


def _contest(x: Tensor, _: Sequence[int]) -> Contest:
    def stream(_: Tensor) -> Tensor:
        """Not from the formula, which would take too much memory for a large shape."""
        dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
        with x.device:
            return reference.truncated_normal(x.numel(), 1, 2, dtype).double().view(x.shape)

    options = {"key": 1, "counter": 2, "dtype": x.dtype, "device": x.device}
    return Contest(
        public_call("random.truncated_normal", x.shape, **options),
        lambda: torch.nn.init.trunc_normal_(torch.empty_like(x)),
        (x,),
        stream,
        lambda exact: [accuracy.truncated_normal_bound(exact, x.dtype)],
    )


_SEED = {"key": Role.SEED, "counter": Role.SEED}

FAMILY = Family(
    [
        Operator(
            "stateless_truncated_normal",
            _SEED,
            [Role.FULL],
            Lines.STREAM,
            batched_as="_truncated_normal_streams",
            formula=_formula,
            samples=[
                lambda: ([3, 5], torch.tensor([1]), torch.tensor([2, 3])),
                lambda: ([7], torch.tensor([1]), torch.tensor([2, 3]), 1, torch.float64, 4.0, 0.5),
            ],
        ),
        Operator(
            "_truncated_normal_streams",
            _SEED,
            [Role.FULL],
            Lines.STREAM,
            formula=_formula,
            samples=[lambda: ([5], torch.ones(3, 1).long(), torch.ones(3, 2).long())],
        ),
    ],
    contests={"truncated_normal": _contest},
    self_check=[("truncated_normal", "truncated_normal", (512, 512), ())],
)
