"""Every op against float64, on random shapes, layouts, dtypes and values."""

import math
from dataclasses import replace

import pytest
import torch
from checks import (
    ascending,
    assert_same_bits,
    check_extrema,
    check_extrema_gradients,
    check_group_norm,
    check_group_norm_in_place,
    check_group_statistics_gradient,
    check_l2_normalize,
    check_softmax,
    check_truncated_normal,
    check_variance,
    with_gradients,
)
from logit_checks import check_log_probs, check_logsumexp
from norm_checks import NAMES, check_layer_norm
from random_cases import NOT_FINITE, Layout, built, for_all
from selection_checks import check_filter, check_sample, check_topk
from support import ACTIVATIONS, SAMPLEWISE, result_strides, threads

# Sums of the gradient, and its products with a weight and 1 / std, stay within float32.
GRADIENT_EXPONENTS = (-30, 30)
# Where the gradient over the deviation is within the limits of docs/ops.md, in float64 and in the
# other dtypes. test_group_norm_range.py goes on to the ends of each.
GROUP_NORM_EXPONENTS = {True: (-400, 490), False: (-20, 55)}
# A pattern can leave a whole row 2^40 below its exponent.
L2_GRADIENT_EXPONENTS = {True: (-960 + 40, 990), False: (-80 + 40, 100)}


def assert_laid_out_for(x, y):
    """The stride of a dim of size 1 means nothing, nor do those of an empty tensor."""
    expected = result_strides(x.resolve_neg())  # as the dispatcher does before the op
    dims = [dim for dim, size in enumerate(x.shape) if size > 1 and x.numel()]
    assert [y.stride(dim) for dim in dims] == [expected[dim] for dim in dims]


def gradient(choose, shape, dtype, exponents=GRADIENT_EXPONENTS):
    return choose.tensor(shape, dtype, exponents, specials=())


def softmax_case(choose):
    shape, source = choose.shape(), choose.dtype()
    dtype = choose.dtype() if choose.one_in(4) else None
    return {
        "name": choose.one_of(["softmax", "log_softmax"]),
        "x": choose.tensor(shape, source),
        "axes": choose.axes(len(shape)),
        "grad": gradient(choose, shape, dtype or source),
        "dtype": dtype,
    }


@for_all(softmax_case, share=0.25)
def test_softmax(device, case):
    arguments = built(case)
    y = check_softmax(**arguments)
    assert y.dtype == (case["dtype"] or case["x"].dtype)
    assert_laid_out_for(arguments["x"], y)


def l2_normalize_case(choose):
    shape, dtype = choose.shape(), choose.dtype()
    x = choose.tensor(shape, dtype)
    # The gradient jumps where the norm is eps, so that is never a round number.
    near_the_norm = math.ldexp(0.7, min(x.exponent + choose.between(-6, 6), 1023))
    return {
        "x": x,
        "dims": choose.dims(len(shape)),
        "eps": choose.one_of([0.0, 0.0, 1e-12, -1.0, near_the_norm, near_the_norm]),
        "grad": gradient(choose, shape, dtype, L2_GRADIENT_EXPONENTS[dtype == torch.float64]),
    }


@for_all(l2_normalize_case, share=0.15)
def test_l2_normalize(device, case):
    arguments = built(case)
    y, _ = check_l2_normalize(**arguments)
    assert_laid_out_for(arguments["x"], y)


def extrema_case(choose):
    shape = choose.shape(may_be_empty=False)
    x = choose.tensor(shape, choose.dtype())
    return {"x": x, "dims": choose.dims(len(shape)), "keepdim": choose.one_in(2)}


@for_all(extrema_case, share=0.17)
def test_extrema(device, case):
    check_extrema(**built(case))


@for_all(extrema_case, share=0.04)
def test_extrema_gradients(device, case):
    check_extrema_gradients(**built(case))


def variance_case(choose):
    case = extrema_case(choose) | {"correction": choose.one_of([1.0, 1.0, 0.0, 2.5])}
    return case | {"x": choose.tensor(case["x"].shape, case["x"].dtype, specials=("0", "max"))}


@for_all(variance_case, share=0.08)
def test_variance(device, case):
    check_variance(**built(case))


def log_probs_case(choose):
    shape, is_general = choose.shape(least_rank=1, may_be_empty=False), choose.one_in(3)
    total = is_general and choose.one_in(2)
    # The sum of a line's log-probabilities must be in range.
    ranges = ((-100, 90), (*NOT_FINITE, "0")) if total else ()
    return {
        "x": choose.tensor(shape, choose.dtype(), *ranges),
        "dim": choose.between(-len(shape), len(shape) - 1),
        "temperature": choose.one_of([1.0, 1.0, 0.3, 7.0]),
        "softcap": choose.one_of([None, 0.5, 3.0]) if is_general else None,
        "total": total,
        "weighted": choose.one_in(2),
    }


@for_all(log_probs_case, share=0.12)
def test_log_probs(device, case):
    check_log_probs(**built(case))


@for_all(extrema_case, share=0.04)
def test_logsumexp(device, case):
    check_logsumexp(case["x"].build(), case["dims"])


def topk_case(choose):
    shape = choose.shape(least_rank=1, most_elements=choose.size(2**13), may_be_empty=False)
    dim = choose.one_of([shape.index(max(shape))] * 3 + [choose.between(0, len(shape) - 1)])
    x, k = choose.tensor(shape, choose.dtype()), choose.size(shape[dim])
    return {"x": x, "k": k, "dim": dim, "largest": choose.one_in(2)}


@for_all(topk_case, share=0.06)
def test_topk(device, case):
    check_topk(**built(case))


def sampling_case(choose):
    length = choose.size(2**13)
    return {
        "x": choose.tensor((choose.between(1, 3), length), choose.dtype()),
        "temperature": choose.one_of([1.0, 0.7, 30.0, 1e-6, 0.0]),
        "top_k": choose.one_of([0, choose.size(length), choose.size(length // 40 + 1)]),
        "top_p": choose.one_of([1.0, 0.9, 0.999, 0.3, 0.0]),
        "min_p": choose.one_of([0.0, 0.0, 0.1, 1e-20, 1.0]),
    }


@for_all(sampling_case, share=0.08)
def test_sampling(device, case):
    check_filter(**built(case))
    check_sample(**built(case))


def groups_case(choose, may_overlap=True):
    shape, dtype = choose.shape(least_rank=2), choose.dtype()
    exponents = GROUP_NORM_EXPONENTS[dtype == torch.float64]
    return {
        "x": choose.tensor(shape, dtype, exponents, (*NOT_FINITE, "0", "-0"), may_overlap),
        "groups": choose.divisor(shape[1]),
        "eps": choose.one_of([1e-5, 1e-5, 1e-12, 3.0]),
    }


def affine_case(choose, may_overlap=False):
    case = groups_case(choose, may_overlap)
    return case | parameters_case(
        choose, case["x"], case["x"].shape[0 if choose.one_in(4) else 1 : 2]
    )


def parameters_case(choose, x, shape):
    dtypes = {name: choose.one_of([None, x.dtype, torch.float32]) for name in ("weight", "bias")}
    case = {name: d and choose.tensor(shape, d, (-2, 2), ["0"]) for name, d in dtypes.items()}
    return case | {"activation": choose.one_of(["none", "none", *ACTIVATIONS])}


def group_norm_case(choose):
    return with_gradient(choose, affine_case(choose, may_overlap=True))


def with_gradient(choose, case):
    if case["weight"] and choose.one_in(4):
        case["weight_offset"] = 1.0
    grad = gradient(choose, case["x"].shape, case["x"].dtype)
    patterned = any(
        t.pattern != "noise" or t.layout.expanded is not None for t in (case["x"], grad)
    )
    # From one seed, the two are proportional, and the terms of a weight's gradient agree in sign.
    return case | {"grad": grad, "patterned": patterned or grad.seed == case["x"].seed}


@for_all(group_norm_case, share=0.22)
def test_group_norm(device, case):
    arguments = built(case)
    y, *_ = check_group_norm(**arguments)
    assert_laid_out_for(arguments["x"], y)


def layer_norm_case(choose):
    shape, dtype = choose.shape(), choose.dtype()
    exponents, specials = GROUP_NORM_EXPONENTS[dtype == torch.float64], (*NOT_FINITE, "0", "-0")
    x, dims = choose.tensor(shape, dtype, exponents, specials), choose.dims(len(shape))
    axes = ascending(dims, torch.empty(shape, device="meta"))
    sizes = [size for dim, size in enumerate(shape) if dim in axes]
    if 0 not in axes and choose.one_in(3):
        sizes = [size if dim == 0 or dim in axes else 1 for dim, size in enumerate(shape)]
    case = {
        "name": choose.one_of(NAMES),
        "x": x,
        "dims": dims,
        "eps": choose.one_of([1e-5, 1e-12, 3.0]),
    }
    if choose.one_in(3):
        residual = choose.tensor(shape, dtype, exponents, specials)
        case["residual"] = residual if choose.one_in(3) else replace(residual, layout=x.layout)
    case = with_gradient(choose, case | parameters_case(choose, x, tuple(sizes)))
    return case | {"patterned": case["patterned"] or "residual" in case}


@for_all(layer_norm_case, share=0.25)
def test_layer_norm(device, case):
    arguments = built(case)
    y, *_ = check_layer_norm(**arguments)
    assert_laid_out_for(arguments["x"], y)


@for_all(affine_case, share=0.07)
def test_group_norm_in_place(device, case):
    check_group_norm_in_place(**built(case))


def group_statistics_case(choose):
    case = groups_case(choose)
    for name in ("grad_mean", "grad_variance"):
        case[name] = gradient(choose, (case["x"].shape[0], case["groups"]), torch.float32)
    return case


@for_all(group_statistics_case, share=0.04)
def test_group_statistics_gradient(device, case):
    check_group_statistics_gradient(**built(case))


def truncated_normal_case(choose):
    def number(bits):
        """Small, anywhere, or just short of a carry into the next 32-bit word."""
        carry = 2 ** choose.one_of([*range(32, bits, 32), bits]) - choose.between(2**14, 2**16)
        return choose.one_of([choose.between(0, 9), choose.between(0, 2**bits - 2**14), carry])

    return {
        "shape": choose.shape(most_elements=2**13),
        "key": number(64),
        "counter": number(128),
        "dtype": choose.dtype(),
        "mean": choose.one_of([0.0, 0.1, -1e4]),
        "std": choose.one_of([1.0, 0.02, 0.0, 4e4]),
        "offset": number(63),
    }


@for_all(truncated_normal_case, share=0.04)
def test_truncated_normal(device, case):
    check_truncated_normal(**case)


def batch_case(choose):
    """Three samples, and how often to repeat them to fill several threads or outgrow the cache."""
    shape = (3, *choose.shape(1, most_elements=choose.size(2**17), may_be_empty=False))
    return {
        "name": choose.one_of(list(SAMPLEWISE)),
        "x": choose.tensor(shape, choose.dtype()),
        "order": (0, *choose.shuffled(range(1, len(shape)))),
        "repeats": math.ceil(2 ** (22 if choose.one_in(15) else 16) / math.prod(shape)),
        "thread_count": choose.one_of([2, 3, 8]),
        "offset": choose.between(0, 17),
    }


@pytest.mark.kernel
@for_all(batch_case, share=0.02)
def test_same_bits_at_any_thread_count_and_alignment_and_in_any_batch(case):
    call, values = SAMPLEWISE[case["name"]], case["x"].build()
    aligned, shifted = Layout(case["order"]), Layout(case["order"], offset=case["offset"])
    with threads(1):
        alone = torch.cat([call(aligned.place(sample)) for sample in values.split(1)])
        grad = torch.randn_like(alone)
        _, expected_grad = with_gradients(call, [aligned.place(values)], grad)

    def repeated(tensor):
        return tensor.repeat(case["repeats"], *[1] * (tensor.dim() - 1))

    with threads(case["thread_count"]):
        ours = with_gradients(call, [shifted.place(repeated(values))], repeated(grad))
    assert_same_bits(ours, (repeated(alone), repeated(expected_grad)))
