#include "cpu/plan.h"

#include <algorithm>
#include <numeric>

#include "cpu/runtime.h"

namespace normops::cpu {
namespace {

// Whole lines share a tile up to this size, which stays near the core between its passes.
constexpr int64_t kTileElements = 8192;
// A transposed tile has its copy beside it.
constexpr int64_t kTransposedElements = 4096;
// A line of several strands is a single tile up to this size, and so needs no merging of tiles.
constexpr int64_t kLongTileElements = 16384;
// With nothing to round and no second pass, tiles are so many times as long or as wide.
constexpr int64_t kExactGrowth = 4;
// These two keep each chain of float32 additions below about 40 terms.
constexpr int64_t kMostRowVectors = 1024;
constexpr int64_t kMostColumnLength = 256;
// The tables of so many strands fit the L1 cache.
constexpr int64_t kMostStrands = 512;
// Columns are narrowed this far to give an idle thread work.
constexpr int64_t kLeastSharedStrands = 256;
// The values that a tile of columns keeps stay in the L2 cache.
constexpr int64_t kMostKeptElements = 32768;
// A unit of this size stays in some cache from its fold to its write.
constexpr int64_t kMostCachedElements = 1 << 20;
// Cuts fall at multiples of this, which is a cache line or more in every dtype.
constexpr int64_t kAlignment = 32;
// A wave has about so many states in its memory.
constexpr int64_t kWaveStates = 32768;
// The order of a sum of positions cannot follow the threads, so it is cut for this many.
constexpr int kNominalThreads = 8;

// The size of even parts of up to `most`, which is a multiple of `unit` if the total is cut.
int64_t even_part(int64_t total, int64_t most, int64_t unit) {
  const int64_t parts = divide_up(total, most);
  return parts == 1 ? total : std::min(most, round_up(divide_up(total, parts), unit));
}

// The same for rows. The last part has a vector's worth of elements too, unless it is the only one.
int64_t row_part(int64_t total, int64_t most) {
  const auto leaves_stub = [&](int64_t part) {
    return total % part != 0 && total % part < kAlignment;
  };
  int64_t even = even_part(total, most, kAlignment);
  for (int64_t part = even; 2 * part > even; part -= kAlignment) {
    if (!leaves_stub(part)) {
      return part;
    }
  }
  while (leaves_stub(even)) {  // just past a multiple of all those, alignment must give way
    --even;
  }
  return even;
}

// An idle share of up to an eighth is tolerated.
bool leaves_threads_idle(int64_t items, int64_t elements, const Machine& machine) {
  const int64_t slots = round_up(items, machine.threads);
  return elements > kElementsPerThread && 8 * (slots - items) > slots;
}

// Strands that are evenly spaced, and have the same parameters.
int64_t block_of(const Problem& problem) {
  const int64_t even = problem.strides.outer[0].size * problem.geometry.inner;
  return problem.samples == 1 ? even : std::gcd(even, problem.sample_strands());
}

// A line with more than `most` strands is cut into pieces. Others share a unit of about `wanted`.
void group_strands(Plan& plan, int64_t span, int64_t wanted, int64_t most) {
  if (span > most) {
    plan.unit_strands = span;
    plan.tile_strands = even_part(span, most, kAlignment);
  } else {
    const int64_t lines = std::max<int64_t>(1, std::min(wanted, most) / span);
    plan.unit_strands = plan.tile_strands =
        span * even_part(plan.block_strands / span, lines, span == 1 ? kAlignment : 1);
  }
}

void cut_rows(Plan& plan, const Problem& problem, const Needs& needs) {
  const Geometry& shape = problem.geometry;
  const int64_t growth = needs.is_exact && plan.regime == Regime::Rows ? kExactGrowth : 1;
  const int64_t longest = std::min(kMostRowVectors * needs.lanes, kTileElements) * growth;
  plan.tile_length = row_part(shape.reduced, longest);
  plan.block_strands = block_of(problem);
  const bool is_cut = plan.tile_length < shape.reduced;
  const int64_t wanted =
      (plan.regime == Regime::Rows ? kTileElements * growth : kTransposedElements) /
      plan.tile_length;
  group_strands(
      plan, shape.span, wanted < kAlignment ? wanted : wanted / kAlignment * kAlignment,
      is_cut ? 1
             : std::clamp<int64_t>(kLongTileElements * growth / plan.tile_length, 1, kMostStrands));
}

void cut_columns(Plan& plan, const Problem& problem, const Needs& needs, const Machine& machine) {
  const Geometry& shape = problem.geometry;
  int64_t most = kMostStrands * (needs.is_exact ? kExactGrowth : 1);
  most /= needs.sums_positions() ? 2 : 1;  // which leaves their scratch within 5% of the source
  int64_t longest = kMostColumnLength;
  // A column that must be cut anyway is cut shorter, and one that need not be gets a narrower tile.
  if (needs.keeps && shape.reduced > longest) {
    const int64_t width = round_up(std::min(shape.inner, most), kAlignment);
    longest = std::min(longest, kMostKeptElements / width / 8 * 8);
  } else if (needs.keeps) {
    most = std::min(most, kMostKeptElements / shape.reduced / kAlignment * kAlignment);
  }
  plan.tile_length = even_part(shape.reduced, longest, 8);

  const int64_t bands = divide_up(shape.reduced, plan.tile_length);
  int64_t across = divide_up(shape.inner, most);
  while (shape.inner / (across + 1) >= kLeastSharedStrands &&
         leaves_threads_idle(shape.outer * bands * across, shape.elements(), machine)) {
    ++across;
  }
  if (across > 1) {
    plan.block_strands = shape.inner;
    group_strands(plan, shape.span, round_up(divide_up(shape.inner, across), kAlignment), most);
  } else {
    const int64_t wanted = kTileElements / (shape.reduced * shape.inner);
    plan.block_strands = block_of(problem);
    plan.unit_strands = plan.tile_strands =
        shape.inner * std::clamp<int64_t>(bands == 1 ? wanted : 1, 1, most / shape.inner);
  }
}

void cut_narrow_columns(Plan& plan, const Geometry& shape) {
  plan.block_strands = plan.unit_strands = plan.tile_strands = shape.inner;
  plan.tile_length = row_part(shape.reduced, kTileElements / shape.inner / kAlignment * kAlignment);
}

// Merging a row's lanes costs more than transposing two vectors does, and with indices much more.
Regime regime_for(const Geometry& shape, const Needs& needs) {
  if (shape.inner == 1) {
    const bool is_short = shape.reduced <= (needs.is_exact ? kMostTransposed : 2 * needs.lanes - 1);
    return is_short ? Regime::ShortRows : Regime::Rows;
  }
  const bool is_narrow = shape.inner < needs.lanes && shape.reduced > kMostTransposed;
  return is_narrow ? Regime::NarrowColumns : Regime::Columns;
}

bool can_join(const Plan& plan, const Problem& problem) {
  const Geometry& shape = problem.geometry;
  const bool are_adjacent = (shape.inner == 1 || shape.reduced == 1) &&
                            problem.strides.outer[0].stride == shape.reduced * shape.inner;
  return shape.span > 1 && are_adjacent && plan.bands == 1;
}

// A batch's sums take a 32nd of the room of its source, unless that would leave too few to share.
int64_t batch_units_for(const Plan& plan, const Problem& problem, const Needs& needs) {
  constexpr int64_t kLeastLines = 8;
  if (!needs.sums_positions()) {
    return 1;
  }
  const int64_t most = 32 * needs.sum_count() * needs.value_bytes / size_of(problem.source.dtype);
  const int64_t share = problem.geometry.strands() * plan.bands / kNominalThreads;
  return divide_up(std::clamp(share, kLeastLines, most),
                   std::min(plan.unit_strands, plan.block_strands));
}

Keeping keeping_for(const Plan& plan, const Problem& problem, const Needs& needs,
                    const Machine& machine) {
  const Geometry& shape = problem.geometry;
  if (!needs.keeps || !problem.result) {
    return Keeping::Nowhere;
  }
  if (plan.tiles() == 1 && (shape.span == 1 || needs.keeps_parts)) {
    return Keeping::InTile;
  }
  if (!needs.keeps_parts || plan.transposes()) {
    return Keeping::Nowhere;
  }
  if (size_of(problem.result.dtype) == needs.value_bytes) {
    return Keeping::InResult;
  }
  if (plan.regime == Regime::Columns) {
    return Keeping::Nowhere;  // a unit of those is seldom small
  }
  // Up to 1 MB for each unit in progress, and for a large input at most one element in 50.
  constexpr int64_t kMostValues = 1 << 18;
  const int64_t values = plan.unit_strands * shape.reduced;
  const int64_t units = plan.units_in(plan.wave_strands);
  const int64_t at_once = plan.splits_units ? units : std::min<int64_t>(units, machine.threads);
  const bool fits = shape.elements() <= kMostValues ||
                    (values <= kMostValues && values * at_once <= shape.elements() / 50);
  return fits ? Keeping::InUnit : Keeping::Nowhere;
}

// Streaming saves reading each line of the result first, but leaves the next op nothing in cache.
// Between a producer and a consumer on a Zen 5, that mostly lost 30 to 40% where the operands
// filled three quarters of the cache, and gained 10 to 50% beyond its size. Most stores must fill
// lines.
bool should_stream(const Plan& plan, const Problem& problem, const Machine& machine) {
  constexpr int64_t kLeastRagged = 384;
  const Geometry& shape = problem.geometry;
  const int result_bytes = size_of(problem.result.dtype);
  const int source_bytes = size_of(problem.source.dtype) * (problem.sum ? 3 : 1);
  const int64_t bytes = shape.elements() * (source_bytes + result_bytes +
                                            (problem.grad ? size_of(problem.grad.dtype) : 0));
  const bool is_read_again = plan.keeping == Keeping::InResult || (problem.addend && !problem.sum);
  const bool is_rows = plan.regime == Regime::Rows;
  const int64_t run = is_rows ? plan.tile_length : std::min(plan.tile_strands, shape.inner);
  const bool is_aligned =
      run % kAlignment == 0 && (is_rows ? shape.reduced : shape.inner) % kAlignment == 0;
  return problem.result && problem.result.data != problem.source.data && !is_read_again &&
         !plan.transposes() && machine.cache_bytes > 0 && bytes > machine.cache_bytes / 5 * 4 &&
         (is_aligned || run >= kLeastRagged);
}

}  // namespace

int64_t Plan::units_in(int64_t strands) const {
  const int64_t block = std::min(block_strands, strands);
  return strands / block * divide_up(block, unit_strands);
}

int64_t Plan::batches_in(int64_t strands, int64_t samples) const {
  return samples * divide_up(units_in(strands / samples), batch_units);
}

Plan plan_for(const Problem& problem, const Needs& needs, const Machine& machine) {
  const Geometry& shape = problem.geometry;
  Plan plan{};
  plan.regime = regime_for(shape, needs);
  if (plan.regime == Regime::Columns) {
    cut_columns(plan, problem, needs,
                needs.sums_positions() ? Machine{kNominalThreads, 0} : machine);
  } else if (plan.regime == Regime::NarrowColumns) {
    cut_narrow_columns(plan, shape);
  } else {
    cut_rows(plan, problem, needs);
  }
  plan.pieces = divide_up(plan.unit_strands, plan.tile_strands);
  plan.bands = divide_up(shape.reduced, plan.tile_length);
  plan.batch_units = batch_units_for(plan, problem, needs);
  plan.joins = needs.joins_strands && can_join(plan, problem);

  const bool has_parts = plan.tiles() > 1 || shape.span > 1;
  plan.remembers = needs.sums_channels() || (needs.remembers_parts && has_parts);
  plan.wave_strands = shape.strands();
  if (needs.sums_channels()) {
    const int64_t samples = divide_up(kWaveStates, problem.channels * plan.bands);
    plan.wave_strands = std::min(plan.wave_strands, samples * problem.channels);
  }
  plan.splits_units =
      plan.tiles() > 1 && leaves_threads_idle(plan.batches_in(plan.wave_strands, problem.samples),
                                              plan.wave_strands * shape.reduced, machine);
  plan.keeping = keeping_for(plan, problem, needs, machine);
  plan.is_written_soon = problem.result && plan.unit_strands * shape.reduced <= kMostCachedElements;
  plan.streams = should_stream(plan, problem, machine);
  return plan;
}

}  // namespace normops::cpu
