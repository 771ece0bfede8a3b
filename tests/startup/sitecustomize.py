"""Runs first in each Python process of the tests, since the Makefile puts it on PYTHONPATH.

By default, the garbage collector spends seconds on PyTorch's many objects: in the import, in
every full collection after it, and on exit.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
