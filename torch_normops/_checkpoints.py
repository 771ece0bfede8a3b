"""Which pass of which non-reentrant activation checkpoint this thread is running."""

import inspect
from collections.abc import Callable

import torch

from torch_normops._library import direct

# A quick first question: without any, no checkpoint is running.
has_saved_tensor_hooks: Callable[[], bool] = direct.has_saved_tensor_hooks


def current_pass() -> tuple[object, object]:
    """Objects that stand for the innermost checkpoint, and for this recomputation of it.

    They come from the checkpoint's saved-tensor hook, which is there on whichever thread the pass
    runs. PyTorch has no public way to ask.
    """
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    if hooks is None:
        return None, None
    pack = getattr(hooks[0], "__wrapped__", hooks[0])
    if not inspect.isfunction(pack) or pack.__module__ != "torch.utils.checkpoint":
        return None, None
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
    if "frame" in cells:
        return cells["frame"].cell_contents, None
    return cells["target_frame_ref"].cell_contents(), pack


def __getattr__(name: str) -> bool:
    """``is_active``, which is an attribute so that Dynamo checks it before each use of a graph."""
    if name != "is_active":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return current_pass()[0] is not None
