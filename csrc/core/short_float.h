// A float32 less its lowest byte, in two parts. The upper one is as large as a 16-bit gradient, and
// so a sum of many terms can be taken where its result will lie, with one more byte beside it.
#pragma once

#include "core/lanes.h"

namespace normops {

template <class V>
struct ShortFloat {
  BitsOf<V> high, low;  // 16 bits and 8

  NORMOPS_INLINE ShortFloat plus(V addend) const {
    const V sum = reinterpret<V>(high << 16 | low << 8) + addend;
    const BitsOf<V> bits = to_bits(sum);
    const BitsOf<V> nearest_even = bits + 0x7F + (bits >> 8 & 1);
    const BitsOf<V> kept = sum == sum ? nearest_even : bits;  // a NaN could carry into the sign
    return {kept >> 16, kept >> 8 & 0xFF};
  }
};

}  // namespace normops
