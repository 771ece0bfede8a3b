#include "cuda/backend.h"
#include "cuda/kernels/key_search.cuh"

namespace normops::cuda {
namespace {

template <class T>
struct SampleKernel {
  using S = Compute<T>;
  static constexpr int kMostThreads = kBlockThreads;
  static constexpr int kLeastBlocks = 2;

  SampleArgs args;
  Buffers<T, S> buffers{args.problem};

  NORMOPS_KERNEL_CODE void run() const {
#pragma unroll 1
    for (int64_t i = blockIdx.x; i < args.problem.geometry.outer; i += gridDim.x) {
      const Row<T> row(buffers.source, buffers.gaps.offset_of(i, 0), args.problem.geometry.reduced);
      const Filters filters = args.filters.of(i);
      NORMOPS_DEVICE_CHECK(filters.are_valid(),
                           "a row's temperature, top_k, top_p or min_p is out of range");
      const KeyRange<S> kept = kept_keys<S>(row, filters);
      if (buffers.result != nullptr) {
        write(row, {row, kept, filters.temperature}, buffers.result + i * row.length());
        continue;
      }
      const int64_t token = draw(row, kept, filters.temperature, args.seeds[i], args.step);
      if (threadIdx.x == 0) {
        args.tokens[i] = token;
        NORMOPS_DEVICE_CHECK(token != SampleArgs::kNoToken || !args.asserts,
                             "a row of logits has NaN or +inf, or nothing but -inf");
      }
    }
  }

  static NORMOPS_KERNEL_CODE void write(const Row<T>& row, FilteredLogits<S> filtered, S* result) {
    constexpr int kPack = kPerQuad<S>;
    const int lead_in = skew_of(result);
    for (int64_t first = int64_t{threadIdx.x} * kPack - lead_in; first < row.length();
         first += blockDim.x * kPack) {
      S values[kPack];
      NORMOPS_UNROLL
      for (int i = 0; i < kPack; ++i) {
        const S x = widen(row[smaller(larger<int64_t>(first + i, 0), row.length() - 1)]);
        values[i] = first + i == filtered.only ? x : filtered.of(x);
      }
      const auto base = larger<int64_t>(first, 0);
      Pack<S, kPack>::of(values).store(
          result + base, static_cast<int>(first - base),
          static_cast<int>(smaller<int64_t>(row.length() - base, kPack)));
    }
  }
};

}  // namespace

template <>
void Backend::run(const SampleArgs& args) {
  const Geometry& shape = args.problem.geometry;
  with_dtype(args.problem.source.dtype, [&](auto element) {
    launch(SampleKernel<decltype(element)>{args}, search_grid(shape.outer, shape.reduced, 0));
  });
}

}  // namespace normops::cuda
