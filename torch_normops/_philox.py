"""Philox4x32-10 on Python integers or int64 tensors: for seeds, and as the kernels' oracle."""

from typing import Any, TypeVar

from torch import Tensor

Word = TypeVar("Word", int, Tensor)
WORD_MASK = 2**32 - 1


def philox(key: Any, counter: list[Word]) -> list[Word]:
    """The four random words for a 64-bit key and a counter of four words, the lowest first."""
    key_low, key_high = key & WORD_MASK, (key >> 32) & WORD_MASK
    a, b, c, d = counter
    for _ in range(10):
        # An int64 product wraps, which leaves all of its 64 bits right.
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b = ((second >> 32) ^ b ^ key_low) & WORD_MASK, second & WORD_MASK
        c, d = ((first >> 32) ^ d ^ key_high) & WORD_MASK, first & WORD_MASK
        key_low, key_high = (key_low + 0x9E3779B9) & WORD_MASK, (key_high + 0xBB67AE85) & WORD_MASK
    return [a, b, c, d]
