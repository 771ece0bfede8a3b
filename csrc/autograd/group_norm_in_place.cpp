#include "autograd/node.h"
#include "ops/group_norm.h"

namespace normops::autograd {
namespace {

std::tuple<Tensor, Tensor> refuse_recording(c10::DispatchKeySet keys, Tensor& input,
                                            int64_t num_groups, const OptionalTensor& weight,
                                            const OptionalTensor& bias, double eps,
                                            std::string_view activation, double weight_offset,
                                            double negative_slope) {
  const auto check_constant = [](const char* name, const OptionalTensor& tensor) {
    TORCH_CHECK(!is_differentiated(tensor), Checks(ops::GroupNormInPlace::kName).prefix(), name,
                " must not need a derivative, since the in-place form is for inference. Call "
                "group_norm, or use torch.no_grad()");
  };
  check_constant("input", input);
  check_constant("weight", weight);
  check_constant("bias", bias);
  const at::AutoDispatchBelowAutograd guard;
  return handle<ops::GroupNormInPlace>().redispatch(keys & c10::after_autograd_keyset, input,
                                                    num_groups, weight, bias, eps, activation,
                                                    weight_offset, negative_slope);
}

// Without this, a backward pass that saved the input earlier would silently use its new values.
std::tuple<Tensor, Tensor> bump_version(c10::DispatchKeySet keys, Tensor& input, int64_t num_groups,
                                        const OptionalTensor& weight, const OptionalTensor& bias,
                                        double eps, std::string_view activation,
                                        double weight_offset, double negative_slope) {
  TORCH_CHECK(!input.is_inference() || c10::InferenceMode::is_enabled(),
              Checks(ops::GroupNormInPlace::kName).prefix(),
              "input is an inference tensor, which can be written only in inference mode");
  auto statistics = run_below<ops::GroupNormInPlace>(keys & c10::after_ADInplaceOrView_keyset,
                                                     input, num_groups, weight, bias, eps,
                                                     activation, weight_offset, negative_slope);
  input.unsafeGetTensorImpl()->bump_version();
  return statistics;
}

}  // namespace

TORCH_LIBRARY_IMPL(normops, Autograd, library) {
  library.impl(ops::GroupNormInPlace::kName, TORCH_FN(refuse_recording));
}

TORCH_LIBRARY_IMPL(normops, ADInplaceOrView, library) {
  library.impl(ops::GroupNormInPlace::kName, TORCH_FN(bump_version));
}

}  // namespace normops::autograd
