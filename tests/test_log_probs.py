"""logsumexp, log_probs and cross_entropy."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from logit_checks import check_log_probs, check_logsumexp, targets_for
from support import GEOMETRIES, WALKS, allocations, channels_last, ops, shape_id, views_like

import torch_normops
from torch_normops import functional

INF, NAN = math.inf, math.nan


@pytest.mark.parametrize("shape", GEOMETRIES[::3], ids=shape_id)
def test_accuracy(shape, dtype, device):
    check_log_probs((torch.randn(shape) * 4 + 100).to(dtype), 1, temperature=0.7)


@pytest.mark.parametrize("shape", WALKS, ids=shape_id)
def test_accuracy_with_a_cap_or_a_total(shape, dtype, device):
    x = (torch.randn(shape) * 30).to(dtype)
    check_log_probs(x, 1, softcap=30.0, total=True, weighted=True)
    check_log_probs(x + 1000, 1, total=True)


@pytest.mark.parametrize("softcap", [1e-3, 1.0, 1e6])
def test_any_size_of_cap(softcap, device):
    check_log_probs(torch.randn(40, 70) * 10, 1, softcap=softcap)


@pytest.mark.parametrize("softcap", [None, 5.0])
@pytest.mark.parametrize("shape", WALKS[::2] + WALKS[3:4], ids=shape_id)
def test_masks_infinities_and_nan(shape, softcap, device):
    x = torch.randn(shape).repeat(3, 1, 1)
    x[0], x[1, 1:], x[2, :-1], x[3, ::2] = -INF, -INF, -INF, -INF
    x[4, 0], x[5, [0, -1]], x[6, -1], x[7, 0], x[7, -1] = INF, INF, NAN, NAN, INF
    check_log_probs(x, 1, softcap=softcap)
    check_logsumexp(x, [1])


@pytest.mark.parametrize("dim", [0, 1, 3])
def test_each_target_and_gradient_meets_its_own_line_in_any_layout(dim, device):
    for x in views_like(torch.randn(3, 9, 4, 10)):
        check_log_probs(x, dim)
        check_logsumexp(x, [dim, 2])


def gradient_of(function, x):
    x = x.detach().requires_grad_()
    result = function(x)
    return result.detach(), torch.autograd.grad(result, x)[0]


def test_an_ignored_row_of_nan(device):
    x, target = torch.tensor([[0, 1, 2], [NAN] * 3]), torch.tensor([2, -100])
    loss, dx = gradient_of(lambda x: functional.cross_entropy(x, target), x)
    assert loss.item() == pytest.approx(0.4076, abs=1e-4)
    assert dx[1].tolist() == [0, 0, 0]
    assert [r[1].item() for r in functional.log_probs(x, target, entropy=True)] == [0, 0, 0]


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("create_graph", [False, True], ids=["fused", "composed"])
def test_the_mean_over_no_targets(create_graph, smoothing, device):
    x = torch.randn(2, 3, requires_grad=True)
    loss = functional.cross_entropy(x, torch.full([2], -100), label_smoothing=smoothing)
    assert loss.isnan()
    assert not torch.autograd.grad(loss, x, create_graph=create_graph)[0].any()


def test_the_mean_of_many_float16_rows(device):
    x, target = torch.zeros(70000, 8).half(), torch.zeros(70000).long()
    loss, dx = gradient_of(lambda x: functional.cross_entropy(x, target), x)
    assert loss.item() == pytest.approx(2.0794, abs=1e-3)
    assert torch.equal(dx[5], ((1 / 8 - torch.eye(8)[0]) / 70000).half())


@pytest.mark.parametrize("create_graph", [False, True], ids=["fused", "composed"])
def test_gradients_of_masked_classes_and_far_offsets(create_graph, device):
    def gradient(function, values):
        x = torch.tensor(values, requires_grad=True)
        return torch.autograd.grad(function(x), x, create_graph=create_graph)[0].flatten().tolist()

    def entropy(x):
        return functional.log_probs(x, torch.tensor(0), entropy=True).entropy

    first = gradient(lambda x: functional.logsumexp(x, 1)[0], [[0, 1], [-INF, -INF]])
    assert first == pytest.approx([0.269, 0.731, 0, 0], abs=1e-3)
    assert gradient(lambda x: functional.logsumexp(x, 0), [-1e9] * 4) == pytest.approx([0.25] * 4)
    assert entropy(torch.tensor([1, -INF, 2])).item() == pytest.approx(0.5822, abs=1e-4)
    assert gradient(entropy, [1, -INF, 2]) == pytest.approx([0.197, 0, -0.197], abs=1e-3)


def test_composed_gradients_equal_the_kernels(device):
    def both(function, x):
        x.requires_grad_()
        return [torch.autograd.grad(function(x), x, create_graph=c)[0] for c in (False, True)]

    def capped(x):
        return functional.log_probs(x, torch.tensor(0), softcap=1e4, temperature=0.1).log_prob

    torch.testing.assert_close(*both(capped, 1000 + torch.randn(9) / 9), rtol=0, atol=1e-5)
    infinite = both(lambda x: functional.logsumexp(x, 0), torch.tensor([0, INF, 1]))
    torch.testing.assert_close(*infinite, equal_nan=True)


def test_logsumexp_of_many_float16_zeros(device):
    assert functional.logsumexp(torch.zeros(70000).half(), 0).item() == 11.15625


def test_log_probabilities_of_large_bfloat16_logits(device):
    x = torch.tensor([30, 27] + [15] * 998).bfloat16().expand(2, -1)
    found = functional.log_probs(x, torch.tensor([0, 1])).log_prob
    assert found.tolist() == pytest.approx([-0.0489, -3.0489], abs=1e-4)


@pytest.mark.parametrize("softcap", [None, 100.0])
@pytest.mark.parametrize("classes", [2, 40_001])
def test_a_confident_row_keeps_its_digits(classes, softcap, device):
    x = torch.full((1, classes), -21 - math.log(classes))
    x[0, -1] = 0
    gap = x[0, 0].double() if softcap is None else (x[0, 0].double() / softcap).tanh() * softcap
    loss = functional.cross_entropy(x, torch.tensor([classes - 1]), softcap=softcap)
    assert loss.item() == pytest.approx(((classes - 1) * gap.exp()).log1p().item(), rel=1e-5, abs=0)


@pytest.mark.parametrize("shape", [(7,), (6, 7), (3, 7, 5), (2, 7, 4, 3), (0, 7)], ids=shape_id)
def test_cross_entropy_equals_pytorchs(shape, device):
    x = torch.randn(shape, dtype=torch.float64)
    target = torch.randint(7, shape[:1] + shape[2:] if len(shape) > 1 else ())
    layouts = [x, channels_last(x)] if x.dim() > 2 else [x]
    for logits, weight, reduction, smoothing, ignored in itertools.product(
        layouts, [None, torch.rand(7).double()], ["none", "mean", "sum"], [0, 0.2], [-100, 3]
    ):
        arguments = target, weight, None, ignored, None, reduction, smoothing
        ours, theirs = (
            gradient_of(lambda x, f=f, rest=arguments: f(x, *rest).cos().nansum(), logits)
            for f in (functional.cross_entropy, F.cross_entropy)
        )
        torch.testing.assert_close(ours, (theirs[0], theirs[1].nan_to_num(0)))


def test_dtype_and_softcap(dtype):
    x, target = (torch.randn(9, 50) * 9).to(dtype), torch.randint(50, [9])
    for wanted in (torch.float32, torch.float64, torch.bfloat16):
        ours = torch_normops.nn.CrossEntropyLoss(softcap=5.0, dtype=wanted)(x, target)
        exact = F.cross_entropy((x.to(wanted).double() / 5).tanh() * 5, target)
        torch.testing.assert_close(ours, exact.to(wanted))


@pytest.mark.kernel
def test_only_the_gradient_has_the_logits_size(dtype):
    x = torch.randn(4, 17, 9000).to(dtype).requires_grad_()
    logits, target = x[:, :-1].transpose(1, 2), torch.randint(9000, (4, 16))
    losses = []

    def forward():
        options = {"weight": torch.ones(9000), "label_smoothing": 0.1, "softcap": 9.0}
        losses.append(functional.cross_entropy(logits, target, dtype=torch.float32, **options))

    if dtype != torch.float64:
        assert sum(allocations(forward)) < 0.1 * x.nbytes
    results = functional.log_probs(x, targets_for(x, 2), entropy=True)
    grads = [torch.ones_like(result) for result in results]
    assert sum(allocations(lambda: torch.autograd.grad(results, x, grads))) < 1.05 * x.nbytes


@pytest.mark.parametrize("wrong", [5, -1, 2**62, -(2**63)])
@pytest.mark.parametrize("weight", [None, torch.ones(5)], ids=["plain", "weighted"])
def test_a_target_out_of_range(wrong, weight):
    with pytest.raises(IndexError, match=rf"in \[0, 5\) or be ignore_index, -100, but got {wrong}"):
        functional.cross_entropy(torch.zeros(3, 5), torch.tensor([0, wrong, 1]), weight)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"temperature": 0.0}, "temperature must be from"),
        ({"temperature": NAN}, "temperature must be from"),
        ({"softcap": -1.0}, "softcap must be from"),
        ({"softcap": INF}, "softcap must be from"),
        ({"target": torch.zeros(3, 1).long()}, r"target must have shape \[3\]"),
        ({"target": torch.zeros(3).int()}, "target must be int64, but got int32"),
        ({"target": torch.zeros(3, device="meta").long()}, "target must be on the same device"),
    ],
    ids=str,
)
def test_mistakes(changes, message):
    arguments = {"logits": torch.zeros(3, 5), "target": torch.zeros(3).long()}
    with pytest.raises(RuntimeError, match=message):
        functional.log_probs(**arguments | changes)


@pytest.mark.parametrize(
    "changes",
    [
        {"target": torch.zeros(4).long()},
        {"target": torch.zeros(3, 2).long()},
        {"target": torch.zeros(3).int()},
        {"weight": torch.ones(4)},
        {"weight": torch.ones(5, requires_grad=True)},
        {"reduction": "max"},
        {"ignore_index": None},
        {"weight": [1.0] * 5},
        {"label_smoothing": 1.5},
        {"input": torch.tensor(1.0)},
    ],
    ids=str,
)
def test_cross_entropy_raises_what_pytorch_does(changes):
    arguments = {"input": torch.zeros(3, 5), "target": torch.zeros(3).long()} | changes
    with pytest.raises((RuntimeError, ValueError, IndexError, TypeError)) as theirs:
        F.cross_entropy(**arguments)
    with pytest.raises(theirs.type):
        functional.cross_entropy(**arguments)


def test_a_tensor_is_not_taken_for_a_number():
    x, target, scale = torch.zeros(3, 5), torch.zeros(3).long(), torch.tensor(2.0)
    with pytest.raises(TypeError, match="temperature must be a number"):
        functional.log_probs(x, target, temperature=scale)
    with pytest.raises(TypeError, match="softcap must be a number"):
        functional.cross_entropy(x, target, softcap=scale)


def test_no_classes(device):
    assert functional.logsumexp(torch.zeros(2, 0), 1).tolist() == [-INF, -INF]
    with pytest.raises(IndexError, match="logits must have a class"):
        ops.log_probs(torch.zeros(2, 0), torch.zeros(2).long(), [1])


@pytest.mark.fallback
def test_probabilities_as_the_target_fall_back():
    x, target = torch.randn(3, 5), torch.rand(3, 5)
    ours = functional.cross_entropy(x, target, softcap=2.0)
    torch.testing.assert_close(ours, F.cross_entropy((x / 2).tanh() * 2, target))
    with torch_normops.strict(), pytest.raises(NotImplementedError, match="probabilities"):
        functional.cross_entropy(x, target)


def test_autocast_gives_pytorchs_dtypes():
    x, target = torch.randn(3, 5).bfloat16(), torch.zeros(3).long()
    with torch.autocast("cpu"):
        torch.testing.assert_close(functional.cross_entropy(x, target), F.cross_entropy(x, target))
        assert functional.logsumexp(x, 1).dtype == torch.logsumexp(x, 1).dtype


def test_overridden_logits_may_change_before_the_backward_pass():
    def loss(x):
        logits = x * 1
        result = F.cross_entropy(logits, torch.tensor([0, 2]))
        logits.detach().div_(0.1)
        return result

    x = torch.randn(2, 3)
    torch.testing.assert_close(gradient_of(torch_normops.override()(loss), x), gradient_of(loss, x))


def test_override():
    x, target = torch.zeros(70000, 8).half(), torch.zeros(70000).long()
    with torch_normops.override():
        assert torch.nn.CrossEntropyLoss()(x, target).item() == pytest.approx(2.0794, abs=1e-3)
        assert x.logsumexp(0, keepdim=True).tolist() == [[11.15625] * 8]
        assert F.cross_entropy(x[:2], x[:2] + 1 / 8).item() == pytest.approx(2.0794, abs=2e-3)
    assert x.logsumexp(0).isinf().all()
