// The loop that writes a result. It alone aligns, prefetches and streams the stores.
#pragma once

#include "core/activation.h"
#include "cpu/stages/operands.h"
#include "cpu/stages/table.h"

namespace normops::cpu::NORMOPS_ISA {

enum class Storing : uint8_t {
  Plain,
  Aligned,  // after a partial step, which only a long run is worth
  Streamed,
};

// Writes value(element, its Place) for `count` adjacent elements. The result may overwrite an
// input. With kInAnyOrder, `value` must ignore the place. fetch(offset, elements) prefetches.
template <bool kInAnyOrder, class In, class Result, class Fetch, class Value>
NORMOPS_INLINE void write_run(In in, Result* result, int64_t count, Storing storing,
                              const Fetch& fetch, const Value& value) {
  using V = typename In::V;
  constexpr int64_t kRun = kRunSteps * kWidth<V>;
  constexpr bool kAlternates = kInAnyOrder && In::template kAlternates<Result>;
  int64_t next = 0;
  if (__builtin_expect(storing != Storing::Plain || count < kWidth<V>, 0)) {
    constexpr int64_t kLine = kCacheLine / sizeof(Result);
    const int64_t lead = (kLine - elements_past_multiple<kCacheLine>(result)) % kLine;
    const int64_t stop = count < lead + kWidth<V> ? count : lead;
#pragma GCC unroll 1
    for (; next < stop; next += lanes_for<V>(stop - next)) {
      const int lanes = lanes_for<V>(stop - next);
      store(result + next, value(in.read(next, lanes), Place{next, lanes}), lanes);
    }
  }
  const int64_t runs_end = next + (count - next) / kRun * kRun;
  // The last vector reaches back to be whole, and so is computed before anything is stored there.
  const int64_t last = count - kWidth<V>;
  const V tail = runs_end < count ? value(in.read(last), Place{last, kWidth<V>}) : V{};
#pragma GCC unroll 1
  for (; next < runs_end; next += kRun) {
    fetch(next, kRun);
    const auto elements = in.template read_run<kAlternates>(next);
    const auto values = array_of<kRunSteps>([&](int i) NORMOPS_BODY {
      return value(elements[i], Place{next + i * kWidth<V>, kWidth<V>});
    });
    if (__builtin_expect(storing == Storing::Streamed, 0)) {
      store_run<kAlternates>(result + next, values, /*streams=*/true);
    } else {
      store_run<kAlternates>(result + next, values, /*streams=*/false);
    }
  }
  if (runs_end < count) {
#pragma GCC unroll 1
    for (; next < last; next += kWidth<V>) {
      store(result + next, value(in.read(next), Place{next, kWidth<V>}));
    }
    store(result + last, tail);
  }
}

// Calls visit(outer, step, in_any_order, value) for each run, with the last two as in write_run.
template <class V, class Formula, class Visit, class... Givens>
NORMOPS_INLINE void for_each_run(const Tile& tile, const Formula& formula, const Visit& visit,
                                 Givens... givens) {
  const Geometry shape = tile.shape;
  const auto value_from = [&](auto... given) NORMOPS_BODY {
    return [&formula, given...](Element<V> element, Place place)
               NORMOPS_BODY { return formula(element, given(place)...); };
  };
  if (tile.is_rows) {
    for (int64_t row = 0; row < shape.outer; ++row) {
      visit(row, 0, std::bool_constant<!(Givens::kVariesAlongRows || ...)>{},
            value_from(givens.along_row(row)...));
    }
    return;
  }
  for (int64_t outer = 0; outer < shape.outer; ++outer) {
    for (int64_t step = 0; step < shape.reduced; ++step) {
      visit(outer, step, std::false_type{},
            value_from(givens.across_columns(outer * shape.inner, step)...));
    }
  }
}

template <class In, class Result, class Formula, class... Givens>
__attribute__((noinline)) void write_tile(const Tile tile, const Formula formula,
                                          Givens... givens) {
  using V = typename In::V;
  const int64_t length = run_length(tile);
  // Streaming leaves the path from memory idle. Whole rows are in cache, so the next tile can use
  // it.
  const bool fetches_next = tile.streams && tile.is_rows && tile.is_whole;
  const int64_t source_ahead = fetches_next ? to_next_tile(tile) : near_distance(tile, tile.source);
  const int64_t grad_ahead = fetches_next ? tile.shape.elements() : near_distance(tile, tile.grad);
  const int64_t result_ahead = near_distance(tile, tile.result);
  Storing storing = tile.is_rows && length >= 64 * kWidth<V> ? Storing::Aligned : Storing::Plain;
  storing = tile.streams ? Storing::Streamed : storing;
  const auto write = [&](int64_t outer, int64_t step, auto in_any_order,
                         const auto& value) NORMOPS_BODY {
    const In in = In::at(tile, outer, step);
    auto* result = Tile::at<Result>(tile.result, outer, step);
    // A streamed result must not be fetched, and GCC would move a prefetch out of a branch.
    const auto* fetched = tile.streams ? reinterpret_cast<const Result*>(in.source) : result;
    const auto fetch = [&](int64_t next, int64_t count) NORMOPS_BODY {
      in.template fetch<Cache::L1>(next + source_ahead, next + grad_ahead, count);
      prefetch<Cache::L1>(fetched, next + result_ahead, count);
    };
    write_run<in_any_order.value>(in, result, length, storing, fetch, value);
  };
  for_each_run<V>(tile, formula, write, givens...);
}

// An activation, as the last step for `count` values. It may read a gradient, and writes `to`. It
// is called through a pointer, so that it is compiled once for all the formulas that lead to it.
// Being bound by arithmetic, it has time to prefetch as much of the source, from `upcoming` on.
template <class S>
struct LastStep {
  void (*run)(const S* values, const void* grad, void* to, int64_t count, Storing storing,
              Upcoming upcoming, Ramp<S> ramp);
  Ramp<S> ramp;
};

// Hands the formula's values to `last` a block at a time, which stays in the L1 cache.
template <class Source, class Formula, class... Givens>
__attribute__((noinline)) void write_through(const Tile tile, LastStep<Compute<Source>> last,
                                             const Formula formula, Givens... givens) {
  using In = Inputs<Source, Absent>;
  using V = typename In::V;
  constexpr int64_t kBlock = 512;
  alignas(kCacheLine) Compute<Source> values[kBlock];
  const int64_t length = run_length(tile);
  const int64_t ahead = near_distance(tile, tile.source);
  const auto write = [&](int64_t outer, int64_t step, auto /*in_any_order*/,
                         const auto& value) NORMOPS_BODY {
    for (int64_t first = 0; first < length; first += kBlock) {
      const int64_t count = std::min(kBlock, length - first);
      write_run</*kInAnyOrder=*/false>(
          In::at(tile, outer, step).moved(first, 0), values, count, Storing::Plain,
          [](int64_t /*next*/, int64_t /*count*/) {},
          [&](Element<V> element, Place place)
              NORMOPS_BODY { return value(element, Place{first + place.offset, place.lanes}); });
      last.run(values, tile.grad.address(outer, step, first),
               tile.result.address(outer, step, first), count,
               tile.streams ? Storing::Streamed : Storing::Plain,
               {static_cast<const std::byte*>(tile.source.address(outer, step, first + ahead)), 0,
                sizeof(Source)},
               last.ramp);
    }
  };
  for_each_run<V>(tile, formula, write, givens...);
}

}  // namespace normops::cpu::NORMOPS_ISA
