#pragma once

#include "ops/operator.h"

namespace normops::ops {

struct TopK {
  static constexpr const char* kName = "topk";
  static constexpr const char* kSchema =
      "(Tensor input, SymInt k, int[1] dim=[-1], bool largest=True, bool sorted=True) -> "
      "(Tensor values, Tensor indices)";

  static std::tuple<Tensor, Tensor> run(const Tensor& input, c10::SymInt k, at::IntArrayRef dim,
                                        bool largest, bool sorted);
};

}  // namespace normops::ops
