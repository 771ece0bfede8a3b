// What the kernels of LayerNorm and RMSNorm share: their parameters, a pack at a time.
#pragma once

#include "core/passes/layer_norm.h"
#include "cuda/kernels/activator.cuh"
#include "cuda/walk/pass.cuh"

namespace normops::cuda {

// The parameters of a pack take the registers that a larger block would not have.
inline constexpr int kLayerNormThreads = 512;

template <class T>
struct LayerTables : LayerNormMath<Compute<T>> {
  using S = Compute<T>;

  Input<Role::PerPosition> weight, bias;
  S weight_offset;
  Activator<S> activator;
  int64_t length;
  Divisor sample_strands;

  template <class Args>
  explicit LayerTables(const Args& args)
      : LayerNormMath<S>(args),
        weight(args.norm.weight),
        bias(args.norm.bias),
        weight_offset(static_cast<S>(args.norm.weight_offset)),
        activator(args.norm),
        length(args.problem.geometry.reduced),
        sample_strands(args.problem.sample_strands()) {}

  NORMOPS_KERNEL_CODE S weight_at(int64_t index) const {
    return parameter_at<T>(weight, index, 1) + weight_offset;
  }
  NORMOPS_KERNEL_CODE S bias_at(int64_t index) const { return parameter_at<T>(bias, index, -0.0); }

  // Of the parameters for a slice's first row.
  NORMOPS_KERNEL_CODE int64_t index_of(const SlicePlace& slice) const {
    return sample_strands.quotient(slice.line) * length + slice.first_row;
  }

  // For the pack that starts at `row` of the `rows` from `index` on. Those outside get any value.
  template <int kSize>
  NORMOPS_KERNEL_CODE void load_weights(S (&values)[kSize], int64_t index, int row,
                                        int rows) const {
    load(values, weight, 1, index, row, rows);
    NORMOPS_UNROLL
    for (S& value : values) {
      value += weight_offset;
    }
  }

  template <int kSize>
  NORMOPS_KERNEL_CODE void load_biases(S (&values)[kSize], int64_t index, int row, int rows) const {
    load(values, bias, -0.0, index, row, rows);
  }

 private:
  template <int kSize>
  static NORMOPS_KERNEL_CODE void load(S (&values)[kSize], Buffer<const void> parameter,
                                       S if_absent, int64_t index, int row, int rows) {
    if constexpr (kSize > 1) {
      if (parameter && is_inside<kSize>(row, rows)) {
        const bool is_wide = sizeof(T) < sizeof(S) && parameter.dtype == DType::Float32;
        if (is_wide ? load_if_aligned<S>(values, parameter, index + row)
                    : load_if_aligned<T>(values, parameter, index + row)) {
          return;
        }
      }
    }
    NORMOPS_UNROLL
    for (int i = 0; i < kSize; ++i) {
      values[i] =
          parameter_at<T>(parameter, index + larger(smaller(row + i, rows - 1), 0), if_absent);
    }
  }

  template <class Stored, int kSize>
  static NORMOPS_KERNEL_CODE bool load_if_aligned(S (&values)[kSize], Buffer<const void> parameter,
                                                  int64_t index) {
    const Source<Stored> source{static_cast<const Stored*>(parameter.data), 0};
    const bool is_aligned = skew_of(source.data, index) == 0;
    if (is_aligned) {
      Pack<Stored, kSize>::template load<true>(source, index).widen_into(values);
    }
    return is_aligned;
  }
};

// Writes the parameters' gradients, given the Recentered of each line.
void sum_positions(const LayerNormBackwardArgs& args, const void* by_line);

}  // namespace normops::cuda
