// The norms' derivatives in differentiable ATen ops, which serve forward mode and every higher
// order. All tensors here are in the compute type, and broadcast against each other.
#pragma once

#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/leaky_relu_backward.h>
#include <ATen/ops/threshold_backward.h>

#include "ops/backend.h"
#include "ops/norm.h"

namespace normops::autograd {

inline OptionalTensor if_defined(const Tensor& tensor) {
  return tensor.defined() ? OptionalTensor(tensor) : std::nullopt;
}

// An undefined tensor is zero.
inline Tensor plus(const Tensor& a, const Tensor& b) {
  if (a.defined() && b.defined()) {
    return a.add(b);
  }
  return a.defined() ? a : b;
}

// Undefined tensors stay so.
inline Tensor widened_to_shape(const Tensor& tensor, const Tensor& input,
                               c10::SymIntArrayRef shape) {
  return tensor.defined() ? tensor.to(compute_dtype(input.scalar_type())).reshape_symint(shape)
                          : tensor;
}

// The input's deviations, times a power of two that keeps their squares in range.
struct Deviations {
  Tensor scale, values;

  // `size` is about the standard deviation, or 0 or infinite. An undefined mean is zero.
  Deviations(const Tensor& x, const Tensor& mean, const Tensor& size) {
    const double most = size.scalar_type() == at::kDouble ? 780 : 98;
    scale = size.log2().neg().round().clamp(-most, most).exp2();
    // Scaled down before the subtraction and up after it, nothing overflows on the way.
    const Tensor down = scale.clamp_max(1);
    values =
        mean.defined() ? x.mul(down).sub(mean.mul(down)).mul(scale.clamp_min(1)) : x.mul(scale);
  }
};

// Which of a line's statistics follow the input.
enum class Measured : uint8_t { Nothing, MeanSquare, MeanAndVariance };

class NormDerivatives {
 public:
  // `variance` is that of the scaled deviations, and `shape` is the parameters' for broadcasting.
  NormDerivatives(const ops::NormCall& call, Shape shape, Dims dims, Measured measured,
                  const Deviations& deviations, const Tensor& variance)
      : call_(call),
        shape_(std::move(shape)),
        dims_(std::move(dims)),
        measured_(measured),
        scale_(deviations.scale) {
    const double eps = call.options.eps;
    const Tensor root_of_eps = scale_.mul(std::sqrt(std::abs(eps)));
    inverse_deviation_ = variance.add(root_of_eps.square(), std::copysign(1, eps)).rsqrt();
    standardized_ = deviations.values.mul(inverse_deviation_);
  }

  // The input's gradient is left in the shape and the dtype of `grad_output`.
  ops::ThreeTensors backward(const Tensor& grad_output, std::array<bool, 3> wanted) const {
    const Tensor grad = through_activation(grad_output);
    const auto summed = [&](const Tensor& terms, const Tensor& parameter) {
      return terms.sum_to_size_symint(shape_)
          .reshape_symint(parameter.sym_sizes())
          .to(parameter.scalar_type());
    };
    return {wanted[0] ? through_standardization(weighted(grad)) : Tensor(),
            wanted[1] && call_.weight.defined() ? summed(grad.mul(recentered()), call_.weight)
                                                : Tensor(),
            wanted[2] && call_.bias.defined() ? summed(grad, call_.bias) : Tensor()};
  }

  // The output's tangent. Those of the parameters are as they come, and zero if undefined.
  Tensor forward(const Tensor& tangent, const Tensor& weight_tangent,
                 const Tensor& bias_tangent) const {
    Tensor affine = plus(weighted(through_standardization(tangent)), broadcast(bias_tangent));
    if (weight_tangent.defined()) {
      affine = affine.add(standardized_.mul(broadcast(weight_tangent)));
    }
    return through_activation(affine);
  }

 private:
  Tensor broadcast(const Tensor& parameter) const {
    return widened_to_shape(parameter, call_.input, shape_);
  }

  Tensor mean_of(const Tensor& tensor) const { return tensor.mean(at::IntArrayRef(dims_), true); }

  Tensor weighted(const Tensor& tensor) const {
    return call_.weight.defined()
               ? tensor.mul(broadcast(call_.weight).add(call_.options.weight_offset))
               : tensor;
  }

  // Without the rounding of a saved mean, which a sum over a long channel would magnify.
  Tensor recentered() const {
    return measured_ == Measured::MeanAndVariance
               ? standardized_.sub(mean_of(standardized_.detach()))
               : standardized_;
  }

  // Both Jacobians are symmetric, so each serves gradients and tangents alike.
  Tensor through_standardization(Tensor change) const {
    // Centered first, so that the rounding of a saved mean drops out of the second mean.
    if (measured_ == Measured::MeanAndVariance) {
      change = change.sub(mean_of(change));
    }
    if (measured_ != Measured::Nothing) {
      change = change.sub(standardized_.mul(mean_of(change.mul(standardized_))));
    }
    return change.mul(inverse_deviation_).mul(scale_);
  }

  Tensor through_activation(const Tensor& change) const {
    const Activation activation = call_.options.activation;
    if (activation == Activation::None) {
      return change;
    }
    const Tensor z = plus(weighted(standardized_), broadcast(call_.bias));
    switch (activation) {
      case Activation::Relu:
        return at::threshold_backward(change, z, 0);
      case Activation::LeakyRelu:
        return at::leaky_relu_backward(change, z, call_.options.negative_slope, false);
      case Activation::Silu: {
        const Tensor gate = z.sigmoid();
        return change.mul(gate).mul(z.sub(z.mul(gate)).add(1));
      }
      default:
        return at::gelu_backward(change, z, activation == Activation::Gelu ? "none" : "tanh");
    }
  }

  const ops::NormCall& call_;
  Shape shape_;
  Dims dims_;
  Measured measured_;
  Tensor scale_;
  Tensor inverse_deviation_;  // of the input times that
  Tensor standardized_;
};

}  // namespace normops::autograd
