// Reading and writing an op's memory at the positions of a slice.
#pragma once

#include "core/kernels.h"
#include "cpu/runtime.h"
#include "cpu/simd/alternate.h"
#include "cpu/walk/column_slice.h"
#include "cpu/walk/row_batch.h"

namespace normops::cpu::NORMOPS_ISA {

template <class V>
inline constexpr bool kIsWholeLine = sizeof(V) == kCacheLine;
template <class V>
inline constexpr bool kIsHalfLine = sizeof(V) == kCacheLine / 2;

// How far ahead to prefetch in a long run of memory. This was the best of 1K to 64K elements.
inline constexpr int64_t kPrefetchElements = 4096;

template <Cache kCache = Cache::L2, class T>
NORMOPS_INLINE void prefetch_lines(const T* buffer, int64_t offset, int64_t count) {
  for (int64_t i = 0; i < count; i += kCacheLine / int64_t{sizeof(T)}) {
    prefetch<kCache>(buffer, offset + i);
  }
}

// Prefetches what a position asks for. Where a cache line holds several steps of kStepBytes, only
// one in so many need do so.
template <Cache kCache, class T, int64_t kStepBytes = sizeof(Stored<T>)>
NORMOPS_INLINE void look_ahead(const T* buffer, Position at) {
  if (at.next.wanted && at.step % smaller(kCacheLine / kStepBytes, kMostStripsPerLine) == 0) {
    prefetch<kCache>(buffer, at.next.offset);
  }
}

// kSlowCache is where a slow pass fetches to.
template <class Source, class Result = Source, Rounding kRounding = Rounding::Software,
          Cache kSlowCache = Cache::L2>
struct Buffers {
  using V = VectorFor<Source>;

  static constexpr bool kFetchesNear = kSlowCache == Cache::L1;
  // Of the source, in lines that take each pass together. What is fetched near needs room too.
  static constexpr int64_t kBatchBytes = kFetchesNear ? 4096 : 8192;
  static constexpr int64_t kStoresPerLine = kCacheLine / sizeof(Stored<Result>);
  // 16-bit results in such small stores gain little by streaming, and only in the best case.
  static constexpr bool kStreamsPoorly = kStoresPerLine > 2 && sizeof(Result) == 2;
  // Whether a function of positions can be given AlternatePositions.
  template <class Value>
  static constexpr bool kAlternates =
      std::conjunction_v<std::bool_constant<kCanAlternate<Source> && kCanAlternate<Result>>,
                         std::is_invocable<Value, AlternatePosition>>;

  const Source* source;
  const Source* grad;           // null in a forward pass
  Result* result;               // null for a ReduceOp
  bool streams = false;         // whether the result may bypass the cache
  bool result_is_read = false;  // whether it holds another input until it is written
  int64_t ahead = kWidth<V>;    // from a position to the elements that a later pass reads first

  static Buffers from(const MapBuffers& raw) {
    // A backward pass also shares the cache with the forward pass's other tensor.
    const size_t element_bytes = (raw.grad == nullptr ? 1 : 3) * sizeof(Source) + sizeof(Result);
    return {static_cast<const Source*>(raw.source), static_cast<const Source*>(raw.grad),
            static_cast<Result*>(raw.result),
            raw.result != raw.source && should_stream(raw.geometry.elements() * element_bytes)};
  }

  // The distance from a pass over a unit to what it should prefetch: the same place in the next
  // one, so that the first pass over that finds it in cache, if there is room for both. A pass
  // that is bound by arithmetic can afford a fetch that only reaches the L3 cache.
  int64_t prefetch_distance(int64_t unit_elements, bool is_busy = false) const {
    const size_t bytes = unit_elements * sizeof(Source) * (grad == nullptr ? 1 : 2);
    constexpr int64_t kMostElements = 1 << 20;  // in the L3 cache
    const bool fits = unit_elements <= kMostElements && (is_busy || should_prefetch_whole(bytes));
    return fits ? larger(unit_elements, kPrefetchElements) : kPrefetchElements;
  }

  bool is_in_place() const { return result_is_read || static_cast<const void*>(result) == source; }

  // Rows that are written in turns stream only with AVX-512, and if they are whole lines. Half a
  // line of 16-bit results then waits for three other rows, which Zen 5 bears well.
  bool streams_abreast(int64_t length) const {
    return streams && kIsWholeLine<V> && length % (kStoresPerLine * kWidth<V>) == 0 &&
           reinterpret_cast<uintptr_t>(result) % kCacheLine == 0;
  }

  template <class At>
  NORMOPS_INLINE V source_at(At at) const {
    return read(source, at);
  }
  template <class At>
  NORMOPS_INLINE V grad_at(At at) const {
    return read(grad, at);
  }

  // Writes value(position) at each of the slice's own steps.
  template <class Slice, class Value>
  NORMOPS_INLINE void write_steps(const Slice& slice, const Value& value) const {
    const bool streamed = streams && fills_whole_lines(slice);
    slice.for_each_run([&](const auto& run) NORMOPS_BODY { write_run(run, value, streamed); });
  }

  // Packed rows may leave lanes over. The next step overwrites what those store, so a whole vector
  // will do, unless it falls on an input that has yet to be read.
  template <class Value>
  NORMOPS_INLINE void write_steps(const RowSlice<V, PackedLanes<V>>& slice,
                                  const Value& value) const {
    const auto write = [&](const auto& run) NORMOPS_BODY {
      prefetch_lines(result, run[0].offset + kNearElements,
                     sizeof run / sizeof(Position) * kWidth<V>);
      write_run(run, value, /*streamed=*/false);
    };
    slice.for_each_run(write, /*may_overlap=*/!is_in_place());
  }

  template <class At, size_t kCount, class Value>
  NORMOPS_INLINE void write_run(const std::array<At, kCount>& run, const Value& value,
                                bool streamed) const {
    if (run[0].next.wanted && !streamed) {
      unrolled<kCount>([&](int i) NORMOPS_BODY { look_ahead<Cache::L2>(result, run[i]); });
    }
    const auto stored = narrow_each<Result, kRounding>(
        array_of<kCount>([&](int i) NORMOPS_BODY { return value(run[i]); }));
    if (streamed) {
      unrolled<kCount>([&](int i) NORMOPS_BODY { stream(result + run[i].offset, stored[i]); });
    } else {
      unrolled<kCount>([&](int i) NORMOPS_BODY {
        store_narrowed(result + run[i].offset, stored[i], run[i].lanes);
      });
    }
  }

  // The same for kSteps whole vectors from `offset` on.
  template <int kSteps, class Value>
  NORMOPS_INLINE void write_consecutive(int64_t offset, const Value& value, bool streamed) const {
    if constexpr (kAlternates<Value> && kSteps % 2 == 0) {
      write_alternate<kSteps / 2>(offset, 2 * kWidth<V>, value, streamed);
    } else {
      write_run(array_of<kSteps>([&](int i) NORMOPS_BODY {
                  return Position{offset + i * kWidth<V>, kWidth<V>, 0};
                }),
                value, streamed);
    }
  }

  // The same for two vectors' worth at each position of a run. They are `stride` apart, and lie at
  // multiples of that worth.
  template <size_t kCount, class Value>
  NORMOPS_INLINE void write_alternate_rows(const std::array<Position, kCount>& run, int64_t stride,
                                           const Value& value) const {
    constexpr int kPerLine = kStoresPerLine / 2;
    const bool streamed =
        kPerLine == 1 && streams && elements_past_multiple<kCacheLine>(result) == 0;
    unrolled<divide_up(kCount, kPerLine)>([&](int i) NORMOPS_BODY {
      prefetch_inputs(run[kPerLine * i].next.offset, 1);
      if (!streamed) {
        prefetch(result, run[kPerLine * i].next.offset);
      }
    });
    write_alternate<kCount>(run[0].offset, stride, value, streamed);
  }

  // A pass that is busy with arithmetic asks for the memory of the passes to come.
  NORMOPS_INLINE void begin_slow_step(Position at) const { prefetch_from(source, at, ahead); }
  NORMOPS_INLINE void prefetch_result(Position at) const {
    if (!streams || kStreamsPoorly) {
      prefetch_from(result, at, 0);
    }
  }

  NORMOPS_INLINE void prefetch_inputs(int64_t offset, int64_t count) const {
    prefetch_lines(source, offset, count);
    if (grad != nullptr) {
      prefetch_lines(grad, offset, count);
    }
  }

  template <Cache kCache = Cache::L1>
  static NORMOPS_INLINE V read(const Source* buffer, Position at) {
    look_ahead<kCache>(buffer, at);
    return load(buffer + at.offset, at.lanes);
  }

  static NORMOPS_INLINE V read(const Source* buffer, AlternatePosition at) {
    return load_alternate(buffer + at.offset, at.odd);
  }

  template <Cache kCache = kSlowCache, class T>
  static NORMOPS_INLINE void prefetch_from(const T* buffer, Position at, int64_t distance) {
    at.next = {true, at.offset + distance};
    look_ahead<kCache>(buffer, at);
  }

 private:
  template <int kPairs, class Value>
  NORMOPS_INLINE void write_alternate(int64_t offset, int64_t stride, const Value& value,
                                      bool streamed) const {
    const auto values = array_of<2 * kPairs>([&](int i) NORMOPS_BODY {
      return value(AlternatePosition{offset + i / 2 * stride, i % 2 != 0});
    });
    store_alternate<kRounding>(result + offset, stride, values, streamed);
  }

  // A line that is part streamed and part stored is slow. So is one that waits while other rows are
  // written: up to four times as slow as plain stores on Zen 3.
  template <int kFullRows>
  NORMOPS_INLINE bool fills_whole_lines(const ColumnSlice<V, kFullRows>& slice) const {
    return kStoresPerLine == 1 && slice.stride % kWidth<V> == 0 &&
           lanes_past_alignment(result) == 0;
  }

  // Rows abreast have asked streams_abreast.
  static NORMOPS_INLINE bool fills_whole_lines(const RowBatch<V>& /*rows*/) {
    return kIsWholeLine<V>;
  }

  NORMOPS_INLINE bool fills_whole_lines(const RowSlice<V>& slice) const {
    return !kStreamsPoorly && slice.rows % kWidth<V> == 0 &&
           lanes_past_alignment(result + slice.offset) == 0;
  }
};

}  // namespace normops::cpu::NORMOPS_ISA
