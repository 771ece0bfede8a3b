// From strided tensors to the dense memory that kernels take, copying only where that is needed.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include "core/kernels.h"
#include "ops/checks.h"

namespace normops {

// Dims from the outermost in memory to the innermost.
using DimOrder = c10::SmallVector<int64_t, 6>;

// Leaves out dims of size 1, whose strides mean nothing.
DimOrder memory_order(const at::Tensor& tensor);

// The kept dims, then the reduced ones.
DimOrder reduced_last(int64_t rank, const Dims& reduced);

// None unless the reduced dims of this dense tensor are adjacent in memory.
std::optional<Geometry> geometry_of(const at::Tensor& dense, const Dims& reduced);

// A contiguous result on the device of `like`.
at::Tensor allocate(c10::SymIntArrayRef sizes, at::ScalarType dtype, const at::Tensor& like);

// A full-size result: with the input's strides if that is dense, and contiguous otherwise.
at::Tensor allocate_like(const at::Tensor& input, at::ScalarType dtype);

// A dense tensor of the same shape and dtype. Dims missing from `order` must have size 1.
at::Tensor allocate_in_order(const at::Tensor& like, const DimOrder& order);

// `tensor` itself if its elements lie in memory as those of `dense` do, or else a copy that does.
at::Tensor laid_out_like(const at::Tensor& tensor, const at::Tensor& dense);

// Allocates the full-size result of an op that reduces over `dims`, and has `launch` fill it.
at::Tensor run_map(const at::Tensor& source, const at::Tensor& grad, const Dims& dims,
                   at::ScalarType result_dtype, c10::function_ref<void(const MapBuffers&)> launch);

}  // namespace normops
