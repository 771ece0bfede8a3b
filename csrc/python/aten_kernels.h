// Our kernels, with the arguments and results of ATen's. They run below autograd, on tensors that
// `has_kernel` accepts.
//
// Each returns just the shapes, strides and dtypes that ATen's would, so that either can take what
// the other saved for backward. It declines, by returning nullopt, what ATen refuses or treats
// specially.
#pragma once

#include <ATen/WrapDimUtils.h>
#include <torch/headeronly/version.h>

#include <cmath>

#include "ops/backend.h"
#include "ops/extrema.h"
#include "ops/group_norm.h"
#include "ops/log_probs.h"
#include "ops/softmax.h"
#include "ops/topk.h"
#include "python/formats.h"

namespace normops::python::aten {

using ops::ThreeTensors;

// On CUDA alone, ATen's softmax reads float16 and writes float32.
inline bool widens(const Tensor& like, at::ScalarType input, at::ScalarType output) {
  return like.is_cuda() && input == at::kHalf && output == at::kFloat;
}

template <bool kLogarithmic>
OptionalTensor softmax(const Tensor& input, int64_t dim, bool half_to_float) {
  if (half_to_float && !widens(input, input.scalar_type(), at::kFloat)) {
    return std::nullopt;
  }
  constexpr auto kFormat = at::MemoryFormat::Contiguous;
  return with_standard_strides(
      handle<ops::Softmax<kLogarithmic>>().call(for_contiguous_result(input),
                                                at::maybe_wrap_dim(dim, input.dim()),
                                                half_to_float ? at::kFloat : input.scalar_type()),
      kFormat);
}

template <bool kLogarithmic>
OptionalTensor softmax_backward(const Tensor& grad, const Tensor& output, int64_t dim,
                                at::ScalarType input_dtype) {
  const at::ScalarType dtype = output.scalar_type();
  if (grad.sizes() != output.sizes() || grad.scalar_type() != dtype ||
      (input_dtype != dtype && !widens(output, input_dtype, dtype))) {
    return std::nullopt;
  }
  constexpr auto kFormat = at::MemoryFormat::Contiguous;
  return with_standard_strides(
      handle<ops::SoftmaxBackward<kLogarithmic>>().call(
          grad, in_format(output, kFormat), at::maybe_wrap_dim(dim, output.dim()), input_dtype),
      kFormat);
}

inline OptionalTensor logsumexp(const Tensor& input, const std::vector<int64_t>& dims,
                                bool keepdim) {
  if (dims.empty() || input.dim() == 0) {
    return std::nullopt;
  }
  const auto results =
      handle<ops::LogProbs>().call(input, std::nullopt, dims, /*temperature=*/1.0, std::nullopt,
                                   /*ignore_index=*/0, false, false, std::nullopt);
  Tensor result = std::get<1>(results).to(input.scalar_type());
  if (keepdim) {
    at::DimVector shape(input.sizes());
    for (const int64_t dim : dims) {
      shape[at::maybe_wrap_dim(dim, input.dim())] = 1;
    }
    result.resize_(shape);
  }
  return result;
}

// Among the smallest, ATen counts NaN last, and we count it first.
inline std::optional<std::tuple<Tensor, Tensor>> topk(const Tensor& input, int64_t k, int64_t dim,
                                                      bool largest, bool sorted) {
  if (!largest) {
    return std::nullopt;
  }
  return handle<ops::TopK>().call(input, k, dim, largest, sorted);
}

template <class Op>
auto reduce_dims(const Tensor& input, const std::vector<int64_t>& dims, bool keepdim) {
  return std::optional(handle<Op>().call(
      input, dims.empty() ? std::nullopt : at::OptionalIntArrayRef(dims), keepdim));
}

template <class Op>
auto reduce_dim(const Tensor& input, std::optional<int64_t> dim, bool keepdim) {
  return reduce_dims<Op>(input, dim.has_value() ? std::vector{*dim} : std::vector<int64_t>(),
                         keepdim);
}

template <class Op>
auto reduce_all(const Tensor& input) {
  return reduce_dims<Op>(input, {}, /*keepdim=*/false);
}

// ATen's GroupNorm is told the input's sizes apart from the input.
inline bool is_grouped(const Tensor& input, int64_t samples, int64_t channels, int64_t pixels,
                       int64_t groups) {
  return input.dim() >= 2 && input.size(0) == samples && input.size(1) == channels &&
         input.numel() == samples * channels * pixels && groups > 0 && channels % groups == 0;
}

inline at::MemoryFormat group_norm_format(const Tensor& input) {
  constexpr bool kCudaKeepsChannelsLast = TORCH_VERSION_MINOR >= 15;
  return input.is_cpu() || kCudaKeepsChannelsLast ? input.suggest_memory_format()
                                                  : at::MemoryFormat::Contiguous;
}

// Whether ATen allows this dtype for the parameters and the statistics, which share one.
inline bool suits(const Tensor& input, at::ScalarType dtype) {
  return dtype == input.scalar_type() ||
         (input.is_cpu() && dtype == compute_dtype(input.scalar_type()));
}

inline bool is_absent_or(const OptionalTensor& parameter, at::ScalarType dtype) {
  return !parameter.has_value() || parameter->scalar_type() == dtype;
}

// The output, the mean, and the reciprocal of the standard deviation.
inline std::optional<ThreeTensors> group_norm(const Tensor& input, const OptionalTensor& weight,
                                              const OptionalTensor& bias, int64_t samples,
                                              int64_t channels, int64_t pixels, int64_t groups,
                                              double eps) {
  const at::ScalarType dtype = weight.value_or(bias.value_or(input)).scalar_type();
  if (!is_grouped(input, samples, channels, pixels, groups) || !suits(input, dtype) ||
      !is_absent_or(bias, dtype) || std::isnan(eps)) {
    return std::nullopt;
  }
  const at::MemoryFormat format = group_norm_format(input);
  auto [output, mean, variance] =
      handle<ops::GroupNorm>().call(in_format(input, format), groups, weight, bias, eps, "none",
                                    /*weight_offset=*/0.0, /*negative_slope=*/0.0);
  return ThreeTensors(with_standard_strides(std::move(output), format), mean.to(dtype),
                      variance.add_(eps).rsqrt_().to(dtype));
}

inline std::optional<ThreeTensors> group_norm_backward(const Tensor& grad, const Tensor& input,
                                                       const Tensor& mean, const Tensor& rstd,
                                                       const OptionalTensor& weight,
                                                       int64_t samples, int64_t channels,
                                                       int64_t pixels, int64_t groups,
                                                       std::array<bool, 3> wanted) {
  const at::ScalarType dtype = mean.scalar_type();
  if (!is_grouped(input, samples, channels, pixels, groups) || !suits(input, dtype) ||
      !is_absent_or(weight, dtype) || (wanted[1] && !weight.has_value()) ||
      grad.sizes() != input.sizes() || grad.scalar_type() != input.scalar_type()) {
    return std::nullopt;
  }
  const auto widened = [&](const Tensor& statistic) {
    return statistic.reshape({samples, groups}).to(compute_dtype(dtype));
  };
  // Without an activation, no gradient depends on the bias.
  const OptionalTensor bias = wanted[2] ? OptionalTensor(mean.new_zeros({channels})) : std::nullopt;
  const at::MemoryFormat format = group_norm_format(input);
  // This variance includes eps.
  auto [grad_input, grad_weight, grad_bias] = handle<ops::GroupNormBackward>().call(
      grad, std::nullopt, std::nullopt, widened(mean), widened(rstd).pow(-2),
      in_format(input, format), groups, weight, bias, /*eps=*/0.0, "none", wanted,
      /*weight_offset=*/0.0, /*negative_slope=*/0.0, /*statistics_given=*/false);
  return ThreeTensors(wanted[0] ? with_standard_strides(std::move(grad_input), format) : Tensor(),
                      std::move(grad_weight), std::move(grad_bias));
}

}  // namespace normops::python::aten
