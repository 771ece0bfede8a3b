#include "ops/group_norm.h"
#include "ops/layout.h"

namespace normops::ops {
namespace {

// An input that kernels cannot take as it lies is copied out and back in about this many pieces.
constexpr int64_t kPieces = 16;
// A piece of this many elements is small whatever the input, and is not cut any further.
constexpr int64_t kSmallPiece = 16384;

// Conservative: each dim must step clear of everything that the dims inside it span.
bool may_overlap_itself(const Tensor& tensor) {
  const DimOrder order = memory_order(tensor);
  int64_t span = 0;
  for (auto dim = order.rbegin(); dim != order.rend(); ++dim) {
    if (tensor.stride(*dim) <= span) {
      return true;
    }
    span += tensor.stride(*dim) * (tensor.size(*dim) - 1);
  }
  return false;
}

// Meta tensors and functionalization's wrappers have a storage and an offset in it, but no data.
bool has_address(const Tensor& tensor) {
  return !tensor.is_meta() && !tensor.key_set().has(c10::DispatchKey::Functionalize);
}

// The first byte and the one after the last: addresses, or else offsets in the storage.
std::pair<uintptr_t, uintptr_t> byte_range(const Tensor& tensor) {
  int64_t elements = 1;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    elements += tensor.stride(dim) * (tensor.size(dim) - 1);
  }
  const uintptr_t first = has_address(tensor) ? reinterpret_cast<uintptr_t>(tensor.const_data_ptr())
                                              : tensor.storage_offset() * tensor.element_size();
  return {first, first + elements * tensor.element_size()};
}

bool is_symbolic(const Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides();
}

void check_no_overlap(const Checks& check, const GroupNormCall& call) {
  const Tensor& input = call.input;
  if (is_symbolic(input) || input.numel() == 0) {
    return;
  }
  TORCH_CHECK(!may_overlap_itself(input), check.prefix(),
              "input must not overlap itself, but got shape ", input.sizes(), " with strides ",
              input.strides(), ". Clone it, or call group_norm");
  const auto check_apart = [&](const char* name, const Tensor& parameter) {
    if (!parameter.defined() || is_symbolic(parameter)) {
      return;
    }
    if (!(has_address(input) && has_address(parameter)) && !input.is_alias_of(parameter)) {
      return;
    }
    const auto [first, end] = byte_range(input);
    const auto [parameter_first, parameter_end] = byte_range(parameter);
    TORCH_CHECK(end <= parameter_first || parameter_end <= first, check.prefix(), name,
                " must lie outside the memory that input spans, but they overlap. Clone it, or "
                "call group_norm");
  };
  check_apart("weight", call.weight);
  check_apart("bias", call.bias);
}

// The same call on part of its input. `groups` is how many the part has along dim 1.
GroupNormCall narrowed(const GroupNormCall& call, int64_t dim, int64_t start, int64_t length,
                       int64_t groups) {
  const int64_t parameter_dim = call.is_per_sample ? dim : dim - 1;
  const auto part_of = [&](const Tensor& parameter) {
    const bool is_cut = parameter.defined() && parameter_dim >= 0 && dim <= 1;
    return is_cut ? parameter.narrow(parameter_dim, start, length) : parameter;
  };
  return {{call.input.narrow(dim, start, length), part_of(call.weight), part_of(call.bias),
           call.options, call.is_per_sample},
          groups};
}

// Whether a kernel takes each sample as it lies. Small contiguous ones are quicker copied together,
// which gives them the same bits.
bool goes_sample_by_sample(const Tensor& input) {
  const Tensor sample = input.narrow(0, 0, 1);
  return has_group_layout(sample) && (sample.numel() > kSmallPiece || !sample.is_contiguous());
}

// Copies pieces of the input out and back. All go through one buffer, which is allocated before any
// is written.
class Piecewise {
 public:
  explicit Piecewise(const GroupNormCall& call)
      : group_(narrowed(call, 1, 0, call.input.size(1) / call.groups, 1).input.narrow(0, 0, 1)),
        limit_(std::max(kSmallPiece, call.input.numel() / kPieces)),
        dim_(std::max_element(group_.sizes().begin(), group_.sizes().end()) -
             group_.sizes().begin()),
        step_(divide_up(group_.size(dim_), kPieces)),
        buffer_(allocate({groups_are_large() ? group_.numel() / group_.size(dim_) * step_
                                             : std::min(limit_, call.input.numel())},
                         call.input.scalar_type(), call.input)) {}

  // Halves the batch, then a sample's groups, until a piece is small enough or is one group.
  // Whether a group is cut depends on its own size alone, so the batch cannot affect a result.
  void run(const GroupNormCall& call, const GroupStatistics& statistics) const {
    const int64_t samples = call.input.size(0);
    if (!groups_are_large() && call.input.numel() <= limit_) {
      return normalize(call, statistics);
    }
    if (samples * call.groups == 1) {
      return run_large_group(call, statistics);
    }
    const int64_t dim = samples > 1 ? 0 : 1;
    const int64_t count = statistics.mean.size(dim);
    const int64_t size = call.input.size(dim) / count;
    for (const auto& [start, length] :
         {std::pair(int64_t{0}, count / 2), std::pair(count / 2, count - count / 2)}) {
      run(narrowed(call, dim, start * size, length * size, dim == 0 ? call.groups : length),
          {statistics.mean.narrow(dim, start, length),
           statistics.variance.narrow(dim, start, length)});
    }
  }

 private:
  bool groups_are_large() const { return group_.numel() > kSmallPiece; }

  GroupNormCall on_copy(GroupNormCall call) const {
    call.input =
        buffer_.narrow(0, 0, call.input.numel()).view(call.input.sizes()).copy_(call.input);
    return call;
  }

  void normalize(const GroupNormCall& call, const GroupStatistics& statistics) const {
    const GroupNormCall copy = on_copy(call);
    launch_group_norm(copy, copy.input, statistics);
    call.input.copy_(copy.input);
  }

  // One group of one sample: its pieces are measured first, and normalized once all are merged.
  void run_large_group(const GroupNormCall& call, const GroupStatistics& statistics) const {
    const int64_t size = call.input.size(dim_);
    const Tensor parts = statistics.mean.new_empty({4, divide_up(size, step_)});
    const Tensor shares = parts.new_empty(parts.size(1), at::kDouble);
    std::vector<GroupNormCall> pieces;
    for (int64_t i = 0; i < parts.size(1); ++i) {
      const int64_t length = std::min(step_, size - i * step_);
      pieces.push_back(narrowed(call, dim_, i * step_, length, 1));
      launch_group_norm(on_copy(pieces.back()), {},
                        {parts[0][i], parts[1][i], parts[2][i], parts[3][i]});
      shares[i].fill_(static_cast<double>(length) / static_cast<double>(size));
    }
    const GroupStatistics merged = merge_pieces(parts, shares);
    statistics.mean.copy_(merged.mean.add(merged.offset).div(merged.scale));
    statistics.variance.copy_(merged.variance.div(merged.scale).div(merged.scale));
    for (const GroupNormCall& piece : pieces) {
      normalize(piece, merged);
    }
  }

  // `parts` has a row for each member of GroupStatistics, and a column for each piece.
  static GroupStatistics merge_pieces(const Tensor& parts, const Tensor& shares) {
    const Tensor wide = parts.to(at::kDouble);
    const Tensor scale = wide[2].min();
    const Tensor ratios = scale.div(wide[2]);
    const Tensor pivots = wide[0].mul(ratios);
    // Around the first piece's mean, the others are small, and lose nothing to rounding.
    const Tensor offsets = wide[3].mul(ratios);
    const Tensor first = offsets[0].nan_to_num(0, 0, 0);
    const Tensor means = pivots.sub(pivots[0]).add(offsets.sub(first));
    const Tensor offset = means.mul(shares).sum();
    const Tensor squares = wide[1].mul(ratios).mul(ratios).add(means.sub(offset).square());
    const auto dtype = parts.scalar_type();
    return {pivots[0].to(dtype), squares.mul(shares).sum().to(dtype), scale.to(dtype),
            offset.add(first).to(dtype),
            /*given=*/true};
  }

  Tensor group_;  // the first, for its shape
  int64_t limit_;
  int64_t dim_, step_;  // by which a large group is cut
  Tensor buffer_;
};

// Functionalization knows ATen's in-place ops only, so it is given one of those.
std::tuple<Tensor, Tensor> functionalized(Tensor& input, int64_t num_groups,
                                          const OptionalTensor& weight, const OptionalTensor& bias,
                                          double eps, std::string_view activation,
                                          double weight_offset, double negative_slope) {
  const Checks check(GroupNormInPlace::kName);
  check_no_overlap(check, GroupNormCall::checked(
                              check, input, num_groups,
                              {weight, bias, eps, activation, weight_offset, negative_slope}));
  auto [output, mean, variance] = handle<GroupNorm>().call(
      input, num_groups, weight, bias, eps, activation, weight_offset, negative_slope);
  input.copy_(output);
  return {std::move(mean), std::move(variance)};
}

}  // namespace

std::tuple<Tensor, Tensor> GroupNormInPlace::run(Tensor& input, int64_t num_groups,
                                                 const OptionalTensor& weight,
                                                 const OptionalTensor& bias, double eps,
                                                 std::string_view activation, double weight_offset,
                                                 double negative_slope) {
  const Checks check(kName);
  GroupNormCall call = GroupNormCall::checked(
      check, input, num_groups, {weight, bias, eps, activation, weight_offset, negative_slope});
  check_no_overlap(check, call);
  const GroupStatistics statistics = GroupStatistics::allocate_for(call);
  if (!input.is_meta() && input.numel() > 0) {
    call.weight = call.weight.defined() ? call.weight.resolve_neg() : call.weight;
    call.bias = call.bias.defined() ? call.bias.resolve_neg() : call.bias;
    if (has_group_layout(input) && !input.is_neg()) {
      launch_group_norm(call, input, statistics);
    } else if (!input.is_neg() && goes_sample_by_sample(input)) {
      for (int64_t i = 0; i < input.size(0); ++i) {
        const GroupNormCall sample = narrowed(call, 0, i, 1, call.groups);
        launch_group_norm(sample, sample.input, {statistics.mean[i], statistics.variance[i]});
      }
    } else {
      Piecewise(call).run(call, statistics);
    }
  }
  return {statistics.mean, statistics.variance};
}

TORCH_LIBRARY_FRAGMENT(normops, library) {
  define<GroupNormInPlace>(library);
  library.impl(GroupNormInPlace::kName, c10::DispatchKey::Functionalize, TORCH_FN(functionalized));
  // PyTorch's fallback for lazily negated views would copy our first result, the mean, over them.
  library.impl(GroupNormInPlace::kName, c10::DispatchKey::Negative,
               torch::CppFunction::makeFallthrough());
}

}  // namespace normops::ops
