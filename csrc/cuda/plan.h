// How a reduction is spread over threads and blocks: pure functions of the geometry and the card.
#pragma once

#include <cstddef>
#include <optional>

#include "core/geometry.h"

namespace normops::cuda {

inline constexpr int kWarp = 32;
inline constexpr int kMostRowThreads = 1024;
inline constexpr int kBlockThreads = 256;  // wherever the row does not decide
inline constexpr int kLargestState = 32;   // bytes
// What a block of rows has in shared memory: a state for each warp.
inline constexpr int kRowSharedBytes = kMostRowThreads / kWarp * kLargestState;

struct Card {
  int multiprocessors;
};

// Every threshold. They are estimates for an H100, and have not been tuned on a card.
struct Thresholds {
  // A small input is spread until each multiprocessor has this many threads, but no further than
  // kLeastPacks to a thread.
  static constexpr int kEnoughThreads = 512;
  static constexpr int kLeastPacks = 2;
  // A short row is given up to this many threads in any case, so that they read whole lines.
  static constexpr int kLineTeam = 8;
  // Warps with a row each share a block of this size.
  static constexpr int kWarpRowsThreads = 128;
  // Fewer rows than this cannot fill the card, and are split if they have at least...
  static constexpr int64_t kFewRows = 128;
  // ...this many packs. A split costs two more launches and a second read.
  static constexpr int64_t kLeastSplitPacks = 4096;
  // In a ragged row that is shorter than this, most packs are partial. Such rows go through a tile.
  static constexpr int kLeastRaggedBytes = 128;
  // Shared memory for a tile: five or six blocks to a multiprocessor, and no opt-in.
  static constexpr int kTileBytes = 36 << 10;
  // Tiles shrink, down to kLeastTile elements, until there are this many.
  static constexpr int64_t kEnoughTiles = 512;
  static constexpr int64_t kLeastTile = 2048;
  // A tile's width is a multiple of two 32-byte sectors, and four such where columns are split.
  static constexpr int kWidthBytes = 64;
  static constexpr int kSplitWidthBytes = 256;
  // Partial states that each thread of a merge takes before more threads join in.
  static constexpr int kStatesPerThread = 4;
  // A line with more is merged in segments first, which spreads it over the card and keeps
  // float32 sums short.
  static constexpr int64_t kStatesPerBlock = 16 * kBlockThreads;
  // Groups of random values for each thread. More even out the lanes' work, and need shared memory.
  static constexpr int kMostDraws = 8;
};

enum class Regime : uint8_t {
  PartialWarpRows,  // several rows to a warp
  WarpRows,
  BlockRows,  // the row in the registers of one block
  SplitRows,
  WholeSamples,  // one or more [reduced, inner] samples in a block's shared memory
  WholeColumns,
  SplitColumns,
  SplitMerge,
  Other,
};

struct Grid {
  Regime regime;
  int64_t blocks;
  int threads;
  size_t shared_bytes;
};

// 32 registers of data, of the 64 that a thread has in a block of 1024.
NORMOPS_INLINE constexpr int thread_packs(int pack, int element_bytes, int sources) {
  return 32 * 4 / (pack * element_bytes * sources);
}

// What a plan must know of an op and its buffers.
struct Footprint {
  int pack;          // elements in one access
  int thread_packs;  // packs that a thread can keep in registers
  int source_bytes;  // of an element
  int tile_bytes;    // of shared memory for an element, over all buffers
  int skew;          // elements from the last pack boundary to the start of the buffers
  int most_team;     // threads that may share a row
};

// A team is the consecutive threads that share a chunk: a power of two up to a warp, or a block.
struct RowPlan {
  Grid grid;
  int team;
  int chunk_rows;
  int64_t chunks;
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

struct MergePlan {
  Grid grid;
  int team;
  int64_t segments;  // of each line; if more than one, their states need merging in turn
};

// Whether the lines are walked as rows. If not, they are columns, even where `inner` is 1.
bool suits_rows(const Geometry& geometry, const Footprint& footprint);

RowPlan plan_rows(const Geometry& geometry, const Footprint& footprint, const Card& card);
// For consecutive rows whose results depend on each other. Each such family has a block, and its
// teams may be a few of the warps. Nothing if it does not fit in their registers.
std::optional<RowPlan> plan_families(const Geometry& geometry, int64_t family_rows,
                                     const Footprint& footprint, const Card& card);
ColumnPlan plan_columns(const Geometry& geometry, const Footprint& footprint);
// The groups of random values that each thread draws.
int plan_draws(int64_t groups, const Card& card);
MergePlan plan_merge(int64_t lines, int64_t states_per_line);

}  // namespace normops::cuda
