// Arithmetic that reads the same on one number and on a vector of them.
//
// Everything in core/ is a template over `V`: float or double in a GPU thread, a compiler vector
// on the CPU. Operators and `condition ? a : b` work on both; `Lanes<V>` supplies the rest.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#define NORMOPS_INLINE __host__ __device__ __forceinline__
#define NORMOPS_KERNEL_CODE __device__ __forceinline__
#define NORMOPS_BODY
#else
// For the lambdas that make up a loop body: left to itself, the compiler calls the larger ones.
// A build that only checks the code can define this as nothing, and takes a third of the time.
#ifndef NORMOPS_BODY
#define NORMOPS_BODY __attribute__((always_inline))
#endif
#define NORMOPS_INLINE inline NORMOPS_BODY
#define NORMOPS_KERNEL_CODE NORMOPS_INLINE
#endif

namespace normops {

// The scalar case. cpu/simd/vector.h specializes it for vectors.
template <class V>
struct Lanes {
  using Scalar = V;
  using Bits = std::conditional_t<sizeof(V) == 4, uint32_t, uint64_t>;
  using Index = std::make_signed_t<Bits>;
  static constexpr bool kFastFma = true;
  static constexpr bool kNativeScale = false;
  static constexpr bool kLooksUp = false;
  static constexpr bool kFreeMasks = true;  // whether an instruction can skip lanes at no cost

  static NORMOPS_INLINE bool all(bool condition) { return condition; }
  static NORMOPS_INLINE V fma(V a, V b, V c) { return std::fma(a, b, c); }
  static NORMOPS_INLINE V sqrt(V x) { return std::sqrt(x); }
  static NORMOPS_INLINE V erfc(V x) { return std::erfc(x); }
  static NORMOPS_INLINE V larger(V a, V b) { return a > b ? a : b; }
  static NORMOPS_INLINE V smaller(V a, V b) { return a < b ? a : b; }
  static NORMOPS_INLINE uint64_t multiply_low_halves(uint64_t wide, uint32_t factor) {
    return uint64_t{static_cast<uint32_t>(wide)} * factor;
  }
};

template <class V>
using ScalarOf = typename Lanes<V>::Scalar;
template <class V>
using BitsOf = typename Lanes<V>::Bits;
template <class V>
using IndexOf = typename Lanes<V>::Index;
template <class V>
inline constexpr bool kIsFloat32 = sizeof(ScalarOf<V>) == 4;

// The IEEE 754 layout of V's lanes.
template <class V>
struct Format {
  using Word = BitsOf<ScalarOf<V>>;
  static constexpr int kMantissaBits = kIsFloat32<V> ? 23 : 52;
  static constexpr int kBias = kIsFloat32<V> ? 127 : 1023;
  static constexpr Word kMantissa = (Word{1} << kMantissaBits) - 1;
  static constexpr Word kSign = Word{1} << (8 * sizeof(Word) - 1);
  static constexpr Word kExponent = ~(kSign | kMantissa);
  static constexpr Word kOne = Word{kBias} << kMantissaBits;
  // Adding this rounds a small number to an integer, which lands in the low mantissa bits.
  static constexpr ScalarOf<V> kRounder = ScalarOf<V>{3} * (Word{1} << (kMantissaBits - 1));
};

template <class To, class From>
NORMOPS_INLINE To reinterpret(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class V>
NORMOPS_INLINE BitsOf<V> to_bits(V x) {
  return reinterpret<BitsOf<V>>(x);
}

template <class V, class Number>
NORMOPS_INLINE V splat(Number value) {
  return static_cast<ScalarOf<V>>(value) - V{};  // unlike `+`, keeps a negative zero
}

// Both return `b` when either argument is NaN.
template <class V>
NORMOPS_INLINE V larger(V a, V b) {
  return Lanes<V>::larger(a, b);
}
template <class V>
NORMOPS_INLINE V smaller(V a, V b) {
  return Lanes<V>::smaller(a, b);
}

template <class V>
NORMOPS_INLINE V magnitude(V x) {
  return reinterpret<V>(to_bits(x) & ~Format<V>::kSign);
}

template <class V>
NORMOPS_INLINE auto is_finite(V x) {
  return magnitude(x) < splat<V>(INFINITY);
}

template <class V>
NORMOPS_INLINE V square_root(V x) {
  return Lanes<V>::sqrt(x);
}

template <class Mask, class V>
NORMOPS_INLINE V add_unless(Mask skipped, V sum, V term) {
  if constexpr (Lanes<V>::kFreeMasks) {
    return skipped ? sum : sum + term;
  } else {
    return sum + (skipped ? V{} : term);  // a bitwise and, which is cheaper than a blend
  }
}

// The build turns contraction off, so a product is fused only where the source says so.
enum class Fusing : uint8_t {
  WhereFast,
  Always,  // the same bits on every machine, at the price of a library call without hardware FMA
  Never,   // the same too, at the price of an instruction
};

template <Fusing kFusing = Fusing::WhereFast, class V>
NORMOPS_INLINE V multiply_add(V a, V b, V c) {
  if constexpr (kFusing == Fusing::Always || (kFusing == Fusing::WhereFast && Lanes<V>::kFastFma)) {
    return Lanes<V>::fma(a, b, c);
  } else {
    return a * b + c;
  }
}

// c0 + c1 x + c2 x^2 + ..., by Horner's rule.
template <Fusing kFusing = Fusing::WhereFast, class V, class... Higher>
NORMOPS_INLINE V polynomial([[maybe_unused]] V x, double c0, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return splat<V>(c0);
  } else {
    return multiply_add<kFusing>(polynomial<kFusing>(x, higher...), x, splat<V>(c0));
  }
}

}  // namespace normops
