#include "cuda/plan.h"

#include <algorithm>

#include "cuda/thresholds.h"

namespace normops::cuda {
namespace {

// A line with more states is merged in segments first, which spreads it over the card and keeps
// float32 sums short.
constexpr int64_t kStatesPerBlock = 16 * kBlockThreads;

int power_of_two_from(int64_t least, int most) {
  int power = 1;
  while (power < least && power < most) {
    power *= 2;
  }
  return power;
}

// How many elements before the start of a run its first pack may begin.
int slack(int64_t run_stride, const Footprint& footprint) {
  return footprint.skew == 0 && run_stride % footprint.pack == 0 ? 0 : footprint.pack - 1;
}

bool is_ragged(const Geometry& geometry, const Footprint& footprint) {
  return slack(geometry.reduced, footprint) != 0;
}

// The most that `rows` consecutive elements of a row reach into.
int64_t packs_of(int64_t rows, const Geometry& geometry, const Footprint& footprint) {
  return divide_up(rows + slack(geometry.reduced, footprint), footprint.pack);
}

int64_t team_of_at_least(int64_t threads) {
  return threads <= kWarp ? power_of_two_from(threads, kWarp) : round_up(threads, kWarp);
}

// The packs for each thread: the usual number, or more if `packs` would need too many threads.
template <class IsTooMany>
int depth_for(int64_t packs, const Footprint& footprint, const IsTooMany& is_too_many) {
  int depth = std::max(1, footprint.thread_packs * thresholds().thread_bytes / kThreadBytes);
  while (depth < footprint.thread_packs && is_too_many(divide_up(packs, depth))) {
    ++depth;
  }
  return depth;
}

// For each of `rows` runs of `packs` packs in one block. It may be too large for any block.
int64_t team_for(int64_t packs, int64_t rows, const Footprint& footprint) {
  const int depth = depth_for(packs, footprint, [&](int64_t threads) {
    return rows * team_of_at_least(threads) > thresholds().row_threads;
  });
  return team_of_at_least(divide_up(packs, depth));
}

// The blocks of the cluster that is to hold so many packs.
int64_t blocks_for(int64_t packs, const Footprint& footprint, const Card& card) {
  const int64_t threads = divide_up(packs, footprint.thread_packs);
  if (threads <= thresholds().lone_block_threads) {
    return 1;
  }
  return std::min<int64_t>(divide_up(threads, thresholds().row_threads), card.cluster_blocks);
}

RowPlan row_plan(const Grid& grid, int64_t team, int64_t chunk_rows, const Geometry& geometry,
                 const Footprint& footprint) {
  return {grid,
          static_cast<int>(team),
          static_cast<int>(divide_up(packs_of(chunk_rows, geometry, footprint), team)),
          static_cast<int>(chunk_rows),
          divide_up(geometry.reduced, chunk_rows),
          is_ragged(geometry, footprint)};
}

// `blocks` are together for each of `count` rows or families.
Grid grid_of_clusters(int64_t count, int64_t blocks, int64_t threads) {
  return {blocks == 1 ? Regime::BlockRows : Regime::ClusterRows, count * blocks,
          static_cast<int>(round_up(threads, kWarp)), kRowSharedBytes, static_cast<int>(blocks)};
}

RowPlan plan_split_rows(const Geometry& geometry, const Footprint& footprint) {
  const int depth =
      depth_for(packs_of(geometry.reduced, geometry, footprint), footprint, [](int64_t threads) {
        return threads / kBlockThreads >= thresholds().most_chunks_merged_in_place;
      });
  const int spare = is_ragged(geometry, footprint) ? 1 : 0;
  const int chunk_rows = (kBlockThreads * depth - spare) * footprint.pack;
  const int64_t blocks = geometry.outer * divide_up(geometry.reduced, chunk_rows);
  return row_plan({Regime::SplitRows, blocks, kBlockThreads, kRowSharedBytes}, kBlockThreads,
                  chunk_rows, geometry, footprint);
}

struct Tile {
  Regime regime;
  int64_t samples, rows, columns;
  int64_t lanes;  // lines in progress at once, which sets the order of a sum
};

// A row lies as far past a pack boundary in shared memory as in global memory, and no pack holds
// parts of two rows. Rows of the full width are contiguous, and copied as one.
int64_t pitch_of(int64_t columns, const Geometry& geometry, const Footprint& footprint) {
  const bool is_padded = columns != geometry.inner && slack(geometry.inner, footprint) != 0;
  return columns + (is_padded ? footprint.pack + geometry.inner % footprint.pack : 0);
}

// The batch decides only how many rounds of `lanes` lines a tile has.
Tile tile_for(const Geometry& geometry, const Footprint& footprint) {
  const Thresholds& limits = thresholds();
  const int64_t inner = geometry.inner;
  const int64_t sample = geometry.reduced * inner;
  const int64_t most = limits.tile_bytes / footprint.tile_bytes;
  const auto share_of = [&](int64_t elements) {
    return std::min(most, std::max<int64_t>(limits.least_tile, elements / limits.enough_tiles));
  };
  if (sample <= most) {
    const int64_t samples =
        std::clamp<int64_t>(share_of(geometry.elements()) / sample, 1, geometry.outer);
    return {Regime::WholeSamples, samples, geometry.reduced, inner, most / sample * inner};
  }

  const int64_t padding = pitch_of(0, geometry, footprint);
  const auto width_in = [&](int64_t elements, int64_t unit) {
    return std::max(unit, (elements / geometry.reduced - padding) / unit * unit);
  };
  const int64_t lanes = width_in(share_of(sample), limits.width_bytes / footprint.source_bytes);
  if (geometry.reduced * (lanes + padding) <= most) {
    const int64_t columns = width_in(share_of(geometry.elements()), lanes);
    return {Regime::WholeColumns, 1, geometry.reduced, columns, lanes};
  }

  const int64_t width = limits.split_width_bytes / footprint.source_bytes;
  const int64_t columns = inner < 2 * width ? inner : width;
  const int64_t rows = std::min(geometry.reduced, most / pitch_of(columns, geometry, footprint));
  return {Regime::SplitColumns, 1, rows, columns, columns};
}

// `samples` is how many of them are to fill the card.
StrandPlan plan_strands(const Geometry& geometry, int pack, int least_team, int most_team,
                        int64_t samples) {
  const Thresholds& limits = thresholds();
  const int64_t packs = divide_up(geometry.inner, pack);
  const int team = std::max(
      least_team, power_of_two_from(divide_up(geometry.reduced, limits.least_pixels), most_team));
  const int64_t share = samples * geometry.reduced * packs / kBlockThreads / limits.enough_strands;
  const int64_t depth =
      std::max<int64_t>(limits.least_pixels, std::min<int64_t>(share, limits.most_pixels) /
                                                 limits.least_pixels * limits.least_pixels);
  const int64_t chunks = divide_up(geometry.reduced, team * depth);
  const int64_t blocks = divide_up(geometry.outer * chunks * packs, kBlockThreads / team);
  return {{Regime::Strands, blocks, kBlockThreads, 0},
          team,
          static_cast<int>(team * depth),
          chunks,
          packs};
}

}  // namespace

bool suits_rows(const Geometry& geometry, const Footprint& footprint) {
  const int least = is_ragged(geometry, footprint) ? thresholds().least_ragged_bytes : 0;
  return geometry.inner == 1 && geometry.reduced * footprint.source_bytes >= least;
}

RowPlan plan_rows(const Geometry& geometry, const Footprint& footprint, const Card& card) {
  const int64_t packs = packs_of(geometry.reduced, geometry, footprint);
  if (const int64_t wanted = team_for(packs, 1, footprint); wanted <= kWarp) {
    const int64_t team =
        std::max<int64_t>(wanted, power_of_two_from(divide_up(packs, 2), thresholds().line_team));
    const int threads = thresholds().warp_rows_threads;
    const Grid grid{team < kWarp ? Regime::PartialWarpRows : Regime::WarpRows,
                    divide_up(geometry.outer, threads / team), threads, 0};
    return row_plan(grid, team, geometry.reduced, geometry, footprint);
  }

  const int64_t blocks = footprint.runs_whole ? blocks_for(packs, footprint, card) : 1;
  const int64_t chunk_rows = blocks == 1
                                 ? geometry.reduced
                                 : round_up(divide_up(geometry.reduced, blocks), footprint.pack);
  // A team that is no more than a warp would share its block with others.
  const int64_t team = std::max<int64_t>(
      team_for(packs_of(chunk_rows, geometry, footprint), 1, footprint), 2 * kWarp);
  if (team > footprint.most_threads) {
    return plan_split_rows(geometry, footprint);
  }
  return row_plan(grid_of_clusters(geometry.outer, blocks, team), team, chunk_rows, geometry,
                  footprint);
}

std::optional<RowPlan> plan_families(const Geometry& geometry, int64_t family_rows,
                                     const Footprint& footprint, const Card& card) {
  const int64_t packs = packs_of(geometry.reduced, geometry, footprint);
  const int64_t block_rows =
      divide_up(family_rows, blocks_for(family_rows * packs, footprint, card));
  const int64_t team = team_for(packs, block_rows, footprint);
  const int64_t busy = block_rows * team;
  // In the first case, most of even the smallest block would be idle.
  if (2 * busy < kWarp || busy > kMostRowThreads) {
    return std::nullopt;
  }
  const Grid grid =
      grid_of_clusters(geometry.outer / family_rows, divide_up(family_rows, block_rows), busy);
  return row_plan(grid, team, geometry.reduced, geometry, footprint);
}

ColumnPlan plan_columns(const Geometry& geometry, const Footprint& footprint) {
  const auto [outer, reduced, inner, span] = geometry;
  const auto [regime, samples, rows, columns, wanted_lanes] = tile_for(geometry, footprint);
  const int pack = footprint.pack;
  const int64_t lanes = std::min<int64_t>(wanted_lanes, kBlockThreads);
  const int64_t pitch = pitch_of(columns, geometry, footprint);
  const int64_t capacity = (divide_up(samples * rows * pitch, pack) + 1) * pack;
  const int64_t team = std::min(kBlockThreads / lanes, rows);
  const int64_t chunks = divide_up(reduced, rows);
  const int64_t strips = divide_up(inner, columns);
  const size_t shared_bytes =
      capacity * footprint.tile_bytes + (team > 1 ? kBlockThreads * kLargestTileState : 0);
  return {{regime, divide_up(outer, samples) * chunks * strips, kBlockThreads, shared_bytes},
          static_cast<int>(samples),
          static_cast<int>(rows),
          static_cast<int>(columns),
          static_cast<int>(pitch),
          static_cast<int>(divide_up(columns + slack(inner, footprint), pack)),
          static_cast<int>(capacity),
          static_cast<int>(lanes),
          static_cast<int>(team),
          chunks,
          strips};
}

StrandPlan plan_summing_strands(const Geometry& geometry, int pack) {
  return plan_strands(geometry, pack, 1, thresholds().summing_team, 1);
}

StrandPlan plan_writing_strands(const Geometry& geometry, int pack) {
  // A block looks up an entry for each of its columns, and more would not fit its shared memory.
  constexpr int kMostColumns = 1024;
  return plan_strands(geometry, pack, pack * kBlockThreads / kMostColumns,
                      thresholds().writing_team, geometry.outer);
}

int plan_draws(int64_t groups, const Card& card) {
  const int64_t threads = int64_t{card.multiprocessors} * kMostRowThreads;
  return static_cast<int>(std::min<int64_t>(divide_up(groups, threads), thresholds().most_draws));
}

MergePlan plan_merge(int64_t lines, int64_t states_per_line) {
  const int64_t segments = divide_up(states_per_line, kStatesPerBlock);
  const int64_t share = states_per_line / segments;
  // Never more threads than states, so that no state needs an empty value.
  const int team = power_of_two_from(
      std::min(share / thresholds().states_per_thread, share / 2 + 1), kBlockThreads);
  const int threads = team > kWarp ? team : kBlockThreads;
  return {{segments == 1 ? Regime::Other : Regime::SplitMerge,
           divide_up(lines * segments, threads / team), threads, kRowSharedBytes},
          team,
          segments};
}

}  // namespace normops::cuda
