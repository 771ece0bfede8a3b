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
  const auto part_of = [&](const Tensor& parameter) {
    return dim == 1 && parameter.defined() ? parameter.narrow(0, start, length) : parameter;
  };
  return {call.input.narrow(dim, start, length),
          part_of(call.weight),
          part_of(call.bias),
          groups,
          call.eps,
          call.activation};
}

Tensor contiguous_copy(const Tensor& tensor, at::ScalarType dtype) {
  return allocate(tensor.sym_sizes(), dtype, tensor).copy_(tensor);
}

void run_on_copy(GroupNormCall call, const GroupStatistics& statistics) {
  const Tensor original = call.input;
  call.input = contiguous_copy(original, original.scalar_type());
  launch_group_norm(call, call.input, statistics);
  original.copy_(call.input);
}

// The statistics of one group's `values - pivot`.
GroupStatistics measure(const Tensor& values, const Tensor& pivot) {
  const Tensor shifted = contiguous_copy(values, pivot.scalar_type()).sub_(pivot);
  const GroupNormCall call{shifted, {}, {}, 1, 0, Activation::None};
  GroupStatistics statistics = GroupStatistics::allocate_for(call);
  launch_group_norm(call, {}, statistics);
  return statistics;
}

// One group of one sample: its pieces are measured first, and normalized once all are merged.
void run_large_group(const GroupNormCall& call, const GroupStatistics& statistics) {
  const at::IntArrayRef sizes = call.input.sizes();
  const int64_t dim = std::max_element(sizes.begin(), sizes.end()) - sizes.begin();
  const int64_t step = divide_up(sizes[dim], kPieces);
  // Around the first piece's mean, the others' are small, and lose nothing to rounding.
  const Tensor pivot = measure(call.input.narrow(dim, 0, step), statistics.mean.new_zeros({})).mean;
  const Tensor offset = pivot.new_zeros({1, 1}, at::kDouble);
  const Tensor squares = offset.clone();
  std::vector<GroupNormCall> pieces;
  for (int64_t start = 0; start < sizes[dim]; start += step) {
    const int64_t length = std::min(step, sizes[dim] - start);
    pieces.push_back(narrowed(call, dim, start, length, 1));
    const GroupStatistics piece = measure(pieces.back().input, pivot);
    const double share = static_cast<double>(length) / static_cast<double>(sizes[dim]);
    offset.add_(piece.mean, share);
    squares.add_(piece.mean.to(at::kDouble).square().add_(piece.variance), share);
  }
  const GroupStatistics merged{
      statistics.mean.copy_(offset.add(pivot)),
      statistics.variance.copy_(squares.sub(offset.square()).clamp_min_(0)),
      /*given=*/true};
  for (const GroupNormCall& piece : pieces) {
    run_on_copy(piece, merged);
  }
}

// Halves the batch, then a sample's groups, until a piece has at most `limit` elements or is one
// group. Whether a group is cut depends on its own size alone, so the batch cannot affect a result.
void run_in_pieces(const GroupNormCall& call, const GroupStatistics& statistics, int64_t limit) {
  const int64_t samples = call.input.size(0);
  const int64_t groups = samples * call.groups;
  const bool groups_are_large = call.input.numel() / groups > kSmallPiece;
  if (!groups_are_large && call.input.numel() <= limit) {
    return run_on_copy(call, statistics);
  }
  if (groups == 1) {
    return run_large_group(call, statistics);
  }
  const int64_t dim = samples > 1 ? 0 : 1;
  const int64_t count = statistics.mean.size(dim);
  const int64_t size = call.input.size(dim) / count;
  for (const auto& [start, length] :
       {std::pair(int64_t{0}, count / 2), std::pair(count / 2, count - count / 2)}) {
    run_in_pieces(narrowed(call, dim, start * size, length * size, dim == 0 ? call.groups : length),
                  {statistics.mean.narrow(dim, start, length),
                   statistics.variance.narrow(dim, start, length)},
                  limit);
  }
}

// Functionalization knows ATen's in-place ops only, so it is given one of those.
std::tuple<Tensor, Tensor> functionalized(Tensor& input, int64_t num_groups,
                                          const OptionalTensor& weight, const OptionalTensor& bias,
                                          double eps, std::string_view activation) {
  const Checks check(GroupNormInPlace::kName);
  check_no_overlap(check,
                   GroupNormCall::checked(check, input, num_groups, weight, bias, eps, activation));
  auto [output, mean, variance] =
      handle<GroupNorm>().call(input, num_groups, weight, bias, eps, activation);
  input.copy_(output);
  return {std::move(mean), std::move(variance)};
}

}  // namespace

std::tuple<Tensor, Tensor> GroupNormInPlace::run(Tensor& input, int64_t num_groups,
                                                 const OptionalTensor& weight,
                                                 const OptionalTensor& bias, double eps,
                                                 std::string_view activation) {
  const Checks check(kName);
  GroupNormCall call =
      GroupNormCall::checked(check, input, num_groups, weight, bias, eps, activation);
  check_no_overlap(check, call);
  const GroupStatistics statistics = GroupStatistics::allocate_for(call);
  if (!input.is_meta() && input.numel() > 0) {
    call.weight = call.weight.defined() ? call.weight.resolve_neg() : call.weight;
    call.bias = call.bias.defined() ? call.bias.resolve_neg() : call.bias;
    if (has_group_layout(input) && !input.is_neg()) {
      launch_group_norm(call, input, statistics);
    } else {
      run_in_pieces(call, statistics, std::max(kSmallPiece, input.numel() / kPieces));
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
