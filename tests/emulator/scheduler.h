// Runs a CUDA grid on the host: one block or cluster at a time, with a fiber for each thread.
//
// A thread runs until it reaches a barrier or a shuffle, and a warp runs as far as it can before
// the next one starts, as does each block of a cluster. That is the most skew that the hardware
// allows, so a missing barrier shows up as a wrong result in one of the two orders
// (NORMOPS_EMULATOR_ORDER=forward or reverse).
#pragma once

#include <vector_types.h>

#include <cstdint>
#include <functional>
#include <typeinfo>
#include <vector>

#include "cuda/runtime.h"

namespace emulator {

struct Index {
  unsigned x;
};

// What the running thread sees.
struct Builtins {
  Index thread, block, block_size, grid_size;
  unsigned char* shared;
};
extern Builtins builtins;

// Totals since the process began. Python reads them, by way of `normops_emulator_traffic`.
struct Traffic {
  int64_t launches, blocks, loaded_bytes, stored_bytes, parameter_loads;
};
extern Traffic traffic;

inline constexpr int kMostShuffledWords = 16;

// Each waits for the other threads that it involves, which must all come from the same `line`.
void shuffle(unsigned mask, uint32_t* words, int count, int source_lane, int line);
bool warp_all(unsigned mask, bool condition, int line);
bool block_all(bool condition, int line);

// As in csrc/cuda/hardware.cuh. Each checks that it is called in its turn.
void announce_to_cluster();
void await_cluster(int line);
unsigned char* shared_memory_of(unsigned rank);
void await_earlier_launch();
void check_may_write();

// A device-side assertion, which ends the process.
[[noreturn]] void fail_check(const char* message);

// The running thread's copies to shared memory, which land only when it waits for them.
struct Copy {
  void* shared;
  uint4 words;
};
std::vector<Copy>& pending_copies();

const char* name_of(normops::cuda::Regime regime);

// Notes that a kernel exists, for the record that NORMOPS_EMULATOR_RECORD names.
bool declare(const std::type_info& kernel);

// Ends the process with a message if the launch breaks one of CUDA's rules.
void run_grid(const std::type_info& kernel, int most_threads, const normops::cuda::Grid& grid,
              normops::cuda::Turn turn, const std::function<void()>& body);

}  // namespace emulator
