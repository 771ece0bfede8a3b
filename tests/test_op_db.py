"""PyTorch's own sample, reference and error inputs, through the drop-ins and `override`."""

import contextlib
import itertools

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_normops
from torch_normops import functional

# Importing the database takes seconds.
pytestmark = [pytest.mark.slow, pytest.mark.fallback]

NAMES = [
    name
    for name in functional.__all__
    if (hasattr(torch, name) or hasattr(torch.nn.functional, name))
    and name != "linear_cross_entropy"  # whose samples have other shapes and options than ours
]
# Relative to the largest value of each tensor: the contract's bounds for gradients.
TOLERANCES = {
    torch.float64: 1e-12,
    torch.float32: 1e-5,
    torch.float16: 2**-9,
    torch.bfloat16: 2**-6,
}


@pytest.fixture(scope="module")
def op_db():
    # The import would otherwise freeze torch.backends' flags for every later test.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db
    return op_db


@pytest.fixture(scope="module")
def entries(op_db):
    """For each name: ours, PyTorch's, and the database's entries for its variants."""
    table = {}
    for name in NAMES:
        variants = [op for op in op_db if op.name in (name, f"nn.functional.{name}")]
        stock = getattr(torch.nn.functional, name, variants[0].op)
        table[name] = getattr(functional, name), stock, variants
    return table


def has_kernel(sample):
    is_binary = any(
        isinstance(arg, torch.Tensor) and arg.dtype != torch.int64 for arg in sample.args[:1]
    )
    is_floating = isinstance(sample.input, torch.Tensor) and sample.input.is_floating_point()
    return (
        is_floating
        and not is_binary
        and sample.kwargs.get("p", 2) == 2
        and "out" not in sample.kwargs
    )


def evaluate(function, args, kwargs):
    """The results, and the gradients of a fixed weighted sum of them."""
    results = function(*args, **kwargs)
    leaves = [t for t in tree_leaves((args, kwargs)) if getattr(t, "requires_grad", False)]
    outputs = [y for y in tree_leaves(results) if y.requires_grad]
    # Exact in every dtype.
    weights = [(torch.arange(y.numel()) % 7 - 2).view(y.shape).to(y.dtype) for y in outputs]
    return results, torch.autograd.grad(outputs, leaves, weights) if outputs else ()


def amin_and_amax(*args, **kwargs):
    """torch.aminmax has no derivative in torch 2.11."""
    return torch.amin(*args, **kwargs), torch.amax(*args, **kwargs)


def topk_with_ties_in_order(x, k, dim=-1, largest=True, sorted=True):
    values, indices = x.sort(stable=True, dim=dim, descending=largest)
    return (values.narrow(dim, 0, k), indices.narrow(dim, 0, k)) if x.dim() else (values, indices)


def in_float64(tensor):
    if not tensor.is_floating_point():
        return tensor
    return tensor.detach().double().requires_grad_(tensor.requires_grad)


@pytest.mark.parametrize("name", NAMES)
def test_samples_with_a_kernel(entries, name, dtype):
    ours, stock, variants = entries[name]
    samples = [s for op in variants for s in op.reference_inputs("cpu", dtype, requires_grad=True)]
    samples = [sample for sample in samples if has_kernel(sample)]
    assert samples
    for sample in samples:
        args, kwargs = (sample.input, *sample.args), sample.kwargs
        with torch_normops.strict():
            results, grads = evaluate(ours, args, kwargs)
        like = stock(*args, **kwargs)
        assert type(results) is type(like)
        assert [y.dtype for y in tree_leaves(results)] == [y.dtype for y in tree_leaves(like)]
        formula = {"aminmax": amin_and_amax, "topk": topk_with_ties_in_order}.get(name, stock)
        exact = evaluate(formula, *tree_map_only(torch.Tensor, in_float64, (args, kwargs)))
        for got, wanted in zip(tree_leaves((results, grads)), tree_leaves(exact), strict=True):
            finite = wanted[wanted.isfinite()].abs()
            scale = max(1, finite.max().item()) if finite.numel() else 1
            bound = TOLERANCES[dtype] * scale if got.is_floating_point() else 0
            torch.testing.assert_close(
                got.to(wanted.dtype),
                wanted,
                rtol=0,
                atol=bound,
                equal_nan=True,
                msg=lambda message, sample=sample: f"{sample.summary()}\n{message}",
            )


@pytest.mark.parametrize("kind", [torch.float32, torch.int32, torch.bool, torch.complex64], ids=str)
@pytest.mark.filterwarnings("ignore:Casting complex values")
def test_samples_without_a_kernel(entries, kind):
    cases = [
        (ours, stock, (sample.input, *sample.args), sample.kwargs)
        for ours, stock, variants in entries.values()
        for op in variants
        if op.supports_dtype(kind, "cpu")
        for sample in op.sample_inputs("cpu", kind, requires_grad=kind.is_floating_point)
        if not has_kernel(sample)
    ]
    assert cases
    for ours, stock, *arguments in cases:
        got, wanted = evaluate(ours, *arguments), evaluate(stock, *arguments)
        torch.testing.assert_close(got, wanted, equal_nan=True)


def test_error_inputs(entries):
    cases = [
        (ours, error)
        for ours, _, variants in entries.values()
        for op in variants
        if op.error_inputs_func
        for error in op.error_inputs("cpu")
    ]
    assert cases
    for ours, error in cases:
        sample = error.sample_input
        if getattr(sample.input, "ndim", 0) > 64:  # PyTorch's limit, which the kernels do not have
            assert all(y.numel() == 1 for y in tree_leaves(ours(sample.input, **sample.kwargs)))
            continue
        if ours is functional.group_norm and sample.input.numel() == 0:  # refused since torch 2.14
            assert ours(sample.input, *sample.args).shape == sample.input.shape
            continue
        strictness = torch_normops.strict() if has_kernel(sample) else contextlib.nullcontext()
        with pytest.raises(error.error_type) as failure, strictness:
            ours(sample.input, *sample.args, **sample.kwargs)
        assert "no kernel" not in str(failure.value)


def test_override_changes_nothing_in_any_function_that_may_reach_our_kernels(op_db):
    words = ("max", "min", "norm", "entropy", "logsumexp", "topk", "attention")
    operators = [
        op
        for op in op_db
        if any(word in op.name for word in words) and op.supports_dtype(torch.float64, "cpu")
    ]
    assert len(operators) > 50

    def outcome(op, sample):
        torch.manual_seed(0)
        results = tree_leaves(op(sample.input, *sample.args, **sample.kwargs))
        sums = [y.cos().sum() for y in results if y is not None and y.requires_grad]
        if sums and getattr(sample.input, "requires_grad", False):
            results += torch.autograd.grad(sums, sample.input, allow_unused=True)
        return results

    for op in operators:
        samples = op.sample_inputs("cpu", torch.float64, requires_grad=op.supports_autograd)
        for sample in itertools.islice(samples, 60):
            with torch_normops.override():
                results = outcome(op, sample)
            torch.testing.assert_close(
                results, outcome(op, sample), equal_nan=True, check_stride=True, msg=op.name
            )
