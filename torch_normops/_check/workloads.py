"""A contest, by the op's name and the input's shape."""

from dataclasses import dataclass

import torch

from torch_normops._check.contest import Contest
from torch_normops._ops import FAMILIES

__all__ = ["CONTESTS", "Contest", "Workload"]

CONTESTS = {op: contest for family in FAMILIES for op, contest in family.contests.items()}


@dataclass(frozen=True)
class Workload:
    name: str
    op: str
    shape: tuple[int, ...]
    arg: tuple[int, ...]  # the reduced dims, the group count, k, or top_k and top_p in percent
    channels_last: bool = False

    def contest(self, dtype: torch.dtype, device: str = "cpu", training: bool = False) -> Contest:
        generator = torch.Generator(device).manual_seed(0)
        x = torch.randn(self.shape, generator=generator, device=device).to(dtype)
        if self.channels_last:
            x = x.movedim(1, -1).contiguous().movedim(-1, 1)
        return CONTESTS[self.op](x.requires_grad_(training), self.arg)
