// What a GPU does in one instruction, and standard C++ has no name for. The host versions keep to
// the same limits, so that the emulation tests what is built on them.
#pragma once

#include "core/lanes.h"

namespace normops {

NORMOPS_INLINE float without_subnormals(float x) { return magnitude(x) < 0x1p-126F ? x * 0 : x; }

// Within 2 ulp, and 0 where the result would be subnormal. Exactly 1 at 0.
NORMOPS_INLINE float rough_exp2(float t) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(t));
  return t;
#else
  return without_subnormals(std::exp2(t));
#endif
}

// Within 1 ulp. A subnormal argument or result counts as 0.
NORMOPS_INLINE float rough_reciprocal(float x) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return without_subnormals(1 / without_subnormals(x));
#endif
}

// For a positive, normal denominator. A GPU's exact float32 division is a routine with a branch.
template <class V>
NORMOPS_INLINE V quotient(V numerator, V denominator) {
  if constexpr (std::is_same_v<V, float>) {
    return numerator * rough_reciprocal(denominator);
  } else {
    return numerator / denominator;
  }
}

// Either of the two if one is NaN.
template <class V>
NORMOPS_INLINE V larger_or_either(V a, V b) {
#ifdef __CUDA_ARCH__
  return std::fmax(a, b);
#else
  return larger(a, b);
#endif
}

// Some NaN if either is one, and either zero if both are.
template <class S>
NORMOPS_INLINE S larger_or_nan(S a, S b) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  if constexpr (kIsFloat32<S>) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
#endif
  return a == a ? larger(a, b) : a;
}

}  // namespace normops
