// From strided tensors to the problems that kernels take, copying only where that is needed.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include "core/problem.h"
#include "ops/checks.h"

namespace normops {

// Dims from the outermost in memory to the innermost.
using DimOrder = c10::SmallVector<int64_t, 6>;
using Shape = c10::SmallVector<c10::SymInt, 6>;

// Leaves out dims of size 1, whose strides mean nothing.
DimOrder memory_order(const at::Tensor& tensor);

// A contiguous result on the device of `like`.
at::Tensor allocate(c10::SymIntArrayRef sizes, at::ScalarType dtype, const at::Tensor& like);

// A full-size result: with the input's strides if that is dense, and contiguous otherwise.
at::Tensor allocate_like(const at::Tensor& input, at::ScalarType dtype);

// A dense tensor of the same shape and dtype. Dims missing from `order` must have size 1.
at::Tensor allocate_in_order(const at::Tensor& like, const DimOrder& order);

bool has_same_strides(const at::Tensor& tensor, const at::Tensor& other);

// `tensor` itself if its elements lie in memory as those of `dense` do, or else a copy that does.
at::Tensor laid_out_like(const at::Tensor& tensor, const at::Tensor& dense);

// Whether a kernel takes lines that are several strands.
enum class Spans : uint8_t { No, Yes };

// Allocates the full-size result of an op that reduces over `dims`, and has `launch` fill it.
at::Tensor run_map(const at::Tensor& source, const at::Tensor& grad, const Dims& dims,
                   at::ScalarType result_dtype, c10::function_ref<void(const Problem&)> launch);

// The same for an op with other operands to lay out. `launch` is also given the dense tensor that
// it writes.
at::Tensor map_into(const at::Tensor& source, const at::Tensor& grad, const Dims& dims, Spans spans,
                    at::ScalarType result_dtype,
                    c10::function_ref<void(const Problem&, const at::Tensor&)> launch);

// The same for an op that reads a value for each line in place of a full gradient. `launch` is
// given those in the order of the problem's lines, and if floating, in the compute type. Undefined
// ones stay so.
at::Tensor run_map_with_lines(const at::Tensor& source, const Dims& dims, at::TensorList per_line,
                              c10::function_ref<void(const Problem&, at::TensorList)> launch);

// Has `launch` read the rows along the last dim, in logical order. The input must not be empty.
void run_on_rows(const at::Tensor& input, c10::function_ref<void(const Problem&)> launch);

// Of a result with an element for each line.
Shape reduced_shape(const at::Tensor& input, const Dims& dims, bool keepdim);

// A copy in which the kept dims come first in memory, and then the reduced ones.
at::Tensor with_reduced_last(const at::Tensor& input, const Dims& dims);

// Whether run_reduction would read the input where it lies.
bool reads_in_place(const at::Tensor& input, const Dims& dims, Spans spans);

// Has `launch` fill contiguous results with an element for each line. It is given those, or
// stand-ins in the order in which the input is read. Undefined results stay so.
void run_reduction(const at::Tensor& input, const Dims& dims, Spans spans, at::TensorList results,
                   c10::function_ref<void(const Problem&, at::TensorList)> launch);

// The same for an op that also reads values for each line. `launch` is given those first.
void run_reduction_with_lines(
    const at::Tensor& input, const Dims& dims, Spans spans, at::TensorList per_line,
    at::TensorList results,
    c10::function_ref<void(const Problem&, at::TensorList, at::TensorList)> launch);

}  // namespace normops
