// The compiler's own vector types, as wide as the instruction set being built for.
//
// Everything that includes this header is compiled once per instruction set, and lives in the
// namespace NORMOPS_ISA so that the linker cannot swap one build's code for another's.
#pragma once

#ifdef __x86_64__
// GCC 12 warns about the deliberately undefined vectors in its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#if defined(__AVX2__) || defined(__FMA__)
#include <immintrin.h>
#else
#include <emmintrin.h>  // which takes a tenth as long to read
#endif
#pragma GCC diagnostic pop
#endif

#include <array>
#include <utility>

#include "core/dtype.h"
#include "core/lanes.h"

#if defined(__AVX512F__)
#define NORMOPS_VECTOR_BYTES 64
#define NORMOPS_X86(name) _mm512_##name
#elif defined(__AVX2__)
#define NORMOPS_VECTOR_BYTES 32
#define NORMOPS_X86(name) _mm256_##name
#elif defined(__x86_64__)
#define NORMOPS_VECTOR_BYTES 16
#define NORMOPS_X86(name) _mm_##name
#else
#define NORMOPS_VECTOR_BYTES 16
#endif

namespace normops::cpu::NORMOPS_ISA {

template <class Element, int kCount>
struct VectorType {
  // NOLINTNEXTLINE(modernize-use-using): GCC drops the attribute from a dependent alias
  typedef Element type __attribute__((vector_size(kCount * sizeof(Element))));
};

template <class Element, int kCount = NORMOPS_VECTOR_BYTES / sizeof(Element)>
using Vector = typename VectorType<Element, kCount>::type;

// The vector that elements of type T are computed in.
template <class T>
using VectorFor = Vector<Compute<T>>;

template <class V>
inline constexpr int kWidth = sizeof(V) / sizeof(std::declval<V>()[0]);

template <class V, class Lane, size_t... kLane>
NORMOPS_INLINE V from_lanes(const Lane& lane, std::index_sequence<kLane...> /*lanes*/) {
  return V{lane(kLane)...};
}

// The vector whose lane i is lane(i).
template <class V, class Lane>
NORMOPS_INLINE V from_lanes(const Lane& lane) {
  return from_lanes<V>(lane, std::make_index_sequence<kWidth<V>>{});
}

// Calls body(i) for i from 0, with no loop left, so that what depends on i alone is a constant.
template <int kCount, class Body>
NORMOPS_INLINE void unrolled(const Body& body) {
#pragma GCC unroll 16
  for (int i = 0; i < kCount; ++i) {
    body(i);
  }
}

template <class Element, size_t... kIndex>
NORMOPS_INLINE auto array_of(const Element& element, std::index_sequence<kIndex...> /*indices*/) {
  return std::array{element(int{kIndex})...};
}

// The array whose element i is element(i).
template <int kCount, class Element>
NORMOPS_INLINE auto array_of(const Element& element) {
  return array_of(element, std::make_index_sequence<kCount>{});
}

template <class V>
using IndexLane = std::remove_reference_t<decltype(IndexOf<V>{}[0])>;

template <class V>
NORMOPS_INLINE IndexOf<V> lane_numbers() {
  return from_lanes<IndexOf<V>>([](int lane) { return static_cast<IndexLane<V>>(lane); });
}

template <class V>
NORMOPS_INLINE IndexOf<V> splat_index(int64_t index) {
  return IndexOf<V>{} + static_cast<IndexLane<V>>(index);
}

// Whether a comparison holds in every lane.
template <class Mask>
NORMOPS_INLINE bool all_lanes(Mask mask) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask(reinterpret<__m512i>(mask)) == 0xFFFF;
#elif defined(NORMOPS_X86)
  constexpr int kAllSigns = (1 << kWidth<Vector<float>>)-1;
  return NORMOPS_X86(movemask_ps)(reinterpret<Vector<float>>(mask)) == kAllSigns;
#else
  const auto halves = reinterpret<Vector<int64_t>>(mask);
  return (halves[0] & halves[1]) == -1;  // each half may hold several lanes
#endif
}

#ifdef NORMOPS_X86
// Returns the packed-single or packed-double form of an intrinsic, as S asks.
#define NORMOPS_RETURN_X86(name, ...)           \
  if constexpr (sizeof(S) == 4) {               \
    return NORMOPS_X86(name##_ps)(__VA_ARGS__); \
  } else {                                      \
    return NORMOPS_X86(name##_pd)(__VA_ARGS__); \
  }
#endif

template <class S>
struct VectorLanes {
  using V = Vector<S>;
  using Scalar = S;
  using Bits = Vector<BitsOf<S>>;
  using Index = Vector<IndexOf<S>>;
#if defined(__FMA__) || defined(__aarch64__)
  static constexpr bool kFastFma = true;
#else
  static constexpr bool kFastFma = false;
#endif
  static constexpr bool kNativeScale = NORMOPS_VECTOR_BYTES == 64;
  static constexpr bool kLooksUp = NORMOPS_VECTOR_BYTES == 32;
  static constexpr bool kFreeMasks = NORMOPS_VECTOR_BYTES == 64;

  static NORMOPS_INLINE bool all(Index condition) { return all_lanes(condition); }

  static NORMOPS_INLINE V fma(V a, V b, V c) {
#if defined(NORMOPS_X86) && defined(__FMA__)
    NORMOPS_RETURN_X86(fmadd, a, b, c)
#else
    return from_lanes<V>([&](int i) { return std::fma(a[i], b[i], c[i]); });
#endif
  }

  static NORMOPS_INLINE V erfc(V x) {
    return from_lanes<V>([&](int i) { return std::erfc(x[i]); });
  }

#ifdef NORMOPS_X86
  static NORMOPS_INLINE V sqrt(V x) { NORMOPS_RETURN_X86(sqrt, x) }
  static NORMOPS_INLINE V larger(V a, V b) { NORMOPS_RETURN_X86(max, a, b) }
  static NORMOPS_INLINE V smaller(V a, V b) { NORMOPS_RETURN_X86(min, a, b) }
#else
  static NORMOPS_INLINE V sqrt(V x) {
    return from_lanes<V>([&](int i) { return std::sqrt(x[i]); });
  }
  static NORMOPS_INLINE V larger(V a, V b) { return a > b ? a : b; }
  static NORMOPS_INLINE V smaller(V a, V b) { return a < b ? a : b; }
#endif

#ifdef __AVX512F__
  // x - floor(x), and 0 for an infinity.
  static NORMOPS_INLINE V fraction(V x) {
    NORMOPS_RETURN_X86(reduce, x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC)
  }
  // value * 2^floor(exponent).
  static NORMOPS_INLINE V scale(V value, V exponent) { NORMOPS_RETURN_X86(scalef, value, exponent) }

  // value * 2^exponent, and zero where x < limit.
  static NORMOPS_INLINE V scale_unless_below(V value, V exponent, V x, V limit) {
    if constexpr (sizeof(S) == 4) {
      return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, limit, _CMP_NLT_UQ), value, exponent);
    } else {
      return _mm512_maskz_scalef_pd(_mm512_cmp_pd_mask(x, limit, _CMP_NLT_UQ), value, exponent);
    }
  }
#elif defined(__AVX2__)
  // The entry that each lane's lowest two bits choose.
  static NORMOPS_INLINE Bits look_up(Bits choice, int32_t a, int32_t b, int32_t c, int32_t d) {
    const Vector<int32_t> table{a, b, c, d, a, b, c, d};
    return reinterpret<Bits>(
        _mm256_permutevar_ps(reinterpret<__m256>(table), reinterpret<__m256i>(choice)));
  }
#endif

  static NORMOPS_INLINE Bits multiply_low_halves(Bits wide, uint32_t factor) {
#ifdef NORMOPS_X86
    using Native = Vector<long long>;
    return reinterpret<Bits>(NORMOPS_X86(mul_epu32)(reinterpret<Native>(wide), Native{} + factor));
#else
    return (wide & 0xFFFFFFFFU) * factor;
#endif
  }
};

}  // namespace normops::cpu::NORMOPS_ISA

namespace normops {

template <>
struct Lanes<cpu::NORMOPS_ISA::Vector<float>> : cpu::NORMOPS_ISA::VectorLanes<float> {};
template <>
struct Lanes<cpu::NORMOPS_ISA::Vector<double>> : cpu::NORMOPS_ISA::VectorLanes<double> {};
// For the bits of 16-bit elements, which are only compared and moved.
template <>
struct Lanes<cpu::NORMOPS_ISA::Vector<int16_t>> {
  using Scalar = int16_t;
  using Index = cpu::NORMOPS_ISA::Vector<int16_t>;
};

}  // namespace normops
