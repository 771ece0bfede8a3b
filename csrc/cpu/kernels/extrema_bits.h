// Elements as integers, for the extrema that are found without converting them.
#pragma once

#include <limits>

#include "cpu/simd/vector.h"

namespace normops::cpu::NORMOPS_ISA {

template <class T>
struct ElementBits {
  using Word = std::conditional_t<sizeof(T) == 2, uint16_t, BitsOf<Compute<T>>>;
  using Key = std::make_signed_t<Word>;

  static constexpr Key kMagnitude = std::numeric_limits<Key>::max();
  static constexpr Word kSign = Word{kMagnitude} + 1;
  static constexpr Key kInfinity =
      std::is_same_v<T, Float16>
          ? 0x7C00
          : Format<Compute<T>>::kExponent >> 8 * (sizeof(Compute<T>) - sizeof(T));
};

template <class Integers>
NORMOPS_INLINE Integers higher(Integers a, Integers b) {
  return a > b ? a : b;
}

template <class Integers>
NORMOPS_INLINE Integers lower(Integers a, Integers b) {
  return a < b ? a : b;
}

}  // namespace normops::cpu::NORMOPS_ISA
