// Lanes across samples, for those that are too small to fill vectors themselves.
#pragma once

#include "cpu/walk/transposed_rows.h"

namespace normops::cpu::NORMOPS_ISA {

template <class Op, class Io>
void walk_short_rows(const Geometry geometry, const Io io, const Op& op) {
  using V = typename Io::V;
  const int64_t inner = geometry.inner;
  int64_t done = 0;
  if constexpr (!Op::kMaps) {
    if (inner == 1) {
      done = reduce_transposed_rows(geometry, io.source, op);
    }
  }
  for_each_batch<V>(
      done, geometry.outer - done, geometry.reduced * inner, [&](const Batch<V>& batch) {
        typename Batch<V>::Columns source;
        typename Batch<V>::Columns grad;
        batch.gather(source, io.source);
        if (io.grad != nullptr) {
          batch.gather(grad, io.grad);
        }
        for (int64_t column = 0; column < inner; ++column) {
          const auto line = [&](int64_t strip) NORMOPS_BODY {
            return std::pair{
                batch.slice(strip, column, inner, geometry.reduced),
                Slots{batch.first_of(strip) * inner + column, inner, batch.lanes_of(strip)}};
          };
          run_batch(op, batch.strips(), geometry.reduced, line, columns_as_buffers(source, grad));
        }
        if constexpr (Op::kMaps) {
          batch.scatter(io.result, source);
        }
      });
}

}  // namespace normops::cpu::NORMOPS_ISA
