// Lanes across samples that are too small to fill vectors themselves. One vector's worth of
// samples is transposed onto the stack, where each reduction is a column.
#pragma once

#include "cpu/runtime.h"
#include "cpu/walk/op.h"

namespace normops::cpu::NORMOPS_ISA {

// The most elements in a sample that is transposed.
inline constexpr int64_t kShortSample = 192;

// Element i of each sample of a batch goes to columns[i]. Both directions move whole vectors, and
// so touch up to one vector's worth of elements after the batch.
template <class T>
void gather_columns(VectorFor<T>* columns, const T* from, int64_t length) {
  using V = VectorFor<T>;
  for (int64_t first = 0; first < length; first += kWidth<V>) {
    V square[kWidth<V>];
#pragma GCC unroll 16
    for (int sample = 0; sample < kWidth<V>; ++sample) {
      square[sample] = load(from + sample * length + first);
    }
    transpose(square);
#pragma GCC unroll 16
    for (int i = 0; i < kWidth<V>; ++i) {
      columns[first + i] = square[i];
    }
  }
}

template <class T>
void scatter_columns(T* to, const VectorFor<T>* columns, int64_t length) {
  using V = VectorFor<T>;
  // The last columns go first, so that what a whole vector writes past its sample is overwritten.
  for (int64_t first = (length - 1) / kWidth<V> * kWidth<V>; first >= 0; first -= kWidth<V>) {
    V square[kWidth<V>];
#pragma GCC unroll 16
    for (int i = 0; i < kWidth<V>; ++i) {
      square[i] = columns[first + i];
    }
    transpose(square);
#pragma GCC unroll 16
    for (int sample = 0; sample < kWidth<V>; ++sample) {
      store(to + sample * length + first, square[sample]);
    }
  }
}

// Batches at the end of a thread's range go through a padded copy. `left` is how many of the
// thread's elements start at the batch.
template <class V>
struct Batch {
  int64_t length, left;

  bool has_room() const { return left >= (length + 1) * kWidth<V>; }
  int64_t elements() const { return smaller(left, length * kWidth<V>); }

  template <class T>
  void gather(V* columns, const T* from) const {
    if (has_room()) {
      return gather_columns(columns, from, length);
    }
    T padded[(kShortSample + 1) * kWidth<V>];
    std::memset(padded, 0, (length + 1) * kWidth<V> * sizeof(T));
    std::memcpy(padded, from, elements() * sizeof(T));
    gather_columns(columns, padded, length);
  }

  template <class T>
  void scatter(T* to, const V* columns) const {
    if (has_room()) {
      return scatter_columns(to, columns, length);
    }
    T padded[(kShortSample + 1) * kWidth<V>];
    scatter_columns(padded, columns, length);
    std::memcpy(to, padded, elements() * sizeof(T));
  }
};

template <class Op, class Io>
void walk_short_rows(const Geometry geometry, const Io io, const Op& op) {
  using V = typename Io::V;
  using S = ScalarOf<V>;
  static_assert(kShortSample % kWidth<V> == 0);
  const int64_t length = geometry.reduced * geometry.inner;
  const auto run_batches = [&](int64_t begin, int64_t end) {
    // The result overwrites the source, which an op reads for the last time just before.
    V source[kShortSample];
    V grad[kShortSample];
    const Buffers<S> transposed{reinterpret_cast<S*>(source), reinterpret_cast<S*>(grad),
                                reinterpret_cast<S*>(source)};
    for (int64_t first = begin * kWidth<V>; first < end * kWidth<V>; first += kWidth<V>) {
      const int samples = lanes_for<V>(geometry.outer - first);
      const Batch<V> batch{length, (smaller(end * kWidth<V>, geometry.outer) - first) * length};
      batch.gather(source, io.source + first * length);
      if (io.grad != nullptr) {
        batch.gather(grad, io.grad + first * length);
      }
      for (int64_t column = 0; column < geometry.inner; ++column) {
        const ColumnSlice<V> slice{column * kWidth<V>, geometry.inner * kWidth<V>, 0,
                                   geometry.reduced, kWidth<V>};
        run_whole(op, slice, transposed,
                  {first * geometry.inner + column, geometry.inner, samples});
      }
      if constexpr (Op::kMaps) {
        batch.scatter(io.result + first * length, source);
      }
    }
  };
  parallel_for(divide_up(geometry.outer, kWidth<V>), length * kWidth<V>, run_batches);
}

}  // namespace normops::cpu::NORMOPS_ISA
