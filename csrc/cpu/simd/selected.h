// Packing the lanes where a comparison holds.
#pragma once

#include <array>

#include "cpu/simd/vector.h"

namespace normops::cpu::NORMOPS_ISA {

#ifdef __AVX2__
// For each mask of eight lanes, the numbers of the selected ones, a byte each.
inline constexpr auto kSelectedLanes = [] {
  std::array<uint64_t, 256> table{};
  for (unsigned mask = 0; mask < table.size(); ++mask) {
    for (int lane = 7; lane >= 0; --lane) {
      table[mask] = (mask >> lane & 1) != 0 ? table[mask] << 8 | lane : table[mask];
    }
  }
  return table;
}();

// A bit for every 32 of the mask's, so two for a 64-bit lane.
template <class Mask>
NORMOPS_INLINE unsigned selected_words(Mask selected) {
#ifdef __AVX512F__
  if constexpr (sizeof(Mask) == 64) {
    return _mm512_movepi32_mask(reinterpret<__m512i>(selected));
  }
#endif
  if constexpr (sizeof(Mask) == 32) {
    return _mm256_movemask_ps(reinterpret<__m256>(selected));
  }
}
#endif

template <class Mask>
NORMOPS_INLINE int count_selected(Mask selected) {
#ifdef __AVX2__
  return __builtin_popcount(selected_words(selected)) / (sizeof selected[0] / 4);
#else
  int count = 0;
  unrolled<kWidth<Mask> >([&](int lane) NORMOPS_BODY { count -= selected[lane]; });  // true is -1
  return count;
#endif
}

// The selected lanes of `x`, from lane 0 on. The rest have no meaning. From AVX2 on, V has at least
// 32 bytes.
template <class V, class Mask>
NORMOPS_INLINE V pack_selected(V x, Mask selected) {
#ifdef __AVX512F__
  if constexpr (sizeof(V) == 64) {
    return reinterpret<V>(
        _mm512_maskz_compress_epi32(selected_words(selected), reinterpret<__m512i>(x)));
  }
#endif
#ifdef __AVX2__
  if constexpr (sizeof(V) == 32) {
    const auto sources = static_cast<int64_t>(kSelectedLanes[selected_words(selected)]);
    return reinterpret<V>(_mm256_permutevar8x32_epi32(
        reinterpret<__m256i>(x), _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(sources))));
  }
#else
  V packed{};
  for (int lane = 0, count = 0; lane < kWidth<V>; count -= selected[lane++]) {
    packed[count] = x[lane];
  }
  return packed;
#endif
}

}  // namespace normops::cpu::NORMOPS_ISA
