// Writing the extrema's indices, which outweigh the input where few elements are reduced.
#pragma once

#include "core/kernels.h"
#include "cpu/runtime.h"
#include "cpu/simd/memory.h"

namespace normops::cpu::NORMOPS_ISA {

using Indices = Vector<int64_t>;

// Streaming large results is up to 1.7 times as fast. Small ones are better left in cache.
template <class T>
bool should_stream_indices(const ExtremaArgs& args) {
  const Geometry& geometry = args.geometry;
  const size_t input_bytes = geometry.elements() * sizeof(T);
  const size_t result_bytes =
      geometry.outer * geometry.inner * args.end_count * (sizeof(T) + sizeof(int64_t));
  return result_bytes >= input_bytes / 16 && should_stream(input_bytes + result_bytes);
}

// Stores the first `lanes` of kLanes indices. part(i) gives a vector of them at a time: GCC takes a
// wider one apart on the stack.
template <int kLanes, class Part>
NORMOPS_INLINE void store_indices(int64_t* to, int lanes, bool streams, const Part& part) {
  const bool streamed = kLanes * sizeof(int64_t) % kCacheLine == 0 && streams && lanes == kLanes &&
                        elements_past_multiple<kCacheLine>(to) == 0;
  unrolled<kLanes / kWidth<Indices>>([&](int i) NORMOPS_BODY {
    const auto bits = reinterpret<Doubles>(Indices{part(i)});
    const int first = i * kWidth<Indices>;
    auto* own = reinterpret_cast<double*>(to + first);
    if (streamed) {
      stream(own, bits);
    } else if (lanes - first >= kWidth<Indices>) {
      std::memcpy(own, &bits, sizeof bits);
    } else if (lanes > first) {
      store_partial(own, bits, lanes - first);
    }
  });
}

}  // namespace normops::cpu::NORMOPS_ISA
