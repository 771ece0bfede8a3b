"""Norms as other libraries write them, for a probe to recognize."""

import torch
import torch.nn.functional as F
from torch import nn


class PlainRMSNorm(nn.Module):
    def __init__(self, width, eps=1e-6):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.randn(width)), eps

    def normalized(self, x):
        return x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt()

    def forward(self, hidden):
        return self.weight * self.normalized(hidden)


class PromotingRMSNorm(PlainRMSNorm):
    def forward(self, hidden):
        return self.weight * self.normalized(hidden.float()).to(hidden.dtype)


class OffsetRMSNorm(PlainRMSNorm):
    def forward(self, hidden):
        return ((1 + self.weight.float()) * self.normalized(hidden.float())).to(hidden.dtype)


class WeightsDtypeRMSNorm(PlainRMSNorm):
    def forward(self, hidden):
        return self.weight * self.normalized(hidden.float()).to(self.weight.dtype)


class CentredNorm(PlainRMSNorm):
    def forward(self, hidden):
        return self.weight * self.normalized(hidden - hidden.mean(-1, keepdim=True))


class BareNorm(nn.Module):
    """Neither its eps nor its width is an attribute."""

    def __init__(self, width):
        super().__init__()

    def forward(self, x):
        return F.layer_norm(x, x.shape[-1:], eps=1e-3)


class ChannelNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class UnitNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gamma, self.beta = (nn.Parameter(torch.randn(width, 1, 1)) for _ in range(2))
        self.scale = width**0.5

    def forward(self, x):
        return F.normalize(x, dim=1) * self.scale * self.gamma + self.beta


RECOGNIZED = [
    *(PlainRMSNorm, PromotingRMSNorm, OffsetRMSNorm, WeightsDtypeRMSNorm),
    *(CentredNorm, BareNorm, ChannelNorm, UnitNorm),
]
