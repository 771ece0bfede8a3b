// Two vectors' worth of bfloat16, as the even elements and the odd ones. Each then stays within its
// 32 bits, so that converting moves nothing between lanes. With AVX2, a scaled copy takes a third
// less time.
#pragma once

#include "cpu/simd/memory.h"

namespace normops::cpu::NORMOPS_ISA {

template <class T>
inline constexpr bool kCanAlternate = std::is_same_v<T, BFloat16> && NORMOPS_VECTOR_BYTES >= 32;

NORMOPS_INLINE Floats widen_alternate(Words pairs, bool odd) {
  return reinterpret<Floats>(odd ? pairs & 0xFFFF0000U : pairs << 16);
}

#ifdef __AVX2__
NORMOPS_INLINE Floats load_alternate(const BFloat16* from, bool odd) {
  Words pairs;
  std::memcpy(&pairs, from, sizeof pairs);
  return widen_alternate(pairs, odd);
}

NORMOPS_INLINE Halves narrow_alternate(Floats even, Floats odd) {
  using Native = Vector<long long>;
#ifdef __AVX512F__
  const auto swap_halves =
      reinterpret<Native>(lane_numbers<Floats>() % 4 * 0x04040404 + 0x01000302);
  const Native high = _mm512_mask_shuffle_epi8(reinterpret<Native>(odd), 0x3333333333333333,
                                               reinterpret<Native>(even), swap_halves);
  const Native low = _mm512_mask_shuffle_epi8(reinterpret<Native>(even), 0xCCCCCCCCCCCCCCCC,
                                              reinterpret<Native>(odd), swap_halves);
#else
  const Native high =
      _mm256_blend_epi16(reinterpret<Native>(to_bits(even) >> 16), reinterpret<Native>(odd), 0xAA);
  const Native low =
      _mm256_blend_epi16(reinterpret<Native>(even), reinterpret<Native>(to_bits(odd) << 16), 0xAA);
#endif
  return reinterpret<Halves>(round_halves(reinterpret<Halves>(high), reinterpret<Halves>(low)));
}

// Takes even and odd elements in turns.
template <Rounding kRounding, size_t kCount>
NORMOPS_INLINE std::array<Halves, kCount / 2> narrow_each_alternate(
    const std::array<Floats, kCount>& x) {
  std::array<Halves, kCount / 2> pairs;
  if constexpr (kRounding == Rounding::Done) {
    unrolled<kCount / 2>([&](int i) NORMOPS_BODY {
      pairs[i] = reinterpret<Halves>(to_bits(x[2 * i]) >> 16 | to_bits(x[2 * i + 1]));
    });
    return pairs;
  }
#ifdef __AVX512F__
  if (kRounding == Rounding::NativeFirst && narrow_bfloat16_natively(x, pairs)) {
    unrolled<kCount / 2>([&](int i)
                             NORMOPS_BODY { pairs[i] = shuffle<ZipHalves>(pairs[i], pairs[i]); });
    return pairs;
  }
#endif
  unrolled<kCount / 2>([&](int i)
                           NORMOPS_BODY { pairs[i] = narrow_alternate(x[2 * i], x[2 * i + 1]); });
  return pairs;
}

// Stores each pair of vectors `stride` after the last. Streaming needs each pair to be aligned.
template <Rounding kRounding, size_t kCount>
NORMOPS_INLINE void store_alternate(BFloat16* to, int64_t stride,
                                    const std::array<Floats, kCount>& x, bool streamed) {
  const auto pairs = narrow_each_alternate<kRounding>(x);
  if (streamed) {
    unrolled<kCount / 2>([&](int i) NORMOPS_BODY {
      stream(reinterpret_cast<float*>(to + i * stride), reinterpret<Floats>(pairs[i]));
    });
  } else {
    // NOLINTNEXTLINE(modernize-use-using): as in Unaligned
    typedef uint16_t UnalignedHalves __attribute__((vector_size(sizeof(Halves)), aligned(2)));
    unrolled<kCount / 2>([&](int i) NORMOPS_BODY {
      *reinterpret_cast<UnalignedHalves*>(to + i * stride) = pairs[i];
    });
  }
}
#else
// Never called, but the names must be known.
Floats load_alternate(const BFloat16* from, bool odd);
template <Rounding kRounding>
void store_alternate();
#endif

}  // namespace normops::cpu::NORMOPS_ISA
