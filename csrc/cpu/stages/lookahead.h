// What the loops prefetch.
#pragma once

#include "cpu/simd/vector.h"
#include "cpu/tile.h"

namespace normops::cpu::NORMOPS_ISA {

// How far ahead a loop prefetches what it will itself read or write. In float32 on a Zen 3 or 5,
// twice this crowds the L1 cache and costs up to 15%, and half loses up to 10% in main memory.
inline constexpr int64_t kNearBytes = 4096;
template <class T>
inline constexpr int64_t kNearElements = kNearBytes / sizeof(T);

// Of a tile's runs of adjacent elements: its rows, whether or not they are strands.
inline int64_t run_length(const Tile& tile) {
  return tile.is_rows ? tile.shape.reduced : tile.shape.inner;
}

// From an element of the view to one that is reached about kNearBytes later.
inline int64_t near_distance(const Tile& tile, const View& view) {
  const int64_t length = run_length(tile);
  const int64_t stride = tile.is_rows ? view.outer_stride : view.reduced_stride;
  const int64_t near = view.data != nullptr ? kNearBytes / view.element_bytes : 0;
  const bool is_one_run = stride == length || stride == 0 || (tile.is_rows && length > near);
  return is_one_run ? near : divide_up(near, length) * stride;
}

// In the source, for a tile of rows.
inline int64_t to_next_tile(const Tile& tile) {
  const Geometry& shape = tile.shape;
  return shape.outer == 1 && !tile.is_whole ? shape.reduced
                                            : shape.outer * tile.source.outer_stride;
}

// Rows of any element type.
struct Upcoming {
  const std::byte* data;
  int64_t stride, element_bytes;
};

// For a fold to prefetch. If that would be of no use, it is one element, which needs no branch.
inline Upcoming upcoming_result(const Tile& tile) {
  const auto* result = static_cast<const std::byte*>(tile.result.data);
  if (tile.is_written_soon && !tile.streams) {
    return {result, tile.result.outer_stride, tile.result.element_bytes};
  }
  return {static_cast<const std::byte*>(tile.source.data), 0, 0};
}

}  // namespace normops::cpu::NORMOPS_ISA
