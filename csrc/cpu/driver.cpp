#include "cpu/driver.h"

#include <cstring>
#include <utility>

#include "cpu/parameter_sums.h"
#include "cpu/runtime.h"
#include "cpu/tiling.h"

namespace normops::cpu {
namespace {

thread_local Plan latest_plan;

// Hands out consecutive parts of a block of scratch, by their offsets.
class Partition {
 public:
  int64_t take(int64_t bytes) {
    return std::exchange(bytes_, bytes_ + round_up(bytes, kCacheLine));
  }
  int64_t bytes() const { return bytes_; }

 private:
  int64_t bytes_ = 0;
};

// S is the compute type.
template <class S>
class Driver {
 public:
  Driver(const Problem& problem, const Needs& needs, const Stages& stages, const Plan& plan)
      : problem_(problem), needs_(needs), stages_(stages), plan_(plan) {}

  void run() const {
    const int64_t strands = problem_.geometry.strands();
    const ParameterSums<S> sums(
        needs_, stages_,
        needs_.sums_positions() ? problem_.samples * problem_.geometry.reduced : problem_.channels,
        plan_.wave_strands < strands);
    for (int64_t first = 0; first < strands; first += plan_.wave_strands) {
      const Range wave{first, std::min(first + plan_.wave_strands, strands)};
      const Tiling tiling(problem_, plan_, wave);
      if (plan_.splits_units) {
        share_tiles(tiling);
      } else {
        share_units(tiling);
      }
      if (needs_.sums_channels()) {
        sums.add({memory(), plan_.bands, plan_.wave_strands, wave.size(), wave.begin == 0,
                  wave.end == strands});
      } else if (needs_.sums_positions()) {
        sums.add({memory(), 1, 0, position_terms_});
      }
    }
  }

 private:
  // One thread takes a unit through all its stages, while it is in cache.
  void share_units(const Tiling& tiling) const {
    share_out(workers_, tiling.batches(), batch_elements_, [&](int worker, Range batches) {
      const Range units = tiling.units_of(batches);
      for (int64_t index = units.begin; index < units.end; ++index) {
        const Unit unit = tiling.unit(index);
        if (plan_.tiles() == 1) {
          run_single_tile(placed(tiling, unit, 0, worker, worker), unit, worker);
          continue;
        }
        for (int64_t i = 0; needs_.folds && i < plan_.tiles(); ++i) {
          fold_part(placed(tiling, unit, i, worker, worker), i, worker, worker);
        }
        finish(unit, worker);
        for (int64_t i = 0; needs_.writes && i < plan_.tiles(); ++i) {
          write(placed(tiling, unit, i, worker, worker), worker, worker);
        }
      }
    });
  }

  // The arithmetic is the same as above, which is why results do not depend on the thread count.
  void share_tiles(const Tiling& tiling) const {
    const auto each_tile = [&](const auto& stage) {
      const auto body = [&](int worker, Range items) {
        for (int64_t item = items.begin; item < items.end; ++item) {
          const int64_t batch = item / plan_.tiles();
          const int64_t index = item % plan_.tiles();
          const Range units = tiling.units_of({batch, batch + 1});
          for (int64_t slot = units.begin; slot < units.end; ++slot) {
            stage(placed(tiling, tiling.unit(slot), index, worker, slot), index, worker, slot);
          }
        }
      };
      share_out(workers_, tiling.batches() * plan_.tiles(), band_elements_, body);
    };
    if (needs_.folds) {
      each_tile([&](const auto&... where) { fold_part(where...); });
    }
    for (int64_t slot = 0; slot < tiling.units(); ++slot) {
      finish(tiling.unit(slot), slot);
    }
    if (needs_.writes) {
      each_tile([&](const Tile& tile, int64_t /*index*/, int worker, int64_t slot) {
        write(tile, worker, slot);
      });
    }
  }

  void run_single_tile(const Tile& tile, const Unit& unit, int worker) const {
    store_sum(tile);
    const Tile loaded = needs_.writes || !plan_.joins ? load(tile, worker) : tile;
    Room room = room_of(worker);
    const Table found =
        needs_.folds ? stages_.fold(plan_.joins ? joined(tile) : loaded, room) : states(worker);
    stages_.finish(found, unit.first_line, unit.lines, factors(worker));
    if (needs_.writes) {
      write_loaded(loaded, tile, worker, worker);
    }
  }

  void fold_part(const Tile& tile, int64_t index, int worker, int64_t slot) const {
    store_sum(tile);
    Room room = room_of(worker);
    const Table found = stages_.fold(plan_.joins ? joined(tile) : load(tile, worker), room);
    const Table all = states(slot);
    const int64_t lines = tile.shape.lines();
    for (int field = 0; field < needs_.state_fields; ++field) {
      std::memcpy(static_cast<S*>(all.data) + field * all.pitch + index * lines,
                  static_cast<const S*>(found.data) + field * found.pitch, lines * sizeof(S));
    }
  }

  void finish(const Unit& unit, int64_t slot) const {
    if (needs_.folds) {
      stages_.merge(states(slot), plan_.tiles(), unit.lines);
    }
    stages_.finish(states(slot), unit.first_line, unit.lines, factors(slot));
  }

  void write(const Tile& tile, int worker, int64_t slot) const {
    write_loaded(load(tile, worker), tile, worker, slot);
  }

  void write_loaded(const Tile& loaded, const Tile& tile, int worker, int64_t slot) const {
    Room room = room_of(worker);
    stages_.write(loaded, factors(slot), room);
    if (loaded.is_widened && problem_.result) {
      stages_.scatter(runs_of(tile, tile.result, loaded.result), problem_.result.dtype);
    }
    if (problem_.addend && !problem_.sum) {
      add_to(tile, problem_.result, problem_.result.data);
    }
  }

  void store_sum(const Tile& tile) const {
    if (problem_.sum) {
      add_to(tile, problem_.sum, problem_.source.data);
    }
  }

  // A tile of dense rows is one run, which is still in cache for the stage before or after this.
  void add_to(const Tile& tile, Output<Role::Full> to, const void* other) const {
    const int64_t offset =
        (tile.first_strand * problem_.geometry.reduced + tile.first_step) * size_of(to.dtype);
    const auto from = [&](const void* data) {
      return static_cast<const std::byte*>(data) + offset;
    };
    stages_.add(static_cast<std::byte*>(to.data) + offset, from(other), from(problem_.addend.data),
                tile.shape.elements(), to.dtype);
  }

  // The tile as the stages are to see it. The result of a transposed one overwrites its source.
  Tile load(const Tile& tile, int worker) const {
    if (!plan_.transposes()) {
      return tile;
    }
    const Geometry& shape = tile.shape;
    Tile copy = tile;
    copy.is_rows = !tile.is_rows;
    copy.is_widened = true;
    copy.shape = copy.is_rows ? Geometry{shape.inner, shape.reduced, 1, shape.span}
                              : Geometry{1, shape.reduced, shape.outer, shape.span};
    const auto laid_out = [&](void* data) {
      return copy.is_rows ? View{data, pitch_for(shape.reduced), 1, sizeof(S)}
                          : View{data, 0, pitch_for(shape.outer), sizeof(S)};
    };
    copy.source = laid_out(of_worker(worker, source_at_));
    stages_.gather(runs_of(tile, tile.source, copy.source), problem_.source.dtype);
    if (problem_.grad) {
      copy.grad = laid_out(of_worker(worker, grad_at_));
      stages_.gather(runs_of(tile, tile.grad, copy.grad), problem_.grad.dtype);
    }
    copy.result = problem_.result ? copy.source : View{};
    copy.kept = tile.kept.data != nullptr ? laid_out(tile.kept.data) : View{};
    return copy;
  }

  static Transposition runs_of(const Tile& tile, const View& view, const View& copy) {
    const Geometry& shape = tile.shape;
    return tile.is_rows ? Transposition{shape.outer,       shape.reduced, view.data,
                                        view.outer_stride, copy.data,     copy.reduced_stride}
                        : Transposition{shape.reduced,       shape.inner, view.data,
                                        view.reduced_stride, copy.data,   copy.outer_stride};
  }

  // A tile, with its part of the scratch. `slot` is where its unit's is.
  Tile placed(const Tiling& tiling, const Unit& unit, int64_t index, int worker,
              int64_t slot) const {
    Tile tile = tiling.tile(unit, index);
    tile.has_kept = plan_.keeping != Keeping::Nowhere;
    if (plan_.keeping == Keeping::InResult) {
      tile.kept = tile.result;
    } else if (plan_.keeping == Keeping::InUnit || keeps_in_worker_) {
      void* values = plan_.keeping == Keeping::InUnit
                         ? of_slot(slot, unit_kept_at_ + index * copy_bytes_)
                         : of_worker(worker, kept_at_);
      const Geometry& shape = tile.shape;
      const int64_t pitch = tile.is_rows || shape.outer > 1 ? shape.inner : pitch_for(shape.inner);
      tile.kept = {values, shape.reduced * pitch, pitch, sizeof(S)};
    }
    if (plan_.remembers) {
      const int64_t band = tile.first_step / plan_.tile_length;
      const Table all = memory();
      tile.memory = {static_cast<S*>(all.data) + band * plan_.wave_strands +
                         tile.first_strand % plan_.wave_strands,
                     all.pitch};
    } else if (needs_.sums_positions()) {
      const int64_t first = tiling.sums_of(unit) * problem_.geometry.reduced + tile.first_step;
      tile.memory = {memory_.as<S>() + first, memory().pitch};
      tile.opens_batch = tiling.opens_batch(unit);
    }
    return tile;
  }

  // Whole cache lines. At some distances, rows that are used together would all compete for one set
  // of the cache.
  static int64_t pitch_for(int64_t entries) {
    const int64_t bytes = round_up(entries * sizeof(S), kCacheLine);
    return (bytes % 1024 == 0 ? bytes + kCacheLine : bytes) / sizeof(S);
  }

  int64_t table_pitch(int64_t entries) const { return pitch_for(entries + 2 * needs_.lanes); }

  std::byte* of_worker(int worker, int64_t offset) const {
    return scratch_.as<std::byte>() + worker * per_worker_.bytes() + offset;
  }
  std::byte* of_slot(int64_t slot, int64_t offset) const {
    return of_worker(workers_, slot * per_slot_.bytes() + offset);
  }
  Room room_of(int worker) const {
    return {of_worker(worker, room_at_), room_pitch_, needs_.table_fields};
  }
  Table states(int64_t slot) const { return {of_slot(slot, states_at_), states_pitch_}; }
  Table factors(int64_t slot) const { return {of_slot(slot, factors_at_), factors_pitch_}; }
  // A lone sum of positions is in either field.
  Table memory() const { return {memory_.as<void>(), memory_fields_ == 1 ? 0 : memory_pitch_}; }

  // Of a tile in the compute type.
  int64_t copy_bytes() const {
    const int64_t strands = plan_.tile_strands;
    const int64_t length = plan_.tile_length;
    const bool has_columns = plan_.regime == Regime::Columns || plan_.regime == Regime::ShortRows;
    return (has_columns ? pitch_for(strands) * length : strands * pitch_for(length)) * sizeof(S);
  }

  const Problem& problem_;
  const Needs& needs_;
  const Stages& stages_;
  const Plan& plan_;

  int64_t band_elements_ = plan_.batch_units * plan_.tile_strands * plan_.tile_length;
  int64_t batch_elements_ = plan_.batch_units * plan_.unit_strands * problem_.geometry.reduced;
  int64_t batches_ = plan_.batches_in(plan_.wave_strands, problem_.samples);
  int workers_ = plan_.splits_units ? workers_for(batches_ * plan_.tiles(), band_elements_)
                                    : workers_for(batches_, batch_elements_);
  int64_t slots_ = plan_.splits_units ? plan_.units_in(plan_.wave_strands) : workers_;

  // The scratch has a part for each worker, and one for each unit in progress.
  int64_t unit_lines_ = plan_.unit_strands / problem_.geometry.span;
  int64_t room_pitch_ = table_pitch(plan_.tile_strands);
  int64_t states_pitch_ = table_pitch(plan_.tiles() * unit_lines_);
  int64_t factors_pitch_ = table_pitch(unit_lines_);
  int64_t position_terms_ = needs_.sums_positions() ? batches_ * problem_.geometry.reduced : 0;
  int memory_fields_ = plan_.remembers ? needs_.state_fields : needs_.sum_count();
  int64_t memory_pitch_ =
      table_pitch(plan_.remembers ? plan_.bands * plan_.wave_strands : position_terms_);
  int64_t copy_bytes_ = copy_bytes();
  bool keeps_in_worker_ = plan_.keeping == Keeping::InTile ||
                          (plan_.keeping == Keeping::Nowhere && needs_.keeps_for_itself);

  Partition per_worker_, per_slot_;
  int64_t source_at_ = per_worker_.take(plan_.transposes() ? copy_bytes_ : 0);
  int64_t grad_at_ = per_worker_.take(plan_.transposes() && problem_.grad ? copy_bytes_ : 0);
  int64_t kept_at_ = per_worker_.take(keeps_in_worker_ ? copy_bytes_ : 0);
  // Last, since loops prefetch past the copies, and would take the next worker's lines from it.
  int64_t room_at_ = per_worker_.take(needs_.table_fields * room_pitch_ * sizeof(S));
  // A lone tile's states stay where its fold left them.
  int64_t states_at_ = per_slot_.take(
      plan_.tiles() == 1 && needs_.folds ? 0 : needs_.state_fields * states_pitch_ * sizeof(S));
  int64_t factors_at_ = per_slot_.take(needs_.factor_fields * factors_pitch_ * sizeof(S));
  int64_t unit_kept_at_ =
      per_slot_.take(plan_.keeping == Keeping::InUnit ? plan_.tiles() * copy_bytes_ : 0);
  Scratch scratch_{
      static_cast<size_t>(workers_ * per_worker_.bytes() + slots_ * per_slot_.bytes())};
  Scratch memory_{memory_fields_ * memory_pitch_ * sizeof(S)};
};

}  // namespace

Plan plan_here(const Problem& problem, const Needs& needs) {
  return plan_for(problem, needs, {thread_count(), cache_bytes()});
}

void drive(const Problem& problem, const Needs& needs, const Stages& stages) {
  const Plan plan = plan_here(problem, needs);
  latest_plan = plan;
  if (needs.value_bytes == sizeof(float)) {
    Driver<float>(problem, needs, stages, plan).run();
  } else {
    Driver<double>(problem, needs, stages, plan).run();
  }
}

// For the tests: the plan that this thread last ran.
extern "C" __attribute__((visibility("default"))) const Plan* normops_latest_cpu_plan() {
  return &latest_plan;
}

}  // namespace normops::cpu
