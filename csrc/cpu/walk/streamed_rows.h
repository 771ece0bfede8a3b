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
    Io::begin_slow_step(at);
    meanwhile(at);
  }
  NORMOPS_INLINE void prefetch_result(Position /*at*/) const {}
};

// An op that takes exponentials in one pass and writes in another keeps either the CPU or the
// memory busy, never both. With each row written during the arithmetic of the next, it is up to
// twice as fast if the result streams, and about 10% faster if a long row is in cache.
template <class Op, class Io>
void stagger_rows(int64_t begin, int64_t end, int64_t length, const Io io, const Op& op) {
  using V = typename Io::V;
  RowStream<V> out(io.result + begin * length, length, Op::kHasShortcut || io.streams);
  int64_t out_offset = 0;
  V kept[Op::kHasShortcut ? kMapSteps : 1];
  std::conditional_t<Op::kHasShortcut, V, typename Op::Factors> factors{};
  // Each kept value is read before the next row's takes its place.
  const auto value = [&](int64_t element) NORMOPS_BODY {
    if constexpr (Op::kHasShortcut) {
      return load(reinterpret_cast<const ScalarOf<V>*>(kept) + element) * factors;
    } else {
      return op.apply(factors, io, Position{out_offset + element, kWidth<V>, 0});
    }
  };
  const auto staggered_from = [&](int64_t first_step) NORMOPS_BODY {
    const auto meanwhile = [&out, &value, first_step](Position at)
                               NORMOPS_BODY { out.write_at_step(first_step + at.step, value); };
    return StaggeredBuffers<Io, decltype(meanwhile)>{io, meanwhile};
  };
  constexpr int64_t kChunk = kMapSteps * kWidth<V>;
  const int64_t chunks = divide_up(length, kChunk);
  const Scratch scratch(chunks * sizeof(typename Op::State));
  for (int64_t row = begin; row < end; ++row) {
    const RowSlice<V> slice{{}, row * length, 0, length};
    if constexpr (Op::kHasShortcut) {
      factors = op.keep(slice, staggered_from(0), op.survey(slice, io), kept);
    } else {
      auto* states = scratch.as<typename Op::State>();
      for (int64_t chunk = 0; chunk < chunks; ++chunk) {
        states[chunk] =
            op.fold(slice.part(chunk * kChunk, kChunk), staggered_from(chunk * kMapSteps));
      }
      merge_pairwise(states, chunks, 1);
      factors = op.finish(states[0]);
    }
    out_offset = slice.offset;
    out.begin_row(value);
  }
  out.write_rest(value);
  out.end_last_row();
}

template <class Op, class Io>
bool should_stagger(const Geometry& geometry, const Io& io) {
  const int64_t length = geometry.reduced;
  const int64_t chunks = divide_up(length, kMapSteps * kWidth<typename Io::V>);
  if constexpr (Op::kHasShortcut) {
    return chunks == 1 && io.streams;
  } else if (chunks == 1) {
    // On shorter rows, log-softmax gains more by sharing its logarithm within a batch.
    return length >= 256 && io.streams;
  } else {
    return !splits_units({geometry.outer, chunks, length, 0});
  }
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
      parallel_for(geometry.outer, length,
                   [&](int64_t begin, int64_t end) { stagger_rows(begin, end, length, io, op); });
      return true;
    }
  }
  if constexpr (can_stream_batches<Op, Io>()) {
    if (io.streams && length <= kMapSteps * kWidth<typename Io::V>) {
      parallel_for(geometry.outer, length,
                   [&](int64_t begin, int64_t end) { stream_batches(begin, end, length, io, op); });
      return true;
    }
  }
  return false;
}

}  // namespace normops::cpu::NORMOPS_ISA
