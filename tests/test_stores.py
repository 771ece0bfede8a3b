"""The CPU kernels' ways of writing a result: rounded singly or in pairs, cached or streamed."""

import math
from pathlib import Path

import pytest
import torch
from checks import assert_same_bits, with_gradients
from support import SAMPLEWISE, channels_last, ops, shape_id, threads

pytestmark = pytest.mark.kernel
# Enough to stream on every CPU, with shares that meet within a cache line.
STREAMING_THREADS = 11


def last_level_cache_bytes():
    size = Path("/sys/devices/system/cpu/cpu0/cache/index3/size")
    if not size.exists():
        return 2**22
    # Up to Zen 2, the kernels count on two caches.
    caches = 2 if "cpu family\t: 23\n" in Path("/proc/cpuinfo").read_text() else 1
    return caches * int(size.read_text().strip().removesuffix("K")) * 1024


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("layout", [torch.clone, channels_last], ids=["first", "last"])
def test_results_are_rounded_to_nearest_even(narrow, layout):
    """Every upper half of a float32, beside each tie: subnormals, overflow and NaN among them."""
    upper = torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16
    for lower in (0, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF):
        bias = (upper | lower).view(torch.float32)
        # A constant group normalizes to 0, which leaves the bias. 35 pixels are a pair and a tail.
        x = layout(torch.ones(1, len(bias), 35, dtype=narrow))
        output = ops.group_norm(x, 1, bias=bias)[0]
        expected = bias.to(narrow).view(1, -1, 1).expand_as(output)
        assert ((output == expected) | (output.isnan() & expected.isnan())).all()
        bits = output.view(torch.int16)
        assert torch.equal(bits, bits[..., :1].expand_as(bits))  # a NaN's payload too


@pytest.mark.parametrize("pixels", [2, 14, 50, 600])
@pytest.mark.parametrize("layout", [torch.clone, channels_last], ids=["first", "last"])
def test_bfloat16_is_rounded_alike_where_the_mean_is_zero(layout, pixels):
    """There, moderate parameters allow a quicker rounding. An element of 1 or -1 is normalized."""
    lower = torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)
    upper = torch.tensor([0, 1, 2, 0x3F, 0x40, 0x7D, 0x7E, 0x7F], dtype=torch.int32)
    mantissas = (upper[:, None] << 16 | lower).flatten()
    signs = torch.tensor([1.0, -1.0]).repeat(pixels // 2)
    x = layout(signs.repeat(1, 2 * len(mantissas), 1).bfloat16())
    for exponent in range(255):
        bias = (mantissas | exponent << 23).view(torch.float32)
        bias = torch.cat([bias, -bias])
        cancelling = (bias.view(torch.int32) ^ 0x3FFF).view(torch.float32)
        for weight, shift in ((bias * 0, bias), (cancelling, bias), (bias, torch.ones_like(bias))):
            output = ops.group_norm(x, 2, weight, shift, eps=0)[0]
            expected = (signs * weight[:, None] + shift[:, None]).bfloat16()
            assert torch.equal(output[0], expected), exponent


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("name", "sample", "layout"),
    [
        ("softmax", (512,), torch.clone),
        ("softmax", (2,), torch.clone),
        ("softmax", (33,), torch.clone),
        ("softmax", (64,), torch.clone),
        ("softmax", (77,), torch.clone),
        ("softmax", (197,), torch.clone),
        ("softmax", (4099,), torch.clone),
        ("softmax", (8224,), torch.clone),
        ("softmax", (50257,), torch.clone),
        ("softmax", (100, 1000), torch.clone),
        ("log_softmax", (5,), torch.clone),
        ("log_softmax", (101,), torch.clone),
        ("log_softmax", (208,), torch.clone),
        ("log_softmax", (1023,), torch.clone),
        ("log_softmax", (50257,), torch.clone),
        ("log_softmax", (20, 64), torch.clone),
        ("log_softmax", (63, 3), torch.clone),
        ("log_softmax", (33, 17), torch.clone),
        ("log_softmax", (1030, 7), torch.clone),
        ("log_softmax", (200, 2048), torch.clone),
        ("log_softmax", (300, 403), torch.clone),
        ("l2_normalize", (3,), torch.clone),
        ("l2_normalize", (16,), torch.clone),
        ("l2_normalize", (25,), torch.clone),
        ("l2_normalize", (33,), torch.clone),
        ("l2_normalize", (67,), torch.clone),
        ("l2_normalize", (1027,), torch.clone),
        ("l2_normalize", (4099,), torch.clone),
        ("l2_normalize", (20, 50), torch.clone),
        ("l2_normalize", (25, 2), torch.clone),
        ("l2_normalize", (13, 15), torch.clone),
        ("l2_normalize", (257, 9), torch.clone),
        ("l2_normalize", (300, 13), torch.clone),
        ("l2_normalize", (45, 67), torch.clone),
        ("l2_normalize", (257, 19), torch.clone),
        ("l2_normalize", (200, 88), torch.clone),
        ("l2_normalize", (70, 1025), torch.clone),
        ("group_norm", (300, 5), torch.clone),
        ("group_norm", (48, 17), torch.clone),
        ("group_norm", (600, 196), torch.clone),
        ("group_norm", (6, 1024), torch.clone),
        ("group_norm", (6, 1027), torch.clone),
        ("group_norm", (6, 176), torch.clone),
        ("group_norm", (24, 100), channels_last),
        ("group_norm", (120, 100), channels_last),
        ("group_norm", (144, 100), channels_last),
        ("group_norm", (192, 100), channels_last),
        ("group_norm_silu", (6, 1040), torch.clone),
        ("group_norm_silu", (48, 100), channels_last),
    ],
    ids=lambda value: shape_id(value) if isinstance(value, tuple) else None,
)
def test_a_result_too_large_for_the_cache_equals_its_parts(name, sample, layout, dtype):
    samples = math.ceil(0.4 * last_level_cache_bytes() / (math.prod(sample) * dtype.itemsize))
    x, grad = (layout(torch.empty(samples, *sample, dtype=dtype).uniform_(-2, 2)) for _ in range(2))
    with threads(STREAMING_THREADS):
        whole = with_gradients(SAMPLEWISE[name], [x], grad)
    parts = [
        with_gradients(SAMPLEWISE[name], [x_part], grad_part)
        for x_part, grad_part in zip(x.chunk(6), grad.chunk(6), strict=True)
    ]
    for result, pieces in zip(whole, zip(*parts, strict=True), strict=True):
        assert torch.equal(result, torch.cat(pieces))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("sample", [(1,), (3,), (2, 64), (2, 67), (3, 512), (9, 515)], ids=shape_id)
def test_indices_too_large_for_the_cache_equal_their_parts(sample, dtype):
    sample_bytes = math.prod(sample) * dtype.itemsize + 2 * 8 * math.prod(sample[1:])
    x = torch.randn(math.ceil(0.8 * last_level_cache_bytes() / sample_bytes), *sample, dtype=dtype)
    with threads(STREAMING_THREADS):
        whole = ops.reduce_minmax(x, [1])
    parts = [ops.reduce_minmax(part, [1]) for part in x.chunk(6)]
    for result, pieces in zip(whole, zip(*parts, strict=True), strict=True):
        assert torch.equal(result, torch.cat(pieces))


@pytest.mark.parametrize("length", [127, 211, 256, 301, 4111, 9008])
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_streamed_rows_are_not_spoiled_by_their_neighbours(name, length):
    """A row may be written while the next is computed. 16-bit rows are widened on the way."""
    rows = torch.randn(7, length, dtype=torch.bfloat16)
    rows[2, : length // 2] = -math.inf
    rows[1, 3], rows[3, -11], rows[5] = math.nan, math.inf, -math.inf
    rows[6, 9], rows[6, 100] = math.inf, math.nan
    repeats = math.ceil(0.3 * last_level_cache_bytes() / rows.nbytes)
    expected = getattr(ops, name)(rows, [1], torch.float32).repeat(repeats, 1)
    with threads(STREAMING_THREADS):
        whole = getattr(ops, name)(rows.repeat(repeats, 1), [1], torch.float32)
    assert_same_bits(whole, expected)
    # The last row has two different NaNs, and which survives is the compiler's choice of operands.
    ours, theirs = (y.view(torch.int32).view(repeats, 7, -1)[:, :-1] for y in (whole, expected))
    assert torch.equal(ours, theirs)


def test_the_bits_of_nan_do_not_depend_on_where_a_row_starts():
    row = torch.randn(1, 1031, dtype=torch.bfloat16).index_fill_(1, torch.tensor(3), math.inf)
    bits = ops.log_softmax(row.repeat(3, 1), [1]).view(torch.int16)
    assert torch.equal(bits, bits[:1].expand_as(bits))
