// What `walk` asks of an op. It is either a map (see core/maps/map.h), or a ReduceOp, which has
// `fold` too but keeps only the state:
//
//   void emit(State, Slots)
//   void reduce_rows(geometry, io)    for long contiguous rows, which need not go through slices
#pragma once

#include "core/maps/map.h"
#include "cpu/walk/row_batch.h"
#include "cpu/walk/write_slice.h"

namespace normops::cpu::NORMOPS_ISA {

struct ReduceOp {
  static constexpr bool kMaps = false;
  static constexpr bool kReadsGrad = false;
  static constexpr bool kFoldsSlowly = false;
  static constexpr bool kHasShortcut = false;
};

// A ReduceOp has no second pass to stay in cache for, and nothing to round.
inline constexpr int64_t kReduceSteps = 2048;

// The most vectors in a line that an op takes whole. A 16-bit result can bear the rounding of
// longer sums, and then a shortcut is worth 32 KB of stack.
template <class Op, class Io>
constexpr int64_t most_whole_steps() {
  if constexpr (Op::kMaps) {
    const bool takes_more = Op::kHasShortcut && sizeof(*Io::result) == 2;
    return takes_more ? 32768 / sizeof(typename Io::V) : kMapSteps;
  } else {
    return kReduceSteps;
  }
}

// How many lines of `steps` vectors each fit the L1 cache together.
template <class Op, class Io>
int64_t lines_per_batch(int64_t steps, int most) {
  constexpr int64_t kCachedSteps = std::min<int64_t>(
      Io::kBatchBytes / (kWidth<typename Io::V> * sizeof(*Io::source)), most_whole_steps<Op, Io>());
  return std::clamp<int64_t>(kCachedSteps / steps, 1, most);
}

// Where the lanes of a finished state belong in an [outer, inner] result.
struct Slots {
  int64_t first, stride;
  int lanes;
};

template <class Op, class Slice, class Io>
NORMOPS_INLINE void apply_to_slice(const Op& op, const typename Op::Factors factors,
                                   const Slice& slice, const Io& io) {
  write_slice(slice, io,
              [&](auto at) NORMOPS_BODY { return op.apply(of_line(factors, at), io, at); });
}

// Runs an op from start to end on reductions that lie within one slice.
template <class Op, class Slice, class Io>
NORMOPS_INLINE void run_whole(const Op& op, const Slice& slice, const Io& io,
                              [[maybe_unused]] Slots slots) {
  if constexpr (!Op::kMaps) {
    op.emit(op.fold(slice, io), slots);
  } else if constexpr (Op::kHasShortcut) {
    op.map_whole(slice, io);
  } else {
    apply_to_slice(op, op.finish(op.fold(slice, io)), slice, io);
  }
}

// The same for a map over a batch of rows. Unless the op has a shortcut, each is written by
// write_row(row, value).
template <class Op, class Rows, class Io, class WriteRow>
NORMOPS_INLINE void map_rows(const Op& op, const Rows batch, const Io& io,
                             [[maybe_unused]] const WriteRow& write_row) {
  using V = typename Io::V;
  if constexpr (Op::kHasShortcut) {
    V kept[most_whole_steps<Op, Io>()];
    const V scales = op.keep(batch, io, op.survey(batch, io), kept);
    batch.for_each_line([&](int line) NORMOPS_BODY {
      op.write_kept(batch.row(line), io, spread_lane<V>(scales, line), kept + line * batch.steps());
    });
  } else {
    const auto all_factors = op.finish(op.fold(batch, io));
    batch.for_each_line([&](int line) NORMOPS_BODY {
      const auto factors = spread_lane<V>(all_factors, line);
      write_row(batch.row(line), [&](auto at) NORMOPS_BODY { return op.apply(factors, io, at); });
    });
  }
}

template <class Op, class Io>
int64_t rows_per_batch(int64_t length) {
  using V = typename Io::V;
  return lines_per_batch<Op, Io>(divide_up(length, kWidth<V>), RowBatch<V>::kMostLines);
}

// Calls visit(batch) on rows `begin` to `end` of a contiguous array, as many as fit the L1 cache.
template <class Op, class Io, class Visit>
NORMOPS_INLINE void for_each_cached_batch(int64_t begin, int64_t end, int64_t length,
                                          const Visit& visit) {
  using V = typename Io::V;
  const int64_t most = rows_per_batch<Op, Io>(length);
  for_each_row_batch<V>(begin * length, length, length, end - begin, most,
                        [&](const RowBatch<V> batch, int64_t /*first*/)
                            NORMOPS_BODY { visit(batch); });
}

// Runs map_rows on those. `view` may recast each RowBatch.
template <class Op, class Io, class WriteRow, class View = AsItIs>
NORMOPS_INLINE void map_row_range(const Op& op, int64_t begin, int64_t end, int64_t length,
                                  const Io& io, const WriteRow& write_row, const View& view = {}) {
  for_each_cached_batch<Op, Io>(begin, end, length, [&](const auto batch) NORMOPS_BODY {
    map_rows(op, view(batch), io, write_row);
  });
}

template <class Line, class Body>
NORMOPS_INLINE void for_each_line(int64_t count, const Line& line, const Body& body) {
#pragma GCC unroll 1
  for (int64_t i = 0; i < count; ++i) {
    body(i, line(i).first);
  }
}

// All of run_batch but the writing, for a map with no shortcut: calls take(i, line i's factors).
template <class Op, class Line, class Io, class Take>
NORMOPS_INLINE void finish_batch(const Op& op, int64_t count, const Line& line, const Io& io,
                                 const Take& take) {
  const auto each_line = [&](const auto& body) NORMOPS_BODY { for_each_line(count, line, body); };
  typename Op::State states[kBatchLines];
  if constexpr (Op::kSurveys) {
    typename Io::V surveyed[kBatchLines];
    each_line([&](int64_t i, auto slice) NORMOPS_BODY { surveyed[i] = op.survey(slice, io); });
    each_line([&](int64_t i, auto slice)
                  NORMOPS_BODY { states[i] = op.fold_surveyed(slice, io, surveyed[i]); });
  } else {
    each_line([&](int64_t i, auto slice) NORMOPS_BODY { states[i] = op.fold(slice, io); });
  }
  each_line([&](int64_t i, auto /*slice*/) NORMOPS_BODY { take(i, op.finish(states[i])); });
}

// As run_whole, for up to kBatchLines lines of `steps` vectors each, a pass at a time: the next
// pass over a line must wait for a merge across lanes and a division, and meanwhile there are the
// other lines. `line(i)` gives a slice and its slots.
template <class Op, class Line, class Io>
NORMOPS_INLINE void run_batch(const Op& op, int64_t count, [[maybe_unused]] int64_t steps,
                              const Line& line, const Io& io) {
  using V = typename Io::V;
  const auto each_line = [&](const auto& body) NORMOPS_BODY { for_each_line(count, line, body); };
  if constexpr (!Op::kMaps) {
    each_line([&](int64_t i, auto slice)
                  NORMOPS_BODY { run_whole(op, slice, io, line(i).second); });
  } else if constexpr (Op::kHasShortcut) {
    V kept[most_whole_steps<Op, Io>()];
    V carried[kBatchLines];
    each_line([&](int64_t i, auto slice) NORMOPS_BODY { carried[i] = op.survey(slice, io); });
    each_line([&](int64_t i, auto slice)
                  NORMOPS_BODY { carried[i] = op.keep(slice, io, carried[i], kept + i * steps); });
    each_line([&](int64_t i, auto slice)
                  NORMOPS_BODY { op.write_kept(slice, io, carried[i], kept + i * steps); });
  } else {
    typename Op::Factors factors[kBatchLines];
    finish_batch(op, count, line, io,
                 [&](int64_t i, const auto& own) NORMOPS_BODY { factors[i] = own; });
    each_line([&](int64_t i, auto slice)
                  NORMOPS_BODY { apply_to_slice(op, factors[i], slice, io); });
  }
}

}  // namespace normops::cpu::NORMOPS_ISA
