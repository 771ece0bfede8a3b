// Writing a slice in a pass of its own, which is free to choose its steps.
#pragma once

#include "cpu/walk/buffers.h"

namespace normops::cpu::NORMOPS_ISA {

// From this length on, a row is worth a partial step that aligns the stores after it.
template <class V>
inline constexpr int64_t kLeastAligned = 64 * kWidth<V>;

// Vectors that are streamed together. A load waits for an earlier store that lies a multiple of
// 4 KB away, as one allocation after another often does. With a wait in every step, softmax took
// three times as long, and with one in every four, GroupNorm up to twice.
inline constexpr int kStreamedSteps = 8;

// Writes value(position) all over a slice. Positions need not be the slice's own steps.
template <class Slice, class Io, class Value>
NORMOPS_INLINE void write_slice(const Slice& slice, const Io& io, const Value& value) {
  io.write_steps(slice, value);
}

template <class V, class Io, class Value>
NORMOPS_INLINE void write_slice(const RowSlice<V>& slice, const Io& io, const Value& value) {
  // Alternate elements stream a pair of vectors at once, which must be aligned. Otherwise a pair is
  // often a cache line, and one that is part streamed and part stored is slow.
  constexpr int64_t kElementBytes = sizeof(*io.result);
  constexpr int64_t kAligned = std::min(int64_t{2} * kWidth<V>, kCacheLine / kElementBytes);
  const int skew = elements_past_multiple<kAligned * kElementBytes>(io.result + slice.offset);
  const bool aligns = slice.rows >= kLeastAligned<V>;
  const bool ragged = skew != 0 || slice.rows % (2 * kWidth<V>) != 0;
  const bool streamed = io.streams && (!ragged || (aligns && !Io::kStreamsPoorly));
  const int64_t end = slice.end();
  int64_t next = slice.offset;
  int64_t stop = aligns && skew != 0 ? next + kAligned - skew : next;
  if (streamed && ragged) {
    prefetch(io.result, end - 1);  // or the plain stores there hold up all that follow
  }
  const auto write_runs = [&](auto steps, bool streams) NORMOPS_BODY {
    constexpr int64_t kRun = steps.value * kWidth<V>;
#pragma GCC unroll 1
    for (; next + kRun <= end; next += kRun) {
      if (streams) {
        io.prefetch_inputs(next + io.ahead, kRun);  // streaming leaves the read path idle
      } else {
        prefetch_lines(io.result, next + kNearElements, kRun);
      }
      io.template write_consecutive<steps.value>(next, value, streams);
    }
  };
  // Two rounds of single steps, around the runs, share one copy of the code.
  for (;; stop = end) {
#pragma GCC unroll 1
    while (next < stop) {
      const Position at{next, lanes_for<V>(stop - next), 0};
      io.write_run(std::array{at}, value, /*streamed=*/false);
      next += at.lanes;
    }
    if (next == end) {
      return;
    }
    if constexpr (kRunSteps<V> == kStreamedSteps) {
      write_runs(std::integral_constant<int, kStreamedSteps>{}, streamed);
    } else if constexpr (kRunSteps<V> > 2) {
      if (streamed) {
        write_runs(std::integral_constant<int, kStreamedSteps>{}, /*streams=*/true);
      } else {
        write_runs(std::integral_constant<int, kRunSteps<V>>{}, /*streams=*/false);
      }
    }
    write_runs(std::integral_constant<int, 2>{}, streamed);
  }
}

template <class Io>
NORMOPS_INLINE bool is_short_slice(int64_t length, const Io& io) {
  using V = typename Io::V;
  constexpr int kLeastSteps = kCanAlternate<std::remove_pointer_t<decltype(io.result)>> ? 2 : 1;
  return length >= kLeastSteps * kWidth<V> && length < kLeastAligned<V> && !io.streams;
}

// A leaner loop for those, where the choices above take up to a quarter of the time. Its copies of
// `value` cost compile time, which float64 and the activations are not worth.
template <class V, class Io, class Value>
NORMOPS_INLINE void write_short_slice(const RowSlice<V>& slice, const Io& io, const Value& value) {
  // The last vector, or pair of alternate ones, reaches back to be whole. It is computed first, in
  // case the op is in place.
  constexpr bool kInPairs = Io::template kAlternates<Value>;
  constexpr int64_t kLast = (kInPairs ? 2 : 1) * kWidth<V>;
  const int64_t last = slice.end() - kLast;
  const bool is_ragged = (slice.rows & (kLast - 1)) != 0;
  const auto last_value = [&]([[maybe_unused]] bool odd) NORMOPS_BODY {
    if constexpr (kInPairs) {
      return value(AlternatePosition{last, odd});
    } else {
      return value(Position{last, kWidth<V>, 0});
    }
  };
  const V tail = is_ragged ? last_value(false) : V{};
  const V odd_tail = kInPairs && is_ragged ? last_value(true) : V{};
  int64_t next = slice.offset;
  const auto write_run = [&](auto steps) NORMOPS_BODY {
    prefetch_lines(io.result, next + kNearElements, steps.value * kWidth<V>);
    io.template write_consecutive<steps.value>(next, value, /*streamed=*/false);
    next += steps.value * kWidth<V>;
  };
#pragma GCC unroll 1
  for (int64_t runs = slice.rows / (4 * kWidth<V>); runs > 0; --runs) {
    write_run(std::integral_constant<int, 4>{});
  }
  if ((slice.rows & 2 * kWidth<V>) != 0) {
    write_run(std::integral_constant<int, 2>{});
  }
  if constexpr (kInPairs) {
    if (is_ragged) {
      const auto kept = [&](AlternatePosition at) NORMOPS_BODY { return at.odd ? odd_tail : tail; };
      io.template write_consecutive<2>(last, kept, /*streamed=*/false);
    }
  } else {
    if ((slice.rows & kWidth<V>) != 0) {
      write_run(std::integral_constant<int, 1>{});
    }
    if (is_ragged) {
      store(io.result + last, tail);
    }
  }
}

// For a `value` with little arithmetic.
template <class V, class Io, class Value>
NORMOPS_INLINE void write_cheap_slice(const RowSlice<V>& slice, const Io& io, const Value& value) {
  if constexpr (kIsFloat32<V>) {
    if (is_short_slice(slice.rows, io)) {
      return write_short_slice(slice, io, value);
    }
  }
  write_slice(slice, io, value);
}

}  // namespace normops::cpu::NORMOPS_ISA
