// How kernels see a tensor: dense memory in three nested extents.
#pragma once

#include <cstdint>

#include "core/lanes.h"

namespace normops {

// A row-major [outer, reduced, inner] array, reduced along the middle. No extent is zero.
struct Geometry {
  int64_t outer, reduced, inner;

  NORMOPS_INLINE int64_t elements() const { return outer * reduced * inner; }
};

// Row-major [samples, channels, pixels], or [samples, pixels, channels] when channels are last.
struct GroupGeometry {
  int64_t samples, channels, pixels, groups;
  bool channels_last;

  NORMOPS_INLINE int64_t elements() const { return samples * channels * pixels; }
  NORMOPS_INLINE int64_t channels_per_group() const { return channels / groups; }
  NORMOPS_INLINE int64_t group_elements() const { return channels_per_group() * pixels; }
};

NORMOPS_INLINE constexpr int64_t divide_up(int64_t total, int64_t part) {
  return (total + part - 1) / part;
}

NORMOPS_INLINE constexpr int64_t round_up(int64_t total, int64_t multiple) {
  return divide_up(total, multiple) * multiple;
}

}  // namespace normops
