// Autocast as PyTorch has it. On CUDA, GroupNorm, softmax and L2 normalization give float32. The
// extrema, and every op on the CPU, are left alone.
#include "ops/group_norm.h"
#include "ops/l2_normalize.h"
#include "ops/softmax.h"

namespace normops::ops {
namespace {

constexpr auto kAutocast = c10::DispatchKey::AutocastCUDA;

bool is_eligible(const Tensor& tensor) {
  return tensor.defined() && tensor.is_cuda() && tensor.is_floating_point() &&
         tensor.scalar_type() != at::kDouble;
}

Tensor widened(const Tensor& tensor) {
  return is_eligible(tensor) ? tensor.to(at::kFloat) : tensor;
}

OptionalTensor widened(const OptionalTensor& tensor) {
  return tensor.has_value() ? OptionalTensor(widened(*tensor)) : tensor;
}

ThreeTensors group_norm(const Tensor& input, int64_t num_groups, const OptionalTensor& weight,
                        const OptionalTensor& bias, double eps, std::string_view activation) {
  const c10::impl::ExcludeDispatchKeyGuard guard(kAutocast);
  return handle<GroupNorm>().call(widened(input), num_groups, widened(weight), widened(bias), eps,
                                  activation);
}

// The kernel widens as it reads, so this one needs no copy.
template <bool kLogarithmic>
Tensor softmax(const Tensor& input, at::IntArrayRef axes, std::optional<at::ScalarType> dtype) {
  const c10::impl::ExcludeDispatchKeyGuard guard(kAutocast);
  return handle<Softmax<kLogarithmic>>().call(
      input, axes, is_eligible(input) ? dtype.value_or(at::kFloat) : dtype);
}

Tensor l2_normalize(const Tensor& input, at::OptionalIntArrayRef dim, double eps) {
  const c10::impl::ExcludeDispatchKeyGuard guard(kAutocast);
  return handle<L2Normalize>().call(widened(input), dim, eps);
}

}  // namespace

TORCH_LIBRARY_IMPL(normops, AutocastCUDA, library) {
  library.impl(GroupNorm::kName, TORCH_FN(group_norm));
  library.impl(Softmax<false>::kName, TORCH_FN(softmax<false>));
  library.impl(Softmax<true>::kName, TORCH_FN(softmax<true>));
  library.impl(L2Normalize::kName, TORCH_FN(l2_normalize));
}

}  // namespace normops::ops
