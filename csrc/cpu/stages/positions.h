// Operands that have a value for each position along the strands, and the sums that are their
// gradients.
#pragma once

#include "core/states/sums.h"
#include "cpu/stages/fold.h"
#include "cpu/stages/write.h"

namespace normops::cpu::NORMOPS_ISA {

// From a tile's first step on. Loops take it as they take Entries.
template <class V>
struct ByPosition {
  static constexpr bool kVariesAlongRows = true;

  const ScalarOf<V>* data;
  // Of an index. It is 0 for a constant, which then needs neither a loop of its own nor room.
  int64_t mask;

  NORMOPS_INLINE auto along_row(int64_t /*strand*/) const {
    return [own = *this](Place place)
               NORMOPS_BODY { return load(own.data + (place.offset & own.mask), place.lanes); };
  }

  NORMOPS_INLINE auto across_columns(int64_t /*first*/, int64_t step) const {
    return [own = splat<V>(data[step & mask])](Place /*place*/) NORMOPS_BODY { return own; };
  }
};

// The steps themselves, counted from a tile's first.
template <class V>
struct Steps {
  static constexpr bool kVariesAlongRows = true;

  NORMOPS_INLINE auto along_row(int64_t /*strand*/) const {
    return [](Place place) NORMOPS_BODY {
      return __builtin_convertvector(lane_numbers<V>(), V) + splat<V>(place.offset);
    };
  }

  NORMOPS_INLINE auto across_columns(int64_t /*first*/, int64_t step) const {
    return [own = splat<V>(step)](Place /*place*/) NORMOPS_BODY { return own; };
  }
};

// An operand plus an offset, in the compute type. It is copied only if it is not that already.
template <class V>
class PositionValues {
 public:
  using S = ScalarOf<V>;

  PositionValues(const Problem& problem, Input<Role::PerPosition> operand, S if_absent, S offset)
      : constant_(splat<V>(if_absent)),
        length_(problem.geometry.reduced),
        sample_strands_(problem.sample_strands()),
        is_copied_(operand && (size_of(operand.dtype) != sizeof(S) || offset != 0)),
        copy_(is_copied_ ? problem.samples * length_ * sizeof(S) : 0),
        data_(is_copied_ ? copy_.as<S>() : static_cast<const S*>(operand.data)) {
    with_dtype(operand.dtype, [&](auto element) {
      using T = decltype(element);
      if constexpr (std::is_same_v<Compute<T>, S>) {
        fill(static_cast<const T*>(operand.data), is_copied_ ? problem.samples * length_ : 0,
             offset);
      }
    });
  }

  ByPosition<V> of(const Tile& tile) const {
    if (data_ == nullptr) {
      return {reinterpret_cast<const S*>(&constant_), 0};
    }
    return {data_ + tile.first_strand / sample_strands_ * length_ + tile.first_step, -1};
  }

 private:
  template <class From>
  void fill(const From* from, int64_t count, S offset) const {
    write_run</*kInAnyOrder=*/false>(
        Inputs<From, Absent>{from, nullptr}, copy_.as<S>(), count, Storing::Plain,
        [](int64_t /*next*/, int64_t /*count*/) {},
        [offset](Element<V> element, Place /*place*/) NORMOPS_BODY { return element.x + offset; });
  }

  V constant_;
  int64_t length_, sample_strands_;
  bool is_copied_;
  Scratch copy_;
  const S* data_;
};

// A tile's share of its batch's two sums. One that is not wanted has no room.
template <class V>
class PositionSums {
 public:
  PositionSums(const Tile& tile, bool wants_first, bool wants_second)
      : first_(wants_first ? static_cast<S*>(tile.memory.data) : nullptr),
        second_(wants_second ? static_cast<S*>(tile.memory.data) + tile.memory.pitch : nullptr) {}

  NORMOPS_INLINE void add(Place place, SumPair<V> terms, bool opens) const {
    const auto add_to = [&](S* sums, V more) NORMOPS_BODY {
      if (sums != nullptr) {
        S* own = sums + place.offset;
        store(own, opens ? more : load(own, place.lanes) + more, place.lanes);
      }
    };
    add_to(first_, terms.first);
    add_to(second_, terms.second);
  }

 private:
  using S = ScalarOf<V>;

  S *first_, *second_;
};

// A band of rows at a time, with the sums of a run of positions in registers.
template <class In, class V, class Absorb, class Given>
__attribute__((noinline)) void sum_down_rows(const Tile tile, const PositionSums<V> sums,
                                             const Absorb absorb, Given given) {
  constexpr int64_t kBand = 32;
  constexpr int64_t kRun = kRunSteps * kWidth<V>;
  const int64_t length = tile.shape.reduced;
  const int64_t source_stride = tile.source.outer_stride;
  const int64_t grad_stride = tile.grad.outer_stride;
  for (int64_t first = 0; first < tile.shape.outer; first += kBand) {
    const int64_t end = std::min(first + kBand, tile.shape.outer);
    const auto sum_at = [&](int64_t offset, auto steps, int lanes) NORMOPS_BODY {
      auto totals =
          array_of<steps.value>([](int /*i*/) NORMOPS_BODY { return SumPair<V>::none(); });
#pragma GCC unroll 1
      for (int64_t row = first; row < end; ++row) {
        const In in = In::at(tile, 0, 0).moved(row * source_stride, row * grad_stride);
        const auto own = given.spread(row);
        unrolled<steps.value>([&](int i) NORMOPS_BODY {
          totals[i] = absorb(totals[i], in.read(offset + i * kWidth<V>, lanes), own);
        });
      }
      unrolled<steps.value>([&](int i) NORMOPS_BODY {
        sums.add({offset + i * kWidth<V>, lanes}, totals[i], tile.opens_batch && first == 0);
      });
    };
    int64_t next = 0;
    for (; next + kRun <= length; next += kRun) {
      sum_at(next, std::integral_constant<int, kRunSteps>{}, kWidth<V>);
    }
    for (; next < length; next += kWidth<V>) {
      sum_at(next, std::integral_constant<int, 1>{}, lanes_for<V>(length - next));
    }
  }
}

// Each position's elements are a run, which is folded as a row is.
template <class In, class V, class Absorb, class Given>
__attribute__((noinline)) void sum_across_columns(const Tile tile, const PositionSums<V> sums,
                                                  const Absorb absorb, Given given) {
  const Geometry shape = tile.shape;
  const Folding<SumPair<V>, Absorb> how{absorb, {}};
  RowStates<V, SumPair<V>> by_lane;
  for (int64_t first = 0; first < shape.reduced; first += kWidth<V>) {
    const int count = lanes_for<V>(shape.reduced - first);
#pragma GCC unroll 1
    for (int i = 0; i < kWidth<V>; ++i) {
      auto total = SumPair<V>::none();
      for (int64_t outer = 0; i < count && outer < shape.outer; ++outer) {
        total = merge(total, fold_row</*kInAnyOrder=*/false>(
                                 In::at(tile, outer, first + i), static_cast<ScalarOf<V>*>(nullptr),
                                 shape.inner, [](int64_t /*next*/, int64_t /*count*/) {}, how,
                                 given.across_columns(outer * shape.inner, 0)));
      }
      by_lane.set(i, total);
    }
    sums.add({first, count}, by_lane.merged(), tile.opens_batch);
  }
}

}  // namespace normops::cpu::NORMOPS_ISA
