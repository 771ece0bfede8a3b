// Contiguous float32 rows that are written through a RowStream.
#pragma once

#include "cpu/runtime.h"
#include "cpu/walk/chunk_states.h"
#include "cpu/walk/row_stream.h"

namespace normops::cpu::NORMOPS_ISA {

// For float32 results. 16-bit ones are bound by arithmetic, and float64 is not worth the compile
// time.
template <class Op, class Io>
constexpr bool can_stream_rows() {
  if constexpr (Op::kMaps) {
    return sizeof(*Io::result) == sizeof(float);
  }
  return false;
}

// For stream_batches. An op with a shortcut needs stream_kept_batches instead.
template <class Op, class Io>
constexpr bool can_stream_batches() {
  if constexpr (can_stream_rows<Op, Io>()) {
    return !Op::kHasShortcut;
  }
  return false;
}

// Calls `meanwhile(position)` as each step of the slow pass begins.
template <class Io, class Meanwhile>
struct StaggeredBuffers : Io {
  Meanwhile meanwhile;

  NORMOPS_INLINE void begin_slow_step(Position at) const {
    // Into L1, long rows that stream were up to 30% slower.
    Io::template prefetch_from<Cache::L2>(this->source, at, this->ahead);
    meanwhile(at);
  }
  NORMOPS_INLINE void prefetch_result(Position /*at*/) const {}
};

template <class V>
inline constexpr int64_t kRowChunk = kMapSteps * kWidth<V>;

// An op that takes exponentials in one pass and writes in another keeps either the CPU or the
// memory busy, never both. With each row written during the arithmetic of the next, it is up to
// twice as fast if the result streams, and about 10% faster if a long row is in cache.
//
// fold(row, io_for) must pass over the row in order, and read chunk i through io_for(i). Afterwards
// value(element) is that row's result, up to and within the next fold's begin_slow_step for it.
template <class Io, class Fold, class Value>
NORMOPS_INLINE void stagger_rows(int64_t begin, int64_t end, int64_t length, const Io& io,
                                 const Fold& fold, const Value& value) {
  using V = typename Io::V;
  RowStream<V> out(io.result + begin * length, length, io.streams);
  const auto io_for = [&](int64_t chunk) NORMOPS_BODY {
    const auto meanwhile = [&out, &value, first_step = chunk * kMapSteps](Position at)
                               NORMOPS_BODY { out.write_at_step(first_step + at.step, value); };
    return StaggeredBuffers<Io, decltype(meanwhile)>{io, meanwhile};
  };
  for (int64_t row = begin; row < end; ++row) {
    fold(RowSlice<V>{{}, row * length, 0, length}, io_for);
    out.begin_row(value);
  }
  out.write_rest(value);
  out.end_last_row();
}

// For an op with no shortcut, which reads the source again.
template <class Op, class Io>
void stagger_applied_rows(int64_t begin, int64_t end, int64_t length, const Io io, const Op& op) {
  using V = typename Io::V;
  const int64_t chunks = divide_up(length, kRowChunk<V>);
  const Scratch scratch(chunks * sizeof(typename Op::State));
  auto* states = scratch.as<typename Op::State>();
  typename Op::Factors factors{};
  int64_t offset = 0;
  const auto fold = [&](const RowSlice<V> row, const auto& io_for) NORMOPS_BODY {
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      states[chunk] = op.fold(row.part(chunk * kRowChunk<V>, kRowChunk<V>), io_for(chunk));
    }
    merge_pairwise(states, chunks, 1);
    factors = op.finish(states[0]);
    offset = row.offset;
  };
  stagger_rows(begin, end, length, io, fold, [&](int64_t element) NORMOPS_BODY {
    return op.apply(factors, io, Position{offset + element, kWidth<V>, 0});
  });
}

// For a shortcut, on rows of one chunk.
template <class Op, class Io>
void stagger_kept_rows(int64_t begin, int64_t end, int64_t length, Io io, const Op& op) {
  using V = typename Io::V;
  io.streams = true;  // as it was, but now the compiler knows
  V kept[kMapSteps];
  V scale{};
  const auto fold = [&](const RowSlice<V> row, const auto& io_for)
                        NORMOPS_BODY { scale = op.keep(row, io_for(0), op.survey(row, io), kept); };
  stagger_rows(begin, end, length, io, fold, [&](int64_t element) NORMOPS_BODY {
    return load(reinterpret_cast<const float*>(kept) + element) * scale;
  });
}

// For a shortcut, on rows of several chunks, each of which has a scale of its own. The bits must be
// walk_kept_rows's, since the batch and the threads choose between the two.
template <class Op, class Io>
void stagger_kept_chunks(int64_t begin, int64_t end, int64_t length, Io io, const Op& op) {
  using V = typename Io::V;
  using State = typename Op::State;
  constexpr int64_t kChunk = kRowChunk<V>;
  io.streams = true;
  const int64_t chunks = divide_up(length, kChunk);
  const Scratch scratch(chunks * (2 * sizeof(State) + sizeof(V) + kChunk * sizeof(float)));
  auto* parts = scratch.as<State>();
  State* merged = parts + chunks;
  V* scales = reinterpret_cast<V*>(merged + chunks);
  V* kept = scales + chunks;
  const auto fold = [&](const RowSlice<V> row, const auto& io_for) NORMOPS_BODY {
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      const auto put = [own = kept + chunk * kMapSteps](Position at, V value)
                           NORMOPS_BODY { own[at.step] = value; };
      merged[chunk] = parts[chunk] =
          op.fold_keeping(row.part(chunk * kChunk, kChunk), io_for(chunk), put);
    }
    merge_pairwise(merged, chunks, 1);
    const auto factors = op.finish(merged[0]);
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      scales[chunk] = op.factors_of_part(factors, parts[chunk]).scale;
    }
  };
  stagger_rows(begin, end, length, io, fold, [&](int64_t element) NORMOPS_BODY {
    const auto position = static_cast<uint64_t>(element);
    const V* scale = scales + position / kChunk;
    const V values = load(reinterpret_cast<const float*>(kept) + element);
    if (const int left = kChunk - position % kChunk; __builtin_expect(left < kWidth<V>, 0)) {
      return values * (lane_numbers<V>() < left ? scale[0] : scale[1]);
    }
    return values * scale[0];
  });
}

// Narrower vectors do as well by keeping a long row in the result.
template <class V>
inline constexpr bool kStaggersKeptChunks = kIsWholeLine<V>;

template <class Op, class Io>
bool should_stagger(const Geometry& geometry, const Io& io) {
  const int64_t length = geometry.reduced;
  const int64_t chunks = divide_up(length, kRowChunk<typename Io::V>);
  const Workload work{geometry.outer, chunks, length, 0};
  if (chunks == 1) {
    // On shorter rows, log-softmax gains more by sharing its logarithm within a batch.
    return io.streams && (Op::kHasShortcut || length >= 256);
  }
  const bool can_keep =
      kStaggersKeptChunks<typename Io::V> && io.streams && can_keep_in_scratch(work);
  return !splits_units(work) && (!Op::kHasShortcut || can_keep);
}

template <class Op, class Io, class View = AsItIs>
void stream_batches(int64_t begin, int64_t end, int64_t length, const Io io, const Op& op,
                    const View& view = {}) {
  using V = typename Io::V;
  RowStream<V> out(io.result + begin * length, length, /*streams=*/true);
  map_row_range(
      op, begin, end, length, io,
      [&](const RowSlice<V>& row, const auto& value)
          NORMOPS_BODY { out.write_row(io, row.offset, value); },
      view);
  out.end_last_row();
}

// stream_batches for an op with a shortcut. Its values are kept as they lie in memory, where a
// RowStream can read them from any element on.
template <class Op, class Io, class View>
void stream_kept_batches(int64_t begin, int64_t end, int64_t length, const Io io, const Op& op,
                         const View& view) {
  using V = typename Io::V;
  RowStream<V> out(io.result + begin * length, length, /*streams=*/true);
  ScalarOf<V> kept[kMapSteps * kWidth<V>];
  for_each_cached_batch<Op, Io>(begin, end, length, [&](const RowBatch<V> batch) NORMOPS_BODY {
    const auto rows = view(batch);
    const V scales =
        op.keep_with(rows, io, op.survey(rows, io), [&](Position at, V value) NORMOPS_BODY {
          store(kept + (at.offset - batch.offset), value);
        });
    batch.for_each_line([&](int line) NORMOPS_BODY {
      const V scale = spread_lane<V>(scales, line);
      const auto value = [&](int64_t element)
                             NORMOPS_BODY { return load(kept + line * length + element) * scale; };
      out.begin_row(value);
      out.write_rest(value);
    });
  });
  out.end_last_row();
}

// Returns false, having done nothing, where a RowStream would not help.
template <class Op, class Io>
bool walk_streamed_rows(const Geometry geometry, Io io, const Op& op) {
  const int64_t length = geometry.reduced;
  io.ahead = kPrefetchElements;
  if constexpr (Op::kFoldsSlowly) {
    if (should_stagger<Op>(geometry, io)) {
      const auto stagger = [&](int64_t begin, int64_t end) {
        if constexpr (!Op::kHasShortcut) {
          stagger_applied_rows(begin, end, length, io, op);
        } else if (length <= kRowChunk<typename Io::V>) {
          stagger_kept_rows(begin, end, length, io, op);
        } else if constexpr (kStaggersKeptChunks<typename Io::V>) {
          stagger_kept_chunks(begin, end, length, io, op);
        }
      };
      // Nothing overlaps the writing of a range's last row.
      parallel_for(geometry.outer, length, stagger, /*least_items=*/8);
      return true;
    }
  }
  if constexpr (can_stream_batches<Op, Io>()) {
    if (io.streams && length <= kRowChunk<typename Io::V>) {
      parallel_for(geometry.outer, length,
                   [&](int64_t begin, int64_t end) { stream_batches(begin, end, length, io, op); });
      return true;
    }
  }
  return false;
}

}  // namespace normops::cpu::NORMOPS_ISA
