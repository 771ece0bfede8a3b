#include "ops/layer_norm.h"

#include <ATen/ops/add.h>

#include "ops/launch.h"

namespace normops::ops {
namespace {

Shape sizes_along(const Tensor& input, const Dims& dims, bool per_sample) {
  Shape shape;
  for (int64_t dim = 0; dim < input.dim(); ++dim) {
    shape.push_back(contains(dims, dim) || (per_sample && dim == 0) ? input.sym_size(dim) : 1);
  }
  return shape;
}

// The parameters and their gradients, in the order in which a kernel meets the positions.
class Positions {
 public:
  Positions(const LayerNormCall& call, const Tensor& target) : call_(call) {
    for (const int64_t dim : memory_order(target)) {
      if (contains(call.dims, dim) || (call.is_per_sample && dim == 0)) {
        order_.push_back(dim);
      }
    }
    weight_ = readable(call.weight);
    bias_ = readable(call.bias);
  }

  Norm<Role::PerPosition> norm() const {
    return {call_.options, to_read<Role::PerPosition>(weight_), to_read<Role::PerPosition>(bias_)};
  }

  // `gradient` itself, or a stand-in that is to be given to `copy_back`.
  Tensor writable(const Tensor& gradient) const {
    return !gradient.defined() || is_logical() ? gradient : in_order(gradient);
  }

  static void copy_back(const Tensor& gradient, const Tensor& written) {
    if (!written.is_same(gradient)) {
      gradient.view(written.sizes()).copy_(written);
    }
  }

 private:
  bool is_logical() const { return std::is_sorted(order_.begin(), order_.end()); }

  Tensor in_order(const Tensor& like) const {
    return allocate_in_order(like.view_symint(call_.broadcast_shape()), order_);
  }

  Tensor readable(const Tensor& parameter) const {
    if (!parameter.defined()) {
      return parameter;
    }
    const bool is_narrow = parameter.element_size() < call_.input.element_size();
    Tensor dense = is_narrow ? parameter.to(at::kDouble).contiguous() : parameter.contiguous();
    if (is_logical()) {
      return dense;
    }
    return in_order(dense).copy_(dense.view_symint(call_.broadcast_shape()));
  }

  const LayerNormCall& call_;
  DimOrder order_;
  Tensor weight_, bias_;
};

// Whether each sample that has parameters of its own is a whole part of the problem's `outer`.
bool has_samples_outermost(const LayerNormCall& call) {
  const Tensor& input = call.input;
  return !call.is_per_sample || input.size(0) == 1 || memory_order(input).front() == 0;
}

// Allocates the full-size result, and has `launch` fill it.
Tensor run_norm(const LayerNormCall& call, const Tensor& grad,
                c10::function_ref<void(Problem, const Tensor&)> launch) {
  const Tensor& input = call.input;
  const auto launch_by_sample = [&](Problem problem, const Tensor& target) {
    problem.samples = call.is_per_sample ? input.size(0) : 1;
    if (problem.samples > 1 && problem.geometry.reduced == 1) {  // which leaves them in `inner`
      problem.geometry = {input.numel(), 1, 1};
      problem.strides = Strides::dense(problem.geometry);
    }
    launch(problem, target);
  };
  const auto run = [&](const Tensor& source) {
    return map_into(source, grad, call.dims, Spans::No, input.scalar_type(), launch_by_sample);
  };
  if (input.is_meta() || input.numel() == 0 || !call.is_per_sample) {
    return run(input);
  }
  const auto is_single = [&](int64_t dim) { return input.size(dim) == 1; };
  if (has_samples_outermost(call) && !std::all_of(call.dims.begin(), call.dims.end(), is_single)) {
    return run(input);
  }
  return allocate_like(input, input.scalar_type()).copy_(run(input.contiguous()));
}

// With a residual, the input must be rows that `can_add`.
Tensor normalize(const LayerNormCall& call, const Tensor& residual = {}, const Tensor& sum = {}) {
  return run_norm(call, {}, [&](Problem problem, const Tensor& target) {
    problem.addend = to_read<Role::Full>(residual);
    problem.sum = to_write<Role::Full>(sum);
    launch(call.input, LayerNormArgs{problem, Positions(call, target).norm(), call.is_centered});
  });
}

// Whether the input is dense rows, and the residual lies as it does.
bool can_add(const LayerNormCall& call, const Tensor& residual) {
  const Tensor& input = call.input;
  const DimOrder order = memory_order(input);
  const auto is_reduced = [&](int64_t dim) { return contains(call.dims, dim); };
  const auto first_reduced = std::find_if(order.begin(), order.end(), is_reduced);
  return input.is_non_overlapping_and_dense() && has_same_strides(residual, input) &&
         has_samples_outermost(call) && first_reduced != order.end() &&
         std::all_of(first_reduced, order.end(), is_reduced);
}

}  // namespace

LayerNormCall LayerNormCall::checked(const Checks& check, const Tensor& input,
                                     at::OptionalIntArrayRef dim, bool is_centered,
                                     const NormArguments& given) {
  check.dtype("input", input.scalar_type());
  Dims dims = check.dims("dim", dim, input.dim());
  Shape shared;
  for (const int64_t reduced : dims) {
    shared.push_back(input.sym_size(reduced));
  }
  const auto per_sample = [&] {
    return contains(dims, 0) ? Shape() : sizes_along(input, dims, true);
  };
  return {NormCall::checked(check, input, given, shared, per_sample), std::move(dims), is_centered};
}

Shape LayerNormCall::broadcast_shape() const { return sizes_along(input, dims, is_per_sample); }

template <bool kCentered>
Tensor LayerNorm<kCentered>::run(const Tensor& input, at::OptionalIntArrayRef dim,
                                 const OptionalTensor& weight, const OptionalTensor& bias,
                                 double eps, std::string_view activation, double weight_offset,
                                 double negative_slope) {
  return normalize(
      LayerNormCall::checked(Checks(kName), input, dim, kCentered,
                             {weight, bias, eps, activation, weight_offset, negative_slope}));
}

template <bool kCentered>
TwoTensors AddLayerNorm<kCentered>::run(const Tensor& input, const Tensor& residual,
                                        at::OptionalIntArrayRef dim, const OptionalTensor& weight,
                                        const OptionalTensor& bias, double eps,
                                        std::string_view activation, double weight_offset,
                                        double negative_slope) {
  const Checks check(kName);
  auto call = LayerNormCall::checked(
      check, input, dim, kCentered, {weight, bias, eps, activation, weight_offset, negative_slope});
  check.companion("residual", residual, input.sym_sizes(), input.scalar_type(), "input", input);
  Tensor sum = allocate_like(input, input.scalar_type());
  if (input.is_meta() || input.numel() == 0 || can_add(call, residual)) {
    return {normalize(call, residual, sum), sum};
  }
  call.input = at::add_out(sum, input, residual);
  return {normalize(call), sum};
}

LayerNormCall LayerNormBackward::check(const Tensor& grad_output, const OptionalTensor& grad_sum,
                                       const Tensor& input, at::OptionalIntArrayRef dim,
                                       bool centered, const NormArguments& given) {
  const Checks check(kName);
  auto call = LayerNormCall::checked(check, input, dim, centered, given);
  check.companion("grad_output", grad_output, input.sym_sizes(), input.scalar_type(), "input",
                  input);
  if (grad_sum.has_value() && grad_sum->defined()) {
    check.companion("grad_sum", *grad_sum, input.sym_sizes(), input.scalar_type(), "input", input);
  }
  return call;
}

// The input's gradient is nearly always wanted, and so is always computed.
ThreeTensors LayerNormBackward::run(const Tensor& grad_output, const OptionalTensor& grad_sum,
                                    const Tensor& input, at::OptionalIntArrayRef dim,
                                    const OptionalTensor& weight, const OptionalTensor& bias,
                                    double eps, std::string_view activation, double weight_offset,
                                    double negative_slope, bool centered,
                                    std::array<bool, 3> output_mask) {
  const LayerNormCall call = check(grad_output, grad_sum, input, dim, centered,
                                   {weight, bias, eps, activation, weight_offset, negative_slope});
  const Tensor grad_weight = call.allocate_gradient(call.weight, output_mask[1]);
  const Tensor grad_bias = call.allocate_gradient(call.bias, output_mask[2]);
  const Tensor grad_input = run_norm(call, grad_output, [&](Problem problem, const Tensor& target) {
    const Tensor addend = grad_sum.value_or(Tensor());
    const Tensor fused = problem.geometry.inner == 1 ? laid_out_like(addend, target) : Tensor();
    problem.addend = to_read<Role::Full>(fused);
    const Positions positions(call, target);
    const Tensor written[] = {positions.writable(grad_weight), positions.writable(grad_bias)};
    launch(input, LayerNormBackwardArgs{problem, positions.norm(), centered,
                                        to_write<Role::PerPosition>(written[0]),
                                        to_write<Role::PerPosition>(written[1])});
    Positions::copy_back(grad_weight, written[0]);
    Positions::copy_back(grad_bias, written[1]);
    if (addend.defined() && !fused.defined()) {
      target.add_(addend);
    }
  });
  return {output_mask[0] ? grad_input : Tensor(), grad_weight, grad_bias};
}

TORCH_LIBRARY_FRAGMENT(normops, library) {
  define<LayerNorm<true>>(library);
  define<LayerNorm<false>>(library);
  define<AddLayerNorm<true>>(library);
  define<AddLayerNorm<false>>(library);
  define<LayerNormBackward>(library);
}

}  // namespace normops::ops
