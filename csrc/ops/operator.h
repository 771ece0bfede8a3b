// An operator is a struct with a name, a schema, and one function `run` for every device.
//
// `run` checks the arguments and allocates the results using only symbolic sizes, and returns
// there if the tensors are meta or fake. So the fake kernel is the real one, errors and strides
// included.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <string>

#include "ops/checks.h"

namespace normops {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

inline Tensor or_undefined(const OptionalTensor& tensor) { return tensor.value_or(Tensor()); }

inline OptionalTensor if_defined(const Tensor& tensor) {
  return tensor.defined() ? OptionalTensor(tensor) : std::nullopt;
}

// `Op::run` for tensors with data, which must all be there: FSDP, for one, frees the storage of
// parameters between uses.
template <class Op, class Signature = decltype(Op::run)>
struct WithData;

template <class Op, class Result, class... Args>
struct WithData<Op, Result(Args...)> {
  static Result run(Args... args) {
    size_t position = 0;
    (check(args, position++), ...);
    return Op::run(std::forward<Args>(args)...);
  }

 private:
  template <class Arg>
  static void check([[maybe_unused]] const Arg& arg, [[maybe_unused]] size_t position) {
    if constexpr (std::is_same_v<Arg, Tensor>) {
      Checks(Op::kName).storage(position, arg);
    } else if constexpr (std::is_same_v<Arg, OptionalTensor>) {
      if (arg.has_value()) {
        check(*arg, position);
      }
    }
  }
};

template <class Op>
void define(torch::Library& library) {
  // Without flexible_layout, Inductor would copy each input back to the strides it has in eager.
  library.def((std::string(Op::kName) + Op::kSchema).c_str(),
              {at::Tag::pt2_compliant_tag, at::Tag::flexible_layout});
  library.impl(Op::kName, c10::DispatchKey::CPU, TORCH_FN(WithData<Op>::run));
  library.impl(Op::kName, c10::DispatchKey::Meta, TORCH_FN(Op::run));
#ifdef NORMOPS_WITH_CUDA
  library.impl(Op::kName, c10::DispatchKey::CUDA, TORCH_FN(WithData<Op>::run));
#endif
}

// For one whose results have no derivatives.
template <class Op>
void define_without_autograd(torch::Library& library) {
  define<Op>(library);
  library.impl(Op::kName, c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
}

// The operator as the dispatcher knows it: `handle<Op>().call(...)`.
template <class Op>
const auto& handle() {
  static const auto typed =
      c10::Dispatcher::singleton()
          .findSchemaOrThrow((std::string("normops::") + Op::kName).c_str(), "")
          .template typed<decltype(Op::run)>();
  return typed;
}

}  // namespace normops
