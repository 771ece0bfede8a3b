// How a reduction is spread over threads and blocks: pure functions of the geometry and the card.
//
// Whatever sets the order of a sum is taken from one sample alone, never from `outer`. So a sample
// has the same bits in any batch.
#pragma once

#include <cstddef>
#include <optional>

#include "core/problem.h"

namespace normops::cuda {

inline constexpr int kWarp = 32;
inline constexpr int kMostRowThreads = 1024;
inline constexpr int kBlockThreads = 256;  // wherever the row does not decide
inline constexpr int kMostClusterBlocks = 8;
inline constexpr int kLargestState = 56;      // bytes
inline constexpr int kLargestTileState = 32;  // of those that a tile's threads merge
// What a block of rows has in shared memory: a state for each warp, then one for each block of its
// cluster.
inline constexpr int kWarpStatesBytes = kMostRowThreads / kWarp * kLargestState;
inline constexpr int kRowSharedBytes = kWarpStatesBytes + kMostClusterBlocks * kLargestState;
// 32 registers of data, of the 64 that a thread has in a block of 1024.
inline constexpr int kThreadBytes = 128;

struct Card {
  int multiprocessors;
  int cluster_blocks;  // the most that may run together and write each other's shared memory
};

enum class Regime : uint8_t {
  PartialWarpRows,  // several rows to a warp
  WarpRows,
  BlockRows,    // the row in the registers of one block
  ClusterRows,  // or of one cluster
  SplitRows,
  WholeSamples,  // one or more [reduced, inner] samples in a block's shared memory
  WholeColumns,
  SplitColumns,
  Strands,  // each thread runs down a pack of columns
  SplitMerge,
  Other,
};

struct Grid {
  Regime regime;
  int64_t blocks;
  int threads;
  size_t shared_bytes;
  int cluster_blocks = 1;
};

// What a plan must know of an op and its buffers.
struct Footprint {
  int pack;          // elements in one access
  int thread_packs;  // packs that a thread can keep in registers
  int source_bytes;  // of an element
  int tile_bytes;    // of shared memory for an element, over all buffers
  int skew;          // elements from the last pack boundary to the start of the buffers
  int most_threads;  // in a block of rows
  bool runs_whole;   // whether the op can fold and write a row in one launch
};

// A team is the consecutive threads that share a chunk: a power of two up to a warp, or whole
// warps. The chunks of a row are the blocks of a cluster, unless the row is split.
struct RowPlan {
  Grid grid;
  int team;
  int depth;  // packs to a thread
  int chunk_rows;
  int64_t chunks;
  bool is_ragged;  // whether a row may start within a pack
};

// A tile is `samples` x `rows` x `columns`. Several samples are always whole ones.
struct ColumnPlan {
  Grid grid;
  int samples, rows, columns;
  int pitch;      // between the rows of a tile in shared memory
  int run_packs;  // the most that a row of the tile reaches into
  int capacity;   // elements in each of the tile's buffers
  int lanes;      // lines in progress at once; thread t takes line t % lanes...
  int team;       // ...with this many threads to a line
  int64_t chunks, strips;
};

// A track is one pack of columns in one chunk of a sample's rows. A block has consecutive tracks,
// with `team` threads to each, and a thread's share of one is a strand. The kernel adds the shared
// memory that it needs to the grid.
struct StrandPlan {
  Grid grid;
  int team;
  int chunk_rows;
  int64_t chunks, packs;
};

struct MergePlan {
  Grid grid;
  int team;
  int64_t segments;  // of each line; if more than one, their states need merging in turn
};

// Whether the lines are walked as rows. If not, they are columns, even where `inner` is 1.
bool suits_rows(const Geometry& geometry, const Footprint& footprint);

RowPlan plan_rows(const Geometry& geometry, const Footprint& footprint, const Card& card);
// For consecutive rows whose results depend on each other. Each such family has a block or a
// cluster, with a team for each row. Nothing if it does not fit in their registers.
std::optional<RowPlan> plan_families(const Geometry& geometry, int64_t family_rows,
                                     const Footprint& footprint, const Card& card);
ColumnPlan plan_columns(const Geometry& geometry, const Footprint& footprint);
StrandPlan plan_summing_strands(const Geometry& geometry, int pack);
StrandPlan plan_writing_strands(const Geometry& geometry, int pack);
// The groups of random values that each thread draws.
int plan_draws(int64_t groups, const Card& card);
MergePlan plan_merge(int64_t lines, int64_t states_per_line);

}  // namespace normops::cuda
