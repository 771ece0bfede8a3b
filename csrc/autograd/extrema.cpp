#include "ops/extrema.h"

#include "autograd/node.h"
#include "ops/backend.h"
#include "ops/layout.h"

namespace normops::autograd {
namespace {

using Shape = std::vector<c10::SymInt>;

// Views an input and its results so that they line up.
class Reduction {
 public:
  Reduction(c10::SymIntArrayRef input_shape, at::IntArrayRef dims, bool nans_tie)
      : nans_tie_(nans_tie),
        dims_(dims.begin(), dims.end()),
        order_(reduced_last(static_cast<int64_t>(input_shape.size()), dims_)),
        input_shape_(input_shape.vec()),
        kept_shape_(input_shape_) {
    for (const int64_t dim : dims_) {
      length_ *= std::exchange(kept_shape_[dim], 1);
    }
  }

  // The gradient of the input when it all goes to the indexed elements.
  Tensor scatter(const Tensor& grad, const Tensor& indices) const {
    const c10::SymInt rows = indices.sym_numel();
    const Tensor matrix =
        grad.new_zeros_symint({rows, length_}).scatter(1, as_column(indices), as_column(grad));
    Shape permuted;
    DimOrder inverse(order_.size());
    for (const int64_t dim : order_) {
      inverse[dim] = static_cast<int64_t>(permuted.size());
      permuted.push_back(input_shape_[dim]);
    }
    return matrix.view_symint(permuted).permute(inverse);
  }

  Tensor gather(const Tensor& tangent, const Tensor& indices) const {
    const Tensor matrix = tangent.permute(order_).reshape_symint({indices.sym_numel(), length_});
    return matrix.gather(1, as_column(indices)).view_symint(indices.sym_sizes());
  }

  // The gradient of the input when ties share it. As in PyTorch, amax multiplies by the mask, so
  // that a slice with NaN, which has no ties, gets NaN throughout.
  Tensor spread(const Tensor& grad, const Tensor& input, const Tensor& values) const {
    const Tensor ties = find_ties(input, values);
    const Tensor share = per_tie(grad.reshape_symint(kept_shape_), ties).to(grad.scalar_type());
    return nans_tie_ ? share.where(ties, 0) : ties.mul(share);
  }

  Tensor average(const Tensor& tangent, const Tensor& input, const Tensor& values) const {
    const Tensor ties = find_ties(input, values);
    const Tensor tied =
        tangent.to(compute_dtype(values.scalar_type())).masked_fill(ties.logical_not(), 0);
    return per_tie(tied.sum(dims_, true), ties)
        .to(values.scalar_type())
        .view_symint(values.sym_sizes());
  }

 private:
  static Tensor as_column(const Tensor& result) {
    return result.reshape_symint({result.sym_numel(), 1});
  }

  Tensor find_ties(const Tensor& input, const Tensor& values) const {
    const Tensor equal = input.eq(values.reshape_symint(kept_shape_));
    return nans_tie_ ? equal.logical_or(input.isnan()) : equal;
  }

  // In the compute type, since float16 cannot count past 65504.
  Tensor per_tie(const Tensor& total, const Tensor& ties) const {
    return total.to(compute_dtype(total.scalar_type())).div(ties.sum(dims_, true));
  }

  bool nans_tie_;
  Dims dims_;
  DimOrder order_;
  Shape input_shape_, kept_shape_;
  c10::SymInt length_ = 1;
};

// With indices, the saved tensors are those. Without, they are the input and then the values.
template <size_t kEnds, bool kIndexed>
struct ExtremaFormula {
  static constexpr const char* kNames[2][2] = {
      {"NormopsExtremeBackward", "NormopsExtremaBackward"},
      {"NormopsIndexedExtremeBackward", "NormopsIndexedExtremaBackward"}};
  static constexpr const char* kName = kNames[kIndexed][kEnds - 1];
  static constexpr size_t kInputs = 1, kSavedInputs = kIndexed ? 0 : 1, kSavedOutputs = kEnds;
  using Options = std::tuple<Shape, std::vector<int64_t>, bool>;

  static Tensors backward(const Tensors& grads,
                          const std::array<Tensor, kSavedInputs + kEnds>& saved,
                          std::array<bool, 1> /*wanted*/, const Shape& input_shape,
                          const std::vector<int64_t>& dims, bool nans_tie) {
    const Reduction reduction(input_shape, dims, nans_tie);
    Tensor total;
    for (size_t end = 0; end < kEnds; ++end) {
      if (grads[end].defined()) {
        const Tensor& result = saved[kSavedInputs + end];
        const Tensor grad = kIndexed ? reduction.scatter(grads[end], result)
                                     : reduction.spread(grads[end], saved[0], result);
        total = total.defined() ? total.add(grad) : grad;
      }
    }
    return {total};
  }
};

// Every kStride-th result from kFirst on, one for each end.
template <size_t kEnds, size_t kFirst, size_t kStride, class Results>
std::array<Tensor, kEnds> pick(const Results& results) {
  if constexpr (std::is_same_v<Results, Tensor>) {
    return {results};
  } else if constexpr (kEnds == 1) {
    return {std::get<kFirst>(results)};
  } else {
    return {std::get<kFirst>(results), std::get<kFirst + kStride>(results)};
  }
}

template <class Op>
auto extrema(c10::DispatchKeySet keys, const Tensor& input, at::OptionalIntArrayRef dim,
             bool keepdim) -> decltype(Op::run(input, dim, keepdim)) {
  auto results = run_below<Op>(keys, input, dim, keepdim);
  if (!needs_grad(input) && !has_tangent(input)) {
    return results;
  }
  constexpr size_t kEnds = Op::kEndCount;
  constexpr size_t kPerEnd = Op::kIndexed ? 2 : 1;
  const auto values = pick<kEnds, 0, kPerEnd>(results);
  const auto to_save = pick<kEnds, kPerEnd - 1, kPerEnd>(results);  // indices if there are any
  const Dims dims = Checks(Op::kName).dims("dim", dim, input.dim());
  const Recording<ExtremaFormula<kEnds, Op::kIndexed>> recording({input}, values, [&] {
    return std::tuple(input.sym_sizes().vec(), at::IntArrayRef(dims).vec(), Op::kNansTie);
  });
  for (size_t end = 0; end < kEnds && has_tangent(input); ++end) {
    const Reduction reduction(input.sym_sizes(), dims, Op::kNansTie);
    set_tangent(values[end],
                Op::kIndexed ? reduction.gather(tangent_of(input), to_save[end])
                             : reduction.average(tangent_of(input), primal_of(input), values[end]));
  }
  std::apply(
      [&](const auto&... result) {
        if constexpr (Op::kIndexed) {
          recording.save(result...);
        } else {
          recording.save(input, result...);
        }
      },
      to_save);
  return results;
}

}  // namespace

TORCH_LIBRARY_IMPL(normops, Autograd, library) {
  ops::for_each_extrema_op([&](auto op) {
    using Op = decltype(op);
    library.impl(Op::kName, TORCH_FN(extrema<Op>));
  });
}

}  // namespace normops::autograd
