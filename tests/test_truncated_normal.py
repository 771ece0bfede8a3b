import hashlib
import itertools
import json
from pathlib import Path

import pytest
import torch
from checks import assert_within
from support import ops, threads

from torch_normops import random
from torch_normops._check import accuracy, reference

RECORDED = json.loads((Path(__file__).parent / "data/tensorflow_truncated_normal.json").read_text())


def draw(count, dtype=None, key=11, counter=(5, 7), **options):
    words = (torch.tensor(value, dtype=torch.uint64) for value in ([key], counter))
    return ops.stateless_truncated_normal([count], *words, 1, dtype, **options)


def assert_stream(values, exact):
    exact = torch.as_tensor(exact, dtype=torch.float64, device=values.device)
    assert_within(values, exact, accuracy.truncated_normal_bound(exact, values.dtype))


@pytest.mark.parametrize("case", RECORDED["raw"], ids=lambda c: f"{c['note']}, {c['dtype']}")
def test_matches_tensorflow(case, device):
    dtype = getattr(torch, case["dtype"])
    assert_stream(draw(len(case["values"]), dtype, case["key"], case["counter"]), case["values"])


@pytest.mark.parametrize("case", [c for c in RECORDED["raw"] if "candidate" in c["note"]])
def test_borderline_groups_in_any_lane(case, device):
    for earlier in (1, 7, 15, 600):
        counter = [case["counter"][0] - 256 * earlier, 0]
        assert_stream(draw(4 * earlier + 64, None, case["key"], counter)[-64:-60], case["values"])


@pytest.mark.parametrize("case", RECORDED["seeded"], ids=lambda c: str(c["seed"]))
def test_seeds_match_tensorflow(case, device):
    key, counter = random.key_counter(case["seed"])
    assert key.dtype == counter.dtype == torch.int64
    assert [word % 2**64 for word in key.tolist() + counter.tolist()] == [
        case["key"],
        *case["counter"],
    ]
    values = random.truncated_normal([9], case["seed"], case["mean"], case["std"])
    assert values.tolist() == pytest.approx(case["values"], rel=2**-23, abs=0)


@pytest.mark.parametrize("wide", [torch.float32, torch.float64], ids=str)
def test_long_run_matches_the_float64_model(wide, device):
    count, counter = 1_000_003, (2**64 - 10**7, 2**64 - 1)
    values = draw(count, wide, counter=counter)
    assert_stream(
        values, reference.truncated_normal(count, 11, counter[0] + (counter[1] << 64), wide)
    )
    assert values.abs().max() < 2


@pytest.mark.parametrize("wide", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("bits", [32, 64, 96, 128])
def test_carries_between_counter_words(bits, wide, device):
    group_size = 16 // wide.itemsize
    # The carry comes at a group's first or second block, and many keys make some group need that.
    for group, block, key in itertools.product([0, 5, 511, 512], [0, 1], range(24)):
        counter = (2**bits - 64 * group_size * group - block) % 2**128
        count = 520 * group_size
        values = draw(count, wide, key, (counter % 2**64, counter >> 64))
        assert_stream(values, reference.truncated_normal(count, key, counter, wide))


def test_the_float32_stream_never_changes(device):
    """The same bits in every release, on every instruction set and device."""
    digest = hashlib.sha256(bytes(draw(2**18).cpu().view(torch.uint8).tolist())).hexdigest()
    assert digest[:32] == "5b7063134ae138309d8212e522f5b0c7"


@pytest.mark.parametrize("narrow", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_streams_are_the_float32_one_rounded(narrow, device):
    assert torch.equal(draw(200_001, narrow), draw(200_001).to(narrow))


@pytest.mark.parametrize(("mean", "std"), [(0.1, 0.02), (-3.3, 1e-6), (7.0, 0.0), (0.0, 4e4)])
def test_each_step_of_scaling_is_rounded(mean, std, dtype, device):
    expected = draw(5000, dtype) * torch.tensor(std, dtype=dtype) + torch.tensor(mean, dtype=dtype)
    assert torch.equal(draw(5000, dtype, mean=mean, std=std), expected)


def test_any_slice_can_be_made_alone(dtype, device):
    whole = draw(30_000, dtype)
    for offset, count in [(0, 1), (1, 1), (3, 2), (5, 2047), (2047, 4100), (9999, 20_001)]:
        assert torch.equal(draw(count, dtype, offset=offset), whole[offset : offset + count])
    for count in (1, 2, 3, 8):
        with threads(count):
            assert torch.equal(draw(200_000, dtype)[-30_000:], draw(30_000, dtype, offset=170_000))


@pytest.mark.parametrize("offset", [2**31, 2**40 + 4, 2**62 + 2**58])
def test_far_offsets_carry_into_the_high_word(offset, dtype, device):
    high, low = divmod(5 + (7 << 64) + 64 * offset, 2**64)
    assert torch.equal(draw(99, dtype, offset=offset), draw(99, dtype, counter=(low, high)))


def test_shapes_and_key_types(device):
    key, counter = torch.tensor([-1]), torch.tensor([5, 0, -7, 0])[::2]
    expected = draw(24, key=2**64 - 1, counter=(5, 2**64 - 7))
    assert torch.equal(
        ops.stateless_truncated_normal([2, 3, 4], key, counter), expected.view(2, 3, 4)
    )
    assert torch.equal(ops.stateless_truncated_normal([], key, counter), expected[0])
    assert ops.stateless_truncated_normal([3, 0], key, counter).shape == (3, 0)


def test_global_generator_is_left_alone():
    state = torch.get_rng_state()
    random.truncated_normal([10], (1, 2))
    random.truncated_normal_(torch.empty(10), seed=(1, 2))
    assert torch.equal(torch.get_rng_state(), state)


def test_every_way_to_name_the_stream_agrees():
    expected = draw(6, key=2**63 + 1, counter=(5, 2**63))
    for shape in ([6], torch.Size([6]), torch.tensor([6]), torch.tensor([6], dtype=torch.int32)):
        for key, counter in [
            (2**63 + 1, 5 + 2**127),
            ([1 - 2**63], (5, -(2**63))),
            (torch.tensor([1 - 2**63]), torch.tensor([5, 2**63], dtype=torch.uint64)),
        ]:
            assert torch.equal(random.truncated_normal(shape, key=key, counter=counter), expected)
    seeded = random.truncated_normal([6], (-1, 2))
    assert torch.equal(random.truncated_normal([6], torch.tensor([-1, 2])), seeded)
    assert random.truncated_normal([6], (1, 2), device="meta").is_meta


def test_cann_dtype_codes():
    dtypes = [random.truncated_normal([1], (1, 2), dtype=code).dtype for code in (0, 1, 11, 27)]
    assert dtypes == [torch.float32, torch.float16, torch.float64, torch.bfloat16]


def test_fill_is_in_logical_order_and_takes_parameters():
    parameter = torch.nn.Parameter(torch.empty(5, 7, dtype=torch.bfloat16).t())
    assert random.truncated_normal_(parameter, 1.0, 0.5, seed=(3, 4)) is parameter
    expected = random.truncated_normal([7, 5], (3, 4), 1.0, 0.5, dtype=torch.bfloat16)
    assert torch.equal(parameter, expected)


def test_fill_without_a_seed_follows_pytorchs_generator():
    def fill(**options):
        return random.truncated_normal_(torch.empty(8), **options).tolist()

    torch.manual_seed(5)
    first, second = fill(), fill()
    assert first != second
    assert fill(generator=torch.Generator().manual_seed(5)) == first
