// Numbers as integers of the same order, and the search for one of them by its leading bits.
#pragma once

#include "core/lanes.h"

namespace normops {

template <class S>
struct Keys {
  using Key = IndexOf<S>;

  static constexpr Key kInfinity = Format<S>::kExponent;
  static constexpr Key kNan = kInfinity + (Key{1} << (Format<S>::kMantissaBits - 1));
  static constexpr Key kNone = -kNan;  // below every number's
};

// The two zeros tie, and so do all NaNs, which beat every number. A `flip` of the sign bit reverses
// the order of the numbers.
template <class V>
NORMOPS_INLINE IndexOf<V> key_of(V x, BitsOf<ScalarOf<V>> flip = 0) {
  using K = Keys<ScalarOf<V>>;
  const auto size = reinterpret<IndexOf<V>>(magnitude(x));
  const IndexOf<V> number = reinterpret<IndexOf<V>>(to_bits(x) ^ flip) < 0 ? -size : size;
  return size > K::kInfinity ? IndexOf<V>{} + K::kNan : number;
}

template <class V>
NORMOPS_INLINE V value_of(IndexOf<V> key) {
  return key < 0 ? -reinterpret<V>(-key) : reinterpret<V>(key);
}

// With both its ends.
template <class S>
struct KeyRange {
  IndexOf<S> low, high;

  static NORMOPS_INLINE KeyRange none() { return {Keys<S>::kNan, Keys<S>::kNone}; }

  // Of a key or a vector of them. It is past width() for any that lies outside.
  template <class Bits, class Key>
  NORMOPS_INLINE Bits depth_of(Key key) const {
    return static_cast<BitsOf<S>>(high) - reinterpret<Bits>(key);
  }
  NORMOPS_INLINE BitsOf<S> width() const { return depth_of<BitsOf<S>>(low); }

  // The least shift of a depth that leaves it one of `bins` bins.
  NORMOPS_INLINE int shift_for(unsigned bins, int least = 0) const {
    int shift = least;
    while (width() >> shift >= bins) {
      ++shift;
    }
    return shift;
  }

  // Goes down the bins' weights until `remaining` is reached, takes those above off it, and gives
  // the keys of that bin.
  NORMOPS_INLINE KeyRange narrowed(const uint64_t* bins, int shift, uint64_t& remaining) const {
    BitsOf<S> bin = 0;
    for (; bins[bin] < remaining; ++bin) {
      remaining -= bins[bin];
    }
    const BitsOf<S> top = bin << shift;
    const BitsOf<S> bottom = smaller(top + ((BitsOf<S>{1} << shift) - 1), width());
    return {static_cast<IndexOf<S>>(high - bottom), static_cast<IndexOf<S>>(high - top)};
  }
};

template <class S>
NORMOPS_INLINE KeyRange<S> merge(KeyRange<S> a, KeyRange<S> b) {
  return {smaller(a.low, b.low), larger(a.high, b.high)};
}

// Where the weights, added from the highest key down, first reach a goal.
template <class S>
struct Crossing {
  IndexOf<S> key;
  uint64_t remaining;  // of the goal, after the higher keys
};

// Weights of 1, so that the goal k is reached at the k-th highest key.
struct Counts {};

}  // namespace normops
