"""Pickles name these functions in this module, so it must stay."""

from torch_normops._patch.methods import unpickle, unpickle_language, unpickle_probed

__all__ = ["unpickle", "unpickle_language", "unpickle_probed"]
