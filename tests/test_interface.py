"""Schemas and error messages, pinned. EXPECTTEST_ACCEPT=1 rewrites the expectations."""

import math

import pytest
import torch
from expecttest import assert_expected_inline
from support import ops

from torch_normops import random


def test_schemas():
    names = sorted(n for n in torch._C._dispatch_get_all_op_names() if n.startswith("normops::"))
    schemas = [str(getattr(ops, name.removeprefix("normops::")).default._schema) for name in names]
    assert_expected_inline(
        "\n".join(schemas),
        """\
normops::_accumulate_(Tensor(a!) high, Tensor(b!) low, Tensor addend) -> ()
normops::_argmax(Tensor input, int[1]? dim=None, bool keepdim=False) -> Tensor
normops::_argmin(Tensor input, int[1]? dim=None, bool keepdim=False) -> Tensor
normops::_cpu_instruction_set() -> str
normops::_group_norm_backward(Tensor grad_output, Tensor? grad_mean, Tensor? grad_variance, Tensor mean, Tensor variance, Tensor input, int num_groups, Tensor? weight, Tensor? bias, float eps, str activation, bool[3] output_mask, float weight_offset=0., float negative_slope=0.01, bool statistics_given=False) -> (Tensor grad_input, Tensor grad_weight, Tensor grad_bias)
normops::_l2_normalize_backward(Tensor grad_output, Tensor input, int[1]? dim, float eps) -> Tensor
normops::_layer_norm_backward(Tensor grad_output, Tensor? grad_sum, Tensor input, int[1]? dim, Tensor? weight, Tensor? bias, float eps, str activation, float weight_offset, float negative_slope, bool centered, bool[3] output_mask) -> (Tensor grad_input, Tensor grad_weight, Tensor grad_bias)
normops::_linear_log_probs_backward(Tensor? grad_log_prob, Tensor? grad_logsumexp, Tensor? grad_entropy, Tensor? grad_total, bool[3] wanted, Tensor input, Tensor linear_weight, Tensor? linear_bias, Tensor target, float temperature=1., float? softcap=None, int ignore_index=-100, bool entropy=False, bool total=False, Tensor? weight=None) -> (Tensor log_prob, Tensor logsumexp, Tensor entropy, Tensor total, Tensor input_high, Tensor input_low, Tensor weight_high, Tensor weight_low, Tensor grad_bias, Tensor unit)
normops::_log_probs_backward(Tensor? grad_log_prob, Tensor? grad_logsumexp, Tensor? grad_entropy, Tensor? grad_total, Tensor logits, Tensor? target, int[1]? dim, float temperature, float? softcap, int ignore_index, Tensor? weight, Tensor? entropy, Tensor maximum, Tensor log_sum, int first_class=0) -> Tensor
normops::_log_softmax_backward(Tensor grad_output, Tensor output, int[1] axes, ScalarType input_dtype) -> Tensor
normops::_max(Tensor input, int[1]? dim=None, bool keepdim=False) -> Tensor
normops::_min(Tensor input, int[1]? dim=None, bool keepdim=False) -> Tensor
normops::_softmax_backward(Tensor grad_output, Tensor output, int[1] axes, ScalarType input_dtype) -> Tensor
normops::_truncated_normal_streams(SymInt[] shape, Tensor key, Tensor counter, int alg=1, ScalarType? dtype=None, *, float mean=0., float std=1., SymInt offset=0) -> Tensor
normops::_var_mean_backward(Tensor grad_spread, Tensor? grad_mean, Tensor input, int[1]? dim, float correction, bool keepdim, bool root) -> Tensor
normops::_widened_group_norm(Tensor input, int num_groups, Tensor? weight=None, Tensor? bias=None, float eps=1.0000000000000001e-05, str activation="none", float weight_offset=0., float negative_slope=0.01) -> (Tensor output, Tensor mean, Tensor variance)
normops::add_layer_norm(Tensor input, Tensor residual, int[1]? dim, Tensor? weight=None, Tensor? bias=None, float eps=1.0000000000000001e-05, str activation="none", float weight_offset=0., float negative_slope=0.01) -> (Tensor output, Tensor sum)
normops::add_rms_norm(Tensor input, Tensor residual, int[1]? dim, Tensor? weight=None, Tensor? bias=None, float eps=1.0000000000000001e-05, str activation="none", float weight_offset=0., float negative_slope=0.01) -> (Tensor output, Tensor sum)
normops::amax(Tensor input, int[1]? dim=None, bool keepdim=False) -> Tensor
normops::amin(Tensor input, int[1]? dim=None, bool keepdim=False) -> Tensor
normops::aminmax(Tensor input, int[1]? dim=None, bool keepdim=False) -> (Tensor min, Tensor max)
normops::apply_instance_norm(Tensor input, Tensor mean, Tensor variance, Tensor? weight=None, Tensor? bias=None, float eps=1.0000000000000001e-05, str activation="none", float weight_offset=0., float negative_slope=0.01) -> Tensor
normops::filter_logits(Tensor logits, int[1] dim=[-1], float temperature=1., int top_k=0, float top_p=1., float min_p=0., Tensor? row_temperature=None, Tensor? row_top_k=None, Tensor? row_top_p=None, Tensor? row_min_p=None) -> Tensor
normops::group_norm(Tensor input, int num_groups, Tensor? weight=None, Tensor? bias=None, float eps=1.0000000000000001e-05, str activation="none", float weight_offset=0., float negative_slope=0.01) -> (Tensor output, Tensor mean, Tensor variance)
normops::group_norm_(Tensor(a!) input, int num_groups, Tensor? weight=None, Tensor? bias=None, float eps=1.0000000000000001e-05, str activation="none", float weight_offset=0., float negative_slope=0.01) -> (Tensor mean, Tensor variance)
normops::instance_norm(Tensor input, Tensor? weight=None, Tensor? bias=None, float eps=1.0000000000000001e-05, str activation="none", float weight_offset=0., float negative_slope=0.01) -> (Tensor output, Tensor mean, Tensor variance)
normops::l2_normalize(Tensor input, int[1]? dim=None, float eps=0.) -> Tensor
normops::layer_norm(Tensor input, int[1]? dim, Tensor? weight=None, Tensor? bias=None, float eps=1.0000000000000001e-05, str activation="none", float weight_offset=0., float negative_slope=0.01) -> Tensor
normops::linear_log_probs(Tensor input, Tensor linear_weight, Tensor? linear_bias, Tensor target, float temperature=1., float? softcap=None, int ignore_index=-100, bool entropy=False, bool total=False, Tensor? weight=None) -> (Tensor log_prob, Tensor logsumexp, Tensor entropy, Tensor total)
normops::log_probs(Tensor logits, Tensor? target, int[1]? dim, float temperature=1., float? softcap=None, int ignore_index=-100, bool entropy=False, bool total=False, Tensor? weight=None) -> (Tensor log_prob, Tensor logsumexp, Tensor entropy, Tensor total, Tensor maximum, Tensor log_sum)
normops::log_softmax(Tensor input, int[1] axes, ScalarType? dtype=None) -> Tensor
normops::reduce_max(Tensor input, int[1]? dim=None, bool keepdim=False) -> (Tensor values, Tensor indices)
normops::reduce_min(Tensor input, int[1]? dim=None, bool keepdim=False) -> (Tensor values, Tensor indices)
normops::reduce_minmax(Tensor input, int[1]? dim=None, bool keepdim=False) -> (Tensor min, Tensor argmin, Tensor max, Tensor argmax)
normops::rms_norm(Tensor input, int[1]? dim, Tensor? weight=None, Tensor? bias=None, float eps=1.0000000000000001e-05, str activation="none", float weight_offset=0., float negative_slope=0.01) -> Tensor
normops::sample(Tensor logits, Tensor seeds, SymInt step=0, int[1] dim=[-1], float temperature=1., int top_k=0, float top_p=1., float min_p=0., Tensor? row_temperature=None, Tensor? row_top_k=None, Tensor? row_top_p=None, Tensor? row_min_p=None) -> Tensor
normops::softmax(Tensor input, int[1] axes, ScalarType? dtype=None) -> Tensor
normops::stateless_truncated_normal(SymInt[] shape, Tensor key, Tensor counter, int alg=1, ScalarType? dtype=None, *, float mean=0., float std=1., SymInt offset=0) -> Tensor
normops::std_mean(Tensor input, int[1]? dim=None, float correction=1., bool keepdim=False) -> (Tensor spread, Tensor mean)
normops::topk(Tensor input, SymInt k, int[1] dim=[-1], bool largest=True, bool sorted=True) -> (Tensor values, Tensor indices)
normops::var_mean(Tensor input, int[1]? dim=None, float correction=1., bool keepdim=False) -> (Tensor spread, Tensor mean)""",
    )


def describe_failure(call):
    with pytest.raises((RuntimeError, IndexError, ValueError, TypeError)) as failure:
        call()
    return f"{failure.type.__name__}: {failure.value}"


def errors(make_calls):
    """One line for each call. They must be the same on every device, and leave `x` as it was."""
    reports = []
    for device in ("meta", "cpu"):
        with torch.device(device):
            x = torch.randn(2, 4, 3)
            before = x.clone()
            reports.append("\n".join(describe_failure(call) for call in make_calls(x)))
    assert reports[0] == reports[1]
    assert torch.equal(x, before)
    assert x._version == 0
    return reports[0]


def group_norm_mistakes(op, x):
    return [
        lambda: op(x.long(), 2),
        lambda: op(x[0, 0], 1),
        lambda: op(x, 0),
        lambda: op(x, -2),
        lambda: op(x, 3),
        lambda: op(x, 2, torch.ones(3)),
        lambda: op(x, 2, None, torch.ones(4, 1)),
        lambda: op(x, 2, torch.ones(4).half()),
        lambda: op(x, 2, eps=math.nan),
        lambda: op(x, 2, activation="tanh"),
    ]


def test_group_norm_errors():
    report = errors(lambda x: group_norm_mistakes(ops.group_norm, x))
    assert_expected_inline(
        report,
        """\
NotImplementedError: normops::group_norm: input must be float32, float64, float16 or bfloat16, but got int64
RuntimeError: normops::group_norm: input must have shape [N, C, *], but got [3]
RuntimeError: normops::group_norm: num_groups must be positive and divide the 4 channels of the input, but got 0
RuntimeError: normops::group_norm: num_groups must be positive and divide the 4 channels of the input, but got -2
RuntimeError: normops::group_norm: num_groups must be positive and divide the 4 channels of the input, but got 3
RuntimeError: normops::group_norm: weight must have shape [4], but got [3]
RuntimeError: normops::group_norm: bias must have shape [2, 4], but got [4, 1]
RuntimeError: normops::group_norm: weight must have the input's dtype (float32) or float32, but got float16
RuntimeError: normops::group_norm: eps must be a number, but got nan
RuntimeError: normops::group_norm: activation must be 'none', 'relu', 'leaky_relu', 'silu', 'gelu' or 'gelu_tanh', but got 'tanh'""",
    )
    in_place = errors(lambda x: group_norm_mistakes(ops.group_norm_, x))
    assert in_place == report.replace("group_norm:", "group_norm_:")


def test_softmax_errors():
    def mistakes(x):
        for axes in ([], [0, 2], [1, 0], [1, 1], [-1, 0], [-2], [3], [2, 3]):
            yield lambda axes=axes: ops.softmax(x, axes)
        yield lambda: ops.log_softmax(x.int(), [1])
        yield lambda: ops.log_softmax(x.cfloat(), [1], torch.float32)
        yield lambda: ops.log_softmax(x, [1], torch.int64)

    assert_expected_inline(
        errors(mistakes),
        """\
RuntimeError: normops::softmax: axes must be [-1], or one or more consecutive ascending axes from 0 up, but got []. torch_normops.functional.softmax takes any set of dims
RuntimeError: normops::softmax: axes must be [-1], or one or more consecutive ascending axes from 0 up, but got [0, 2]. torch_normops.functional.softmax takes any set of dims
RuntimeError: normops::softmax: axes must be [-1], or one or more consecutive ascending axes from 0 up, but got [1, 0]. torch_normops.functional.softmax takes any set of dims
RuntimeError: normops::softmax: axes must be [-1], or one or more consecutive ascending axes from 0 up, but got [1, 1]. torch_normops.functional.softmax takes any set of dims
RuntimeError: normops::softmax: axes must be [-1], or one or more consecutive ascending axes from 0 up, but got [-1, 0]. torch_normops.functional.softmax takes any set of dims
RuntimeError: normops::softmax: axes must be [-1], or one or more consecutive ascending axes from 0 up, but got [-2]. torch_normops.functional.softmax takes any set of dims
IndexError: normops::softmax: axes must be below the rank, 3, but got [3]
IndexError: normops::softmax: axes must be below the rank, 3, but got [2, 3]
NotImplementedError: normops::log_softmax: input must be float32, float64, float16 or bfloat16, but got int32
NotImplementedError: normops::log_softmax: input must be float32, float64, float16 or bfloat16, but got complex64
NotImplementedError: normops::log_softmax: dtype must be float32, float64, float16 or bfloat16, but got int64""",
    )


def test_l2_normalize_and_extrema_errors():
    def mistakes(x):
        yield lambda: ops.l2_normalize(x, [])
        yield lambda: ops.l2_normalize(x, [-4])
        yield lambda: ops.l2_normalize(x, [1], math.nan)
        yield lambda: ops.l2_normalize(x.bool())
        yield lambda: ops.reduce_max(x, [2, -1])
        yield lambda: ops.reduce_min(x[0, 0, 0], [1])
        yield lambda: ops.reduce_minmax(x[:, :0], [1])
        yield lambda: ops.amax(x[:0])
        yield lambda: ops.amin(x, [])
        yield lambda: ops.aminmax(x.long())

    assert_expected_inline(
        errors(mistakes),
        """\
RuntimeError: normops::l2_normalize: dim must name at least one dim, or be None for all of them, but got []
IndexError: normops::l2_normalize: dim must be in [-3, 2] for a tensor of rank 3, but got [-4]
RuntimeError: normops::l2_normalize: eps must be a number, but got nan
NotImplementedError: normops::l2_normalize: input must be float32, float64, float16 or bfloat16, but got bool
RuntimeError: normops::reduce_max: dim must name each dim once, but got [2, -1] for a tensor of rank 3
IndexError: normops::reduce_min: dim must be in [-1, 0] for a tensor of rank 0, but got [1]
IndexError: normops::reduce_minmax: input must have at least one element to reduce, but dim 1 of shape [2, 0, 3] is empty
RuntimeError: normops::amax: input must have at least one element to reduce, but dim 0 of shape [0, 4, 3] is empty
RuntimeError: normops::amin: dim must name at least one dim, or be None for all of them, but got []
NotImplementedError: normops::aminmax: input must be float32, float64, float16 or bfloat16, but got int64""",
    )


def test_truncated_normal_errors():
    def mistakes(_):
        op, key, counter = ops.stateless_truncated_normal, torch.tensor([1]), torch.tensor([2, 3])
        yield lambda: op([2, -1], key, counter)
        yield lambda: op([2**40, 2**40], key, counter)
        yield lambda: op([2**62, 2**62, 0], key, counter)
        yield lambda: op([2], key, counter, offset=-1)
        yield lambda: op([2], key, counter, offset=2**63 - 2)
        yield lambda: op([2], key.int(), counter)
        yield lambda: op([2], key[0], counter)
        yield lambda: op([2], key, key)
        yield lambda: op([2], key, counter, 2)
        yield lambda: op([2], key, counter, 1, torch.int32)
        yield lambda: op([2], key, counter, std=-1.0)
        yield lambda: op([2], key, counter, std=math.nan)

    assert_expected_inline(
        errors(mistakes),
        """\
RuntimeError: normops::stateless_truncated_normal: shape must have no negative size, but got [2, -1]
RuntimeError: normops::stateless_truncated_normal: shape must be small enough for a tensor, but got [1099511627776, 1099511627776]
RuntimeError: normops::stateless_truncated_normal: shape must be small enough for a tensor, but got [4611686018427387904, 4611686018427387904, 0]
RuntimeError: normops::stateless_truncated_normal: offset must not be negative, but got -1
RuntimeError: normops::stateless_truncated_normal: offset plus the number of elements must be below 2^63, but got offset 9223372036854775806 and shape [2]
RuntimeError: normops::stateless_truncated_normal: key must be uint64 or int64, but got int32
RuntimeError: normops::stateless_truncated_normal: key must have shape [1], but got []
RuntimeError: normops::stateless_truncated_normal: counter must have shape [2], but got [1]
RuntimeError: normops::stateless_truncated_normal: alg must be 1 (Philox), but got 2
NotImplementedError: normops::stateless_truncated_normal: dtype must be float32, float64, float16 or bfloat16, but got int32
RuntimeError: normops::stateless_truncated_normal: std must be 0 or more, but got -1
RuntimeError: normops::stateless_truncated_normal: std must be 0 or more, but got nan""",
    )


def test_random_module_errors():
    def mistakes(x):
        yield lambda: random.truncated_normal([2])
        yield lambda: random.truncated_normal([2], (1, 2), key=1, counter=2)
        yield lambda: random.truncated_normal([2], key=2**64, counter=0)
        yield lambda: random.truncated_normal([2], (1, 2), dtype=3)
        yield lambda: random.truncated_normal(torch.ones(2), (1, 2))
        yield lambda: random.key_counter(7)
        yield lambda: random.key_counter((1, 2, 3))
        yield lambda: random.key_counter((1, 2.5))
        yield lambda: random.truncated_normal_(x, seed=(1, 2), generator=torch.Generator())
        yield lambda: random.truncated_normal_(x, std=-1.0, seed=(1, 2))

    assert_expected_inline(
        errors(mistakes),
        """\
ValueError: truncated_normal: pass either seed, or both key and counter
ValueError: truncated_normal: pass either seed, or both key and counter
ValueError: key must be 1 integer(s) of 64 bits each, but got [18446744073709551616]
ValueError: dtype must be a torch.dtype or one of the codes {0: torch.float32, 1: torch.float16, 11: torch.float64, 27: torch.bfloat16}, but got 3
TypeError: shape must be a 1-D tensor of 32-bit or 64-bit integers, but got torch.float32 of shape [2]
TypeError: seed must be a sequence of integers, but got 7
ValueError: seed must be 2 integer(s) of 64 bits each, but got [1, 2, 3]
TypeError: seed must hold integers, but got [1, 2.5]
ValueError: truncated_normal_: pass either seed or generator, but got both
RuntimeError: normops::stateless_truncated_normal: std must be 0 or more, but got -1""",
    )


def test_backward_errors():
    def mistakes(x):
        def group_norm(grad=x, grad_mean=None, mean=x[:, :2, 0]):
            variance = x[:, :2, 0]
            return ops._group_norm_backward(
                grad, grad_mean, None, mean, variance, x, 2, None, None, 1e-5, "none", [True] * 3
            )

        yield lambda: group_norm(grad=x[:1])
        yield lambda: group_norm(grad_mean=x)
        yield lambda: group_norm(mean=x[:, :2, 0].double())
        yield lambda: ops._softmax_backward(x.half(), x, [1], torch.float32)
        yield lambda: ops._log_softmax_backward(x, x, [1], torch.int8)
        yield lambda: ops._l2_normalize_backward(x[0], x, None, 0.0)

    assert_expected_inline(
        errors(mistakes),
        """\
RuntimeError: normops::_group_norm_backward: grad_output must have shape [2, 4, 3], but got [1, 4, 3]
RuntimeError: normops::_group_norm_backward: grad_mean must have shape [2, 2], but got [2, 4, 3]
RuntimeError: normops::_group_norm_backward: mean must be float32, but got float64
RuntimeError: normops::_softmax_backward: grad_output must be float32, but got float16
NotImplementedError: normops::_log_softmax_backward: input_dtype must be float32, float64, float16 or bfloat16, but got int8
RuntimeError: normops::_l2_normalize_backward: grad_output must have shape [2, 4, 3], but got [4, 3]""",
    )


def test_mixed_devices_are_both_named():
    x, elsewhere = torch.randn(2, 4), torch.ones(4, device="meta")
    assert_expected_inline(
        describe_failure(lambda: ops.group_norm(x, 2, elsewhere)),
        """RuntimeError: normops::group_norm: weight must be on the same device as input (cpu), but is on meta""",
    )
