"""Shapes, layouts and probes that several test files share."""

import itertools
import math
from contextlib import contextmanager

import pytest
import torch

import torch_normops  # noqa: F401
from torch_normops._check.measure import devices

ops = torch.ops.normops
HAS_GPU = "cuda" in devices()
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
ACTIVATIONS = ["none", "relu", "leaky_relu", "silu", "gelu", "gelu_tanh"]

# NaNs that trip code which works on bits, from those of infinity and of all but the sign.
NAN_BITS = {
    "signalling nan": lambda infinity, _: infinity + 1,
    "highest nan": lambda infinity, magnitude: infinity | magnitude,
    "negative nan": lambda infinity, _: infinity | -1,
}

# [outer, reduced, inner] on both sides of each kernel's thresholds, for vectors of 2 to 16 lanes.
GEOMETRIES = [
    *[(150, reduced, 1) for reduced in range(1, 10)],
    *[(37, reduced, 1) for reduced in (15, 16, 17, 31, 32, 33, 48, 49, 64, 65, 197)],
    *[(11, reduced, 1) for reduced in (23, 24, 80, 81, 112, 113, 160, 161, 255, 256, 257)],
    *[(11, reduced, 1) for reduced in (384, 385, 768, 769)],
    *[(3, reduced, 1) for reduced in (512, 513, 1024, 1025, 2049, 4096, 4097, 8192, 50257)],
    (1, 300_001, 1),
    (5000, 10, 1),
    *[(19, reduced, inner) for reduced in (3, 25) for inner in (2, 3, 4, 7, 8, 9, 15)],
    *[(2, 9001, inner) for inner in (2, 3, 5, 12)],
    *[(3, reduced, inner) for reduced in (2, 8, 9, 150) for inner in (16, 17, 100)],
    *[(3, reduced, inner) for reduced in (64, 65, 128, 129) for inner in (17, 96)],
    (1, 200, 323),
    (1, 256, 300),
    (1, 257, 1031),
    (2, 1100, 48),
    (2, 700, 260),
    (1, 5, 20_001),
]
# One geometry for each way of walking memory.
WALKS = [
    *[(20, 7, 1), (11, 70, 1), (3, 300, 1), (3, 20_000, 1), (3, 5000, 3)],
    *[(3, 6, 40), (3, 60, 17), (3, 600, 40)],
]
# Calls that treat the samples along dim 0 apart, and have one differentiable result.
SAMPLEWISE = {
    "softmax": lambda x: ops.softmax(x, [1]),
    "log_softmax": lambda x: ops.log_softmax(x, [1]),
    "l2_normalize": lambda x: ops.l2_normalize(x, [1]),
    "reduce_max": lambda x: ops.reduce_max(x, [1])[0],
    "amin": lambda x: ops.amin(x, [1]),
    "group_norm": lambda x: ops.group_norm(x, math.gcd(x.size(1), 6))[0],
    "group_norm_silu": lambda x: ops.group_norm(x, 1, activation="silu")[0],
    "variance": lambda x: ops.var_mean(x, [1], 0)[0],
    "entropy": lambda x: ops.log_probs(x, None, [1], 0.7, None, -100, True)[2],
    "layer_norm": lambda x: ops.layer_norm(x, [1]),
    "add_rms_norm_silu": lambda x: ops.add_rms_norm(
        x,
        x.detach(),
        [1],
        torch.arange(x.size(1), device=x.device).float().cos(),
        activation="silu",
    )[0],
}


def operators():
    """Every registered operator by name, the internal ones too."""
    names = torch._C._dispatch_get_all_op_names()
    ours = sorted(name.removeprefix("normops::") for name in names if name.startswith("normops::"))
    return {name: getattr(ops, name).default for name in ours}


def exponent_range(dtype):
    """The powers of two of the least subnormal, and just above the largest number."""
    info = torch.finfo(dtype)
    return round(math.log2(info.tiny * info.eps)), round(math.log2(info.max))


def special_value(name, dtype):
    """A number as `float` reads it, an end of the dtype's range, or one of NAN_BITS."""
    info = torch.finfo(dtype)
    if name in NAN_BITS:
        bits = torch.tensor(math.inf, dtype=dtype).view(getattr(torch, f"int{info.bits}"))
        return NAN_BITS[name](bits, 2 ** (info.bits - 1) - 1).view(dtype)
    ends = {"max": info.max, "-max": info.min, "least": info.tiny * info.eps}
    return torch.tensor(ends[name] if name in ends else float(name), dtype=dtype)


def seed_devices(seed):
    """`torch.manual_seed` also formats a traceback for each absent device, which takes 1 ms."""
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_available():
        torch.cuda.manual_seed_all(seed)


def shape_id(shape):
    return "x".join(map(str, shape))


def wave(*shape):
    return torch.arange(math.prod(shape), dtype=torch.float64).mul(0.7).sin().float().view(shape)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


LAYOUTS = pytest.mark.parametrize("layout", [torch.clone, channels_last], ids=["planar", "last"])


def at_odd_offset(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def permutations_of(x):
    """The same values in every dense layout."""
    for order in itertools.permutations(range(x.dim())):
        yield torch.empty_permuted(x.shape, order, dtype=x.dtype).copy_(x)


def views_like(x):
    """Tensors of the same shape in many layouts. All but the expanded one have the same values."""
    yield from permutations_of(x)
    yield at_odd_offset(x)
    yield x.repeat_interleave(2, -1)[..., ::2]
    yield torch.cat([x, x], 1)[:, : x.size(1)]
    yield x[:1].expand_as(x)
    yield torch._neg_view(-x)


def result_strides(x):
    """A dense input's own, and contiguous ones otherwise."""
    is_dense = x.permute(sorted(range(x.dim()), key=x.stride, reverse=True)).is_contiguous()
    return x.stride() if is_dense else torch.empty(x.shape).stride()


@contextmanager
def threads(count):
    previous = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


def allocations(call):
    """In bytes, from PyTorch's CPU allocator."""
    with threads(1), torch.profiler.profile(profile_memory=True) as profile:
        call()
    events = profile.profiler.kineto_results.events()
    return [event.nbytes() for event in events if event.name() == "[memory]" and event.nbytes() > 0]


def largest_allocation(call):
    return max(allocations(call))
