// Moving values between lanes.
#pragma once

#include <array>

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

// Alternates the lanes of the low (0) or high (1) halves of the two vectors' blocks.
template <int kBlock, int kHalf>
struct Zip {
  static constexpr int source(int lane, int width) {
    return lane % 2 * width + lane / kBlock * kBlock + (kHalf * kBlock + lane % kBlock) / 2;
  }
};

// Alternates the lanes of one vector's two halves.
struct ZipHalves {
  static constexpr int source(int lane, int width) { return lane % 2 * (width / 2) + lane / 2; }
};

// Each block gets the even (0) or odd (1) lanes of that block of one vector, then of the other.
template <int kBlock, int kOdd>
struct Unzip {
  static constexpr int source(int lane, int width) {
    return lane % kBlock / (kBlock / 2) * width + lane / kBlock * kBlock + 2 * lane % kBlock + kOdd;
  }
};

// Each block gets its even lanes, and then its odd ones.
template <int kBlock>
struct EvenThenOdd {
  static constexpr int source(int lane, int /*width*/) {
    return lane / kBlock * kBlock + 2 * lane % kBlock + 2 * (lane % kBlock) / kBlock;
  }
};

// With AVX2, GCC would make two slow permutations and a blend of a whole-vector Unzip.
template <int kOdd, class V>
NORMOPS_INLINE V unzip(V a, V b) {
  if constexpr (sizeof(V) == 32) {
    const auto quarters = reinterpret<Vector<double, 4>>(shuffle<Unzip<kWidth<V> / 2, kOdd>>(a, b));
    return reinterpret<V>(shuffle<ZipHalves>(quarters, quarters));
  } else {
    return shuffle<Unzip<kWidth<V>, kOdd>>(a, b);
  }
}

// Alternates the even (0) or odd (1) blocks of kBlock lanes of the two vectors.
template <int kBlock, int kOdd>
struct SwapBlocks {
  static constexpr int source(int lane, int width) {
    return (lane & kBlock ? width - kBlock : 0) + lane + kOdd * kBlock;
  }
};

// Within blocks of this size, every instruction set zips in one step.
inline constexpr int kBlockBytes = 16;

// Transposes the squares that lie in the same kCount lanes of each vector.
template <class V, int kCount>
NORMOPS_INLINE void transpose_blocks(V* rows) {
  static_assert(kCount == 2 || kCount == 4);
  unrolled<kCount / 2>([&](int /*round*/) NORMOPS_BODY {
    V next[kCount];
    unrolled<kCount / 2>([&](int i) NORMOPS_BODY {
      next[2 * i] = shuffle<Zip<kCount, 0>>(rows[i], rows[i + kCount / 2]);
      next[2 * i + 1] = shuffle<Zip<kCount, 1>>(rows[i], rows[i + kCount / 2]);
    });
    unrolled<kCount>([&](int i) NORMOPS_BODY { rows[i] = next[i]; });
  });
}

// Transposes a square of vectors, by swapping ever smaller off-diagonal blocks down to kBlockBytes.
template <class V, int kBlock = kWidth<V> / 2>
NORMOPS_INLINE void transpose(V (&rows)[kWidth<V>]) {
  constexpr int kSmall = kBlockBytes / sizeof(ScalarOf<V>);
  if constexpr (kBlock >= kSmall) {
    unrolled<kWidth<V> / 2>([&](int pair) NORMOPS_BODY {
      const int row = pair / kBlock * 2 * kBlock + pair % kBlock;
      const V upper = shuffle<SwapBlocks<kBlock, 0>>(rows[row], rows[row + kBlock]);
      rows[row + kBlock] = shuffle<SwapBlocks<kBlock, 1>>(rows[row], rows[row + kBlock]);
      rows[row] = upper;
    });
    transpose<V, kBlock / 2>(rows);
  } else {
    unrolled<kWidth<V> / kSmall>(
        [&](int i) NORMOPS_BODY { transpose_blocks<V, kSmall>(rows + i * kSmall); });
  }
}

// Which elements the lanes of one in a sequence of vectors hold.
template <class V>
NORMOPS_INLINE IndexOf<V> element_numbers(int vector) {
  return lane_numbers<V>() + vector * kWidth<V>;
}

// Reorders the vectors in place to hold lane 0 of each, then lane 1 of each, and so on.
//
// An odd count shares no factor with the width, so each vector's elements go to lanes that are all
// different. One permutation of each then leaves only blends, which are cheap.
template <class V, int kCount>
NORMOPS_INLINE void interleave(V (&vectors)[kCount]) {
  if constexpr (kCount % 2 == 0) {
    V halves[2][kCount / 2];
    unrolled<kCount>([&](int i) NORMOPS_BODY { halves[i % 2][i / 2] = vectors[i]; });
    interleave(halves[0]);
    interleave(halves[1]);
    unrolled<kCount / 2>([&](int i) NORMOPS_BODY {
      vectors[2 * i] = shuffle<Zip<kWidth<V>, 0>>(halves[0][i], halves[1][i]);
      vectors[2 * i + 1] = shuffle<Zip<kWidth<V>, 1>>(halves[0][i], halves[1][i]);
    });
  } else if constexpr (kCount > 1) {
    V placed[kCount];
    unrolled<kCount>([&](int from) NORMOPS_BODY {
      IndexOf<V> sources{};
      unrolled<kCount>([&](int to) NORMOPS_BODY {
        const IndexOf<V> elements = element_numbers<V>(to);
        sources = elements % kCount == from ? elements / kCount : sources;
      });
      placed[from] = permute(vectors[from], sources);
    });
    unrolled<kCount>([&](int to) NORMOPS_BODY {
      unrolled<kCount>([&](int from) NORMOPS_BODY {
        vectors[to] = element_numbers<V>(to) % kCount == from ? placed[from] : vectors[to];
      });
    });
  }
}

// The inverse of `interleave`.
template <class V, int kCount>
NORMOPS_INLINE void deinterleave(V (&vectors)[kCount]) {
  if constexpr (kCount % 2 == 0) {
    V halves[2][kCount / 2];
    unrolled<kCount / 2>([&](int i) NORMOPS_BODY {
      halves[0][i] = unzip<0>(vectors[2 * i], vectors[2 * i + 1]);
      halves[1][i] = unzip<1>(vectors[2 * i], vectors[2 * i + 1]);
    });
    deinterleave(halves[0]);
    deinterleave(halves[1]);
    unrolled<kCount>([&](int i) NORMOPS_BODY { vectors[i] = halves[i % 2][i / 2]; });
  } else if constexpr (kCount > 1) {
    V placed[kCount]{};
    unrolled<kCount>([&](int to) NORMOPS_BODY {
      unrolled<kCount>([&](int from) NORMOPS_BODY {
        placed[to] = element_numbers<V>(from) % kCount == to ? vectors[from] : placed[to];
      });
    });
    unrolled<kCount>([&](int to) NORMOPS_BODY {
      vectors[to] = permute(placed[to], (lane_numbers<V>() * kCount + to) % kWidth<V>);
    });
  }
}

// The size of a vector, or of a struct of nothing but vectors, in vectors.
template <class State>
inline constexpr int kFieldCount = sizeof(State) / NORMOPS_VECTOR_BYTES;

// One lane of each vector in such a struct.
template <template <class> class State, class V>
NORMOPS_INLINE State<ScalarOf<V>> lane_of(const State<V>& state, int lane) {
  constexpr int kFields = kFieldCount<State<V>>;
  const auto fields = reinterpret<std::array<V, kFields>>(state);
  ScalarOf<V> scalars[kFields];
  unrolled<kFields>([&](int field) NORMOPS_BODY { scalars[field] = fields[field][lane]; });
  return reinterpret<State<ScalarOf<V>>>(scalars);
}

// Applies `combine` to the matching vectors of two such structs.
template <class V, class State, class Combine>
NORMOPS_INLINE State fieldwise(const State& a, const State& b, const Combine& combine) {
  struct Fields {
    V field[kFieldCount<State>];
  };
  auto result = reinterpret<Fields>(a);
  const auto other = reinterpret<Fields>(b);
#pragma GCC unroll 8
  for (int i = 0; i < kFieldCount<State>; ++i) {
    result.field[i] = combine(result.field[i], other.field[i]);
  }
  return reinterpret<State>(result);
}

}  // namespace normops::cpu::NORMOPS_ISA
