"""Holds each op, forward and backward, to its float64 formula."""

import math
from functools import partial

import torch
from support import ops

from torch_normops._activations import activate
from torch_normops._check import accuracy, reference


def assert_within(actual, exact, bound):
    assert actual.shape == exact.shape
    actual, exact = actual.detach(), exact.detach()
    is_near = (actual.double() - exact).abs() <= bound
    if is_near.all():
        return
    # Infinity is also the rounding of any number within the bound that the dtype cannot hold.
    overflows = actual.isinf() & (actual.sign() * exact + bound >= torch.finfo(actual.dtype).max)
    same = (actual == exact.to(actual.dtype)) | (actual.isnan() & exact.isnan())
    wrong = ~(same | overflows | is_near)
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        allowed = torch.as_tensor(bound).expand(exact.shape)[at]
        raise AssertionError(
            f"{wrong.sum()} of {wrong.numel()} elements are wrong. The first, at {at}, is "
            f"{actual[at].item()!r}, and should be within {allowed:.3g} of {exact[at].item()!r}"
        )


def assert_same_bits(actual, expected, signed_zeros=True):
    """Of two tensors or two sequences of them. NaNs need not have the same payload."""
    if isinstance(actual, torch.Tensor):
        actual, expected = [actual], [expected]
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.dtype == theirs.dtype
        if not torch.equal(ours, theirs):
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
        if signed_zeros and ours.is_floating_point():
            flipped = (ours == 0) & (ours.signbit() != theirs.signbit())
            assert not flipped.any(), "zeros differ in sign"


def with_gradients(function, inputs, grad):
    """The function's result, then its gradient for each input that is not None."""
    leaves = [None if x is None else x.detach().requires_grad_() for x in inputs]
    result = function(*leaves)
    wanted = [x for x in leaves if x is not None]
    return result.detach(), *torch.autograd.grad(result, wanted, grad.to(result.dtype))


def ascending(dims, x):
    """The dims that an op's `dim` argument names. A tensor of rank 0 has one, as in PyTorch."""
    extent = max(x.dim(), 1)
    return sorted(dim % extent for dim in (range(extent) if dims is None else dims))


def check_empty(x, *results):
    assert all(result.shape == x.shape for result in results)
    return results


def check_softmax(name, x, axes, grad=None, dtype=None):
    grad = torch.randn(x.shape).to(dtype or x.dtype) if grad is None else grad
    y, dx = with_gradients(lambda x: getattr(ops, name)(x, axes, dtype), [x], grad)
    if x.numel() == 0:
        return check_empty(x, y, dx)[0]
    exact, exact_dx = with_gradients(
        lambda x: getattr(reference, name)(x, axes), [x.to(y.dtype).double()], grad
    )
    if name == "softmax":
        assert_within(y, exact, accuracy.relative_bound(exact, y.dtype))
        bound_in = partial(accuracy.softmax_gradient_bound, exact, grad.to(y.dtype), axes)
    else:
        assert_within(y, exact, accuracy.log_softmax_bound(exact, y.dtype))
        bound_in = partial(accuracy.log_softmax_gradient_bound, grad, axes)
    # The gradient of a cast input is rounded to both dtypes.
    bound = torch.maximum(bound_in(x.dtype), bound_in(y.dtype))
    assert dx.dtype == x.dtype
    has_less_range = torch.finfo(y.dtype).max < torch.finfo(x.dtype).max
    assert_within(dx.to(y.dtype) if has_less_range else dx, exact_dx, bound)
    return y


def unit_of(x, dims):
    """The power of two of each line's largest element."""
    return accuracy.ulp(x.abs().amax(dims, keepdim=True), torch.float64) * 2.0**52


def check_l2_normalize(x, dims, eps=0.0, grad=None):
    grad = torch.randn(x.shape).to(x.dtype) if grad is None else grad
    y, dx = with_gradients(lambda x: ops.l2_normalize(x, dims, eps), [x], grad)
    if x.numel() == 0:
        return check_empty(x, y, dx)

    # Written out, and in units of each line's size, so that it holds to the ends of float64.
    dims, x, grad = ascending(dims, x), x.double(), grad.double()
    x_unit, grad_unit = unit_of(x, dims), unit_of(grad, dims)
    norm = (x / x_unit).square().sum(dims, keepdim=True).sqrt()
    floor = torch.tensor(eps, dtype=torch.float64)
    floored = norm < floor / x_unit
    norm = norm.masked_fill(norm == 0, math.inf)
    exact = torch.where(floored, x / floor, x / x_unit / norm)
    assert_within(y, exact, accuracy.relative_bound(exact, y.dtype))

    def over_divisor(numerator, in_units):
        half_ratio = grad_unit.sqrt() / x_unit.sqrt()
        return torch.where(floored, numerator / floor, in_units / norm * half_ratio * half_ratio)

    unit_grad, largest = grad / grad_unit, grad.abs().amax(dims, keepdim=True)
    along = exact * (exact * unit_grad).sum(dims, keepdim=True)
    exact_dx = over_divisor(grad, unit_grad - along)
    # The part along the vector is a sum, which can outgrow any one element of the gradient.
    term = over_divisor(largest, torch.maximum(largest / grad_unit, along.abs()))
    assert_within(dx, exact_dx, accuracy.gradient_bound(term, y.dtype))
    return y, dx


def statistics_dtype(x):
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def exact_group_norm(x, groups, *arguments, **options):
    """Centred first: rounding even a float64 mean would give a constant group some variance."""
    centre = x.detach().double().unflatten(1, (groups, -1)).flatten(2).mean(2).nan_to_num(0, 0, 0)
    centred = x.double() - reference.by_group(centre, x)
    y, mean, variance = reference.group_norm(centred, groups, *arguments, **options)
    return y, mean + centre, variance


def size_of_weight(weight, offset, x):
    return 1 if weight is None else (reference.by_channel(weight, x) + offset).abs()


def away_from_the_kink(grad, activation, z, error):
    """Zero where rounding may put z on either side of it, and so give either slope."""
    if activation not in ("relu", "leaky_relu"):
        return grad
    return grad.clone().masked_fill_(z.abs() <= 2 * error, 0)


def clear_of_group_kinks(grad, x, groups, weight, bias, eps, activation, offset=0.0):
    if "relu" not in activation or x.numel() == 0:
        return grad
    z = exact_group_norm(x, groups, weight, bias, eps, "none", offset)[0]
    error = accuracy.group_norm_bound(
        *exact_group_norm(x, groups, eps=eps), eps, statistics_dtype(x)
    )
    return away_from_the_kink(grad, activation, z, size_of_weight(weight, offset, x) * error)


def check_group_norm_results(
    results, x, groups, weight, bias, eps, activation, offset=0.0, slope=0.01
):
    """Returns the exact standardized input, its tolerance and the exact variance."""
    y, our_mean, our_variance = results
    plain, mean, variance = exact_group_norm(x, groups, eps=eps)
    compute = statistics_dtype(x)
    tolerance = accuracy.group_norm_bound(plain, mean, variance, eps, compute)
    if weight is None and bias is None and activation == "none":
        assert_within(y, plain, accuracy.group_norm_bound(plain, mean, variance, eps, x.dtype))
    else:
        affine = exact_group_norm(x, groups, weight, bias, eps, "none", offset)[0]
        exact = activate(affine, activation, slope)
        scale = size_of_weight(weight, offset, x)
        # No activation is steeper than 1.13; the affine step and the result round once more.
        rounding = accuracy.ulp(exact, x.dtype) + 4 * accuracy.ulp(affine, compute)
        assert_within(y, exact, 1.13 * scale * tolerance + rounding)

    assert our_mean.dtype == our_variance.dtype == compute
    assert our_mean.is_contiguous()
    assert our_variance.is_contiguous()
    unit = 1e-5 if compute == torch.float32 else 1e-13
    # The mean of a group that holds an infinity is that or NaN.
    mean = mean.masked_fill(mean.isinf() & our_mean.isnan(), math.nan)
    assert_within(our_mean, mean, unit * (variance.sqrt() + 0.02 * mean.abs()))
    assert_within(our_variance, variance, unit * (variance + 0.02 * mean.abs() * variance.sqrt()))
    return plain, tolerance, variance


def check_group_norm(
    x,
    groups,
    weight=None,
    bias=None,
    eps=1e-5,
    activation="none",
    grad=None,
    *,
    patterned=False,
    weight_offset=0.0,
    negative_slope=0.01,
):
    """`patterned` says that the input or the gradient is not noise. Rounding errors then add up
    in the parameters' gradients, which are held to the sum of their terms' sizes instead.
    """
    grad = torch.randn(x.shape).to(x.dtype) if grad is None else grad
    inputs, options = [x, weight, bias], (eps, activation, weight_offset, negative_slope)
    scale = size_of_weight(weight, weight_offset, x)
    grad = clear_of_group_kinks(grad, x, groups, weight, bias, eps, activation, weight_offset)
    y, *grads = with_gradients(
        lambda x, w, b: ops.group_norm(x, groups, w, b, *options)[0], inputs, grad
    )
    if x.numel() == 0:
        assert not any(parameter_grad.any() for parameter_grad in grads[1:])
        return *check_empty(x, y, grads[0]), *grads[1:]
    results = ops.group_norm(x, groups, weight, bias, *options)
    assert_same_bits(y, results[0])
    plain, tolerance, variance = check_group_norm_results(
        results, x, groups, weight, bias, *options
    )
    # Autograd divides by the variance, which could take a small gradient into the subnormals.
    boost = 2.0**100
    _, *boosted = with_gradients(
        lambda x, w, b: exact_group_norm(x, groups, w, b, *options)[0],
        [None if t is None else t.double() for t in inputs],
        grad.double() * boost,
    )
    exact_grads = [gradient / boost for gradient in boosted]

    # "Scaled alike": the forward tolerance, times the largest term of the group or the sum.
    # A group that is NaN still has a share in the bias's gradient, with no allowance of its own.
    tolerance = tolerance.nan_to_num(1e-13 if x.dtype == torch.float64 else 1e-5)
    tolerance = tolerance * (10 if x.dtype == torch.float64 else 1)
    weighted = (grad.double().abs() * scale).unflatten(1, (groups, -1)).flatten(2)
    terms = [reference.by_group(weighted.amax(2) / (variance + eps).sqrt(), x)]
    bounds = [terms[0] * tolerance]
    steepness = 1 if activation == "none" else 1 + scale
    for parameter, factor in ((weight, plain.abs().clamp_min(1)), (bias, 1)):
        if parameter is not None:
            others = [0] * (parameter.dim() == 1) + [*range(2, x.dim())]
            sizes = grad.double().abs() * factor
            term, bound = bound_of_sum(sizes, tolerance, others, steepness if patterned else None)
            terms.append(term)
            bounds.append(bound)
    assert_gradients_within(grads, exact_grads, terms, bounds)
    return y, *grads


def bound_of_sum(sizes, tolerance, dims, steepness=None):
    """Its largest term, and its bound. With a `steepness`, the terms' errors may all add up."""
    dims, sizes, tolerance = [*dims, -1], sizes[..., None], tolerance[..., None]  # never no dims
    term = sizes.amax(dims)
    if steepness is None:
        return term, term * tolerance.amax(dims)
    return term, (sizes * tolerance * torch.as_tensor(steepness)[..., None]).sum(dims)


def assert_gradients_within(grads, exact_grads, terms, bounds):
    for ours, theirs, term, bound in zip(grads, exact_grads, terms, bounds, strict=True):
        # A sum can outgrow its terms, and must still be rounded to its dtype.
        rounding = 2 * accuracy.ulp(torch.maximum(term, theirs.abs()), ours.dtype)
        assert_within(ours, theirs, bound + rounding)


def check_widened_group_norm(x, groups, weight, bias, activation="none"):
    """The operator of CUDA's autocast is as good as a cast followed by float32 GroupNorm."""
    inputs, options, grad = [x, weight, bias], (1e-5, activation), torch.randn(x.shape)
    grad = clear_of_group_kinks(grad, x, groups, weight, bias, *options)
    wide_x, *wide_parameters = (tensor.float() for tensor in inputs)
    results = ops._widened_group_norm(x, groups, weight, bias, *options)
    assert results[0].dtype == torch.float32
    check_group_norm_results(results, wide_x, groups, *wide_parameters, *options)
    _, *expected = check_group_norm(wide_x, groups, *wide_parameters, *options, grad)
    _, *grads = with_gradients(
        lambda x, w, b: ops._widened_group_norm(x, groups, w, b, *options)[0], inputs, grad
    )
    for ours, theirs, leaf in zip(grads, expected, inputs, strict=True):
        assert ours.dtype == leaf.dtype
        rounding = accuracy.ulp(theirs, ours.dtype)
        assert_within(ours, theirs.double(), rounding + 1e-5 * theirs.abs().max())


def check_group_norm_in_place(x, groups, weight=None, bias=None, eps=1e-5, activation="none"):
    """Also checks that the rest of the storage is left as it was."""
    arguments = groups, weight, bias, eps, activation
    storage = x.new_empty(0).set_(x.untyped_storage())
    original, expected_storage = x.clone(), storage.clone()
    statistics = ops.group_norm_(x, *arguments)
    if x.numel():
        check_group_norm_results((x, *statistics), original, *arguments)
    in_storage = x.shape, x.stride(), x.storage_offset()
    expected_storage.as_strided(*in_storage).copy_(storage.as_strided(*in_storage))
    assert_same_bits(storage, expected_storage)


def check_group_statistics_gradient(x, groups, eps, grad_mean, grad_variance):
    leaf, compute = x.detach().requires_grad_(), statistics_dtype(x)
    grads = grad_mean.to(compute), grad_variance.to(compute)
    (dx,) = torch.autograd.grad(ops.group_norm(leaf, groups, eps=eps)[1:], leaf, grads)
    if x.numel() == 0:
        check_empty(x, dx)
        return
    plain, mean, variance = exact_group_norm(x, groups, eps=eps)
    count = x.numel() / mean.numel()
    shift = reference.by_group(grad_mean.double() / count, x)
    slope = reference.by_group(2 * grad_variance * (variance + eps).sqrt() / count, x)
    exact = shift + slope * plain
    tolerance = accuracy.group_norm_bound(plain, mean, variance, eps, compute)
    term = shift.abs() + (slope * plain).abs()
    assert_within(dx, exact, slope.abs() * tolerance + accuracy.gradient_bound(term, x.dtype))


def check_variance(x, dims, correction=1.0, keepdim=False):
    """Both operators. The gradient is held to its largest term, as GroupNorm's is."""
    axes, wide = ascending(dims, x), x.double()
    count = math.prod(torch.atleast_1d(x).size(axis) for axis in axes)
    freedom = torch.tensor(max(count - correction, 0), dtype=torch.float64)
    # In units of each line's size, so that it holds to the ends of float64.
    unit = unit_of(wide, axes)
    origin = (wide / unit).mean(axes, keepdim=True)
    mean = origin + (wide / unit - origin).mean(axes, keepdim=True)
    centred = wide / unit - origin - (wide / unit - origin).mean(axes, keepdim=True)
    squares = centred.square().sum(axes, keepdim=True)
    root, biased_root = (squares / freedom).sqrt(), (squares / count).sqrt()
    precision = 1e-13 if x.dtype == torch.float64 else 1e-5
    for op, exact, slope in [
        (ops.var_mean, root.square() * unit * unit, 2 * centred / freedom * unit),
        (ops.std_mean, root * unit, centred / root.masked_fill(root == 0, math.inf) / freedom),
    ]:
        leaf = x.detach().requires_grad_()
        spread, our_mean = op(leaf, dims, correction, keepdim)
        assert spread.shape == our_mean.shape == torch.empty(x.shape).sum(axes, keepdim).shape
        assert spread.dtype == our_mean.dtype == x.dtype
        assert_within(spread.view(exact.shape), exact, accuracy.relative_bound(exact, x.dtype))
        bound = precision * (biased_root + 0.02 * mean.abs()) * unit
        assert_within(
            our_mean.view(mean.shape), mean * unit, bound + accuracy.ulp(mean * unit, x.dtype)
        )
        if freedom > 0 and ((unit > 2.0**-100) & mean.isfinite()).all():
            # Each line has a gradient of its own, so that no two can be mixed up.
            grad = (torch.rand(spread.shape) / 2 + 0.5).to(x.dtype)
            (dx,) = torch.autograd.grad(spread, leaf, grad)
            exact_dx = slope * grad.view(exact.shape)
            term = exact_dx.abs().amax(axes, keepdim=True)
            assert_within(dx, exact_dx, accuracy.gradient_bound(term, x.dtype))


def exact_extreme(x, dims, keepdim, end):
    axes = ascending(dims, x)
    sizes = [1 if dim in axes else size for dim, size in enumerate(x.shape)]
    shape = [size for dim, size in enumerate(sizes) if keepdim or dim not in axes]
    values, indices = reference.extreme(torch.atleast_1d(x), axes, end)
    return values.to(x.dtype).reshape(shape), indices.reshape(shape)


def check_extrema(x, dims, keepdim=False):
    """All six operators, to the bit."""
    low, high = (exact_extreme(x, dims, keepdim, end) for end in ("min", "max"))
    arguments = x, dims, keepdim
    for results, expected in [
        (ops.reduce_min(*arguments), low),
        (ops.reduce_max(*arguments), high),
        (ops.reduce_minmax(*arguments), low + high),
        ([ops.amin(*arguments), ops.amax(*arguments)], (low[0], high[0])),
        (ops.aminmax(*arguments), (low[0], high[0])),
    ]:
        # The two zeros tie, so only an index says which one is returned.
        assert_same_bits(results, expected, signed_zeros=results[1].dtype == torch.int64)
        assert all(result.is_contiguous() for result in results)


def check_extrema_gradients(x, dims, keepdim=False):
    """To the index where there is one, and otherwise shared among ties as by PyTorch's amax."""
    axes = ascending(dims, x)
    for end, position in (("min", 0), ("max", 1)):
        grad = torch.randn_like(exact_extreme(x, dims, keepdim, end)[0])

        def indexed(x, end=end):
            return exact_extreme(x, dims, keepdim, end)[0]

        def shared(x, end=end):
            return getattr(torch, f"a{end}")(x, axes, keepdim)

        for op, result, formula in [
            (getattr(ops, f"reduce_{end}"), 0, indexed),
            (ops.reduce_minmax, 2 * position, indexed),
            (getattr(ops, f"a{end}"), ..., shared),
            (ops.aminmax, position, shared),
        ]:
            leaf = x.detach().requires_grad_()
            (dx,) = torch.autograd.grad(op(leaf, dims, keepdim)[result], leaf, grad)
            _, exact = with_gradients(formula, [x.double()], grad)
            assert_within(dx, exact, accuracy.ulp(exact, x.dtype))


def check_truncated_normal(shape, key, counter, dtype, mean=0.0, std=1.0, offset=0):
    words = [key], [counter % 2**64, counter >> 64]
    arguments = shape, *(torch.tensor(word, dtype=torch.uint64) for word in words), 1
    wide = torch.float64 if dtype == torch.float64 else torch.float32
    z = ops.stateless_truncated_normal(*arguments, wide, offset=offset)
    # The stream comes in groups, each with 64 counter values to an element.
    skipped = offset % (2 if wide == torch.float64 else 4)
    start = (counter + 64 * (offset - skipped)) % 2**128
    exact = reference.truncated_normal(skipped + z.numel(), key, start, wide)[skipped:].double()
    assert_within(z, exact.view(shape), accuracy.truncated_normal_bound(z, wide))

    scaled = ops.stateless_truncated_normal(*arguments, dtype, mean=mean, std=std, offset=offset)
    expected = z.to(dtype) * torch.tensor(std, dtype=dtype) + torch.tensor(mean, dtype=dtype)
    assert_same_bits(scaled, expected)
