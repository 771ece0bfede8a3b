// An activation's slope takes an exponential and a division, and both passes of GroupNorm's
// backward need it. So the first leaves what it found in grad_input, for the second to overwrite.
#pragma once

#include "cpu/kernels/group_tiling.h"

namespace normops::cpu::NORMOPS_ISA {

// bfloat16 would round the gradient too coarsely, so its place holds the slope alone, as a float16
// with three more bits. A float16 result needs more bits than that, and so keeps nothing.
template <class T>
struct KeptGradient {
  using V = VectorFor<T>;
  static constexpr bool kIsPossible = !std::is_same_v<T, Float16>;
  static constexpr bool kIsSlope = sizeof(T) == 2;
  using Element = std::conditional_t<kIsSlope, Float16, T>;

  static Buffers<T, Element> first_pass(const GroupBuffers<T>& io) {
    return {io.source, io.grad, kIsPossible ? reinterpret_cast<Element*>(io.result) : nullptr};
  }

  static GroupBuffers<T> second_pass(GroupBuffers<T> io) {
    io.grad = kIsSlope ? io.grad : io.result;
    io.streams = false;
    io.result_is_read = true;
    return io;
  }

  // Both return the gradient at the activation's input.
  template <class Io>
  static NORMOPS_INLINE V keep(const Io& io, Position at, V slope) {
    const V gradient = io.grad_at(at) * slope;
    if (kIsPossible && io.result != nullptr) {
      io.write_run(
          std::array{at}, [&](Position /*at*/) NORMOPS_BODY { return kIsSlope ? slope : gradient; },
          /*streamed=*/false);
    }
    return gradient;
  }

  static NORMOPS_INLINE V from_slope(const GroupBuffers<T>& io, Position at) {
    return io.grad_at(at) * load(reinterpret_cast<const Element*>(io.result) + at.offset, at.lanes);
  }
};

}  // namespace normops::cpu::NORMOPS_ISA
