// For tests of the emulator itself, and of the launch plans.
//
//   probe FAULT     runs a small kernel with that fault planted, or "none"; exits with 1 if the
//                   result is wrong
//   probe plan      prints the plan for each line of:
//                   outer reduced inner element_bytes sources skew family_rows cluster_blocks
//   probe merge     prints the team and the segments for each count of states
#include <climits>
#include <iostream>
#include <new>
#include <string>
#include <vector>

#include "cuda/walk/pass.cuh"
#include "cuda/walk/team.cuh"

namespace normops::cuda {
namespace {

constexpr int kThreads = 64;

// Passes a word from each thread to the other warp, and there to the neighbouring lane.
struct Exchange {
  static constexpr int kMostThreads = kThreads;

  const char* fault;
  const uint32_t* input;
  uint32_t* output;

  bool has(const std::string& name) const { return name == fault; }

  void run() const {
    const unsigned thread = threadIdx.x;
    const unsigned first = 4 * thread + (has("misaligned_load") ? 1 : 0) + (has("overrun") ? 4 : 0);
    const Quad quad = Source<uint32_t>{input, 0}.aligned_quad(first);
    auto* shared = reinterpret_cast<uint32_t*>(shared_memory());
    if (!has("unwritten_shared") || thread != 5) {
      shared[thread + (has("shared_overrun") ? 1 : 0)] = quad.word[0];
    }
    if (!has("missing_barrier") && (!has("divergent_barrier") || thread < kWarp)) {
      __syncthreads();
    }
    uint32_t other[] = {shared[thread ^ kWarp]};
    if (has("unequal_shuffles") && thread == 7) {
      output[thread] = from_lane_at(uint64_t{other[0]}, 1);
    } else if (has("unequal_shuffles")) {
      output[thread] = from_lane_at(other[0], 1);
    } else if (!has("exited_lane") || thread != 7) {
      shuffle_xor(has("short_mask") ? 0xFFFFU : kWholeWarp, other, 1);
      output[thread] = other[0];
    }
  }
};

// The first warp writes and the second reads, which happens to work when warps run in order.
struct Broadcast {
  static constexpr int kMostThreads = kThreads;

  uint32_t* output;

  void run() const {
    auto* shared = reinterpret_cast<uint32_t*>(shared_memory());
    if (threadIdx.x < kWarp) {
      shared[threadIdx.x] = 1;
    }
    output[threadIdx.x] = shared[threadIdx.x % kWarp];
  }
};

// Fetches a word by way of shared memory.
struct Fetch {
  static constexpr int kMostThreads = 1;

  const char* fault;
  Quad input;
  uint32_t* output;

  bool has(const std::string& name) const { return name == fault; }

  void run() const {
    auto* shared = reinterpret_cast<uint32_t*>(shared_memory());
    start_copy(shared, &input);
    if (has("copy")) {
      finish_copies();
    }
    *output = shared[0];
    if (has("copy_read_early")) {
      finish_copies();
    }
  }
};

// Each block of a cluster gives the other its number, in a launch that follows another.
struct Swap {
  static constexpr int kMostThreads = 1;

  const char* fault;
  uint4* output;

  bool has(const std::string& name) const { return name == fault; }

  void run() const {
    announce_to_cluster();
    if (!has("cluster_not_yet_running")) {
      await_cluster();
    }
    *reinterpret_cast<uint32_t*>(shared_memory_of(blockIdx.x ^ 1U)) = blockIdx.x;
    if (!has("cluster_barrier_missing") && (!has("cluster_block_leaves") || blockIdx.x == 0)) {
      sync_cluster();
    }
    if (!has("cluster_writes_too_early")) {
      await_earlier_launch();
    }
    store_quad(output + blockIdx.x, {*reinterpret_cast<uint32_t*>(shared_memory()), 0, 0, 0});
  }
};

// Has the faults that only the compiler's sanitizers can find, and not every compiler's do.
struct Undefined {
  static constexpr int kMostThreads = 1;

  const char* fault;
  int one;  // which the compiler cannot know
  int* output;

  bool has(const std::string& name) const { return name == fault; }

  void run() const {
    const int* read = &one;
    if (has("undefined_after_scope")) {
      const int local = one;
      read = std::launder(&local);  // which hides it from the compiler's warning
    }
    const Quad quads[2]{};
    const int last = has("undefined_index") ? 3 + one : 3;
    const int sum = *read + (has("undefined_overflow") ? INT_MAX : 0);
    auto* stored = reinterpret_cast<Quad*>(shared_memory() + (has("undefined_alignment") ? 4 : 0));
    *stored = quads[0];
    *output = sum + static_cast<int>(quads[0].word[last]);
  }
};

bool computes_correctly(const std::string& fault) {
  if (fault.find("defined") != std::string::npos) {
    int result = 0;
    launch(Undefined{fault.c_str(), 1, &result}, {Regime::Other, 1, 1, 2 * sizeof(Quad)});
    return result == 1;
  }
  if (fault.find("cluster") != std::string::npos) {
    uint4 swapped[2]{};
    launch(Swap{fault.c_str(), swapped}, {Regime::Other, 2, 1, sizeof(uint32_t), 2}, Turn::Follows);
    return swapped[0].x == 1 && swapped[1].x == 0;
  }
  if (fault.find("copy") != std::string::npos) {
    uint32_t word = 0;
    launch(Fetch{fault.c_str(), {{7}}, &word}, {Regime::Other, 1, 1, sizeof(Quad)});
    return word == 7;
  }
  std::vector<uint32_t> input(4 * kThreads);
  std::vector<uint32_t> output(kThreads);
  std::vector<uint32_t> expected(kThreads, 1);
  const Grid grid{Regime::Other, fault == "huge_grid" ? int64_t{1} << 31 : 1,
                  fault == "launch_bounds" ? 2 * kThreads : kThreads,
                  fault == "too_much_shared" ? (48 << 10) + 1 : kThreads * sizeof(uint32_t)};
  if (fault == "barrier_missing_in_one_order") {
    launch(Broadcast{output.data()}, grid);
    return output == expected;
  }
  for (unsigned thread = 0; thread < kThreads; ++thread) {
    input[4 * thread] = thread;
    expected[thread] = thread ^ kWarp ^ 1U;
  }
  launch(Exchange{fault.c_str(), input.data(), output.data()}, grid);
  return output == expected;
}

void print_merge_plans() {
  for (int64_t count = 0; std::cin >> count;) {
    const MergePlan plan = plan_merge(1, count);
    std::cout << plan.team << ' ' << plan.segments << '\n';
  }
}

void print_plans() {
  Geometry geometry{};
  int bytes = 0;
  int sources = 0;
  int skew = 0;
  Card card{132, 1};
  int64_t family_rows = 0;
  while (std::cin >> geometry.outer >> geometry.reduced >> geometry.inner >> bytes >> sources >>
         skew >> family_rows >> card.cluster_blocks) {
    const int pack = static_cast<int>(sizeof(Quad)) / bytes;
    const int packs = kThreadBytes / static_cast<int>(sizeof(Quad)) / sources;
    const Footprint footprint{pack, packs, bytes, bytes * sources, skew, kMostRowThreads, true};
    const auto print = [](const auto& plan) {
      std::cout << emulator::name_of(plan.grid.regime) << ' ' << plan.grid.blocks << ' '
                << plan.grid.threads << ' ' << plan.grid.shared_bytes << ' ' << plan.team << ' '
                << plan.chunks << '\n';
    };
    if (family_rows > 0) {
      const RowPlan none{{Regime::Other, 0, 0, 0}, 0, 0, 0, 0, false};
      print(plan_families(geometry, family_rows, footprint, card).value_or(none));
    } else if (family_rows < 0) {
      print(plan_summing_strands(geometry, pack));
    } else if (suits_rows(geometry, footprint)) {
      print(plan_rows(geometry, footprint, card));
    } else {
      print(plan_columns(geometry, footprint));
    }
  }
}

}  // namespace
}  // namespace normops::cuda

int main(int count,
         char** arguments) {  // NOLINT(bugprone-exception-escape, misc-const-correctness)
  const std::string command = count == 2 ? arguments[1] : "none";
  if (command == "plan") {
    normops::cuda::print_plans();
  } else if (command == "merge") {
    normops::cuda::print_merge_plans();
  } else if (!normops::cuda::computes_correctly(command)) {
    std::cerr << "wrong result\n";
    return 1;
  }
  return 0;
}
