// Moving values between lanes.
#pragma once

#include "cpu/simd/vector.h"

namespace normops::cpu::NORMOPS_ISA {

template <class Pattern, class V, size_t... kLane>
NORMOPS_INLINE V shuffle(V a, V b, std::index_sequence<kLane...> /*lanes*/) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::source(kLane, kWidth<V>)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Pattern::source(kLane, kWidth<V>)...});
#endif
}

// Lane i of the result is lane Pattern::source(i, width) of `a` followed by `b`.
template <class Pattern, class V>
NORMOPS_INLINE V shuffle(V a, V b) {
  return shuffle<Pattern>(a, b, std::make_index_sequence<kWidth<V>>{});
}

// Lane i of the result is lane sources[i] of `x`.
template <class V, class Index>
NORMOPS_INLINE V permute(V x, Index sources) {
#ifdef __clang__
  return from_lanes<V>([&](int lane) NORMOPS_BODY { return x[sources[lane]]; });
#else
  return __builtin_shuffle(x, sources);
#endif
}

template <int kDistance>
struct Butterfly {
  static constexpr int source(int lane, int /*width*/) { return lane ^ kDistance; }
};

// Alternates the lanes of the two vectors' low (0) or high (1) halves.
template <int kHalf>
struct Zip {
  static constexpr int source(int lane, int width) {
    return lane % 2 * width + kHalf * width / 2 + lane / 2;
  }
};

// The even (0) or odd (1) lanes of one vector, then of the other.
template <int kOdd>
struct Unzip {
  static constexpr int source(int lane, int /*width*/) { return 2 * lane + kOdd; }
};

// Alternates the even (0) or odd (1) blocks of kBlock lanes of the two vectors.
template <int kBlock, int kOdd>
struct SwapBlocks {
  static constexpr int source(int lane, int width) {
    return (lane & kBlock ? width - kBlock : 0) + lane + kOdd * kBlock;
  }
};

// Transposes a square of vectors, by swapping ever smaller off-diagonal blocks.
template <class V, int kBlock = kWidth<V> / 2>
NORMOPS_INLINE void transpose(V (&rows)[kWidth<V>]) {
#pragma GCC unroll 16
  for (int row = 0; row < kWidth<V>; ++row) {
    if ((row & kBlock) == 0) {
      const V upper = rows[row];
      const V lower = rows[row + kBlock];
      rows[row] = shuffle<SwapBlocks<kBlock, 0>>(upper, lower);
      rows[row + kBlock] = shuffle<SwapBlocks<kBlock, 1>>(upper, lower);
    }
  }
  if constexpr (kBlock > 1) {
    transpose<V, kBlock / 2>(rows);
  }
}

// Reorders the vectors in place to hold lane 0 of each, then lane 1 of each, and so on.
template <class V, int kCount>
NORMOPS_INLINE void interleave(V (&vectors)[kCount]) {
  for (int span = 1; span < kCount; span *= 2) {
    V zipped[kCount];
    for (int i = 0; i < kCount / 2; ++i) {
      zipped[2 * i] = shuffle<Zip<0>>(vectors[i], vectors[i + kCount / 2]);
      zipped[2 * i + 1] = shuffle<Zip<1>>(vectors[i], vectors[i + kCount / 2]);
    }
    for (int i = 0; i < kCount; ++i) {
      vectors[i] = zipped[i];
    }
  }
}

// The inverse of `interleave`.
template <class V, int kCount>
NORMOPS_INLINE void deinterleave(V (&vectors)[kCount]) {
  for (int span = 1; span < kCount; span *= 2) {
    V unzipped[kCount];
    for (int i = 0; i < kCount / 2; ++i) {
      unzipped[i] = shuffle<Unzip<0>>(vectors[2 * i], vectors[2 * i + 1]);
      unzipped[i + kCount / 2] = shuffle<Unzip<1>>(vectors[2 * i], vectors[2 * i + 1]);
    }
    for (int i = 0; i < kCount; ++i) {
      vectors[i] = unzipped[i];
    }
  }
}

// Applies `combine` to the matching vectors of two structs that consist of nothing but vectors.
template <class V, class State, class Combine>
NORMOPS_INLINE State fieldwise(const State& a, const State& b, const Combine& combine) {
  struct Fields {
    V field[sizeof(State) / sizeof(V)];
  };
  auto result = reinterpret<Fields>(a);
  const auto other = reinterpret<Fields>(b);
#pragma GCC unroll 8
  for (size_t i = 0; i < sizeof(State) / sizeof(V); ++i) {
    result.field[i] = combine(result.field[i], other.field[i]);
  }
  return reinterpret<State>(result);
}

}  // namespace normops::cpu::NORMOPS_ISA
