"""linear_log_probs and linear_cross_entropy."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import allocations, ops
from torch.fx.experimental.proxy_tensor import make_fx

from torch_normops import functional
from torch_normops._linear import head, sums


@pytest.fixture
def chunks_of(monkeypatch):
    """Makes a chunk so many rows, and a block a few classes."""

    def set_rows(rows):
        monkeypatch.setattr(head.Head, "_chunk_rows", lambda self, low_bytes: rows)
        monkeypatch.setattr(sums, "_BLOCK_ELEMENTS", dict.fromkeys(("cpu", "cuda"), 2048))

    return set_rows


def operands(positions=(3, 7), width=16, classes=300, dtype=torch.float64):
    shapes = (*positions, width), (classes, width), (classes,)
    input, matrix, bias = (torch.randn(shape) for shape in shapes)
    factors = [t.to(dtype).requires_grad_() for t in (input, matrix / width**0.5, bias)]
    target = torch.randint(classes, positions)
    return factors, target.masked_fill(torch.rand(positions) < 0.2, -100)


def ours(factors, target, **options):
    return functional.linear_cross_entropy(*factors[:2], target, linear_bias=factors[2], **options)


def plain(factors, target, temperature=1.0, softcap=None, **options):
    logits = F.linear(*factors).movedim(-1, min(1, target.dim()))
    logits = logits if softcap is None else (logits / softcap).tanh() * softcap
    return F.cross_entropy(logits / temperature, target, **options)


def with_gradients(loss, factors, **options):
    return loss.detach(), *torch.autograd.grad(loss.cos().sum(), factors, **options)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("has_options", [False, True])
def test_equals_the_plain_formula(reduction, has_options, chunks_of, device):
    chunks_of(4)
    factors, target = operands()
    target[0, 0] = 28  # which is ignore_index, counted from the second block's first class
    options = {"reduction": reduction}
    if has_options:
        weight = torch.rand(300).double()
        options |= {"weight": weight, "label_smoothing": 0.1, "temperature": 0.7, "softcap": 2.0}
    found, exact = (with_gradients(f(factors, target, **options), factors) for f in (ours, plain))
    torch.testing.assert_close(found, exact)
    with torch.no_grad():
        torch.testing.assert_close(ours(factors, target, **options), exact[0])


def test_log_probs_of_the_same_logits(dtype, chunks_of, device):
    chunks_of(8)
    (input, matrix, bias), target = operands(dtype=dtype)
    options = {"temperature": 1.5, "softcap": 4.0, "entropy": True}
    found, expected = (
        with_gradients(torch.stack(results), (input, matrix, bias))
        for results in (
            functional.linear_log_probs(input, matrix, target, linear_bias=bias, **options),
            functional.log_probs(F.linear(input, matrix, bias), target, **options),
        )
    )
    for a, b in zip(found, expected, strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        assert error_of(a, b) < {2: 2 * torch.finfo(dtype).eps, 4: 1e-5, 8: 1e-12}[dtype.itemsize]


def test_16_bit_gradients_with_every_option(chunks_of, device):
    chunks_of(8)
    factors, target = operands(classes=7, dtype=torch.float16)
    options = {"label_smoothing": 0.3, "temperature": 0.7, "softcap": 2.0, "ignore_index": 2}
    target, weight = target.clamp_min(0), torch.rand(7).double()
    wide = [t.detach().double().requires_grad_() for t in factors]
    found = torch.autograd.grad(ours(factors, target, weight=weight, **options), factors)
    exact = torch.autograd.grad(plain(wide, target, weight=weight, **options), wide)
    assert max(map(error_of, found, exact)) < 2**-9


def error_of(found, exact):
    return ((found.double() - exact).norm() / exact.double().norm()).item()


@pytest.mark.parametrize(
    ("dtype", "positions", "rows", "scale"),
    [(torch.bfloat16, 2048, 4, 1 / 3), (torch.float16, 16384, 512, 4096)],
    ids=["512 chunks", "a scaled loss"],
)
def test_16_bit_gradients_are_as_good_as_unchunked_ones(dtype, positions, rows, scale, chunks_of):
    chunks_of(rows)
    factors, target = operands((positions,), 32, 128, dtype)
    wide = [t.detach().double().requires_grad_() for t in factors]
    exact = torch.autograd.grad(plain(wide, target) * scale, wide)
    found = torch.autograd.grad(ours(factors, target, dtype=torch.float32) * scale, factors)
    whole = F.cross_entropy(F.linear(*factors).float(), target)
    unchunked = torch.autograd.grad(whole * scale, factors)
    for a, b, wanted in zip(found, unchunked, exact, strict=True):
        assert error_of(a, wanted) < 1.05 * error_of(b, wanted)


def test_float16_products_of_large_factors_do_not_overflow():
    input = torch.full((600, 2), 500.0).half().requires_grad_()
    matrix = torch.zeros(4, 2).half().requires_grad_()
    functional.linear_cross_entropy(input, matrix, torch.zeros(600).long()).backward()
    assert matrix.grad[:, 0].tolist() == [-375, 125, 125, 125]


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_second_backward_pass_gives_the_same(reduction, dtype):
    factors, target = operands(dtype=dtype)
    loss = ours(factors, target, reduction=reduction)
    first = with_gradients(loss, factors, retain_graph=True)
    torch.testing.assert_close(with_gradients(loss, factors), first, rtol=0, atol=0)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_other_derivatives_are_refused(reduction):
    factors, target = operands()
    loss = ours(factors, target, reduction=reduction).sum()
    (grad,) = torch.autograd.grad(loss, factors[0], create_graph=True)
    with pytest.raises(RuntimeError, match="first derivatives only"):
        (grad.square().sum() + factors[0].sum()).backward()
    with pytest.raises(NotImplementedError, match="reverse mode only"):
        torch.func.jvp(lambda x: ours([x, *factors[1:]], target), (factors[0],), (factors[0],))
    rows, rest = factors[0][0], (*factors[1:], target[0])
    with pytest.raises(NotImplementedError, match="reverse mode only"):
        torch.func.jvp(lambda x: ops.linear_log_probs(x, *rest)[0], (rows,), (rows,))


def multiplications(call):
    with torch.profiler.profile(record_shapes=True) as profile:
        call()
    names = "aten::mm", "aten::addmm", "aten::addmm_"
    products = [[s for s in e.input_shapes if s] for e in profile.events() if e.name in names]
    return sum(math.prod(s[-2 if len(s) == 2 else 1]) * s[-1][-1] for s in products)


@pytest.mark.parametrize(("is_trained", "products"), [(True, 3), (False, 2)])
def test_no_product_is_spent_twice_or_on_ignored_positions(is_trained, products, chunks_of):
    chunks_of(4)
    factors, target = operands()
    factors[1].requires_grad_(is_trained)
    count = multiplications(lambda: ours(factors, target).backward())
    assert count == products * (target != -100).sum() * 16 * 300


def test_an_ignored_position_may_hold_nan(dtype, device):
    factors, target = operands(dtype=dtype)
    target[1, 2] = -100
    expected = with_gradients(ours(factors, target), factors)
    factors[0].detach()[1, 2] = math.nan
    torch.testing.assert_close(with_gradients(ours(factors, target), factors), expected)


@pytest.mark.parametrize("positions", [(), (0,), (2, 0)], ids=str)
def test_one_position_or_none(positions, dtype):
    factors, target = operands(positions, dtype=dtype)
    found = with_gradients(ours(factors, target, reduction="none"), factors)
    assert [t.shape for t in found] == [t.shape for t in (target, *factors)]


@pytest.mark.parametrize(("reduction", "count"), [("mean", 1), ("sum", 0)])
def test_the_mean_over_no_targets(reduction, count, dtype):
    factors, target = operands(dtype=dtype)
    loss = ours(factors, torch.full_like(target, -100), reduction=reduction) / count
    assert loss.isnan()
    assert not any(grad.any() for grad in torch.autograd.grad(loss, factors))


def test_memory_does_not_follow_the_logits(monkeypatch):
    monkeypatch.setattr(head, "SCRATCH_BYTES", 1 << 20)
    factors, target = operands((1024,), 8, 4096, torch.float32)
    assert max(allocations(lambda: ours(factors, target).backward())) <= 1 << 20


def test_the_weights_gradient_takes_the_place_of_its_sums():
    factors, target = operands((8,), 256, 16384, torch.bfloat16)
    sizes = allocations(lambda: ours(factors, target).backward())
    assert sum(size >= factors[1].nbytes for size in sizes) == 1


def test_autocast():
    factors, target = operands(dtype=torch.float32)
    with torch.autocast("cpu"):
        losses = [f(factors, target) for f in (ours, plain)]
    for a, b in zip(*(with_gradients(loss, factors) for loss in losses), strict=True):
        assert a.dtype == b.dtype == torch.float32
        assert error_of(a, b) < 0.01


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_compiled_and_checkpointed(reduction, dtype):
    def loss(*factors):
        return ours(factors, target, reduction=reduction)

    torch._dynamo.reset()
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True, dynamic=True)
    for positions in (5, 9):
        factors, target = operands((positions,), dtype=dtype)
        expected = with_gradients(loss(*factors), factors)
        torch.testing.assert_close(with_gradients(compiled(*factors), factors), expected)
        again = torch.utils.checkpoint.checkpoint(loss, *factors, use_reentrant=False)
        torch.testing.assert_close(with_gradients(again, factors), expected)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_per_sample_gradients(reduction):
    factors, target = operands()

    def gradients(function):
        def loss(input, matrix, target):
            return function([input, matrix, factors[2]], target, reduction=reduction).sum()

        return torch.vmap(torch.func.grad(loss, (0, 1)), (0, None, 0))(*factors[:2], target)

    torch.testing.assert_close(gradients(ours), gradients(plain))


def test_gradients_through_vmap():
    factors, target = operands()

    def losses(function):
        return torch.vmap(lambda x, t: function([x, *factors[1:]], t))(factors[0], target)

    torch._dynamo.reset()
    compiled = torch.compile(lambda: losses(ours), backend="aot_eager")
    expected = with_gradients(losses(plain), factors)
    torch.testing.assert_close(with_gradients(losses(ours), factors), expected)
    torch.testing.assert_close(with_gradients(compiled(), factors), expected)


def test_a_recorded_training_step_runs_again():
    def step(*factors):
        return torch.autograd.grad(2 * ours(factors, target), factors)

    factors, target = operands()
    torch.testing.assert_close(make_fx(step)(*factors)(*factors), step(*factors))


def test_an_exported_program_keeps_its_gradients():
    class Model(torch.nn.Module):
        def forward(self, *factors):
            return ours(factors, target)

    factors, target = operands()
    program = torch.export.export(Model(), tuple(factors)).module()
    found, expected = (with_gradients(f(*factors), factors) for f in (program, Model()))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"target": torch.tensor([0, 5])}, IndexError, r"in \[0, 5\)"),
        ({"target": torch.tensor([0])}, RuntimeError, r"\[2, 3\], \[5, 3\] and \[1\]"),
        ({"linear_weight": torch.ones(5, 4)}, RuntimeError, r"\[classes, width\]"),
        ({"linear_weight": torch.ones(5, 3).half()}, RuntimeError, "must be torch.float32"),
        ({"linear_bias": torch.ones(1)}, RuntimeError, r"linear_bias must have shape \[5\]"),
        ({"weight": torch.ones(4)}, RuntimeError, "each of the 5 classes"),
        ({"softcap": torch.tensor(2.0)}, TypeError, "softcap must be a number"),
        ({"temperature": -1.0}, RuntimeError, "temperature must be"),
    ],
    ids=str,
)
def test_mistakes(changes, error, message):
    input, target = torch.ones(2, 3, requires_grad=True), torch.tensor([0, 1])
    arguments = {"input": input, "linear_weight": torch.ones(5, 3), "target": target}
    with pytest.raises(error, match=message):
        functional.linear_cross_entropy(**arguments | changes)


@pytest.mark.parametrize("count", [1, 37, 70_001])
def test_sums_keep_24_bits(count, dtype, device):
    total = sums.Sums.zeros_for(torch.empty(count, 1).half())
    terms = torch.randn(3, count, 1).to(dtype)
    terms[1, 0] = torch.tensor(2**31 - 1).int().view(torch.float32)  # a GPU's NaN
    for term in terms:
        ops._accumulate_(*total, term)
    found = sums._values(*total)
    assert found[0].isnan()
    assert ((found - terms.double().sum(0)).abs() <= 3 * 2**-16 * terms.abs().sum(0))[1:].all()
