// Conversions between vectors as they are stored and as they are computed. Narrowing rounds to
// nearest even and keeps subnormals, with the same bits on every instruction set (NaN aside).
#pragma once

#include <array>

#include "cpu/simd/shuffle.h"

namespace normops::cpu::NORMOPS_ISA {

using Floats = Vector<float>;
using Doubles = Vector<double>;
using Words = Vector<uint32_t>;
using Shorts = Vector<uint16_t, kWidth<Floats>>;

// A vector's worth of T as it lies in memory.
template <class T>
using Stored = std::conditional_t<sizeof(T) == 2, Shorts, VectorFor<T>>;

NORMOPS_INLINE Words zero_extend(Shorts shorts) {
#ifdef __AVX2__
  return reinterpret<Words>(
      NORMOPS_X86(cvtepu16_epi32)(reinterpret<Vector<long long, sizeof(Shorts) / 8>>(shorts)));
#else
  return __builtin_convertvector(shorts, Words);
#endif
}

#ifndef __AVX2__
NORMOPS_INLINE Shorts pack(Words words) { return __builtin_convertvector(words, Shorts); }
#endif

NORMOPS_INLINE Floats widen_float16(Shorts shorts) {
#ifdef __AVX2__
  return NORMOPS_X86(cvtph_ps)(reinterpret<Vector<long long, sizeof(Shorts) / 8>>(shorts));
#else
  const Words half = zero_extend(shorts);
  const Words shifted = (half & 0x7FFF) << 13;
  const Words normal = shifted + (112U << 23);
  // Built as 2^-14 * (1 + mantissa), less 2^-14, so that no subnormal float32 is touched.
  const Words subnormal = to_bits(reinterpret<Floats>(normal + (1U << 23)) - 0x1p-14F);
  const Words finite = shifted < (1U << 23) ? subnormal : normal;
  const Words absolute = shifted >= (31U << 23) ? shifted | 0x7F800000 : finite;
  return reinterpret<Floats>(absolute | ((half & 0x8000) << 16));
#endif
}

NORMOPS_INLINE Shorts narrow_float16(Floats x) {
#ifdef __AVX2__
  return reinterpret<Shorts>(NORMOPS_X86(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT));
#else
  const Floats absolute = smaller(splat<Floats>(65536), magnitude(x));  // 65536 encodes as inf
  const Words bits = to_bits(absolute);
  const Words normal = (bits - (112U << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13;
  // Beside 0.5, one float32 ulp is one float16 subnormal.
  const Words subnormal = to_bits(absolute + 0.5F) - to_bits(0.5F);
  const Words number = absolute < 0x1p-14F ? subnormal : normal;
  return pack((x == x ? number : Words{} + 0x7E00) | ((to_bits(x) >> 16) & 0x8000));
#endif
}

// The upper halves are x rounded to bfloat16, unless it is NaN.
NORMOPS_INLINE Words with_rounding_carry(Floats x) {
  const Words bits = to_bits(x);
  return bits + 0x7FFF + ((bits >> 16) & 1);
}

#ifdef __AVX2__
using Halves = Vector<uint16_t>;

// Rounds float32 values that are split into their upper and lower halves. In 16-bit lanes, that
// takes half the instructions. A NaN must be quiet, as any result of arithmetic is.
NORMOPS_INLINE Vector<long long> round_halves(Halves high, Halves low) {
  using Native = Vector<long long>;
  // One less where `high` is even, a tie does not carry.
  const Native rest =
      NORMOPS_X86(subs_epu16)(reinterpret<Native>(low), reinterpret<Native>(~high & 1));
  // Neither the signed nor the unsigned sum may wrap, or NaN would become zero.
  const Native sum =
      NORMOPS_X86(adds_epi16)(reinterpret<Native>(high), NORMOPS_X86(srli_epi16)(rest, 15));
  return NORMOPS_X86(max_epu16)(sum, reinterpret<Native>(high));
}

NORMOPS_INLINE std::array<Shorts, 2> split(Halves both) {
  const auto native = reinterpret<Vector<long long>>(both);
#ifdef __AVX512F__
  return {reinterpret<Shorts>(_mm512_castsi512_si256(native)),
          reinterpret<Shorts>(_mm512_extracti64x4_epi64(native, 1))};
#else
  return {reinterpret<Shorts>(_mm256_castsi256_si128(native)),
          reinterpret<Shorts>(_mm256_extracti128_si256(native, 1))};
#endif
}

NORMOPS_INLINE std::array<Shorts, 2> upper_halves(Floats x, Floats y) {
#ifdef __AVX512F__
  return split(shuffle<Unzip<kWidth<Halves>, 1>>(reinterpret<Halves>(x), reinterpret<Halves>(y)));
#else
  const __m256i packed = _mm256_packus_epi32(reinterpret<__m256i>(to_bits(x) >> 16),
                                             reinterpret<__m256i>(to_bits(y) >> 16));
  return split(reinterpret<Halves>(_mm256_permute4x64_epi64(packed, _MM_SHUFFLE(3, 1, 2, 0))));
#endif
}

NORMOPS_INLINE std::array<Shorts, 2> narrow_bfloat16(Floats x, Floats y) {
#ifdef __AVX512F__
  const Halves high =
      shuffle<Unzip<kWidth<Halves>, 1>>(reinterpret<Halves>(x), reinterpret<Halves>(y));
  const Halves low =
      shuffle<Unzip<kWidth<Halves>, 0>>(reinterpret<Halves>(x), reinterpret<Halves>(y));
  return split(reinterpret<Halves>(round_halves(high, low)));
#else
  // AVX2 shuffles within 128 bits, so the quarters are put in order only once, at the end.
  const __m256i by_half = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
  const __m256i a = _mm256_shuffle_epi8(reinterpret<__m256i>(x), by_half);
  const __m256i b = _mm256_shuffle_epi8(reinterpret<__m256i>(y), by_half);
  const auto high = reinterpret<Halves>(_mm256_unpackhi_epi64(a, b));
  const auto low = reinterpret<Halves>(_mm256_unpacklo_epi64(a, b));
  const __m256i ordered =
      _mm256_permute4x64_epi64(round_halves(high, low), _MM_SHUFFLE(3, 1, 2, 0));
  return split(reinterpret<Halves>(ordered));
#endif
}

// The same way, so that a NaN's bits do not depend on where in a row it lies.
NORMOPS_INLINE Shorts narrow_bfloat16(Floats x) { return narrow_bfloat16(x, x)[0]; }
#else
NORMOPS_INLINE Shorts narrow_bfloat16(Floats x) {
  return pack(x == x ? with_rounding_carry(x) >> 16 : Words{} + 0x7FC0);
}
#endif

#ifdef __AVX512F__
// The same by the CPU's own instruction: returns false if it has none. That flushes subnormals and
// cuts a NaN's payload, so results with the least or the greatest exponent are declined as well.
template <size_t kCount>
NORMOPS_INLINE bool narrow_bfloat16_natively(const std::array<Floats, kCount>& x,
                                             std::array<Halves, kCount / 2>& pairs) {
  if (__builtin_expect(__builtin_cpu_supports("avx512bf16") == 0, 0)) {
    return false;
  }
  __mmask32 normal = ~0U;
  unrolled<kCount / 2>([&](int pair) NORMOPS_BODY {
    __m512i both;
    // The intrinsic would need a build of its own. volatile keeps this behind the check above.
    asm volatile("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(x[2 * pair]), "v"(x[2 * pair + 1]));
    pairs[pair] = reinterpret<Halves>(both);
    // Plus one, those two exponents are 0 and 1.
    const auto next_exponent = reinterpret<__m512i>(pairs[pair] + 0x80);
    normal = _mm512_mask_test_epi16_mask(normal, next_exponent, _mm512_set1_epi16(0x7F00));
  });
  return __builtin_expect(_kortestc_mask32_u8(normal, normal), 1) != 0;
}
#endif

NORMOPS_INLINE Floats widen_bfloat16(Shorts shorts) {
#ifdef __AVX512F__
  const auto sources = reinterpret<__m512i>(lane_numbers<Floats>() << 16);
  return reinterpret<Floats>(_mm512_maskz_permutexvar_epi16(
      0xAAAAAAAA, sources, _mm512_castsi256_si512(reinterpret<__m256i>(shorts))));
#elif defined(__AVX2__)
  // Bytes 2i and 2i + 1 go to the top of lane i, and 0x80 clears a byte.
  const auto sources = reinterpret<__m256i>(lane_numbers<Floats>() * 0x02020000 + 0x01008080);
  return reinterpret<Floats>(
      _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(reinterpret<__m128i>(shorts)), sources));
#else
  return reinterpret<Floats>(zero_extend(shorts) << 16);
#endif
}

template <class T>
NORMOPS_INLINE VectorFor<T> widen(Stored<T> stored) {
  if constexpr (std::is_same_v<T, Float16>) {
    return widen_float16(stored);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return widen_bfloat16(stored);
  } else {
    return stored;
  }
}

template <class T>
NORMOPS_INLINE Stored<T> narrow(VectorFor<T> x) {
  if constexpr (std::is_same_v<T, Float16>) {
    return narrow_float16(x);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return narrow_bfloat16(x);
  } else {
    return x;
  }
}

// For values that T holds exactly, and quiet NaNs.
template <class T>
NORMOPS_INLINE Stored<T> narrow_exact(VectorFor<T> x) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return __builtin_convertvector(to_bits(x) >> 16, Shorts);
  } else {
    return narrow<T>(x);
  }
}

// Trying the CPU's own rounding of bfloat16 first pays only where results are seldom zero or
// infinite, since a run that holds one is converted again.
// Done is for bfloat16 results that have been rounded already.
enum class Rounding : uint8_t { Software, NativeFirst, Done };

// y rounded to bfloat16, from y * kRaise, in two instructions: the product is y * kRaise - y, whose
// own rounding drops the last 16 bits of y, with ties to even. y must be +0 or normal, and
// y * kRaise finite. Fused into one instruction, the two would round nothing.
inline constexpr float kRaise = 0x1p16F;
NORMOPS_INLINE Floats round_raised(Floats raised) { return raised - raised * (1 - 1 / kRaise); }

template <class T, Rounding kRounding, size_t kCount>
NORMOPS_INLINE std::array<Stored<T>, kCount> narrow_each(
    const std::array<VectorFor<T>, kCount>& x) {
  std::array<Stored<T>, kCount> stored;
#ifdef __AVX2__
  if constexpr (kRounding == Rounding::Done && kCount == 1) {
    return {upper_halves(x[0], x[0])[0]};  // quicker than what GCC makes of narrow_exact
  }
  if constexpr (std::is_same_v<T, BFloat16> && kCount % 2 == 0) {
#ifdef __AVX512F__
    std::array<Halves, kCount / 2> pairs;
    if (kRounding == Rounding::NativeFirst && narrow_bfloat16_natively(x, pairs)) {
      unrolled<kCount>([&](int i) NORMOPS_BODY { stored[i] = split(pairs[i / 2])[i % 2]; });
      return stored;
    }
#endif
#pragma GCC unroll 8
    for (size_t i = 0; i < kCount; i += 2) {
      const auto pair = kRounding == Rounding::Done ? upper_halves(x[i], x[i + 1])
                                                    : narrow_bfloat16(x[i], x[i + 1]);
      stored[i] = pair[0];
      stored[i + 1] = pair[1];
    }
    return stored;
  }
#endif
#pragma GCC unroll 8
  for (size_t i = 0; i < kCount; ++i) {
    stored[i] = kRounding == Rounding::Done ? narrow_exact<T>(x[i]) : narrow<T>(x[i]);
  }
  return stored;
}

// As many of x's lanes as fill a vector of 64-bit ones: part 0, or for 32 bits also part 1.
template <class Wide, class V>
NORMOPS_INLINE Wide part_as(V x, int part) {
  using Element = std::remove_reference_t<decltype(Wide{}[0])>;
#ifdef __AVX512F__
  // GCC would widen integers one lane at a time. The masked forms spare it a false warning.
  if constexpr (std::is_same_v<V, Vector<int32_t>> && std::is_same_v<Element, int64_t>) {
    const auto bits = reinterpret<__m512i>(x);
    const __m256i half = part == 0 ? _mm512_maskz_extracti64x4_epi64(0xF, bits, 0)
                                   : _mm512_maskz_extracti64x4_epi64(0xF, bits, 1);
    return reinterpret<Wide>(_mm512_maskz_cvtepi32_epi64(0xFF, half));
  }
#endif
  return from_lanes<Wide>([&](int lane)
                              NORMOPS_BODY { return Element{x[part * kWidth<Wide> + lane]}; });
}

template <class V>
NORMOPS_INLINE Doubles doubles_of(V x, int part) {
  return part_as<Doubles>(x, part);
}

// The inverse. Set lane by lane, the vector would be stored in halves, and its load must then wait.
template <class V, size_t kParts>
NORMOPS_INLINE V from_doubles(const std::array<Doubles, kParts>& parts) {
  using Part = Vector<ScalarOf<V>, kWidth<Doubles>>;
  Part narrowed[kParts];
  unrolled<kParts>([&](int i)
                       NORMOPS_BODY { narrowed[i] = __builtin_convertvector(parts[i], Part); });
  return from_lanes<V>(
      [&](int lane) NORMOPS_BODY { return narrowed[lane / kWidth<Part>][lane % kWidth<Part>]; });
}

// A NaN's payload must fit T, as that of a product of two of its values does.
template <class T>
NORMOPS_INLINE VectorFor<T> round_to(VectorFor<T> x) {
  if constexpr (std::is_same_v<T, BFloat16>) {  // in place, which is quicker than packing
    return reinterpret<Floats>(with_rounding_carry(x) & 0xFFFF0000U);
  } else {
    return widen<T>(narrow<T>(x));
  }
}

}  // namespace normops::cpu::NORMOPS_ISA
