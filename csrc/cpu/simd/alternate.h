// Two vectors' worth of bfloat16, as the even elements and the odd ones. Each then stays within its
// 32 bits, so that converting needs no shuffle: with AVX2, a scaled copy takes a third less time.
#pragma once

#include "cpu/simd/memory.h"

namespace normops::cpu::NORMOPS_ISA {

template <class T>
inline constexpr bool kCanAlternate = std::is_same_v<T, BFloat16> && NORMOPS_VECTOR_BYTES == 32;

#if NORMOPS_VECTOR_BYTES == 32
NORMOPS_INLINE Floats load_alternate(const BFloat16* from, bool odd) {
  Words pairs;
  std::memcpy(&pairs, from, sizeof pairs);
  return reinterpret<Floats>(odd ? pairs & 0xFFFF0000U : pairs << 16);
}

NORMOPS_INLINE __m256i narrow_alternate(Floats even, Floats odd) {
  const auto alternate = [](Words lower, Words upper) NORMOPS_BODY {
    return reinterpret<Halves>(
        _mm256_blend_epi16(reinterpret<__m256i>(lower), reinterpret<__m256i>(upper), 0xAA));
  };
  return round_halves(alternate(to_bits(even) >> 16, to_bits(odd)),
                      alternate(to_bits(even), to_bits(odd) << 16));
}

// Takes even and odd elements in turns, and stores each pair of vectors `stride` after the last.
// Streaming needs each pair to be aligned.
template <size_t kCount>
NORMOPS_INLINE void store_alternate(BFloat16* to, int64_t stride,
                                    const std::array<Floats, kCount>& x, bool streamed) {
  __m256i pairs[kCount / 2];
  unrolled<kCount / 2>([&](int i)
                           NORMOPS_BODY { pairs[i] = narrow_alternate(x[2 * i], x[2 * i + 1]); });
  if (streamed) {
    unrolled<kCount / 2>([&](int i) NORMOPS_BODY {
      _mm256_stream_si256(reinterpret_cast<__m256i*>(to + i * stride), pairs[i]);
    });
  } else {
    // NOLINTNEXTLINE(modernize-use-using): as in Unaligned
    typedef uint16_t UnalignedHalves __attribute__((vector_size(sizeof(Halves)), aligned(2)));
    unrolled<kCount / 2>([&](int i) NORMOPS_BODY {
      *reinterpret_cast<UnalignedHalves*>(to + i * stride) = reinterpret<Halves>(pairs[i]);
    });
  }
}
#endif

}  // namespace normops::cpu::NORMOPS_ISA
