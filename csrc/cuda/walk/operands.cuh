// Reading and writing operands by their role.
#pragma once

#include <algorithm>
#include <iterator>

#include "core/problem.h"
#include "cuda/divisor.cuh"
#include "cuda/pack.cuh"

namespace normops::cuda {

// Strides, as a GPU can follow them.
struct Gaps {
  bool exist;
  Divisor first_size, second_size;
  Strides strides;

  explicit Gaps(const Problem& problem)
      : exist(problem.strides.has_gaps(problem.geometry)),
        first_size(problem.strides.outer[0].size),
        second_size(problem.strides.outer[1].size),
        strides(problem.strides) {}

  bool start_rows_at_multiples_of(int elements) const {
    return !exist || std::all_of(std::begin(strides.outer), std::end(strides.outer),
                                 [&](Strides::Dim dim) { return dim.stride % elements == 0; });
  }

  // Of the element at `outer`, `step` and 0.
  NORMOPS_KERNEL_CODE int64_t offset_of(int64_t outer, int64_t step) const {
    static_assert(Strides::kOuterDims == 3);
    const int64_t rest = first_size.quotient(outer);
    const int64_t last = second_size.quotient(rest);
    return (outer - rest * first_size.value) * strides.outer[0].stride +
           (rest - last * second_size.value) * strides.outer[1].stride +
           last * strides.outer[2].stride + step * strides.reduced;
  }
};

// A problem's full operands. Indices are into the dense ones, and into a source without gaps.
template <class SourceElement, class ResultElement = SourceElement,
          class GradElement = SourceElement>
struct Buffers {
  using S = SourceElement;
  using R = ResultElement;
  using G = GradElement;  // no narrower than S
  static constexpr int kPack = kPerQuad<S> > kPerQuad<R> ? kPerQuad<S> : kPerQuad<R>;

  Source<S> source;
  Source<G> grad;
  R* result;  // null if nothing is written
  int skew;   // packs start where index + skew is a multiple of kPack
  Gaps gaps;

  // Packs line up with the result, since a load can be shifted into place and a store cannot.
  explicit Buffers(const Problem& problem)
      : source{static_cast<const S*>(problem.source.data),
               problem.strides.extent(problem.geometry)},
        grad{static_cast<const G*>(problem.grad.data), problem.geometry.elements()},
        result(static_cast<R*>(problem.result.data)),
        skew(result != nullptr ? skew_of(result) : skew_of(source.data)),
        gaps(problem) {}

  // How many elements before `index` its pack starts.
  NORMOPS_KERNEL_CODE int lead_in(int64_t index) const {
    return static_cast<int>((index + skew) & (kPack - 1));
  }
};

// An operand that is not full is in the source's type T or in float32.
template <class T>
NORMOPS_KERNEL_CODE void store_at(Buffer<void> operand, int64_t index, Compute<T> value) {
  if (operand && operand.dtype == DType::Float32) {
    static_cast<float*>(operand.data)[index] = static_cast<float>(value);
  } else if (operand) {
    static_cast<T*>(operand.data)[index] = narrow<T>(value);
  }
}

template <class T>
NORMOPS_KERNEL_CODE Compute<T> parameter_at(Buffer<const void> parameter, int64_t index,
                                            Compute<T> if_absent) {
  if (!parameter) {
    return if_absent;
  }
  return parameter.dtype == DType::Float32
             ? load_parameter(static_cast<const float*>(parameter.data) + index)
             : widen(load_parameter(static_cast<const T*>(parameter.data) + index));
}

// The `lines` of core/passes/pass.h, of which a thread has one.
template <class T>
struct Line {
  using S = Compute<T>;

  int64_t index;

  // The operand is in the compute type.
  template <class Void>
  NORMOPS_KERNEL_CODE S load(Operand<Role::PerLine, Void> operand, S if_absent) const {
    return operand ? static_cast<const S*>(operand.data)[index] : if_absent;
  }

  NORMOPS_KERNEL_CODE void store(Output<Role::PerLine> operand, S value) const {
    store_at<T>(operand, index, value);
  }
};

}  // namespace normops::cuda
