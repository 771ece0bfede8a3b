// Philox4x32-10 (Salmon et al., 2011).
#pragma once

#include "core/lanes.h"

namespace normops {

// 128 bits, wrapping.
struct Counter {
  uint64_t low, high;

  NORMOPS_INLINE Counter plus(uint64_t steps) const {
    const uint64_t sum = low + steps;
    return {sum, high + (sum < low ? 1 : 0)};
  }

  // This plus `steps` * 2^`shift`, for a shift from 1 to 63.
  NORMOPS_INLINE Counter advanced(uint64_t steps, int shift) const {
    return Counter{low, high + (steps >> (64 - shift))}.plus(steps << shift);
  }
};

// Each lane holds one 32-bit word. In a wider lane that is the low half, and the rest is arbitrary.
template <class V>
struct PhiloxBlock {
  BitsOf<V> word[4];
};

// The blocks at `counter` with other lowest words, one for each of the 64-bit lanes. Those hold a
// whole product, so that no round has to take products apart and pack the halves.
template <class Wide>
NORMOPS_INLINE PhiloxBlock<Wide> before_rounds(Counter counter, BitsOf<Wide> lowest) {
  using Bits = BitsOf<Wide>;
  return {
      {lowest, Bits{} + (counter.low >> 32), Bits{} + counter.high, Bits{} + (counter.high >> 32)}};
}

inline constexpr uint32_t kPhiloxRounds = 10;

// The rounds from kBegin up to kEnd, both of which are even.
template <uint32_t kBegin = 0, uint32_t kEnd = kPhiloxRounds, class Wide>
NORMOPS_INLINE PhiloxBlock<Wide> after_rounds(PhiloxBlock<Wide> block, uint64_t key) {
  using Bits = BitsOf<Wide>;
  const auto take_round = [&](uint64_t first_keys, uint64_t second_keys) NORMOPS_BODY {
    const Bits first = Lanes<Wide>::multiply_low_halves(block.word[2], 0xCD9E8D57U) ^ first_keys;
    const Bits second = Lanes<Wide>::multiply_low_halves(block.word[0], 0xD2511F53U) ^ second_keys;
    block = {{(first >> 32) ^ block.word[1], first, (second >> 32) ^ block.word[3], second}};
  };
  // A product's high half meets this round's key, and its low half the next round's. So one
  // exclusive or does for both rounds.
  const auto keys_from = [](uint32_t round, uint64_t word, uint32_t increment) NORMOPS_BODY {
    const uint32_t now = static_cast<uint32_t>(word) + round * increment;
    return uint64_t{now} << 32 | (now + increment);
  };
#ifndef __CUDACC__  // nvcc unrolls it unasked
#pragma GCC unroll 5
#endif
  for (uint32_t round = kBegin; round < kEnd; round += 2) {
    take_round(keys_from(round, key, 0x9E3779B9U), keys_from(round, key >> 32, 0xBB67AE85U));
    take_round(0, 0);
  }
  return block;
}

template <class S>
NORMOPS_INLINE PhiloxBlock<S> philox(uint64_t key, Counter counter) {
  const PhiloxBlock<double> wide = after_rounds(before_rounds<double>(counter, counter.low), key);
  PhiloxBlock<S> block;
  for (int i = 0; i < 4; ++i) {
    block.word[i] = static_cast<uint32_t>(wide.word[i]);
  }
  return block;
}

}  // namespace normops
