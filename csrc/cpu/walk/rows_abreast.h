// Rows of a few vectors, whose own loops would spend more on starting and ending than on the
// elements. Up to four take each step together, and the last step reaches back to be whole.
#pragma once

#include "cpu/runtime.h"
#include "cpu/walk/streamed_rows.h"

namespace normops::cpu::NORMOPS_ISA {

// Each row must hold at least a vector's worth.
template <class V>
struct RowsAbreast : RowBatch<V> {
  using RowBatch<V>::kMostLines;
  using RowBatch<V>::length;
  using RowBatch<V>::offset;
  static constexpr int kAbreast = std::min(4, kMostLines);
  static constexpr int64_t first_row = 0;  // NOLINT(readability-identifier-naming): as in a slice

  const int64_t* starts;  // of each line, from `offset`
  int64_t distance;       // of prefetches

  // These would give a RowBatch, which sums in another order.
  void prefetching() const = delete;
  void part() const = delete;

  static NORMOPS_INLINE IndexOf<V> row_at(const BatchPosition<V>& at) {
    return lane_numbers<V>() + splat_index<V>(at.element);
  }

  template <class State, class Absorb>
  NORMOPS_INLINE State reduce(State empty, const Absorb& absorb) const {
    constexpr int kRows = std::clamp(kRunningStates<State>, 2, kAbreast);
    LineStates<V, State> states;
    const int64_t last = length - kWidth<V>;
#pragma GCC unroll 1
    for (int first = 0; first < kMostLines; first += kRows) {
      auto running = array_of<kRows>([&](int /*i*/) NORMOPS_BODY { return empty; });
      int64_t step = 0;
#pragma GCC unroll 1
      for (; step * kWidth<V> <= last; ++step) {
        absorb_run(running, run_at<kRows>(first, step, step * kWidth<V>), absorb);
      }
      if (const int left = partial_lanes<V>(length); left != 0) {
        const auto run = run_at<kRows>(first, step, last);
        const auto is_new = lane_numbers<V>() >= kWidth<V> - left;
        unrolled<kRows>([&](int i) NORMOPS_BODY {
          running[i] = fieldwise<V>(running[i], absorb(running[i], run[i]),
                                    [&](V old, V now) NORMOPS_BODY { return is_new ? now : old; });
        });
      }
      unrolled<kRows>([&](int i) NORMOPS_BODY { states.set(first + i, running[i]); });
    }
    return states.merged(kMostLines);
  }

  template <class Visit>
  NORMOPS_INLINE void for_each_run(const Visit& visit) const {
#pragma GCC unroll 1
    for (int first = 0; first < kMostLines; first += kAbreast) {
#pragma GCC unroll 1
      for (int64_t step = 0; step * kWidth<V> < length; ++step) {
        visit(run_at(first, step, smaller(step * kWidth<V>, length - kWidth<V>)));
      }
    }
  }

 private:
  // The hardware prefetcher does not follow four short rows, so later ones are fetched in order.
  template <int kRows = kAbreast>
  NORMOPS_INLINE auto run_at(int first, int64_t step, int64_t element) const {
    const int64_t ahead = offset + first * length + step * kRows * kWidth<V> + distance;
    return array_of<kRows>([&](int i) NORMOPS_BODY {
      const Lookahead next{this->prefetches, ahead + i * kWidth<V>};
      const Position at{offset + starts[first + i] + element, kWidth<V>, i, next};
      return BatchPosition<V>{at, first + i, static_cast<int>(element),
                              first * this->steps() + step * kRows};
    });
  }
};

// Recasts a RowBatch as RowsAbreast. Its last line is taken again in place of absent ones, so that
// a row has the same bits in any batch. A table spares the loops that clamping.
template <class V>
class AbreastView {
 public:
  AbreastView(int64_t length, int64_t distance) : distance_(distance) {
    for (int last = 0; last < kLines; ++last) {
      for (int line = 0; line < kLines; ++line) {
        starts_[last][line] = std::min(line, last) * length;
      }
    }
  }

  NORMOPS_INLINE RowsAbreast<V> operator()(RowBatch<V> batch) const {
    return {batch, starts_[batch.lines - 1], distance_};
  }

 private:
  static constexpr int kLines = RowBatch<V>::kMostLines;
  int64_t distance_;
  int64_t starts_[kLines][kLines];
};

// The first pass prefetches what it reads, and the last the result, which otherwise takes twice as
// long if it is not in cache.
template <class Io>
struct AbreastBuffers : Io {
  template <class Value>
  NORMOPS_INLINE void write_steps(const RowsAbreast<typename Io::V>& rows,
                                  const Value& value) const {
    Io::write_steps(rows, [&](auto at) NORMOPS_BODY {
      at.next.wanted = false;  // asking for the inputs again costs up to 15%
      return value(at);
    });
  }

  // A slow pass has the time for both.
  NORMOPS_INLINE void begin_slow_step(Position at) const {
    at.offset = at.next.offset;
    Io::prefetch_from(this->source, at, 0);
    if (!this->streams) {
      Io::prefetch_from(this->result, at, 0);
    }
  }
  NORMOPS_INLINE void prefetch_result(Position /*at*/) const {}
};

template <class Op, class Io, class V>
NORMOPS_INLINE void run_rows_abreast(int64_t begin, int64_t end, int64_t length, const Io io,
                                     const Op& op, const AbreastView<V>& abreast) {
  constexpr int64_t kLines = RowBatch<V>::kMostLines;
  const int64_t steps = kLines * divide_up(length, kWidth<V>);
  const int64_t most = lines_per_batch<Op, Io>(steps, kBatchLines) * kLines;
  for (int64_t first = begin; first < end; first += most) {
    const auto line = [&](int64_t i) NORMOPS_BODY {
      const int64_t row = first + i * kLines;
      const auto lines = static_cast<int>(smaller(kLines, end - row));
      return std::pair{abreast(RowBatch<V>{row * length, length, length, lines, !Op::kFoldsSlowly}),
                       Slots{row, 1, lines}};
    };
    run_batch(op, divide_up(smaller(most, end - first), kLines), steps, line, io);
  }
}

// Takes only the first passes abreast, and writes one row after another, if that is faster: where
// memory is the bound. Returns whether it did.
template <class Op, class Io, class V>
NORMOPS_INLINE bool write_rows_in_order(int64_t begin, int64_t end, int64_t length, const Io io,
                                        const Op& op, const AbreastView<V>& abreast) {
  constexpr int64_t kLeastStreamed = 24;  // shorter rows lose more by joining their ends
  constexpr int64_t kLeastCached = 32;
  if (io.streams && length >= kLeastStreamed) {
    if constexpr (can_stream_batches<Op, Io>()) {
      stream_batches(begin, end, length, io, op, abreast);
      return true;
    } else if constexpr (kIsWholeLine<V>) {  // or the arithmetic is the bound
      stream_kept_batches(begin, end, length, io, op, abreast);
      return true;
    }
  }
  if constexpr (!Op::kFoldsSlowly) {
    if (length >= kLeastCached) {
      map_row_range(
          op, begin, end, length, io,
          [&](const RowSlice<V>& row, const auto& value)
              NORMOPS_BODY { write_cheap_slice(row, io, value); },
          [&](const RowBatch<V>& batch) NORMOPS_BODY { return abreast(batch.prefetching()); });
      return true;
    }
  }
  return false;
}

template <class Op, class Io>
void walk_rows_abreast(const Geometry geometry, Io io, const Op& op) {
  const int64_t length = geometry.reduced;
  constexpr int64_t kAhead = (Io::kFetchesNear ? 96 : 192) * kWidth<typename Io::V>;
  io.ahead = kPrefetchElements;
  parallel_for(geometry.outer, length, [&](int64_t begin, int64_t end) {
    const AbreastView<typename Io::V> abreast(length, kAhead);
    if constexpr (can_stream_rows<Op, Io>()) {
      if (write_rows_in_order(begin, end, length, io, op, abreast)) {
        return;
      }
    }
    AbreastBuffers<Io> own_io{io};
    own_io.streams = io.streams_abreast(length);
    run_rows_abreast(begin, end, length, own_io, op, abreast);
  });
}

}  // namespace normops::cpu::NORMOPS_ISA
