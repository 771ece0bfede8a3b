#include "cuda/plan.h"

#include <algorithm>

namespace normops::cuda {
namespace {

using T = Thresholds;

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

int64_t row_packs(const Geometry& geometry, const Footprint& footprint) {
  return divide_up(geometry.reduced + slack(geometry.reduced, footprint), footprint.pack);
}

// The packs that a thread should take: all that it can, unless that leaves the card half empty.
int packs_per_thread(const Geometry& geometry, const Footprint& footprint, const Card& card) {
  const int64_t packs = geometry.outer * row_packs(geometry, footprint);
  const int64_t share = divide_up(packs, int64_t{card.multiprocessors} * T::kEnoughThreads);
  return static_cast<int>(
      std::min<int64_t>(std::max<int64_t>(share, T::kLeastPacks), footprint.thread_packs));
}

int in_whole_warps(int64_t threads) { return static_cast<int>(round_up(threads, kWarp)); }

int team_of_at_least(int64_t threads) {
  return threads <= kWarp ? power_of_two_from(threads, kWarp) : in_whole_warps(threads);
}

RowPlan plan_whole_rows(const Geometry& geometry, const Grid& grid, int team) {
  return {grid, team, static_cast<int>(geometry.reduced), 1};
}

RowPlan plan_split_rows(const Geometry& geometry, const Footprint& footprint, int depth) {
  const int packs = kBlockThreads * depth - (slack(geometry.reduced, footprint) == 0 ? 0 : 1);
  const int chunk_rows = packs * footprint.pack;
  const int64_t chunks = divide_up(geometry.reduced, chunk_rows);
  return {{Regime::SplitRows, geometry.outer * chunks, kBlockThreads, kRowSharedBytes},
          kBlockThreads,
          chunk_rows,
          chunks};
}

}  // namespace

bool suits_rows(const Geometry& geometry, const Footprint& footprint) {
  const int least = slack(geometry.reduced, footprint) == 0 ? 0 : T::kLeastRaggedBytes;
  return geometry.inner == 1 && geometry.reduced * footprint.source_bytes >= least;
}

RowPlan plan_rows(const Geometry& geometry, const Footprint& footprint, const Card& card) {
  const int64_t packs = row_packs(geometry, footprint);
  const int depth = packs_per_thread(geometry, footprint, card);
  const int64_t wanted = divide_up(packs, depth);
  if (wanted <= kWarp) {
    const int team = std::max(power_of_two_from(divide_up(packs, T::kLeastPacks), T::kLineTeam),
                              team_of_at_least(wanted));
    const Regime regime = team < kWarp ? Regime::PartialWarpRows : Regime::WarpRows;
    const int64_t blocks = divide_up(geometry.outer, T::kWarpRowsThreads / team);
    return plan_whole_rows(geometry, {regime, blocks, T::kWarpRowsThreads, 0}, team);
  }

  if (packs > footprint.most_team * footprint.thread_packs ||
      (geometry.outer < T::kFewRows && packs >= T::kLeastSplitPacks)) {
    return plan_split_rows(geometry, footprint, depth);
  }
  const int team = std::min(team_of_at_least(wanted), footprint.most_team);
  const Grid grid{Regime::BlockRows, geometry.outer, team, kRowSharedBytes};
  return plan_whole_rows(geometry, grid, team);
}

std::optional<RowPlan> plan_families(const Geometry& geometry, int64_t family_rows,
                                     const Footprint& footprint, const Card& card) {
  const int64_t packs = row_packs(geometry, footprint);
  for (int depth = packs_per_thread(geometry, footprint, card); depth <= footprint.thread_packs;
       ++depth) {
    const int64_t least_team = divide_up(packs, depth);
    if (least_team > kMostRowThreads) {
      continue;
    }
    const int team = team_of_at_least(least_team);
    const int64_t busy = family_rows * team;
    if (2 * busy < kWarp) {
      break;  // most of even the smallest block would be idle
    }
    if (busy <= kMostRowThreads) {
      const int64_t blocks = geometry.outer / family_rows;
      const Grid grid{Regime::BlockRows, blocks, in_whole_warps(busy), kRowSharedBytes};
      return plan_whole_rows(geometry, grid, team);
    }
  }
  return std::nullopt;
}

ColumnPlan plan_columns(const Geometry& geometry, const Footprint& footprint) {
  const auto [outer, reduced, inner] = geometry;
  const int pack = footprint.pack;
  const int64_t most = T::kTileBytes / footprint.tile_bytes;
  const int64_t wanted =
      std::min(most, std::max(T::kLeastTile, geometry.elements() / T::kEnoughTiles));
  // A row lies as far past a pack boundary in shared memory as in global memory, and no pack
  // holds parts of two rows. Rows of the full width are contiguous, and copied as one.
  const int64_t padding = slack(inner, footprint) == 0 ? 0 : pack + inner % pack;
  const int64_t unit = T::kWidthBytes / footprint.source_bytes;

  Regime regime = Regime::WholeColumns;
  int64_t samples = 1;
  int64_t rows = reduced;
  int64_t columns = std::max(unit, (wanted / reduced - padding) / unit * unit);
  if (reduced * inner <= (columns >= inner ? most : wanted)) {
    regime = Regime::WholeSamples;
    samples = std::clamp<int64_t>(wanted / (reduced * inner), 1, outer);
    columns = inner;
  } else if (columns >= inner || reduced * (columns + padding) > most) {
    regime = Regime::SplitColumns;
    const int64_t width = T::kSplitWidthBytes / footprint.source_bytes;
    columns = inner < 2 * width ? inner : width;
    rows = std::min(reduced, most / (columns == inner ? inner : columns + padding));
  }

  const int64_t pitch = columns == inner ? inner : columns + padding;
  const int64_t capacity = (divide_up(samples * rows * pitch, pack) + 1) * pack;
  const int64_t lanes = std::min<int64_t>(samples * columns, kBlockThreads);
  const int64_t team = std::min(kBlockThreads / lanes, rows);
  const int64_t chunks = divide_up(reduced, rows);
  const int64_t strips = divide_up(inner, columns);
  const size_t shared_bytes =
      capacity * footprint.tile_bytes + (team > 1 ? kBlockThreads * kLargestState : 0);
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

int plan_draws(int64_t groups, const Card& card) {
  const int64_t threads = int64_t{card.multiprocessors} * kMostRowThreads;
  return static_cast<int>(std::min<int64_t>(divide_up(groups, threads), T::kMostDraws));
}

MergePlan plan_merge(int64_t lines, int64_t states_per_line) {
  const int64_t segments = divide_up(states_per_line, T::kStatesPerBlock);
  // Never more threads than states, so that no state needs an empty value.
  const int team =
      power_of_two_from(states_per_line / segments / T::kStatesPerThread, kBlockThreads);
  const int threads = team > kWarp ? team : kBlockThreads;
  return {{segments == 1 ? Regime::Other : Regime::SplitMerge,
           divide_up(lines * segments, threads / team), threads, kRowSharedBytes},
          team,
          segments};
}

}  // namespace normops::cuda
