// Summing and writing bfloat16 with channels last as even and odd channels (see simd/alternate.h),
// which takes up to a quarter less time.
#pragma once

#include <new>

#include "core/states/sums.h"
#include "cpu/walk/buffers.h"

namespace normops::cpu::NORMOPS_ISA {

// The channels in the lanes of an AlternatePosition.
template <class V>
struct AlternateChannels {
  int64_t first;
  bool odd;

  NORMOPS_INLINE V read(const ScalarOf<V>* per_channel) const {
    const V lower = load(per_channel + first);
    const V upper = load(per_channel + first + kWidth<V>);
    return odd ? unzip<1>(lower, upper) : unzip<0>(lower, upper);
  }
};

// The parameters are sorted into a table first. That needs enough pixels to pay for it, and few
// enough channels to stay near the L1 cache.
template <class V>
bool should_alternate_channels(const Tile& tile) {
  constexpr int64_t kLeastPixels = 32;
  constexpr int64_t kMostChannels = 2048;
  return tile.columns % (2 * kWidth<V>) == 0 && tile.columns <= kMostChannels &&
         tile.rows >= kLeastPixels;
}

// Adds each channel's elements to `sums`, and their squares to `squares`. Meanwhile, those hold the
// even channels of each strip and then the odd ones.
template <class T, class V = VectorFor<T>>
NORMOPS_INLINE void sum_alternate_channels(const Tile tile, const T* input, float* sums,
                                           float* squares) {
  using BothVectors = Vector<uint16_t, 2 * kWidth<V>>;
  const auto reorder = [&](void (*change)(V(&)[2])) NORMOPS_BODY {
    for (float* totals : {sums, squares}) {
      for (float* strip = totals; strip < totals + tile.columns; strip += 2 * kWidth<V>) {
        V both[] = {load(strip), load(strip + kWidth<V>)};  // NOLINT(misc-const-correctness)
        change(both);
        store(strip, both[0]);
        store(strip + kWidth<V>, both[1]);
      }
    }
  };
  reorder([](V(&both)[2]) { deinterleave(both); });
  for_each_column_slice<BothVectors>(tile, [&](const auto& slice, int64_t strip) NORMOPS_BODY {
    using Both = std::array<SumPair<V>, 2>;
    const Both found = slice.reduce(Both{}, [&](Both own, Position at) NORMOPS_BODY {
      look_ahead<Cache::L2, T, sizeof(V)>(input, at);
      return array_of<2>([&](int odd) NORMOPS_BODY {
        return add_with_square(own[odd], load_alternate(input + at.offset, odd != 0));
      });
    });
    unrolled<2>([&](int odd) NORMOPS_BODY {
      const int64_t first = (2 * strip + odd) * kWidth<V>;
      store(sums + first, load(sums + first) + found[odd].first);
      store(squares + first, load(squares + first) + found[odd].second);
    });
  });
  reorder([](V(&both)[2]) { interleave(both); });
}

// formula_for(channels) gives a function of the buffers and a position.
template <class Io, class FormulaFor>
NORMOPS_INLINE void write_alternate_channels(const Tile tile, const Io& io,
                                             const FormulaFor& formula_for) {
  using V = typename Io::V;
  using BothVectors = Vector<uint16_t, 2 * kWidth<V>>;
  using Formula = decltype(formula_for(AlternateChannels<V>{}));
  const int64_t vectors = tile.columns / kWidth<V>;
  const Scratch scratch(vectors * sizeof(Formula));
  auto* table = scratch.as<Formula>();
  for (int64_t i = 0; i < vectors; ++i) {
    new (table + i) Formula(formula_for(AlternateChannels<V>{i / 2 * 2 * kWidth<V>, i % 2 != 0}));
  }
  const auto write = [&](const auto& slice, int64_t strip) NORMOPS_BODY {
    const std::array formulas{table[2 * strip], table[2 * strip + 1]};
    slice.for_each_run([&](const auto& run) NORMOPS_BODY {
      io.write_alternate_rows(run, tile.stride, [&](AlternatePosition at) NORMOPS_BODY {
        return formulas[at.odd](io, at);
      });
    });
  };
  for_each_column_slice<BothVectors, kCrowdedRows>(tile, write);
}

}  // namespace normops::cpu::NORMOPS_ISA
