"""Looks into the CPU engine: which plan it ran, and how large it takes the cache to be."""

import ctypes
from contextlib import contextmanager
from types import SimpleNamespace

from torch_normops._library import LIBRARY

# As in csrc/cpu/tile.h and plan.h.
REGIMES = ["Rows", "Columns", "ShortRows", "NarrowColumns"]
KEEPINGS = ["Nowhere", "InTile", "InResult", "InUnit"]
FLAGS = ["streams", "is_written_soon", "joins", "remembers", "splits_units"]
SIZES = ["block_strands", "wave_strands", "unit_strands", "tile_strands", "tile_length"]
SIZES += ["pieces", "bands", "batch_units"]


class Plan(ctypes.Structure):
    _fields_ = (
        *[(name, ctypes.c_uint8) for name in ("regime", "keeping")],
        *[(name, ctypes.c_bool) for name in FLAGS],
        *[(name, ctypes.c_int64) for name in SIZES],
    )


def exported(name, kind):
    function = getattr(ctypes.CDLL(str(LIBRARY)), name)
    function.restype = ctypes.POINTER(kind)
    return function().contents


def latest_plan():
    """Of the last kernel that this thread launched."""
    plan = exported("normops_latest_cpu_plan", Plan)
    values = {name: getattr(plan, name) for name in FLAGS + SIZES}
    return SimpleNamespace(regime=REGIMES[plan.regime], keeping=KEEPINGS[plan.keeping], **values)


@contextmanager
def cache_of(size):
    known = exported("normops_cpu_cache_bytes", ctypes.c_int64)
    real, known.value = known.value, size
    try:
        yield
    finally:
        known.value = real


def streaming():
    return cache_of(1)
