"""Keeps the ranks from loading each other's compiled graphs.

PyTorch's cache key for a DTensor is the same on every rank, though a graph holds its own rank's
sizes and offsets. With a warm cache, a rank would silently take another's slice of a weight.
"""

from torch.distributed.tensor import DTensor


def add_rank_to_cache_keys() -> None:
    shared_key = getattr(DTensor, "_stable_hash_for_caching", None)
    if shared_key is not None:
        DTensor._stable_hash_for_caching = (  # type: ignore[method-assign]
            lambda self: f"{shared_key(self)} at {self.device_mesh.get_coordinate()}"
        )
