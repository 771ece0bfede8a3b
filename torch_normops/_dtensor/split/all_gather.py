"""An all-gather that stays in its own pass when it is compiled.

Each rank divides its graph between the forward and the backward pass on its own, by the sizes of
its own shards. PyTorch's plain collective can then end up in the other pass on some ranks, or in
both, and the ranks would hang or take one exchange for another.
"""

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.fx import traceback

_collectives = torch.ops._c10d_functional
_TAG = "partitioner_tag"


@torch.library.custom_op("normops_dtensor::wait", mutates_args=())
def _wait(pending: Tensor, sent: Tensor) -> Tensor:
    """PyTorch's counts as a side effect, and so is repeated in a backward pass that has no use for
    it. ``sent`` is an argument so that Inductor does not reuse its memory too early.
    """
    return _collectives.wait_tensor(pending).clone()


_wait.register_fake(lambda pending, _: torch.empty_like(pending))


def all_gather(tensor: Tensor, size: int, group: str) -> Tensor:
    if not is_fake(tensor):
        return _collectives.wait_tensor(_collectives.all_gather_into_tensor(tensor, size, group))
    meta = traceback.get_current_meta()
    is_backward = meta.get(_TAG) == "is_backward"
    if is_backward:
        meta[_TAG] = "must_be_in_backward"
    try:
        return _wait(_collectives.all_gather_into_tensor(tensor, size, group), tensor)
    finally:
        if is_backward:
            meta[_TAG] = "is_backward"
