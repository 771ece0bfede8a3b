#include <ATen/ops/value_selecting_reduction_backward.h>

#include "autograd/node.h"
#include "ops/sampling.h"
#include "ops/topk.h"

namespace normops::autograd {
namespace {

struct TopKFormula {
  static constexpr const char* kName = "NormopsTopkBackward";
  static constexpr size_t kInputs = 1, kSavedInputs = 1, kSavedOutputs = 0;
  using Options = std::tuple<int64_t, std::vector<c10::SymInt>>;

  static Tensors backward(const Tensors& grads, const std::array<Tensor, 1>& indices,
                          std::array<bool, 1> /*wanted*/, int64_t dim,
                          const std::vector<c10::SymInt>& shape) {
    // On the CPU, PyTorch's scatter would make a float32 copy of a 16-bit buffer.
    if (grads[0].element_size() == 2 && are_plain_constants({grads[0], indices[0]})) {
      const Tensor spread = grads[0].new_zeros_symint(shape);
      spread.view(at::kShort).scatter_(dim, indices[0], grads[0].resolve_neg().view(at::kShort));
      return {spread};
    }
    return {at::value_selecting_reduction_backward_symint(grads[0], dim, indices[0], shape,
                                                          /*keepdim=*/true)};
  }
};

std::tuple<Tensor, Tensor> topk(c10::DispatchKeySet keys, const Tensor& input, c10::SymInt k,
                                at::IntArrayRef dim, bool largest, bool sorted) {
  auto results = run_below<ops::TopK>(keys, input, std::move(k), dim, largest, sorted);
  const auto& [values, indices] = results;
  const Recording<TopKFormula> recording(
      {input}, values, [&] { return std::tuple(dim[0], input.sym_sizes().vec()); });
  if (has_tangent(input)) {
    set_tangent(values, tangent_of(input).gather(dim[0], indices));
  }
  recording.save(indices);
  return results;
}

// Times the Jacobian, which is diagonal: the kept set is constant wherever it has a derivative.
Tensor through_filters(const Tensor& vector, const Tensor& output, const Tensor& row_temperature,
                       int64_t dim, double temperature) {
  Tensor scaled = vector.to(output.scalar_type());
  if (row_temperature.defined()) {
    const Tensor divisors = row_temperature.to(output.scalar_type()).unsqueeze(dim);
    scaled = scaled.div(divisors.masked_fill(divisors.eq(0), 1));
  } else {
    scaled = scaled.div(temperature == 0 ? 1 : temperature);
  }
  return scaled.masked_fill(output.eq(-INFINITY), 0);
}

struct FilterLogitsFormula {
  static constexpr const char* kName = "NormopsFilterLogitsBackward";
  static constexpr size_t kInputs = 1, kSavedInputs = 1, kSavedOutputs = 1;
  using Options = std::tuple<int64_t, double, at::ScalarType>;

  static Tensors backward(const Tensors& grads, const std::array<Tensor, 2>& saved,
                          std::array<bool, 1> /*wanted*/, int64_t dim, double temperature,
                          at::ScalarType dtype) {
    return {through_filters(grads[0], saved[1], saved[0], dim, temperature).to(dtype)};
  }
};

Tensor filter_logits(c10::DispatchKeySet keys, const Tensor& logits, at::IntArrayRef dim,
                     double temperature, int64_t top_k, double top_p, double min_p,
                     const OptionalTensor& row_temperature, const OptionalTensor& row_top_k,
                     const OptionalTensor& row_top_p, const OptionalTensor& row_min_p) {
  TORCH_CHECK(!is_differentiated(row_temperature), Checks(ops::FilterLogits::kName).prefix(),
              "a temperature has no derivative, and so must not require one. Divide by it first");
  Tensor output = run_below<ops::FilterLogits>(keys, logits, dim, temperature, top_k, top_p, min_p,
                                               row_temperature, row_top_k, row_top_p, row_min_p);
  const Tensor divisors = or_undefined(row_temperature);
  const Recording<FilterLogitsFormula> recording(
      {logits}, output, [&] { return std::tuple(dim[0], temperature, logits.scalar_type()); });
  if (has_tangent(logits)) {
    set_tangent(output, through_filters(tangent_of(logits), output, divisors, dim[0], temperature));
  }
  recording.save(divisors, output);
  return output;
}

}  // namespace

TORCH_LIBRARY_IMPL(normops, Autograd, library) {
  library.impl(ops::TopK::kName, TORCH_FN(topk));
  library.impl(ops::FilterLogits::kName, TORCH_FN(filter_logits));
}

}  // namespace normops::autograd
