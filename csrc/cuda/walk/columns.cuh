// Strided lines. A block copies a tile to shared memory in 16-byte pieces, its threads run down
// the columns there, and the result goes back the same way.
#pragma once

#include "cuda/divisor.cuh"
#include "cuda/walk/pass.cuh"
#include "cuda/walk/team.cuh"
#include "cuda/walk/tile_copy.cuh"

namespace normops::cuda {

struct TilePosition {
  int index;  // in the tile
  int row;    // from the slice's first

  NORMOPS_KERNEL_CODE TilePosition after(int /*none*/) const { return *this; }
};

// A thread has every team-th row of one column.
struct TileSlice : SlicePlace {
  int top, pitch;  // the column's first index, and the step to its next row
  int lanes, lane, team, member;
  void* merge_slots;

  NORMOPS_KERNEL_CODE bool all(bool condition) const {
    return team == 1 ? condition || rows == 0 : __syncthreads_and(condition || rows == 0) != 0;
  }

  // Calls visit(positions) with several at once while they last, so that their loads overlap.
  template <class Visit>
  NORMOPS_KERNEL_CODE void for_each_batch(const Visit& visit) const {
    TilePosition next{top + member * pitch, member};
    visit_batches<8>(next, visit);
    visit_batches<2>(next, visit);
    visit_batches<1>(next, visit);
  }

  template <int kBatch, class Visit>
  NORMOPS_KERNEL_CODE void visit_batches(TilePosition& next, const Visit& visit) const {
#pragma unroll 1
    while (next.row < rows - (kBatch - 1) * team) {
      TilePosition batch[kBatch];
      NORMOPS_UNROLL
      for (TilePosition& at : batch) {
        at = next;
        next = {next.index + team * pitch, next.row + team};
      }
      visit(batch);
    }
  }

  template <class State, class Absorb>
  NORMOPS_KERNEL_CODE State reduce(State empty, const Absorb& absorb) const {
    State state = empty;
    for_each_batch([&](const auto& batch) {
      State part = empty;  // one running sum over a whole column would lose its small terms
      NORMOPS_UNROLL
      for (const TilePosition at : batch) {
        part = absorb(part, at);
      }
      state = merge(state, part);
    });
    return merge_interleaved(state, lanes, lane, team, member, merge_slots);
  }

  template <class State, class Prepare, class Absorb>
  NORMOPS_KERNEL_CODE State reduce_packs(State empty, const Prepare& prepare,
                                         const Absorb& absorb) const {
    return reduce(empty,
                  [&](State state, TilePosition at) { return absorb(state, prepare(at), 0); });
  }
};

// The buffers of a tile. A thread reads and writes only its own elements, between the barriers
// that follow the copy in and precede the copy out.
template <class Op, class Io>
struct SharedTile {
  using S = typename Io::S;
  using R = typename Io::R;
  using V = Compute<S>;
  static constexpr int kPack = 1;

  S* source;
  S* grad;
  R* result;
  void* merge_slots;

  NORMOPS_KERNEL_CODE explicit SharedTile(int capacity)
      : source(reinterpret_cast<S*>(shared_memory())), grad(source + capacity) {
    S* after_sources = Op::kReadsGrad ? grad + capacity : grad;
    result = reinterpret_cast<R*>(kSeparateResult<Op, Io> ? after_sources : source);
    merge_slots = kSeparateResult<Op, Io> ? static_cast<void*>(result + capacity) : after_sources;
  }

  NORMOPS_KERNEL_CODE V source_at(TilePosition at) const { return widen(source[at.index]); }
  NORMOPS_KERNEL_CODE V grad_at(TilePosition at) const { return widen(grad[at.index]); }

  template <class Value>
  NORMOPS_KERNEL_CODE void write_steps(const TileSlice& slice, const Value& value) const {
    slice.for_each_batch([&](const auto& batch) {
      // A store might overwrite a source, for all the compiler knows, so the loads come first.
      constexpr int kBatch = sizeof(batch) / sizeof(TilePosition);
      R values[kBatch];
      NORMOPS_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        values[i] = narrow<R>(value(batch[i]));
      }
      NORMOPS_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        result[batch[i].index] = values[i];
      }
    });
  }

  template <class Fill>
  NORMOPS_KERNEL_CODE void write_packs(const TileSlice& slice, const Fill& fill) const {
    write_steps(slice, [&](TilePosition at) {
      V values[kPack];
      fill(values, at);
      return values[0];
    });
  }
};

template <class Op, class Io>
struct ColumnKernel {
  using Plan = ColumnPlan;
  static constexpr int kMostThreads = kBlockThreads;
  // A pass that needs more registers in a row does here too.
  static constexpr int kLeastBlocks = Op::kMostThreads < kMostRowThreads ? 3 : 4;

  Op op;
  Io io;
  Geometry geometry;
  ColumnPlan plan;
  Phase phase;
  typename Op::State* partials;  // [lines, chunks]
  SmallDivisor lanes{plan.lanes}, width{plan.columns}, height{plan.rows},
      across{smaller(plan.run_packs, kBlockThreads)};

  NORMOPS_KERNEL_CODE void run() const {
    if (phase == Phase::Fold) {
      let_next_launch_start();
    }
    const unsigned block = block_number(phase);
    const auto strips = static_cast<unsigned>(plan.strips);
    const auto chunks = static_cast<unsigned>(plan.chunks);
    const int64_t chunk = block / strips % chunks;
    const int64_t first_sample = int64_t{block / strips / chunks} * plan.samples;
    const int64_t first_row = chunk * plan.rows;
    const int64_t first_column = int64_t{block % strips} * plan.columns;
    const int samples = extent(plan.samples, geometry.outer - first_sample);
    const int rows = extent(plan.rows, geometry.reduced - first_row);
    const int columns = extent(plan.columns, geometry.inner - first_column);

    const int64_t begin =
        (first_sample * geometry.reduced + first_row) * geometry.inner + first_column;
    const bool is_one_run = strips == 1;
    const TileCopy<Io::kPack> copy{
        begin,      geometry.inner,        io.lead_in(begin),
        plan.pitch, is_one_run ? 1 : rows, is_one_run ? samples * rows * columns : columns,
        across};
    const SharedTile<Op, Io> tile(plan.capacity);
    if (io.gaps.exist) {
      // Element by element, since the rows need not line up with their place in the tile.
#pragma unroll 1
      for (int i = static_cast<int>(threadIdx.x); i < samples * rows * plan.columns;
           i += kBlockThreads) {
        const int run = width.quotient(i);
        const int sample = height.quotient(run);
        if (const int column = i - run * plan.columns; column < columns) {
          const int64_t row =
              io.gaps.offset_of(first_sample + sample, first_row + run - sample * plan.rows);
          tile.source[copy.top + run * plan.pitch + column] =
              io.source.data[row + first_column + column];
        }
      }
    } else {
      copy.load(tile.source, io.source);
    }
    if constexpr (Op::kReadsGrad) {
      copy.load(tile.grad, io.grad);
    }
    if (!folds(phase)) {
      await_earlier_launch();
    }
    finish_copies();
    __syncthreads();

    TileSlice slice;
    slice.first_row = first_row;
    slice.pitch = plan.pitch;
    slice.lanes = plan.lanes;
    slice.team = plan.team;
    slice.member = lanes.quotient(static_cast<int>(threadIdx.x));
    slice.lane = static_cast<int>(threadIdx.x) - slice.member * plan.lanes;
    slice.merge_slots = tile.merge_slots;
    const int lines = samples * columns;
    for (int round = 0; round < lines; round += plan.lanes) {
      const bool exists = round + slice.lane < lines && slice.member < plan.team;
      const int line = exists ? round + slice.lane : 0;
      slice.line = first_sample * geometry.inner + first_column + line;
      slice.rows = exists ? rows : 0;
      slice.leads = exists && slice.member == 0;
      slice.top = copy.top + line + width.quotient(line) * (rows - 1) * columns;
      if constexpr (Op::kFolds) {
        run_phase(slice, tile, chunk);
      } else {
        op.write(slice, tile, op.recall(slice.line));
      }
    }

    if constexpr (Op::kWrites) {
      if (phase != Phase::Fold) {
        __syncthreads();
        copy.store(io.result, tile.result);
      }
    }
  }

  NORMOPS_KERNEL_CODE void run_phase(const TileSlice& slice, const SharedTile<Op, Io>& tile,
                                     int64_t chunk) const {
    typename Op::State state{};
    if (folds(phase)) {
      state = op.fold(slice, tile);
    }
    if (phase == Phase::Fold) {
      if (slice.leads) {
        partials[slice.line * plan.chunks + chunk] = state;
      }
      return;
    }
    if (phase == Phase::Whole && slice.leads) {
      op.emit(state, slice.line);
    }
    if constexpr (Op::kWrites) {
      op.write(slice, tile,
               phase == Phase::Whole ? op.finish(state, slice.line) : op.recall(slice.line));
    }
  }

  static NORMOPS_KERNEL_CODE int extent(int planned, int64_t left) {
    return static_cast<int>(smaller<int64_t>(planned, left));
  }
};

}  // namespace normops::cuda
