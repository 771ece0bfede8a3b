#include "scheduler.h"

#include <algorithm>
#include <boost/context/detail/fcontext.hpp>
#include <boost/context/protected_fixedsize_stack.hpp>
#include <boost/core/demangle.hpp>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

namespace emulator {

Builtins builtins;
Traffic traffic;

namespace {

namespace context = boost::context::detail;
using normops::cuda::kMostClusterBlocks;
using normops::cuda::kWarp;

constexpr int kMostThreads = 1024;
constexpr size_t kMostSharedBytes = 48 << 10;  // without an opt-in
constexpr size_t kStackBytes = 128 << 10;
// As a float, the largest finite one or near it. NaN would not do: a maximum may swallow that.
constexpr unsigned char kPoison = 0x7F;

enum class Status : uint8_t { Ready, AtShuffle, AtVote, AtBarrier, AtClusterBarrier, Finished };

struct Thread {
  context::fcontext_t context;
  Status status;
  int line;
  unsigned mask;
  int source_lane;
  uint32_t* words;  // which a shuffle replaces
  int word_count;
  bool vote, outcome;
  std::vector<Copy> copies;
  bool may_write, has_announced, knows_cluster_runs;
};

// The running cluster.
Thread cluster_threads[kMostClusterBlocks][kMostThreads];
std::vector<std::vector<unsigned char>> shared_by_rank;
Thread* threads;  // of the running block
Thread* current;
// The lanes of the running warp that have yet to take their turn, with the next one last.
std::vector<Thread*> in_line;
const std::function<void()>* kernel_body;
context::fcontext_t scheduler;

[[noreturn]] void fail(const char* what, int line = 0) {
  std::fprintf(stderr, "emulator: %s (block %u, line %d)\n", what, builtins.block.x, line);
  std::abort();
}

const bool is_reversed = [] {
  const char* order = std::getenv("NORMOPS_EMULATOR_ORDER");
  return order != nullptr && std::string(order) == "reverse";
}();

// The i-th of `count` things to run.
int64_t in_order(int64_t i, int64_t count) { return is_reversed ? count - 1 - i : i; }

// With the file of the test that is running.
void record(std::string event) {
  static std::set<std::string> seen;
  const char* path = std::getenv("NORMOPS_EMULATOR_RECORD");
  const char* running = std::getenv("PYTEST_CURRENT_TEST");
  const std::string test = running != nullptr ? running : "";
  event += "\t" + test.substr(0, test.find("::"));
  if (path != nullptr && seen.insert(event).second) {
    std::ofstream(path, std::ios::app) << event + "\n";
  }
}

// A fiber learns where another has stopped only as it takes over from it.
void take_over(context::transfer_t from) {
  *static_cast<context::fcontext_t*>(from.data) = from.fctx;
}

// To the next lane in line, or after the last to the scheduler. AddressSanitizer is not told of the
// change of stack: that takes longer than the change, and only an unwinding needs it, which no
// kernel does.
void hand_on(context::fcontext_t& own) {
  context::fcontext_t next = scheduler;
  if (!in_line.empty()) {
    current = in_line.back();
    in_line.pop_back();
    builtins.thread.x = static_cast<unsigned>(current - threads);
    next = current->context;
  }
  take_over(context::jump_fcontext(next, static_cast<void*>(&own)));
}

// Returns whether all that waited here voted for it.
bool suspend(Status status, int line, bool vote = false) {
  current->status = status;
  current->line = line;
  current->vote = vote;
  hand_on(current->context);
  return current->outcome;
}

// A fiber is made once, and serves the same thread number in every block.
[[noreturn]] void thread_main(context::transfer_t from) {
  take_over(from);
  while (true) {
    (*kernel_body)();
    if (!current->copies.empty()) {
      fail("a copy to shared memory is never waited for");
    }
    if (current->has_announced) {
      fail("a thread arrives at its cluster's barrier, and never waits there");
    }
    check_may_write();  // or the next launch could overtake the one before this
    suspend(Status::Finished, 0);
  }
}

void line_up(Thread& thread) {
  if (thread.context == nullptr) {
    void* top = boost::context::protected_fixedsize_stack(kStackBytes).allocate().sp;
    thread.context = context::make_fcontext(top, kStackBytes, thread_main);
  }
  in_line.push_back(&thread);
}

bool names(unsigned mask, int lane) { return (mask >> lane & 1U) != 0; }

// Volatile, or it would become a call of the sanitizer's slow memcpy.
void copy_words(volatile uint32_t* to, const uint32_t* from, int count) {
  for (int i = 0; i < count; ++i) {
    to[i] = from[i];
  }
}

// Completes the shuffle or vote at which `waiting` stands. Every lane has stopped by now, so one
// that the mask names must stand there too.
void complete(Thread* warp, int lanes, const Thread& waiting) {
  bool all = true;
  uint32_t offered[kWarp][kMostShuffledWords];
  for (int lane = 0; lane < kWarp; ++lane) {
    if (names(waiting.mask, lane)) {
      const Thread& thread = warp[lane];
      if (lane >= lanes || thread.status != waiting.status || thread.line != waiting.line ||
          thread.mask != waiting.mask) {
        fail("a shuffle's mask names a lane that does not take part", waiting.line);
      }
      if (thread.word_count != waiting.word_count) {
        fail("the lanes of a shuffle exchange values of different sizes", waiting.line);
      }
      all = all && thread.vote;
      copy_words(offered[lane], thread.words, thread.word_count);
    }
  }
  for (int lane = 0; lane < lanes; ++lane) {
    if (names(waiting.mask, lane)) {
      Thread& thread = warp[lane];
      thread.outcome = all;
      copy_words(thread.words, offered[thread.source_lane], thread.word_count);
      thread.status = Status::Ready;
    }
  }
}

void run_warp(Thread* warp, int lanes) {
  for (bool progress = true; progress;) {
    for (int i = lanes - 1; i >= 0; --i) {
      if (Thread& thread = warp[in_order(i, lanes)]; thread.status == Status::Ready) {
        line_up(thread);
      }
    }
    hand_on(scheduler);
    progress = false;
    for (int lane = 0; lane < lanes; ++lane) {
      if (warp[lane].status == Status::AtShuffle || warp[lane].status == Status::AtVote) {
        complete(warp, lanes, warp[lane]);
        progress = true;
      }
    }
  }
}

// Until it ends, or waits for its cluster.
void run_block(int size) {
  const int64_t warps = normops::divide_up(size, kWarp);
  bool all = true;
  do {
    for (int i = 0; i < size; ++i) {
      threads[i].status = Status::Ready;
      threads[i].outcome = all;
    }
    for (int i = 0; i < warps; ++i) {
      const int first = static_cast<int>(in_order(i, warps)) * kWarp;
      run_warp(threads + first, std::min(kWarp, size - first));
    }
    all = true;
    for (int i = 0; i < size; ++i) {
      if (threads[i].status != threads[0].status || threads[i].line != threads[0].line) {
        fail("a barrier is not reached by every thread",
             std::max(threads[i].line, threads[0].line));
      }
      all = all && threads[i].vote;
    }
  } while (threads[0].status == Status::AtBarrier);
}

void run_cluster(int64_t first_block, const normops::cuda::Grid& grid, bool follows) {
  for (int rank = 0; rank < grid.cluster_blocks; ++rank) {
    std::fill(shared_by_rank[rank].begin(), shared_by_rank[rank].end(), kPoison);
    std::for_each_n(cluster_threads[rank], grid.threads, [&](Thread& thread) {
      thread.may_write = !follows;
      thread.knows_cluster_runs = false;
    });
  }
  do {
    for (int i = 0; i < grid.cluster_blocks; ++i) {
      const int64_t rank = in_order(i, grid.cluster_blocks);
      threads = cluster_threads[rank];
      builtins = {{0},
                  {static_cast<unsigned>(first_block + rank)},
                  {static_cast<unsigned>(grid.threads)},
                  {static_cast<unsigned>(grid.blocks)},
                  shared_by_rank[rank].data()};
      run_block(grid.threads);
    }
    for (int rank = 0; rank < grid.cluster_blocks; ++rank) {
      if (cluster_threads[rank][0].status != threads[0].status) {
        fail("a cluster's barrier is not reached by every block");
      }
    }
  } while (threads[0].status == Status::AtClusterBarrier);
}

void name_lanes(unsigned mask, uint32_t* words, int count, int source_lane, int line) {
  if (!names(mask, builtins.thread.x % kWarp) || !names(mask, source_lane)) {
    fail("a shuffle's mask leaves out the lane itself, or its source", line);
  }
  current->mask = mask;
  current->words = words;
  current->word_count = count;
  current->source_lane = source_lane;
}

}  // namespace

void shuffle(unsigned mask, uint32_t* words, int count, int source_lane, int line) {
  name_lanes(mask, words, count, source_lane, line);
  suspend(Status::AtShuffle, line);
}

bool warp_all(unsigned mask, bool condition, int line) {
  name_lanes(mask, nullptr, 0, builtins.thread.x % kWarp, line);
  return suspend(Status::AtVote, line, condition);
}

bool block_all(bool condition, int line) { return suspend(Status::AtBarrier, line, condition); }

void announce_to_cluster() {
  if (std::exchange(current->has_announced, true)) {
    fail("a thread arrives twice at its cluster's barrier");
  }
}

void await_cluster(int line) {
  if (!std::exchange(current->has_announced, false)) {
    fail("a thread waits at its cluster's barrier without arriving", line);
  }
  suspend(Status::AtClusterBarrier, line);
  current->knows_cluster_runs = true;
}

unsigned char* shared_memory_of(unsigned rank) {
  if (!current->knows_cluster_runs || rank >= shared_by_rank.size()) {
    fail("shared memory is reached in a block that may not be running");
  }
  return shared_by_rank[rank].data();
}

void await_earlier_launch() { current->may_write = true; }

void fail_check(const char* message) { fail(message); }

void check_may_write() {
  if (!current->may_write) {
    fail("a launch that follows another does not wait for it");
  }
}

std::vector<Copy>& pending_copies() { return current->copies; }

bool declare(const std::type_info& kernel) {
  record("exists\t" + boost::core::demangle(kernel.name()));
  return true;
}

void run_grid(const std::type_info& kernel, int most_threads, const normops::cuda::Grid& grid,
              normops::cuda::Turn turn, const std::function<void()>& body) {
  static std::mutex one_grid_at_a_time;
  const std::scoped_lock lock(one_grid_at_a_time);
  if (grid.blocks < 1 || grid.blocks > INT32_MAX) {
    fail("the grid is empty or too large");
  }
  if (grid.threads < 1 || grid.threads > std::min(most_threads, kMostThreads)) {
    fail("the block is empty or exceeds the kernel's launch bounds");
  }
  if (grid.shared_bytes > kMostSharedBytes) {
    fail("the block needs more than 48 KB of shared memory");
  }
  if (grid.cluster_blocks > kMostClusterBlocks || grid.blocks % grid.cluster_blocks != 0) {
    fail("the cluster is too large, or does not divide the grid");
  }
  record(std::string(name_of(grid.regime)) + "\t" + boost::core::demangle(kernel.name()));
  ++traffic.launches;
  traffic.blocks += grid.blocks;

  // On the heap and of the exact size, so that AddressSanitizer guards both ends.
  shared_by_rank = std::vector(grid.cluster_blocks, std::vector<unsigned char>(grid.shared_bytes));
  kernel_body = &body;
  const int64_t clusters = grid.blocks / grid.cluster_blocks;
  for (int64_t i = 0; i < clusters; ++i) {
    run_cluster(in_order(i, clusters) * grid.cluster_blocks, grid,
                turn == normops::cuda::Turn::Follows);
  }
}

const char* name_of(normops::cuda::Regime regime) {
  constexpr const char* kNames[] = {
      "PartialWarpRows", "WarpRows",     "BlockRows", "ClusterRows", "SplitRows", "WholeSamples",
      "WholeColumns",    "SplitColumns", "Strands",   "SplitMerge",  "Other"};
  return kNames[static_cast<int>(regime)];
}

}  // namespace emulator
