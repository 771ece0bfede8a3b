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

namespace normops {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

template <class Op>
void define(torch::Library& library) {
  library.def((std::string(Op::kName) + Op::kSchema).c_str(), {at::Tag::pt2_compliant_tag});
  library.impl(Op::kName, c10::DispatchKey::CPU, TORCH_FN(Op::run));
  library.impl(Op::kName, c10::DispatchKey::Meta, TORCH_FN(Op::run));
#ifdef NORMOPS_WITH_CUDA
  library.impl(Op::kName, c10::DispatchKey::CUDA, TORCH_FN(Op::run));
#endif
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
