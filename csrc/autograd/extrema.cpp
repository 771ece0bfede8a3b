#include "ops/extrema.h"

#include "autograd/node.h"
#include "ops/backend.h"
#include "ops/layout.h"

namespace normops::autograd {
namespace {

using SymSizes = std::vector<c10::SymInt>;

// Views an input and its results so that they line up.
class Reduction {
 public:
  Reduction(c10::SymIntArrayRef input_shape, at::IntArrayRef dims, bool nans_tie)
      : nans_tie_(nans_tie),
        dims_(dims.begin(), dims.end()),
        input_shape_(input_shape.vec()),
        kept_shape_(input_shape_) {
    const int64_t first = dims_.empty() ? 0 : dims_.front();
    for (int64_t dim = 0; dim < static_cast<int64_t>(input_shape.size()); ++dim) {
      if (contains(dims_, dim)) {
        length_ *= std::exchange(kept_shape_[dim], 1);
      } else {
        (dim < first ? outer_ : inner_) *= input_shape[dim];
        order_.push_back(dim);
      }
    }
    order_.insert(order_.begin() + first, dims_.begin(), dims_.end());
  }

  // The gradient of the input when it all goes to the indexed elements. Both ends share one buffer.
  // It is for plain tensors, and not itself differentiable.
  Tensor scatter(at::TensorList grads, at::TensorList indices) const {
    // On the CPU, scatter would make a float32 copy of a 16-bit buffer.
    const auto as_bits = [](const Tensor& t) {
      return t.element_size() == 2 ? t.view(at::kShort) : t;
    };
    Tensor lines;
    for (size_t end = 0; end < grads.size(); ++end) {
      if (!grads[end].defined()) {
        continue;
      }
      const Tensor index = per_line(indices[end]);
      Tensor grad = per_line(grads[end]).resolve_neg();
      if (lines.defined()) {
        grad = grad.add(lines.gather(1, index));
      } else {
        lines = grad.new_zeros_symint({outer_, length_, inner_});
      }
      as_bits(lines).scatter_(1, index, as_bits(grad));
    }
    return from_lines(lines);
  }

  // The same for one end, in pointwise ops. They have derivatives, and vmap can batch them, DTensor
  // shard them and Inductor fuse them.
  Tensor select(const Tensor& grad, const Tensor& indices) const {
    SymSizes reduced_shape(input_shape_.size(), 1);
    for (const int64_t dim : dims_) {
      reduced_shape[dim] = input_shape_[dim];
    }
    // Unlike arange, this gives a tensor of the same subclass.
    const Tensor positions = indices.new_ones_symint({length_}).cumsum(0).sub(1);
    const Tensor chosen =
        positions.view_symint(reduced_shape).eq(indices.reshape_symint(kept_shape_));
    return grad.reshape_symint(kept_shape_).where(chosen, 0);
  }

  Tensor gather(const Tensor& tangent, const Tensor& indices) const {
    const Tensor lines = tangent.permute(order_).reshape_symint({outer_, length_, inner_});
    return lines.gather(1, per_line(indices)).reshape_symint(indices.sym_sizes());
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
  Tensor per_line(const Tensor& result) const { return result.reshape_symint({outer_, 1, inner_}); }

  Tensor from_lines(const Tensor& lines) const {
    SymSizes permuted;
    DimOrder inverse(order_.size());
    for (const int64_t dim : order_) {
      inverse[dim] = static_cast<int64_t>(permuted.size());
      permuted.push_back(input_shape_[dim]);
    }
    return lines.view_symint(permuted).permute(inverse);
  }

  Tensor find_ties(const Tensor& input, const Tensor& values) const {
    const Tensor equal = input.eq(values.reshape_symint(kept_shape_));
    return nans_tie_ ? equal.logical_or(input.isnan()) : equal;
  }

  // In the compute type: float16 cannot count past 65504, and int64 takes a larger copy of the
  // mask.
  Tensor per_tie(const Tensor& total, const Tensor& ties) const {
    const at::ScalarType dtype = compute_dtype(total.scalar_type());
    return total.to(dtype).div(ties.sum(dims_, true, dtype));
  }

  bool nans_tie_;
  Dims dims_;
  SymSizes input_shape_, kept_shape_;
  // The input as lines, [outer, length, inner]: the reduced dims gathered at the first of them.
  // Adjacent ones stay where they are, so that the gradient comes out contiguous.
  DimOrder order_;
  c10::SymInt outer_ = 1, length_ = 1, inner_ = 1;
};

// With indices, the saved tensors are those. Without, they are the input and then the values.
template <size_t kEnds, bool kIndexed>
struct ExtremaFormula {
  static constexpr const char* kNames[2][2] = {
      {"NormopsExtremeBackward", "NormopsExtremaBackward"},
      {"NormopsIndexedExtremeBackward", "NormopsIndexedExtremaBackward"}};
  static constexpr const char* kName = kNames[kIndexed][kEnds - 1];
  static constexpr size_t kInputs = 1, kSavedInputs = kIndexed ? 0 : 1, kSavedOutputs = kEnds;
  using Options = std::tuple<SymSizes, std::vector<int64_t>, bool>;

  static Tensors backward(const Tensors& grads,
                          const std::array<Tensor, kSavedInputs + kEnds>& saved,
                          std::array<bool, 1> /*wanted*/, const SymSizes& input_shape,
                          const std::vector<int64_t>& dims, bool nans_tie) {
    const Reduction reduction(input_shape, dims, nans_tie);
    if (kIndexed && are_plain_constants(grads) && are_plain_constants(saved)) {
      return {reduction.scatter(grads, saved)};
    }
    Tensor total;
    for (size_t end = 0; end < kEnds; ++end) {
      if (grads[end].defined()) {
        const Tensor& result = saved[kSavedInputs + end];
        const Tensor grad = kIndexed ? reduction.select(grads[end], result)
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

// A fallthrough would leave autograd on for the ATen calls inside the operator.
template <class Op>
Tensor extreme_index(c10::DispatchKeySet keys, const Tensor& input, at::OptionalIntArrayRef dim,
                     bool keepdim) {
  return run_below<Op>(keys, input, dim, keepdim);
}

}  // namespace

TORCH_LIBRARY_IMPL(normops, Autograd, library) {
  using Argmin = ops::ExtremeIndex<ops::Ends::Min>;
  using Argmax = ops::ExtremeIndex<ops::Ends::Max>;
  library.impl(Argmin::kName, TORCH_FN(extreme_index<Argmin>));
  library.impl(Argmax::kName, TORCH_FN(extreme_index<Argmax>));
  ops::for_each_extrema_op([&](auto op) {
    using Op = decltype(op);
    library.impl(Op::kName, TORCH_FN(extrema<Op>));
  });
}

}  // namespace normops::autograd
