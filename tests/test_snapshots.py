"""An input that is kept for the backward pass stays the program's own, to share or to resize."""

import numpy
import pytest
import torch
import torch.nn.functional as F
from foreign_norms import PromotingRMSNorm
from support import wave

from torch_normops import override, patch
from torch_normops._recording import lazy_snapshot


def patched_norm(x):
    norm = PromotingRMSNorm(6)
    assert patch(norm).switched
    return norm(x)


def overridden_loss(x):
    with override():
        return F.cross_entropy(x, torch.tensor([1, 0]))


def computed():
    return wave(2, 6).requires_grad_() * 1


@pytest.mark.parametrize("keep", [patched_norm, overridden_loss, lazy_snapshot])
@pytest.mark.parametrize("share", [torch.Tensor.numpy, numpy.from_dlpack], ids=["numpy", "DLPack"])
@pytest.mark.parametrize("is_view", [False, True])
def test_an_array_that_shares_the_input_goes_on_sharing_it(keep, share, is_view):
    x = computed()[:] if is_view else computed()
    array = share(x.detach())
    x += keep(x)
    assert array.ctypes.data == x.data_ptr()


@pytest.mark.parametrize("keep", [patched_norm, overridden_loss])
def test_the_inputs_storage_can_be_freed_and_filled_again(keep):
    x = computed()
    result, size = keep(x), x.untyped_storage().size()
    x.untyped_storage().resize_(0)
    result.sum().backward()
    x.untyped_storage().resize_(size)
    assert x.data.fill_(1).sum() == x.numel()


@pytest.mark.parametrize("bias", [False, True])
def test_logits_that_nothing_shares_are_copied_only_when_written_to(bias):
    logits = torch.nn.Linear(6, 6, bias=bias)(wave(2, 3, 6))
    kept = lazy_snapshot(logits)
    assert torch._C._data_address(kept) == torch._C._data_address(logits)
    logits.zero_()
    assert kept.all()
