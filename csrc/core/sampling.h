// Filtering a row of logits, and drawing from it, as searches for where a running weight crosses a
// goal. Weights are integers, so that their sums are the same in any order, and nothing is sorted.
//
// A device supplies the Row:
//
//   length()
//   ends()                          the range of its keys
//   top(k)                          that of its k highest, to which the calls below then keep
//   cross(range, masses, goal_of)   the Crossing of goal_of(total) among the keys in the range
//   index_of(key, n)                of the n-th element that has the key, from 0
//
// docs/sampling.md defines the draws by this file. A change to its arithmetic changes what users
// get from a stored seed.
#pragma once

#include "core/elementary.h"
#include "core/kernels.h"
#include "core/keys.h"
#include "core/philox.h"

namespace normops {

// Probabilities, as multiples of a unit that lets a whole row's sum fit in 62 bits. A mass is
// rounded down to an integer where it is added.
template <class S>
struct Masses {
  S half_peak, steepness, unit_bits;

  NORMOPS_INLINE Masses(IndexOf<S> peak, double temperature, int64_t length)
      : half_peak(value_of<S>(peak) / 2),
        steepness(static_cast<S>(2 * 1.4426950408889634 / temperature)),
        unit_bits(62) {
    for (; length > 0; length >>= 1) {
      unit_bits -= 1;
    }
  }

  // No product is fused, and no library is called, so every machine gives the same bits.
  template <class V>
  NORMOPS_INLINE V of(IndexOf<V> key) const {
    using F = Format<V>;
    const V exponent = larger(splat<V>(-64), (value_of<V>(key) * S{0.5} - half_peak) * steepness);
    const V rounded = exponent + (F::kRounder + F::kBias + unit_bits);
    const V r = exponent - (rounded - (F::kRounder + F::kBias + unit_bits));
    V series;
    if constexpr (kIsFloat32<V>) {
      series = polynomial<Fusing::Never>(r, 1, 0.693147004, 0.240222424, 0.0555073358,
                                         0.00967151299, 0.00132647296);
    } else {
      series = polynomial<Fusing::Never>(r * 0.6931471805599453, 1, 1, 1. / 2, 1. / 6, 1. / 24,
                                         1. / 120, 1. / 720, 1. / 5040, 1. / 40320, 1. / 362880,
                                         1. / 3628800, 1. / 39916800, 1. / 479001600);
    }
    return series * reinterpret<V>(to_bits(rounded) << F::kMantissaBits);
  }

  NORMOPS_INLINE uint64_t whole(IndexOf<S> key) const { return static_cast<int64_t>(of<S>(key)); }
};

// Whether a row with this highest key has probabilities.
template <class S>
NORMOPS_INLINE bool is_drawable(IndexOf<S> highest) {
  return highest > -Keys<S>::kInfinity && highest < Keys<S>::kInfinity;
}

template <class S>
NORMOPS_INLINE IndexOf<S> least_key_for(double min_p, IndexOf<S> peak, double temperature) {
  const double gap = logarithm<Fusing::Never>(log_argument(larger(min_p, 1e-300))) * temperature;
  const auto largest = static_cast<double>(value_of<S>(peak));
  const auto nearest = static_cast<S>(largest + gap);
  // Where subnormals count as 0, that could pass the peak.
  return smaller<IndexOf<S>>(key_of(nearest) + (nearest - largest < gap ? 1 : 0), peak);
}

// The keys that stay, which is all of them in a row that is not drawable. Dividing by the
// temperature keeps their order, so they are those of the unscaled logits.
template <class S, class Row>
NORMOPS_KERNEL_CODE KeyRange<S> kept_keys(Row& row, const Filters& filters) {
  const bool is_greedy = filters.temperature == 0;
  const bool has_top_k = !is_greedy && filters.top_k > 0 && filters.top_k < row.length();
  KeyRange<S> kept = has_top_k ? row.top(filters.top_k) : row.ends();
  if (!is_drawable<S>(kept.high)) {
    return {Keys<S>::kNone, kept.high};
  }
  if (is_greedy) {
    return {kept.high, kept.high};
  }
  if (filters.top_p < 1) {
    const auto goal_of = [&](uint64_t total) {
      const double share = std::ceil(filters.top_p * static_cast<double>(total));
      return smaller(larger<uint64_t>(static_cast<uint64_t>(share), 1), total);
    };
    kept.low =
        row.cross(kept, Masses<S>(kept.high, filters.temperature, row.length()), goal_of).key;
  }
  if (filters.min_p > 0) {
    kept.low = larger(kept.low, least_key_for<S>(filters.min_p, kept.high, filters.temperature));
  }
  return kept;
}

// What a row's logits become.
template <class S>
struct FilteredLogits {
  IndexOf<S> least_key;
  S divisor;
  int64_t only = -1;  // the one index that stays whatever its key, or -1

  template <class Row>
  NORMOPS_KERNEL_CODE FilteredLogits(Row& row, KeyRange<S> kept, double temperature)
      : least_key(kept.low), divisor(temperature == 0 ? 1 : static_cast<S>(temperature)) {
    if (temperature == 0 && is_drawable<S>(kept.high)) {
      least_key = Keys<S>::kNan;
      only = row.index_of(kept.high, 0);
    }
  }

  template <class V>
  NORMOPS_INLINE V of(V x) const {
    return key_of(x) >= least_key ? x / divisor : splat<V>(-INFINITY);
  }
};

// The tokens line up from the most probable down, with ties by index, and 64 random bits point at
// one place in their total mass.
template <class S, class Row>
NORMOPS_KERNEL_CODE int64_t draw(Row& row, KeyRange<S> kept, double temperature, uint64_t seed,
                                 uint64_t step) {
  if (!is_drawable<S>(kept.high)) {
    return SampleArgs::kNoToken;
  }
  Crossing<S> crossing{kept.high, 1};
  uint64_t mass = 1;
  if (temperature != 0) {
    const PhiloxBlock<double> noise = philox<double>(seed, {step, 0});
    const auto goal_of = [fraction = noise.word[0] | noise.word[1] << 32](uint64_t total) {
      return static_cast<uint64_t>(static_cast<__uint128_t>(fraction) * total >> 64) + 1;
    };
    const Masses<S> masses(kept.high, temperature, row.length());
    crossing = row.cross(kept, masses, goal_of);
    mass = masses.whole(crossing.key);
  }
  return row.index_of(crossing.key, (crossing.remaining - 1) / mass);
}

}  // namespace normops
