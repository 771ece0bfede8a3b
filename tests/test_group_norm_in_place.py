import pytest
import torch
from checks import assert_within
from support import at_odd_offset, channels_last, largest_allocation, ops, shape_id, views_like
from torch.autograd import forward_ad

from torch_normops._check import accuracy, reference


def every_other(x):
    return x.repeat_interleave(2, -1)[..., ::2]


@pytest.mark.parametrize("shape", [(3, 6, 5, 3), (2, 150, 7, 9)], ids=shape_id)
def test_accuracy_in_any_layout(shape, dtype, device):
    values = torch.randn(shape).to(dtype)
    exact, mean, variance = reference.group_norm(values, 3)
    unaligned_last = at_odd_offset(values.movedim(1, -1)).movedim(-1, 1)
    for x in (*views_like(values), unaligned_last):
        if 0 not in x.stride():
            statistics = ops.group_norm_(x, 3)
            assert_within(x, exact, accuracy.group_norm_bound(exact, mean, variance, 1e-5, dtype))
            torch.testing.assert_close(
                statistics, (mean, variance), rtol=1e-6, atol=1e-6, check_dtype=False
            )


@pytest.mark.kernel
@pytest.mark.parametrize(
    "shape", [(3, 6, 5, 4), (90, 6, 3, 3), (5, 18, 30, 20), (2, 48, 7, 7)], ids=shape_id
)
def test_on_the_cpu_it_has_the_bits_of_group_norm(shape, dtype):
    arguments = 3, torch.randn(shape[1]), torch.randn(shape[1]).to(dtype), 1e-3, "silu"
    for x in views_like(torch.randn(shape).to(dtype)):
        if 0 not in x.stride():
            expected = ops.group_norm(x, *arguments)
            statistics = ops.group_norm_(x, *arguments)
            torch.testing.assert_close((x, *statistics), expected, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(2, 4, 100, 101), (1, 4002, 3, 3)], ids=shape_id)
def test_large_strided_groups_and_the_gaps_between_them(shape, device):
    storage = torch.randn(*shape[:-1], 2 * shape[-1]) + 30
    x, gaps, bias = storage[..., ::2], storage[..., 1::2].clone(), torch.rand(shape[1])
    exact, mean, variance = reference.group_norm(x, 2, None, bias)
    statistics = ops.group_norm_(x, 2, None, bias)
    assert_within(x, exact, accuracy.group_norm_bound(exact, mean, variance, 1e-5, x.dtype))
    torch.testing.assert_close(statistics, (mean.float(), variance.float()), rtol=1e-6, atol=0)
    assert torch.equal(storage[..., 1::2], gaps)


def test_large_strided_group_whose_pieces_differ_far_from_zero(device):
    for _ in range(8):
        x = 1e4 + torch.randn(1, 1, 20_000) / 10
        x[..., :1250] += 5
        x[..., 5] += 100
        x = every_other(x)
        exact, mean, variance = reference.group_norm(x, 1)
        ops.group_norm_(x, 1)
        assert_within(x, exact, accuracy.group_norm_bound(exact, mean, variance, 1e-5, x.dtype))


@pytest.mark.parametrize("layout", [torch.clone, channels_last, every_other])
@pytest.mark.parametrize(("samples", "groups"), [(1, 1), (1, 32), (16, 32)])
def test_allocates_nothing_of_the_inputs_size(layout, samples, groups):
    x = layout(torch.randn(samples, 64, 8192 // samples))
    assert largest_allocation(lambda: ops.group_norm_(x, groups)) <= x.nbytes / 16


@pytest.mark.parametrize("name", ["input", "weight", "bias"])
def test_refuses_what_autograd_would_record(name):
    tensors = {"input": torch.randn(2, 4, 3), "weight": torch.ones(4), "bias": torch.ones(4)}
    before = tensors["input"].clone()
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(tensors[name], torch.ones_like(tensors[name]))
        for tracked in (dual, tensors[name].requires_grad_()):
            with pytest.raises(RuntimeError, match=f"{name} must not need a derivative"):
                ops.group_norm_(num_groups=2, **{**tensors, name: tracked})
    assert torch.equal(tensors["input"], before)
    with torch.no_grad():
        ops.group_norm_(num_groups=2, **tensors)
    assert not torch.equal(tensors["input"], before)


@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_refuses_overlap(where):
    base = torch.randn(40, device=where)
    before = base.clone()
    for arguments in [
        (base[:4].expand(3, 4), 2),
        (base.unfold(0, 4, 2), 2),
        (base.view(10, 4), 2, base[36:]),
        (base[3:].view(1, 37)[:, :4], 2, None, base[:4]),
    ]:
        with pytest.raises(RuntimeError, match="overlap"):
            ops.group_norm_(*arguments)
    assert base._version == 0
    assert where == "meta" or torch.equal(base, before)
    ops.group_norm_(base[4:].view(9, 4), 2, base[:4])


def test_bumps_the_version_counter():
    x, weight = torch.randn(2, 4), torch.ones(2, 4, requires_grad=True)
    product = (x * weight).sum()
    ops.group_norm_(x, 2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()
    with torch.inference_mode():
        ops.group_norm_(x, 2)
    assert x._version == 2


def test_inference_tensor_is_written_only_in_inference_mode():
    with torch.inference_mode():
        x = torch.tensor([[1.0, 3.0]])
        ops.group_norm_(x, 1, eps=0.0)
    with pytest.raises(RuntimeError, match="inference tensor"):
        ops.group_norm_(x, 1, bias=torch.ones(2))
    assert x.tolist() == [[-1, 1]]


@pytest.mark.parametrize(
    "transform",
    [torch.func.functionalize, lambda f: torch.compile(f, backend="aot_eager", fullgraph=True)],
    ids=["functionalize", "compile"],
)
def test_under_functionalization(transform):
    def normalize_tail(x):
        mean, _ = ops.group_norm_(x[1:], 2)
        return x * 2, mean

    x = torch.randn(3, 4, 5)
    eager = x.clone()
    torch.testing.assert_close((transform(normalize_tail)(x), x), (normalize_tail(eager), eager))
