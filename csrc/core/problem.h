// What a kernel is asked to work on: a shape, and operands that each have a dtype and a role.
#pragma once

#include <cstdint>

#include "core/dtype.h"
#include "core/lanes.h"

namespace normops {

NORMOPS_INLINE constexpr int64_t divide_up(int64_t total, int64_t part) {
  return (total + part - 1) / part;
}

NORMOPS_INLINE constexpr int64_t round_up(int64_t total, int64_t multiple) {
  return divide_up(total, multiple) * multiple;
}

// An [outer, reduced, inner] array, in which no extent is zero.
//
// A strand is the `reduced` elements at one place in [outer, inner], and strands are numbered in
// that order. A line is what one reduction covers: `span` consecutive strands. So in GroupNorm a
// channel of a sample is a strand and a group is a line, in either memory layout.
struct Geometry {
  int64_t outer, reduced, inner;
  int64_t span = 1;

  NORMOPS_INLINE int64_t elements() const { return outer * reduced * inner; }
  NORMOPS_INLINE int64_t strands() const { return outer * inner; }
  NORMOPS_INLINE int64_t lines() const { return strands() / span; }
  NORMOPS_INLINE int64_t line_elements() const { return reduced * span; }
};

// Where the elements of a view with gaps lie. Along `inner`, they are always adjacent, and so they
// are along `reduced` if `inner` is 1.
struct Strides {
  static constexpr int kOuterDims = 3;
  struct Dim {
    int64_t size = 1, stride = 0;
  };

  Dim outer[kOuterDims];  // the innermost first
  int64_t reduced;

  static Strides dense(const Geometry& geometry) {
    return {{{geometry.outer, geometry.reduced * geometry.inner}}, geometry.inner};
  }

  bool has_gaps(const Geometry& geometry) const {
    const bool outer_is_dense =
        outer[0].size == geometry.outer && outer[0].stride == geometry.reduced * geometry.inner;
    return !(outer_is_dense || geometry.outer == 1) ||
           !(reduced == geometry.inner || geometry.reduced == 1);
  }

  // Of an index along `outer`.
  int64_t offset_of(int64_t index) const {
    int64_t offset = 0;
    const Dim* dim = outer;
    for (; index >= dim->size; index /= dim->size, ++dim) {
      offset += index % dim->size * dim->stride;
    }
    return offset + index * dim->stride;
  }

  // From the first element to just past the last.
  int64_t extent(const Geometry& geometry) const {
    return offset_of(geometry.outer - 1) + (geometry.reduced - 1) * reduced + geometry.inner;
  }
};

enum class Role : uint8_t {
  Full,         // an element for each of the geometry's
  PerLine,      // one for each line
  PerChannel,   // strand i has element i % channels, and a gradient sums over those strands
  PerPosition,  // [samples, reduced], and a gradient sums over the strands of each sample
};

// `data` is null if the operand is absent, or the result is not wanted.
template <class Void>
struct Buffer {
  Void* data = nullptr;
  DType dtype = DType::Float32;

  NORMOPS_INLINE explicit operator bool() const { return data != nullptr; }
};

template <Role kRole, class Void>
struct Operand : Buffer<Void> {};

template <Role kRole>
using Input = Operand<kRole, const void>;
template <Role kRole>
using Output = Operand<kRole, void>;

// The part that every reduction has. An op's arguments add the operands in other roles.
struct Problem {
  Geometry geometry;
  Strides strides;  // of the source. The other full operands are dense.
  Input<Role::Full> source, grad{};
  Output<Role::Full> result{};  // may be the source
  int64_t channels = 1;
  int64_t samples = 1;  // even parts of `outer`
  // For rows. With a `sum`, the source has no gaps, and source + addend is stored there and takes
  // its place. Without, the addend is added to the result.
  Input<Role::Full> addend{};
  Output<Role::Full> sum{};

  NORMOPS_INLINE int64_t sample_strands() const { return geometry.strands() / samples; }
};

}  // namespace normops
