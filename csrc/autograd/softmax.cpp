#include "ops/softmax.h"

#include "autograd/node.h"
#include "ops/backend.h"

namespace normops::autograd {
namespace {

template <bool kLogarithmic>
struct SoftmaxFormula {
  static constexpr const char* kName =
      kLogarithmic ? "NormopsLogSoftmaxBackward" : "NormopsSoftmaxBackward";
  static constexpr size_t kInputs = 1, kSavedInputs = 0, kSavedOutputs = 1;
  using Options = std::tuple<std::vector<int64_t>, at::ScalarType>;

  static Tensors backward(const Tensors& grads, const std::array<Tensor, 1>& saved,
                          std::array<bool, 1> /*wanted*/, const std::vector<int64_t>& axes,
                          at::ScalarType input_dtype) {
    return {
        handle<ops::SoftmaxBackward<kLogarithmic>>().call(grads[0], saved[0], axes, input_dtype)};
  }
};

Tensor widened(const Tensor& tensor, const Tensor& output) {
  return tensor.to(compute_dtype(output.scalar_type()));
}

template <bool kLogarithmic>
Tensor softmax(c10::DispatchKeySet keys, const Tensor& input, at::IntArrayRef axes,
               std::optional<at::ScalarType> dtype) {
  Tensor output = run_below<ops::Softmax<kLogarithmic>>(keys, input, axes, dtype);
  const Recording<SoftmaxFormula<kLogarithmic>> recording(
      {input}, output, [&] { return std::tuple(axes.vec(), input.scalar_type()); });
  if (has_tangent(input)) {
    const Tensor tangent = widened(tangent_of(input), output);
    const Tensor y = widened(output, output);
    const Tensor centered = tangent.sub((kLogarithmic ? y.exp() : y).mul(tangent).sum(axes, true));
    set_tangent(output, (kLogarithmic ? centered : centered.mul(y)).to(output.scalar_type()));
  }
  recording.save(output);
  return output;
}

// The fused kernel, unless it is itself being differentiated: then the same formula in ATen ops.
template <bool kLogarithmic>
Tensor softmax_backward(c10::DispatchKeySet keys, const Tensor& grad_output, const Tensor& output,
                        at::IntArrayRef axes, at::ScalarType input_dtype) {
  using Op = ops::SoftmaxBackward<kLogarithmic>;
  if (!needs_grad(grad_output, output) && !has_tangent(grad_output, output)) {
    return run_below<Op>(keys, grad_output, output, axes, input_dtype);
  }
  Op::check(grad_output, output, axes, input_dtype);
  const Tensor grad = widened(grad_output, output);
  const Tensor y = widened(output, output);
  if constexpr (kLogarithmic) {
    return grad.sub(y.exp().mul(grad.sum(axes, true))).to(input_dtype);
  }
  Tensor dot = y.mul(grad).sum(axes, true);
  if (output.element_size() == 2) {  // see `renormalized`
    const Tensor total = y.detach().sum(axes, true);
    dot = dot.div(total.masked_fill(total.eq(0), 1));
  }
  return y.mul(grad.sub(dot)).to(input_dtype);
}

}  // namespace

TORCH_LIBRARY_IMPL(normops, Autograd, library) {
  library.impl(ops::Softmax<false>::kName, TORCH_FN(softmax<false>));
  library.impl(ops::Softmax<true>::kName, TORCH_FN(softmax<true>));
  library.impl(ops::SoftmaxBackward<false>::kName, TORCH_FN(softmax_backward<false>));
  library.impl(ops::SoftmaxBackward<true>::kName, TORCH_FN(softmax_backward<true>));
}

}  // namespace normops::autograd
