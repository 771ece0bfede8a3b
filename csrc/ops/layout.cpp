#include "ops/layout.h"

#include <ATen/EmptyTensor.h>
#include <ATen/cuda/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include "cpu/runtime.h"
#include "ops/backend.h"

namespace normops {

using at::Tensor;

namespace {

Tensor with_huge_pages(Tensor fresh) {
  cpu::advise_huge_pages(fresh.mutable_data_ptr(), fresh.nbytes());
  return fresh;
}

// Lines of several strands leave a state for each, which must be small beside its elements.
constexpr int64_t kLeastSpannedLength = 8;

// Neighbouring dims that can be taken as one.
struct Run {
  int64_t size, stride;
  bool is_reduced;
  int64_t dims;
};
using Runs = c10::SmallVector<Run, 6>;

// The innermost last.
Runs runs_of(const Tensor& tensor, const DimOrder& order, const Dims& reduced) {
  Runs runs;
  for (const int64_t dim : order) {
    const Run own{tensor.size(dim), tensor.stride(dim), contains(reduced, dim), 1};
    if (own.size == 1) {
      continue;
    }
    if (!runs.empty() && runs.back().is_reduced == own.is_reduced &&
        runs.back().stride == own.size * own.stride) {
      runs.back() = {runs.back().size * own.size, own.stride, own.is_reduced, runs.back().dims + 1};
    } else {
      runs.push_back(own);
    }
  }
  return runs;
}

// None if kernels cannot read the tensor where it lies, with its dims in that order.
std::optional<Problem> problem_of(const Tensor& source, const DimOrder& order, const Dims& reduced,
                                  Spans spans) {
  Runs runs = runs_of(source, order, reduced);
  if (!runs.empty() && runs.back().stride != 1) {
    return std::nullopt;
  }
  Geometry geometry{1, 1, 1};
  Strides strides{{}, 1};
  const auto reduced_runs =
      std::count_if(runs.begin(), runs.end(), [](const Run& run) { return run.is_reduced; });
  if (reduced_runs == 2 && runs.back().is_reduced) {
    geometry.inner = geometry.span = runs.pop_back_val().size;
  }
  if (!runs.empty() && !runs.back().is_reduced && runs.back().stride == geometry.inner) {
    geometry.inner *= runs.pop_back_val().size;
  }
  if (!runs.empty() && runs.back().is_reduced) {
    strides.reduced = runs.back().stride;
    geometry.reduced = runs.pop_back_val().size;
  }
  if (runs.size() > Strides::kOuterDims ||
      (geometry.span > 1 && (spans == Spans::No || geometry.reduced < kLeastSpannedLength))) {
    return std::nullopt;
  }
  for (Strides::Dim* dim = strides.outer; !runs.empty(); runs.pop_back(), ++dim) {
    if (runs.back().is_reduced) {
      return std::nullopt;
    }
    *dim = {runs.back().size, runs.back().stride};
    geometry.outer *= dim->size;
  }
  return Problem{geometry, strides, to_read<Role::Full>(source)};
}

// The kept dims, then the reduced ones.
DimOrder reduced_last(int64_t rank, const Dims& reduced) {
  DimOrder order;
  for (int64_t dim = 0; dim < rank; ++dim) {
    if (!contains(reduced, dim)) {
      order.push_back(dim);
    }
  }
  order.append(reduced.begin(), reduced.end());
  return order;
}

// With no full-size result to match, any order will do. The logical one spares reordering the
// results, and has a place for expanded dims. Kept dims that a gap parts from the innermost ones
// can be taken as outer dims.
DimOrder reading_order(const Tensor& input, const Dims& dims, Spans spans) {
  if (!input.is_non_overlapping_and_dense()) {
    DimOrder logical = reduced_last(input.dim(), {});
    if (problem_of(input, logical, dims, spans).has_value()) {
      return logical;
    }
  }
  DimOrder order = memory_order(input);
  if (!problem_of(input, order, dims, spans).has_value()) {
    const auto place = [&](int64_t dim) {
      return std::pair(contains(dims, dim), -input.stride(dim));
    };
    std::sort(order.begin(), order.end() - runs_of(input, order, dims).back().dims,
              [&](int64_t a, int64_t b) { return place(a) < place(b); });
  }
  return order;
}

DimOrder without(DimOrder order, const Dims& dims) {
  order.erase(
      std::remove_if(order.begin(), order.end(), [&](int64_t dim) { return contains(dims, dim); }),
      order.end());
  return order;
}

// Values for each line of `source`, as a kernel reads them when the kept dims are in this order.
c10::SmallVector<Tensor, 4> in_line_order(at::TensorList per_line, const Tensor& source,
                                          const Dims& dims, const DimOrder& order) {
  c10::SmallVector<Tensor, 4> read(per_line.begin(), per_line.end());
  for (Tensor& values : read) {
    if (!values.defined()) {
      continue;
    }
    if (values.is_floating_point()) {
      values = values.to(compute_dtype(source.scalar_type()));
    }
    if (std::is_sorted(order.begin(), order.end())) {
      values = values.contiguous();
    } else {
      values = values.reshape_symint(reduced_shape(source, dims, /*keepdim=*/true));
      values = allocate_in_order(values, order).copy_(values);
    }
  }
  return read;
}

}  // namespace

DimOrder memory_order(const Tensor& tensor) {
  const at::IntArrayRef sizes = tensor.sizes();
  const at::IntArrayRef strides = tensor.strides();
  DimOrder order;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (sizes[dim] != 1) {
      order.push_back(dim);
    }
  }
  std::sort(order.begin(), order.end(),
            [&](int64_t a, int64_t b) { return strides[a] > strides[b]; });
  return order;
}

// For real tensors both skip the dispatcher, which costs as much as a small kernel.
Tensor allocate(c10::SymIntArrayRef sizes, at::ScalarType dtype, const Tensor& like) {
  if (like.is_cpu()) {
    return with_huge_pages(at::detail::empty_cpu(C10_AS_INTARRAYREF_SLOW(sizes), dtype));
  }
#ifdef NORMOPS_WITH_CUDA
  if (like.is_cuda()) {
    return at::detail::empty_cuda(C10_AS_INTARRAYREF_SLOW(sizes), dtype, like.device(), {});
  }
#endif
  return at::empty_symint(sizes, like.options().dtype(dtype));
}

Tensor allocate_like(const Tensor& input, at::ScalarType dtype) {
  if (!input.unsafeGetTensorImpl()->is_non_overlapping_and_dense_or_false()) {
    return allocate(input.sym_sizes(), dtype, input);
  }
  if (input.is_cpu()) {
    return with_huge_pages(at::detail::empty_strided_cpu(input.sizes(), input.strides(), dtype));
  }
#ifdef NORMOPS_WITH_CUDA
  if (input.is_cuda()) {
    return at::detail::empty_strided_cuda(input.sizes(), input.strides(), dtype, input.device());
  }
#endif
  return at::empty_strided_symint(input.sym_sizes(), input.sym_strides(),
                                  input.options().dtype(dtype));
}

Tensor allocate_in_order(const Tensor& like, const DimOrder& order) {
  c10::SmallVector<int64_t, 6> strides(like.dim(), 1);
  int64_t stride = 1;
  for (auto dim = order.rbegin(); dim != order.rend(); ++dim) {
    strides[*dim] = stride;
    stride *= like.size(*dim);
  }
  return at::empty_strided(like.sizes(), strides, like.options());
}

bool has_same_strides(const Tensor& tensor, const Tensor& other) {
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.size(dim) != 1 && tensor.stride(dim) != other.stride(dim)) {
      return false;
    }
  }
  return true;
}

Tensor laid_out_like(const Tensor& tensor, const Tensor& dense) {
  return !tensor.defined() || has_same_strides(tensor, dense)
             ? tensor
             : allocate_like(dense, tensor.scalar_type()).copy_(tensor);
}

Tensor map_into(const Tensor& source, const Tensor& grad, const Dims& dims, Spans spans,
                at::ScalarType result_dtype,
                c10::function_ref<void(const Problem&, const Tensor&)> launch) {
  Tensor result = allocate_like(source, result_dtype);
  if (result.is_meta() || result.numel() == 0) {
    return result;
  }
  Tensor target = result;
  DimOrder order = memory_order(target);
  Tensor readable = source;
  std::optional<Problem> problem = problem_of(readable, order, dims, spans);
  if (!source.is_non_overlapping_and_dense()) {
    // In its own order, a sample has the bits that it would have alone.
    const auto own = problem_of(source, memory_order(source), dims, spans);
    if (own.has_value() &&
        (!problem.has_value() || problem->geometry.inner != own->geometry.inner)) {
      problem = own;
      target = allocate_in_order(result, memory_order(source));
    }
  }
  if (!problem.has_value()) {
    if (!problem_of(target, order, dims, spans).has_value()) {
      order = reduced_last(result.dim(), dims);
      target = allocate_in_order(result, order);
    }
    readable = laid_out_like(source, target);
    problem = problem_of(readable, order, dims, spans);
  }
  TORCH_INTERNAL_ASSERT(problem.has_value());
  const Tensor dense_grad = laid_out_like(grad, target);
  problem->grad = to_read<Role::Full>(dense_grad);
  problem->result = to_write<Role::Full>(target);
  launch(*problem, target);
  return target.is_same(result) ? result : result.copy_(target);
}

Tensor run_map(const Tensor& source, const Tensor& grad, const Dims& dims,
               at::ScalarType result_dtype, c10::function_ref<void(const Problem&)> launch) {
  return map_into(source, grad, dims, Spans::Yes, result_dtype,
                  [&](const Problem& problem, const Tensor& /*target*/) { launch(problem); });
}

Tensor run_map_with_lines(const Tensor& source, const Dims& dims, at::TensorList per_line,
                          c10::function_ref<void(const Problem&, at::TensorList)> launch) {
  const auto launch_into = [&](const Problem& problem, const Tensor& target) {
    launch(problem, in_line_order(per_line, source, dims, without(memory_order(target), dims)));
  };
  return map_into(source, {}, dims, Spans::Yes, source.scalar_type(), launch_into);
}

void run_on_rows(const Tensor& input, c10::function_ref<void(const Problem&)> launch) {
  const int64_t length = input.size(-1);
  const auto in_place =
      problem_of(input, reduced_last(input.dim(), {}), {input.dim() - 1}, Spans::No);
  if (in_place.has_value() && in_place->geometry.inner == 1) {
    return launch(*in_place);
  }
  const Tensor dense = input.contiguous();
  const Geometry rows{input.numel() / length, length, 1};
  launch({rows, Strides::dense(rows), to_read<Role::Full>(dense)});
}

Shape reduced_shape(const Tensor& input, const Dims& dims, bool keepdim) {
  Shape shape;
  for (int64_t dim = 0; dim < input.dim(); ++dim) {
    if (!contains(dims, dim)) {
      shape.push_back(input.sym_size(dim));
    } else if (keepdim) {
      shape.emplace_back(1);
    }
  }
  return shape;
}

Tensor with_reduced_last(const Tensor& input, const Dims& dims) {
  return allocate_in_order(input, reduced_last(input.dim(), dims)).copy_(input);
}

bool reads_in_place(const Tensor& input, const Dims& dims, Spans spans) {
  return problem_of(input, reading_order(input, dims, spans), dims, spans).has_value();
}

void run_reduction(const Tensor& input, const Dims& dims, Spans spans, at::TensorList results,
                   c10::function_ref<void(const Problem&, at::TensorList)> launch) {
  run_reduction_with_lines(input, dims, spans, {}, results,
                           [&](const Problem& problem, at::TensorList /*from*/, at::TensorList to) {
                             launch(problem, to);
                           });
}

void run_reduction_with_lines(
    const Tensor& input, const Dims& dims, Spans spans, at::TensorList per_line,
    at::TensorList results,
    c10::function_ref<void(const Problem&, at::TensorList, at::TensorList)> launch) {
  DimOrder order = reading_order(input, dims, spans);
  const std::optional<Problem> problem = problem_of(input, order, dims, spans);
  if (!problem.has_value()) {
    return run_reduction_with_lines(with_reduced_last(input, dims), dims, spans, per_line, results,
                                    launch);
  }
  order = without(order, dims);
  const auto read = in_line_order(per_line, input, dims, order);
  if (std::is_sorted(order.begin(), order.end())) {
    return launch(*problem, read, results);
  }
  const Shape shape = reduced_shape(input, dims, /*keepdim=*/true);
  c10::SmallVector<Tensor, 4> written;
  for (const Tensor& result : results) {
    written.push_back(result.defined() ? allocate_in_order(result.view_symint(shape), order)
                                       : result);
  }
  launch(*problem, read, written);
  for (size_t i = 0; i < results.size(); ++i) {
    if (results[i].defined()) {
      results[i].view_symint(shape).copy_(written[i]);
    }
  }
}

}  // namespace normops
