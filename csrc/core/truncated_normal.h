// TensorFlow's truncated normal stream, as docs/random.md defines it.
#pragma once

#include "core/elementary.h"
#include "core/philox.h"

namespace normops {

template <class V>
struct Stream {
  // Values in a group, and candidates in a block.
  static constexpr int kGroupSize = kIsFloat32<V> ? 4 : 2;
  // Groups start 64 * kGroupSize counter steps apart.
  static constexpr int kGroupShift = kIsFloat32<V> ? 8 : 7;
  static constexpr ScalarOf<V> kBound = 2;
  // Nearer to the bound than this, our polynomials might decide otherwise than TensorFlow's libm.
  static constexpr ScalarOf<V> kDoubt = static_cast<ScalarOf<V>>(kIsFloat32<V> ? 0x1p-18 : 0x1p-46);
};

// The two uniform numbers behind a Box-Muller pair.
template <class V>
struct Uniforms {
  V u, angle;
};

template <class V>
NORMOPS_INLINE V mantissa_fraction(BitsOf<V> bits) {
  return reinterpret<V>((bits & Format<V>::kMantissa) | Format<V>::kOne) - splat<V>(1);
}

template <class V>
NORMOPS_INLINE Uniforms<V> uniforms(const PhiloxBlock<V>& block, [[maybe_unused]] int pair) {
  const V least = splat<V>(1e-7);
  if constexpr (kIsFloat32<V>) {
    // For all 2^23 fractions, this equals the product with 2 pi taken in double and then rounded.
    const V turn = mantissa_fraction<V>(block.word[2 * pair + 1]);
    const V angle =
        multiply_add<Fusing::Always>(turn, splat<V>(0x1.921fb6p+2), turn * -0x1.777a5cp-23F);
    return {larger(mantissa_fraction<V>(block.word[2 * pair]), least), angle};
  } else {
    const auto fraction_from = [&](int i) NORMOPS_BODY {
      return mantissa_fraction<V>(block.word[i] << 32 | (block.word[i + 1] & 0xFFFFFFFFU));
    };
    return {larger(fraction_from(0), least), fraction_from(2) * 6.283185307179586};
  }
}

template <class V>
struct Candidates {
  V value[Stream<V>::kGroupSize];
};

// Box-Muller's point for a pair of candidates, before the polynomials.
template <class V>
struct PolarPoint {
  LogArgument<V> u;
  ReducedAngle<V> angle;
};

template <class V>
NORMOPS_INLINE PolarPoint<V> polar_point(const PhiloxBlock<V>& block, int pair) {
  const Uniforms<V> source = uniforms(block, pair);
  return {log_argument(source.u), reduce_angle(source.angle)};
}

template <class V>
NORMOPS_INLINE V radius_of(LogArgument<V> u) {
  return square_root(logarithm<Fusing::Always>(u) * splat<V>(-2));
}

template <class V>
NORMOPS_INLINE void set_pair(Candidates<V>& drawn, int pair, V radius, ReducedAngle<V> angle) {
  const SineCosine<V> direction = sine_cosine(angle);
  drawn.value[2 * pair] = direction.sine * radius;
  drawn.value[2 * pair + 1] = direction.cosine * radius;
}

template <class V>
NORMOPS_INLINE V distance_to_bound(V candidate) {
  return magnitude(magnitude(candidate) - Stream<V>::kBound);
}

// One candidate again, with each function taken in double and then rounded.
template <class S>
NORMOPS_INLINE S precise_candidate(const PhiloxBlock<S>& block, int position) {
  const Uniforms<S> source = uniforms(block, position / 2);
  const double angle = source.angle;
  const S radius = square_root(static_cast<S>(std::log(static_cast<double>(source.u))) * -2);
  return static_cast<S>(position % 2 == 0 ? std::sin(angle) : std::cos(angle)) * radius;
}

// The block's candidates, each on the side of the bound where TensorFlow has it.
template <class S>
NORMOPS_INLINE Candidates<S> settled_candidates(const PhiloxBlock<S>& block) {
  Candidates<S> drawn;
  for (int pair = 0; pair < Stream<S>::kGroupSize / 2; ++pair) {
    const PolarPoint<S> point = polar_point(block, pair);
    set_pair(drawn, pair, radius_of(point.u), point.angle);
  }
  for (int i = 0; i < Stream<S>::kGroupSize; ++i) {
    if (distance_to_bound(drawn.value[i]) < Stream<S>::kDoubt) {
      drawn.value[i] = precise_candidate(block, i);
    }
  }
  return drawn;
}

// Appends `value` to the group if it is within the bound and there is room. No slot is chosen by
// a variable index, which GPU registers do not allow.
template <class V>
NORMOPS_INLINE void offer(Candidates<V>& group, IndexOf<V>& filled, V value) {
  for (int slot = 0; slot < Stream<V>::kGroupSize; ++slot) {
    group.value[slot] = filled == slot ? value : group.value[slot];
  }
  filled = magnitude(value) < Stream<V>::kBound ? filled + 1 : filled;
}

// The whole group whose first block is at `counter`. This is the definition of the stream.
template <class S>
NORMOPS_INLINE Candidates<S> draw_group(uint64_t key, Counter counter) {
  Candidates<S> group{};
  IndexOf<S> filled = 0;
  for (uint32_t step = 0; filled < Stream<S>::kGroupSize; ++step) {
    for (const S value : settled_candidates(philox<S>(key, counter.plus(step))).value) {
      offer(group, filled, value);
    }
  }
  return group;
}

}  // namespace normops
