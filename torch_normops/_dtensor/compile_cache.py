"""Keeps a rank from running a graph that was compiled for another rank, or for another size."""

from torch._guards import TracingContext
from torch.distributed.tensor import DTensor
from torch.fx.experimental.symbolic_shapes import is_concrete_int


def add_rank_to_cache_keys() -> None:
    """PyTorch's key for a DTensor is the same on every rank, though a graph holds its own rank's
    sizes and offsets. With a warm cache, a rank would silently take another's slice of a weight.
    """
    shared_key = getattr(DTensor, "_stable_hash_for_caching", None)
    if shared_key is not None:
        DTensor._stable_hash_for_caching = (  # type: ignore[method-assign]
            lambda self: f"{shared_key(self)} at {self.device_mesh.get_coordinate()}"
        )


def guard_whole_sizes() -> None:
    """Dynamo looks only at a rank's shard, whose size can stay when the whole tensor's changes.

    That rank would go on with the old length of a line, and the old collectives.
    """
    context = TracingContext.try_get()
    if context is None or context.fake_mode is None or context.fake_mode.shape_env is None:
        return
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource, GetItemSource

    for input in context.fake_mode.shape_env.tracked_fakes or ():
        for dim, size in enumerate(input.fake.shape if isinstance(input.fake, DTensor) else ()):
            if is_concrete_int(size):
                source = GetItemSource(AttrSource(input.source, "shape"), dim)
                install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))
