#include "ops/topk.h"

#include "cpu/runtime.h"
#include "ops/launch.h"
#include "ops/layout.h"

namespace normops::ops {
namespace {

using Selected = std::tuple<Tensor, Tensor>;

// A few long rows are cut into parts, so that every thread, or block of a GPU, has one. The winners
// of those then meet in a second round.
int64_t parts_for(const Tensor& rows, int64_t k) {
  const int64_t length = rows.size(-1);
  const int64_t workers = rows.is_cpu() ? cpu::thread_count() : 512;
  const int64_t least_part = std::max<int64_t>(rows.is_cpu() ? 1 << 17 : 1 << 12, 32 * k);
  const int64_t wanted = std::min(workers / (rows.numel() / length), length / least_part);
  return std::max(wanted, divide_up(length, int64_t{1} << 30));  // kernels count in 32 bits
}

// Of the last dim, for a k of at least 1. Up to TopKArgs::kMostSorted, they are sorted.
Selected select_in_rows(const Tensor& rows, int64_t k, bool largest) {
  const int64_t parts = parts_for(rows, k);
  Shape shape(rows.sym_sizes());
  shape.back() = parts * k;
  const Tensor values = allocate(shape, rows.scalar_type(), rows);
  const Tensor indices = allocate(shape, at::kLong, rows);
  run_on_rows(rows, [&](const Problem& problem) {
    launch(rows, TopKArgs{problem, k, parts, largest, values.mutable_data_ptr(),
                          indices.mutable_data_ptr<int64_t>()});
  });
  if (parts == 1) {
    return {values, indices};
  }
  const auto [best, places] = select_in_rows(values, k, largest);
  return {best, indices.gather(-1, places)};
}

// By PyTorch's stable sort, which puts NaN first when it descends, on CUDA only if it is positive.
Tensor sorted_places(const Tensor& values, bool largest) {
  return (largest ? values : values.neg())
      .masked_fill(values.isnan(), NAN)
      .argsort(/*stable=*/true, -1, /*descending=*/true);
}

Selected top_of_rows(const Tensor& rows, int64_t k, bool largest, bool sorted) {
  // With a larger k, the parts of a row beyond 32 bits might be too short, or leave as many.
  if (rows.size(-1) > 1 << 30 && k > 1 << 28) {
    const Tensor places = sorted_places(rows, largest).narrow(-1, 0, k).contiguous();
    return {rows.gather(-1, places), places};
  }
  auto [values, indices] = select_in_rows(rows, k, largest);
  if (!sorted || k <= TopKArgs::kMostSorted) {
    return {values, indices};
  }
  const Tensor places = sorted_places(values, largest);
  return {values.gather(-1, places), indices.gather(-1, places)};
}

}  // namespace

// NOLINTNEXTLINE(performance-unnecessary-value-param): the dispatcher passes a SymInt by value
Selected TopK::run(const Tensor& input, c10::SymInt k, at::IntArrayRef dim, bool largest,
                   bool sorted) {
  const Checks check(kName);
  check.dtype("input", input.scalar_type());
  const int64_t along = check.single_dim(dim, input.dim());
  Shape shape(input.sym_sizes());
  const c10::SymInt length = shape.empty() ? 1 : std::exchange(shape[along], k);
  TORCH_CHECK(k.sym_ge(0).sym_and(k.sym_le(length)).expect_true(__FILE__, __LINE__), check.prefix(),
              "k must be from 0 to the dim's size, ", length, ", but got ", k);
  if (input.is_meta() || input.numel() == 0 || (k == 0 && !shape.empty())) {
    return {allocate(shape, input.scalar_type(), input), allocate(shape, at::kLong, input)};
  }
  if (shape.empty()) {
    return {input.clone(), allocate(shape, at::kLong, input).zero_()};
  }
  if (along == input.dim() - 1) {
    return top_of_rows(input, k.expect_int(), largest, sorted);
  }
  const auto [values, indices] =
      top_of_rows(input.movedim(along, -1), k.expect_int(), largest, sorted);
  const auto moved_back = [&](const Tensor& result) {
    return allocate(shape, result.scalar_type(), input).copy_(result.movedim(-1, along));
  };
  return {moved_back(values), moved_back(indices)};
}

TORCH_LIBRARY_FRAGMENT(normops, library) { define<TopK>(library); }

}  // namespace normops::ops
