#include "cuda/backend.h"
#include "cuda/kernels/key_search.cuh"

namespace normops::cuda {
namespace {

// A block finds the k-th highest key of a part, and then lists the winners by their indices.
template <class T>
struct TopKKernel {
  using S = Compute<T>;
  static constexpr int kMostThreads = kBlockThreads;
  static constexpr int kLeastBlocks = 2;

  struct Winner {
    IndexOf<S> key, step;
  };
  static constexpr int kWinnersBytes = TopKArgs::kMostSorted * sizeof(Winner);
  using Part = Row<T, kWinnersBytes>;

  TopKArgs args;
  Buffers<T> buffers{args.problem};
  Divisor parts{args.parts};
  int64_t part_length = args.part_length(), last_part_length = args.last_part_length();

  NORMOPS_KERNEL_CODE void run() const {
#pragma unroll 1
    for (int64_t item = blockIdx.x; item < args.problem.geometry.outer * args.parts;
         item += gridDim.x) {
      const int64_t row = parts.quotient(item);
      const int64_t part = item - row * args.parts;
      select(Part(buffers.source, buffers.gaps.offset_of(row, 0) + part * part_length,
                  part == args.parts - 1 ? last_part_length : part_length,
                  args.largest ? 0 : Format<S>::kSign),
             part * part_length, item * args.k);
    }
  }

  NORMOPS_KERNEL_CODE void select(const Part& part, int64_t first_index,
                                  int64_t first_result) const {
    const auto put = [&](int64_t place, int64_t step) {
      static_cast<T*>(args.values)[first_result + place] = part[step];
      args.indices[first_result + place] = first_index + step;
    };
    auto* winners = reinterpret_cast<Winner*>(shared_memory() + kExtraAt);
    const bool is_sorted = args.k <= TopKArgs::kMostSorted;
    const Crossing<S> last = part.kth_highest(part.ends(), args.k);
    Tally own{};
    const Tally before = part.tally_before(last.key, own);
    int64_t ties = static_cast<int64_t>(last.remaining) - before.equal;  // that are still to take
    int64_t place = before.higher + before.equal + smaller<int64_t>(ties, 0);
    if (own.higher > 0 || (own.equal > 0 && ties > 0)) {
      part.in_own_run([&](IndexOf<S> key, int64_t step) {
        if (key < last.key || (key == last.key && ties-- <= 0)) {
          return;
        }
        if (is_sorted) {
          winners[place++] = {key, static_cast<IndexOf<S>>(step)};
        } else {
          put(place++, step);
        }
      });
    }
    __syncthreads();
    for (unsigned i = threadIdx.x; is_sorted && i < args.k; i += blockDim.x) {
      const Winner winner = winners[i];
      int rank = 0;
      for (unsigned other = 0; other < args.k; ++other) {
        rank += winners[other].key > winner.key - (other < i ? 1 : 0) ? 1 : 0;
      }
      put(rank, winner.step);
    }
  }
};

}  // namespace

template <>
void Backend::run(const TopKArgs& args) {
  with_dtype(args.problem.source.dtype, [&](auto element) {
    using Kernel = TopKKernel<decltype(element)>;
    launch(Kernel{args}, search_grid(args.problem.geometry.outer * args.parts, args.part_length(),
                                     Kernel::kWinnersBytes));
  });
}

}  // namespace normops::cuda
