// Samples that are too small to fill vectors themselves are transposed onto the stack, a batch at a
// time, so that each lane holds a sample.
#pragma once

#include <algorithm>

#include "cpu/runtime.h"
#include "cpu/simd/transposed.h"
#include "cpu/walk/op.h"

namespace normops::cpu::NORMOPS_ISA {

// The most elements in a sample that is transposed.
inline constexpr int64_t kShortSample = 192;
// Up to this many, transposing usually costs less than merging across lanes.
inline constexpr int kUsuallyTransposed = 48;

// A square costs the same however few of its lanes are filled, so the shortest samples are moved by
// shuffles of their own.
template <class V>
inline constexpr int kMostTiny = std::min(8, kWidth<V> / 2 + 1);

// A transposition visits memory out of order, and the hardware prefetcher does not follow. Asking
// for the next batch makes samples of 48 elements twice as fast beyond the L2 cache. Asking bit by
// bit gains up to 30% more, but loses 15% for float64 and for tiny samples.
template <class V>
NORMOPS_INLINE bool prefetches_on_the_way(int64_t length) {
  return kIsFloat32<V> && length > kMostTiny<V>;
}

// Returns whether `length` is tiny, and was given to `body`.
template <class V, int kLength = kMostTiny<V>, class Body>
NORMOPS_INLINE bool with_tiny_length(int64_t length, const Body& body) {
  if constexpr (kLength == 0) {
    return false;
  } else if (length < kLength) {
    return with_tiny_length<V, kLength - 1>(length, body);
  } else {
    if (length == kLength) {
      body(std::integral_constant<int, kLength>{});
    }
    return length == kLength;
  }
}

// For each of `strips` vectors' worth of samples, element i goes to the strip's column i. Both
// directions move whole vectors, and so touch up to one vector's worth of elements after the last.
// What they move there has no meaning.
template <class T>
void gather_columns(VectorFor<T>* columns, const T* from, int64_t length, int64_t strips) {
  using V = VectorFor<T>;
  const auto gather_tiny = [&](auto tiny) NORMOPS_BODY {
    for (int64_t first = 0; first < strips * tiny; first += tiny) {
      V vectors[tiny.value];
      load_deinterleaved(vectors, from + first * kWidth<V>);
      unrolled<tiny.value>([&](int i) NORMOPS_BODY { columns[first + i] = vectors[i]; });
    }
  };
  if (with_tiny_length<V>(length, gather_tiny)) {
    return;
  }
  const int64_t ahead = strips * length * kWidth<V>;
  for (; strips > 0; --strips, columns += length, from += length * kWidth<V>) {
    for (int64_t first = 0; first < length; first += kBlockColumns<T>) {
      if (prefetches_on_the_way<V>(length)) {
        prefetch_lines<Cache::L1>(from, ahead + first * kWidth<V>, kBlockColumns<T> * kWidth<V>);
      }
      load_transposed(columns + first, from + first, length);
    }
  }
}

template <class T>
void scatter_columns(T* to, const VectorFor<T>* columns, int64_t length, int64_t strips) {
  using V = VectorFor<T>;
  const auto scatter_tiny = [&](auto tiny) NORMOPS_BODY {
    for (int64_t first = 0; first < strips * tiny; first += tiny) {
      V vectors[tiny.value];
      unrolled<tiny.value>([&](int i) NORMOPS_BODY { vectors[i] = columns[first + i]; });
      interleave(vectors);
      unrolled<tiny.value>([&](int i)
                               NORMOPS_BODY { store(to + (first + i) * kWidth<V>, vectors[i]); });
    }
  };
  if (with_tiny_length<V>(length, scatter_tiny)) {
    return;
  }
  const int64_t ahead = strips * length * kWidth<V>;
  for (; strips > 0; --strips, columns += length, to += length * kWidth<V>) {
    // The last columns go first, so that what a vector writes past its sample is overwritten.
    for (int64_t first = (length - 1) / kWidth<V> * kWidth<V>; first >= 0; first -= kWidth<V>) {
      V square[kWidth<V>];
      unrolled<kWidth<V>>([&](int i) NORMOPS_BODY { square[i] = columns[first + i]; });
      if (prefetches_on_the_way<V>(length)) {
        prefetch_lines(to, ahead + first * kWidth<V>, kWidth<V> * kWidth<V>);
      }
      transpose(square);
      unrolled<kWidth<V>>([&](int i) NORMOPS_BODY { store(to + i * length + first, square[i]); });
    }
  }
}

// Consecutive samples, in strips of one vector's worth. Strip s has the columns from s * length on.
template <class V>
struct Batch {
  using Columns = V[kShortSample];
  static_assert(kShortSample % kWidth<V> == 0, "whole squares are read");

  int64_t first, samples, length;
  bool has_room;  // whether whole strips, and a vector's worth after them, may be touched

  // Shorter samples get more strips, whose work can overlap.
  static int64_t most_samples(int64_t length) {
    constexpr int64_t kBatchColumns = 128;
    static_assert(kBatchColumns + kWidth<V> <= kShortSample);
    return std::clamp<int64_t>(kBatchColumns / length, 1, kBatchLines) * kWidth<V>;
  }

  int64_t strips() const { return divide_up(samples, kWidth<V>); }
  int64_t first_of(int64_t strip) const { return first + strip * kWidth<V>; }
  int lanes_of(int64_t strip) const { return lanes_for<V>(samples - strip * kWidth<V>); }

  // Where a strip's elements `offset`, `offset + step` and so on lie among the columns.
  ColumnSlice<V> slice(int64_t strip, int64_t offset, int64_t step, int64_t count) const {
    return {(strip * length + offset) * kWidth<V>, step * kWidth<V>, 0, count, kWidth<V>};
  }

  template <class T>
  void gather(V* columns, const T* buffer) const {
    if (has_room) {
      gather_columns(columns, buffer + first * length, length, strips());
      return prefetch_next(buffer);
    }
    T padded[(kShortSample + 1) * kWidth<V>];
    std::memset(padded, 0, (strips() * length + 1) * kWidth<V> * sizeof(T));
    std::memcpy(padded, buffer + first * length, samples * length * sizeof(T));
    gather_columns(columns, padded, length, strips());
  }

  // In place, what follows the batch has yet to be read.
  template <class T>
  void scatter(T* buffer, const V* columns, bool in_place = false) const {
    if (has_room && !in_place) {
      scatter_columns(buffer + first * length, columns, length, strips());
      return prefetch_next(buffer);
    }
    T padded[(kShortSample + 1) * kWidth<V>];
    scatter_columns(padded, columns, length, strips());
    std::memcpy(buffer + first * length, padded, samples * length * sizeof(T));
  }

  template <class T>
  NORMOPS_INLINE void prefetch_next(const T* buffer) const {
    if (!prefetches_on_the_way<V>(length)) {
      prefetch_lines(buffer, (first + samples) * length, samples * length);
    }
  }
};

// What has just been copied is in cache.
template <class S>
struct CopiedBuffers : Buffers<S> {
  NORMOPS_INLINE void begin_slow_step(Position /*at*/) const {}
  NORMOPS_INLINE void prefetch_result(Position /*at*/) const {}
};

// An op's view of transposed buffers. The result overwrites the source, which an op reads for the
// last time just before.
template <class V>
CopiedBuffers<ScalarOf<V>> columns_as_buffers(V* source, const V* grad) {
  using S = ScalarOf<V>;
  return {{reinterpret_cast<S*>(source), reinterpret_cast<const S*>(grad),
           reinterpret_cast<S*>(source)}};
}

// Calls visit(batch) on batches that cover `samples` samples from `first` on, in order within each
// of parallel_for's ranges.
template <class V, class Visit>
void for_each_batch(int64_t first, int64_t samples, int64_t length, const Visit& visit) {
  const int64_t size = Batch<V>::most_samples(length);
  parallel_for(divide_up(samples, size), size * length, [&](int64_t begin, int64_t end) {
    const int64_t last = smaller(end * size, samples);
    for (int64_t next = begin * size; next < last; next += size) {
      const bool has_room = (last - next - size) * length >= kWidth<V>;
      visit(Batch<V>{first + next, smaller(size, last - next), length, has_room});
    }
  });
}

}  // namespace normops::cpu::NORMOPS_ISA
