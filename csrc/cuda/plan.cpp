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

size_t team_shared_bytes(int team, int threads) {
  return team > kWarp ? threads / kWarp * kLargestState : 0;
}

// How many elements before the start of a run its first pack may begin.
int slack(int64_t run_stride, const Footprint& footprint) {
  return footprint.skew == 0 && run_stride % footprint.pack == 0 ? 0 : footprint.pack - 1;
}

}  // namespace

RowPlan plan_rows(const Geometry& geometry, const Footprint& footprint) {
  const int spare = slack(geometry.reduced, footprint);
  const int64_t packs = divide_up(geometry.reduced + spare, footprint.pack);
  const int chunk_packs = kBlockThreads * footprint.thread_packs;
  if (packs > footprint.most_team * footprint.thread_packs ||
      (geometry.outer < T::kFewRows && packs >= T::kLeastChunks * chunk_packs)) {
    const int chunk_rows = (chunk_packs - (spare == 0 ? 0 : 1)) * footprint.pack;
    const int64_t chunks = divide_up(geometry.reduced, chunk_rows);
    return {{Regime::SplitRows, geometry.outer * chunks, kBlockThreads,
             team_shared_bytes(kBlockThreads, kBlockThreads)},
            kBlockThreads,
            chunk_rows,
            chunks};
  }

  const int team =
      std::max(power_of_two_from(divide_up(packs, T::kShortRowPacks), kWarp),
               power_of_two_from(divide_up(packs, footprint.thread_packs), kMostRowThreads));
  const Regime within_warp = team < kWarp ? Regime::PartialWarpRows : Regime::WarpRows;
  const int threads = team > kWarp ? team : T::kWarpRowsThreads;
  return {{team > kWarp ? Regime::BlockRows : within_warp,
           divide_up(geometry.outer, threads / team), threads, team_shared_bytes(team, threads)},
          team,
          static_cast<int>(geometry.reduced),
          1};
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
          static_cast<int>(capacity),
          static_cast<int>(lanes),
          static_cast<int>(team),
          chunks,
          strips};
}

MergePlan plan_merge(int64_t lines, int64_t states_per_line) {
  const int64_t segments = divide_up(states_per_line, T::kStatesPerBlock);
  // Never more threads than states, so that no state needs an empty value.
  const int team =
      power_of_two_from(states_per_line / segments / T::kStatesPerThread, kBlockThreads);
  const int threads = team > kWarp ? team : kBlockThreads;
  return {{segments == 1 ? Regime::Other : Regime::SplitMerge,
           divide_up(lines * segments, threads / team), threads, team_shared_bytes(team, threads)},
          team,
          segments};
}

}  // namespace normops::cuda
