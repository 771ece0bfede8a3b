// Philox4x32-10 (Salmon et al., 2011). Each lane of V holds one 32-bit word, whatever its width.
#pragma once

#include "core/lanes.h"

namespace normops {

// 128 bits, wrapping.
struct Counter {
  uint64_t low, high;

  // This plus `steps` * 2^`shift`, for a shift from 1 to 63.
  NORMOPS_INLINE Counter advanced(uint64_t steps, int shift) const {
    const uint64_t sum = low + (steps << shift);
    return {sum, high + (steps >> (64 - shift)) + (sum < low ? 1 : 0)};
  }
};

template <class V>
struct PhiloxBlock {
  BitsOf<V> word[4];
};

// The random block at `counter` + `steps`, with `steps` below 2^32.
template <class V>
NORMOPS_INLINE PhiloxBlock<V> philox(uint64_t key, Counter counter, BitsOf<V> steps) {
  using Word = BitsOf<V>;
  const uint64_t parts[4] = {counter.low, counter.low >> 32, counter.high, counter.high >> 32};
  PhiloxBlock<V> block;
  Word carry = steps;
  for (int i = 0; i < 4; ++i) {
    block.word[i] = (carry + static_cast<uint32_t>(parts[i])) & 0xFFFFFFFFU;
    carry = block.word[i] < carry ? Word{} + 1 : Word{};
  }

  auto key_low = static_cast<uint32_t>(key);
  auto key_high = static_cast<uint32_t>(key >> 32);
  for (int round = 0; round < 10; ++round) {
    const auto first = Lanes<V>::multiply_words(block.word[0], 0xD2511F53U);
    const auto second = Lanes<V>::multiply_words(block.word[2], 0xCD9E8D57U);
    block = {{second.high ^ block.word[1] ^ key_low, second.low,
              first.high ^ block.word[3] ^ key_high, first.low}};
    key_low += 0x9E3779B9U;
    key_high += 0xBB67AE85U;
  }
  return block;
}

}  // namespace normops
