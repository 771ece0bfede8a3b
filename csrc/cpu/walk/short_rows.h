// Lanes across samples that are too small to fill vectors themselves. One vector's worth of
// samples is transposed onto the stack, where each reduction is a column.
#pragma once

#include "cpu/runtime.h"
#include "cpu/walk/op.h"

namespace normops::cpu::NORMOPS_ISA {

// Up to this many elements in a sample, transposing costs less than merging across lanes.
inline constexpr int64_t kShortSample = 48;

// Element i of each of `samples` consecutive samples goes to columns[i].
template <class T>
void gather_columns(VectorFor<T>* columns, const T* from, int samples, int64_t length) {
  using V = VectorFor<T>;
  for (int64_t first = 0; first < length; first += kWidth<V>) {
    V square[kWidth<V>];
#pragma GCC unroll 16
    for (int sample = 0; sample < kWidth<V>; ++sample) {
      // A whole vector where there is one: the surplus lands in columns that nothing reads.
      const int64_t offset = smaller(sample, samples - 1) * length + first;
      square[sample] = load(from + offset, lanes_for<V>(samples * length - offset));
    }
    transpose(square);
#pragma GCC unroll 16
    for (int i = 0; i < kWidth<V>; ++i) {
      columns[first + i] = square[i];
    }
  }
}

template <class T>
void scatter_columns(T* to, const VectorFor<T>* columns, int samples, int64_t length) {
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
      const int64_t offset = sample * length + first;
      if (sample < samples) {
        store(to + offset, square[sample], lanes_for<V>(samples * length - offset));
      }
    }
  }
}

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
      gather_columns(source, io.source + first * length, samples, length);
      if (io.grad != nullptr) {
        gather_columns(grad, io.grad + first * length, samples, length);
      }
      for (int64_t column = 0; column < geometry.inner; ++column) {
        const ColumnSlice<V> slice{column * kWidth<V>, geometry.inner * kWidth<V>, 0,
                                   geometry.reduced, kWidth<V>};
        run_whole(op, slice, transposed,
                  {first * geometry.inner + column, geometry.inner, samples});
      }
      if constexpr (Op::kMaps) {
        scatter_columns(io.result + first * length, source, samples, length);
      }
    }
  };
  parallel_for(divide_up(geometry.outer, kWidth<V>), length * kWidth<V>, run_batches);
}

}  // namespace normops::cpu::NORMOPS_ISA
