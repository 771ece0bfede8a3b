// Branch-free exp, log, sin and cos. The float32 coefficients are minimax fits; float64 uses the
// Taylor series.
//
// The random stream is defined by `logarithm` and `sine_cosine` with Fusing::Always, and by the two
// reductions before them: a change to their float32 arithmetic changes what users draw from a
// stored key.
#pragma once

#include "core/gpu_arithmetic.h"

namespace normops {

// ln 2 in two parts, the first so short that its product with any exponent is exact.
template <class V>
struct Ln2 {
  static constexpr double kHigh = kIsFloat32<V> ? 0x1.62e4p-1 : 0x1.62e42feep-1;
  static constexpr double kLow = kIsFloat32<V> ? 1.428606820309417e-6 : 1.9082149292705877e-10;
};

// Where lanes can look up a small table, a float32 exponent goes in quarters. The table takes the
// place of two terms of the series, and does not wait for the others: 5 to 15% of a softmax's time.
template <class V>
inline constexpr bool kHasQuarterPowers = kIsFloat32<V> && Lanes<V>::kLooksUp;

// Adding this to a number rounds it to an exponent n, and leaves n + kOffset in the low bits.
template <class V, int kOffset>
NORMOPS_INLINE V exponent_rounder() {
  return splat<V>(Format<V>::kRounder / (kHasQuarterPowers<V> ? 4 : 1) + kOffset);
}

// 2^(n + kOffset - bias) from such a sum: 0 for the least whole exponent, and inf for the greatest.
template <class V>
NORMOPS_INLINE V power_of_two(V rounded) {
  using F = Format<V>;
  if constexpr (kHasQuarterPowers<V>) {
    // The mantissas of 2^(i / 4), less the i / 4 that the shift leaves there.
    const auto roots = Lanes<V>::look_up(to_bits(rounded), 0, 0x1837F0 - 0x200000,
                                         0x3504F3 - 0x400000, 0x5744FD - 0x600000);
    return reinterpret<V>((to_bits(rounded) << (F::kMantissaBits - 2)) + roots);
  } else {
    return reinterpret<V>(to_bits(rounded) << F::kMantissaBits);
  }
}

// e^x = 2^n e^r. Where x is too low for any number, 2^n is made zero: an underflow costs a
// microcode assist on some CPUs, and masked attention scores would hit it on every vector.
template <class V>
NORMOPS_INLINE V vector_exp_nonpositive(V x) {
  using F = Format<V>;
  constexpr double kLn2 = 0.6931471805599453;
  constexpr bool kBuildsPower = !Lanes<V>::kNativeScale;
  // Built from bits, 2^n cannot be subnormal. So it is lifted, and the series is lowered to match.
  constexpr int kLift = kBuildsPower ? F::kMantissaBits + 2 : 0;
  constexpr int kExponentOffset = kBuildsPower ? F::kBias + kLift : 0;
  const V bounded = kBuildsPower ? larger(splat<V>(-kExponentOffset * kLn2), x) : x;
  const V rounder = exponent_rounder<V, kExponentOffset>();
  const V rounded = multiply_add(bounded, splat<V>(1.4426950408889634), rounder);
  const V n = rounded - rounder;
  // Fused, the product is exact, and float32's ln 2 happens to be right to 3e-9.
  const V r = kIsFloat32<V> && Lanes<V>::kFastFma
                  ? multiply_add(n, splat<V>(-kLn2), bounded)
                  : multiply_add(n, splat<V>(-Ln2<V>::kLow),
                                 multiply_add(n, splat<V>(-Ln2<V>::kHigh), bounded));
  const auto lowered = [r](auto... coefficients) NORMOPS_BODY {
    return polynomial(r, coefficients / static_cast<double>(int64_t{1} << kLift)...);
  };
  V series;
  if constexpr (kHasQuarterPowers<V>) {
    series = lowered(1, 1.00000083, 0.500259161, 0.16657199);
  } else if constexpr (kIsFloat32<V>) {
    series = lowered(1, 0.999999702, 0.499991477, 0.166676387, 0.041898232, 0.0082902601);
  } else {
    series = lowered(1, 1, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040, 1. / 40320,
                     1. / 362880, 1. / 3628800, 1. / 39916800, 1. / 479001600);
  }
  if constexpr (kBuildsPower) {
    return series * power_of_two(rounded);
  } else {
    return Lanes<V>::scale_unless_below(series, n, x, splat<V>(kIsFloat32<V> ? -104.0 : -746.0));
  }
}

// e^x for x <= 0, within 7 ulp (12 in quarters), with gradual underflow. Exactly 1 at 0 and 0 at
// -inf; keeps NaN.
template <class V>
NORMOPS_INLINE V exp_nonpositive(V x) {
  if constexpr (std::is_floating_point_v<V>) {
    return std::exp(x);  // a GPU has an instruction for most of it
  } else {
    return vector_exp_nonpositive(x);
  }
}

// The same in three instructions of a GPU for eight, but off by a further 1e-7 |x| of itself, which
// a 16-bit result hides. The square brings back gradual underflow.
NORMOPS_INLINE float rough_exp_nonpositive(float x) {
  const float root = rough_exp2(x * 0.7213475204444817F);
  return root * root;
}

// 2^(t - floor(t)) within 3 ulp, for a float32 vector that the CPU can scale. Exactly 1 at 0.
template <class V>
NORMOPS_INLINE V exp2_of_fraction(V t) {
  return polynomial(Lanes<V>::fraction(t), 1, 0.693151312, 0.240164445, 0.0557999274, 0.00901701364,
                    0.00186713717);
}

// e^(x factor) for x <= 0, as a term of a sum that also holds 1. That lets it be 0 below the normal
// numbers, and be off by a further 1e-7 |x factor| of itself, which saves instructions. Exactly 1
// at 0; keeps NaN.
template <class V>
NORMOPS_INLINE V exp_term(V x, V factor = splat<V>(1)) {
  if constexpr (std::is_same_v<V, float>) {
    return rough_exp2(x * (factor * 1.4426950408889634F));
  } else if constexpr (kIsFloat32<V> && Lanes<V>::kNativeScale) {
    const V t = x * (factor * splat<V>(1.4426950408889634));
    return Lanes<V>::scale_unless_below(exp2_of_fraction(t), t, t, splat<V>(-126));
  } else {
    return exp_nonpositive(x * factor);
  }
}

// 1 + 2^t in float32, within 3 ulp (8 in quarters) up to 2^127, and infinite by 2^128.
template <class V>
NORMOPS_INLINE V one_plus_exp2(V t) {
  if constexpr (std::is_same_v<V, float>) {
    return rough_exp2(t) + 1;
  } else if constexpr (Lanes<V>::kNativeScale) {
    return Lanes<V>::scale(exp2_of_fraction(t), t) + 1;
  } else {
    const V bounded = smaller(splat<V>(128), larger(splat<V>(-125), t));  // 2^128 encodes as inf
    const V rounder = exponent_rounder<V, Format<V>::kBias>();
    const V rounded = bounded + rounder;
    const V r = bounded - (rounded - rounder);
    const V series = kHasQuarterPowers<V> ? polynomial(r, 1, 0.693147719, 0.240350977, 0.05547259)
                                          : polynomial(r, 1, 0.693147004, 0.240222424, 0.0555073358,
                                                       0.00967151299, 0.00132647296);
    return multiply_add(series, power_of_two(rounded), splat<V>(1));
  }
}

// x = 2^n m with m in [sqrt(1/2), sqrt(2)), and ln m = 2 atanh(s) for s = (m - 1) / (m + 1).
template <class V>
struct LogArgument {
  V n, s;
};

// For positive, normal, finite x.
template <class V>
NORMOPS_INLINE LogArgument<V> log_argument(V x) {
  using F = Format<V>;
  using S = ScalarOf<V>;
  const auto root_half = to_bits(static_cast<S>(0.7071067811865476));
  const BitsOf<V> shifted = to_bits(x) + (F::kOne - root_half);
  const V m = reinterpret<V>((shifted & F::kMantissa) + root_half);
  const V n = reinterpret<V>((shifted >> F::kMantissaBits) + to_bits(F::kRounder)) -
              (F::kRounder + F::kBias);
  return {n, (m - S{1}) / (m + S{1})};
}

// ln x, within 3 ulp. Exactly 0 at 1.
template <Fusing kFusing = Fusing::WhereFast, class V>
NORMOPS_INLINE V logarithm(LogArgument<V> x) {
  const V n = x.n;
  const V s = x.s;
  const V s2 = s * s;
  V series;
  if constexpr (kIsFloat32<V>) {
    series = polynomial<kFusing>(s2, 0.666667759, 0.399775267, 0.298721522);
  } else {
    series = polynomial<kFusing>(s2, 2. / 3, 2. / 5, 2. / 7, 2. / 9, 2. / 11, 2. / 13, 2. / 15,
                                 2. / 17, 2. / 19);
  }
  const V small_terms = multiply_add<kFusing>(s * s2, series, n * splat<V>(Ln2<V>::kLow));
  const V of_m = multiply_add(s, splat<V>(2), small_terms);  // the same, fused or not
  return multiply_add<kFusing>(n, splat<V>(Ln2<V>::kHigh), of_m);
}

// ln(1 + x) for finite x > -1, within 4 ulp however small x is. Keeps NaN.
template <class V>
NORMOPS_INLINE V log_one_plus(V x) {
  const LogArgument<V> whole = log_argument(x + splat<V>(1));
  const V small = x / (x + splat<V>(2));
  return logarithm(LogArgument<V>{whole.n, whole.n == V{} ? small : whole.s}) + x * V{};
}

// e^x - 1 for x <= 0, given e^x. Near 0 that has lost the digits, and the series takes its place.
template <class V>
NORMOPS_INLINE V exp_less_one(V x, V power) {
  V series;
  if constexpr (kIsFloat32<V>) {
    series = polynomial(x, 1, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040, 1. / 40320);
  } else {
    series = polynomial(x, 1, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040, 1. / 40320,
                        1. / 362880, 1. / 3628800, 1. / 39916800, 1. / 479001600, 1. / 6227020800,
                        1. / 87178291200, 1. / 1307674368000);
  }
  return x > splat<V>(-0.7) ? x * series : power - splat<V>(1);
}

template <class V>
struct SineCosine {
  V sine, cosine;
};

// The nearest number of quarter turns, in the low bits, and what is left.
template <class V>
struct ReducedAngle {
  BitsOf<V> quadrant;
  V rest;
};

// For angles in [0, 2 pi].
template <class V>
NORMOPS_INLINE ReducedAngle<V> reduce_angle(V angle) {
  using F = Format<V>;
  constexpr Fusing kFused = Fusing::Always;
  const V half_pi_high = splat<V>(kIsFloat32<V> ? 0x1.921fb6p+0 : 0x1.921fb54442d18p+0);
  const V half_pi_low = splat<V>(kIsFloat32<V> ? -0x1.777a5cp-25 : 0x1.1a62633145c07p-54);
  const V rounded =
      multiply_add<kFused>(angle, splat<V>(0.6366197723675814), splat<V>(F::kRounder));
  const V back = F::kRounder - rounded;
  return {to_bits(rounded),
          multiply_add<kFused>(back, half_pi_low, multiply_add<kFused>(back, half_pi_high, angle))};
}

// Within 2 ulp.
template <class V>
NORMOPS_INLINE SineCosine<V> sine_cosine(ReducedAngle<V> angle) {
  using F = Format<V>;
  constexpr Fusing kFused = Fusing::Always;
  const V r = angle.rest;
  const V r2 = r * r;
  V odd_series;
  V cosine;
  if constexpr (kIsFloat32<V>) {
    odd_series = polynomial<kFused>(r2, -0.166666552, 0.00833215937, -0.000195151166);
    cosine = polynomial<kFused>(r2, 1, -0.5, 0.0416666195, -0.00138866797, 2.43833492e-05);
  } else {
    odd_series = polynomial<kFused>(r2, -1. / 6, 1. / 120, -1. / 5040, 1. / 362880, -1. / 39916800,
                                    1. / 6227020800, -1. / 1307674368000);
    cosine = polynomial<kFused>(r2, 1, -1. / 2, 1. / 24, -1. / 720, 1. / 40320, -1. / 3628800,
                                1. / 479001600, -1. / 87178291200, 1. / 20922789888000);
  }
  const V sine = multiply_add<kFused>(r * r2, odd_series, r);

  // Bit 0 of the quadrant swaps the two; bit 1 negates the sine, and the cosine a quadrant sooner.
  constexpr int kToSign = 8 * sizeof(ScalarOf<V>) - 2;
  const BitsOf<V> odd = angle.quadrant << (kToSign + 1);
  const BitsOf<V> sine_sign = (angle.quadrant << kToSign) & F::kSign;
  const auto swapped = reinterpret<IndexOf<V>>(odd) < 0;
  return {reinterpret<V>(to_bits(swapped ? cosine : sine) ^ sine_sign),
          reinterpret<V>(to_bits(swapped ? sine : cosine) ^ sine_sign ^ odd)};
}

}  // namespace normops
