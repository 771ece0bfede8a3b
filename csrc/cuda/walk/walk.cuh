// Runs a pass (see pass.cuh) over an [outer, reduced, inner] array.
#pragma once

#include "cuda/thresholds.h"
#include "cuda/walk/columns.cuh"
#include "cuda/walk/merge.cuh"
#include "cuda/walk/rows.cuh"
#include "cuda/walk/shared_pass.cuh"

namespace normops::cuda {

// The launches of one kernel over one geometry.
template <template <class, class> class Kernel, class Op, class Io>
class Walk {
 public:
  using State = typename Op::State;

  Walk(const Geometry& geometry, const Io& io) : geometry_(geometry), io_(io) {
    if constexpr (std::is_same_v<decltype(plan_), RowPlan>) {
      plan_ = plan_rows(geometry, footprint_of<Op>(io), current_card());
    } else {
      plan_ = plan_columns(geometry, footprint_of<Op>(io));
    }
  }

  int64_t chunks() const { return plan_.chunks; }

  // Whether one launch reads and writes each line.
  bool is_whole() const { return chunks() == plan_.grid.cluster_blocks && geometry_.span == 1; }

  // Whether `run` takes a launch for the merge alone, after which the pass recalls each line.
  bool merges_apart() const {
    const bool can_merge_in_place = Op::kWrites && plan_.grid.regime == Regime::SplitRows &&
                                    chunks() <= thresholds().most_chunks_merged_in_place;
    return !is_whole() && !can_merge_in_place;
  }

  // Returns the [strands, chunks] partial states.
  Scratch<State> fold(const Op& op) const {
    Scratch<State> partials(geometry_.strands() * chunks());
    start(op, Phase::Fold, partials.get(), Turn::First);
    return partials;
  }

  void apply(const Op& op, Turn turn = Turn::Follows) const {
    start(op, Phase::Apply, nullptr, turn);
  }

  // One read if lines are whole, and otherwise two. `Emitter` is a base of the pass that has its
  // `emit`, so that passes can share a merge kernel.
  template <class Emitter = Op>
  void run(const Op& op) const {
    if (is_whole()) {
      return start(op, Phase::Whole, nullptr, Turn::First);
    }
    const Scratch<State> partials = fold(op);
    if (!merges_apart()) {
      return start(op, Phase::MergeAndApply, partials.get(), Turn::Follows);
    }
    merge_into<Emitter>(op, partials, geometry_.lines(), geometry_.span * chunks());
    if constexpr (Op::kWrites) {
      apply(op);
    }
  }

  // The same for the pass op_with(table), which recalls each line from that table of Factors. It is
  // null if there is no need for one.
  template <class Factors, class Emitter = Op, class OpWith>
  void run_with_table(const OpWith& op_with) const {
    if (!Op::kWrites || !merges_apart()) {
      return run<Emitter>(op_with(nullptr));
    }
    const Scratch<Factors> table(geometry_.lines());
    run<Emitter>(op_with(table.get()));
  }

 private:
  void start(const Op& op, Phase phase, State* partials, Turn turn) const {
    auto plan = plan_;
    if (phase != Phase::Whole) {
      plan.grid.cluster_blocks = 1;
    }
    launch(Kernel<Op, Io>{op, io_, geometry_, plan, phase, partials}, plan.grid, turn);
  }

  Geometry geometry_;
  Io io_;
  typename Kernel<Op, Io>::Plan plan_;
};

// Calls `body` with the Walk that suits the geometry.
template <class Op, class Io, class Body>
void with_walk(const Geometry& geometry, const Io& io, const Body& body) {
  if (suits_rows(geometry, footprint_of<Op>(io))) {
    body(Walk<RowKernel, Op, Io>(geometry, io));
  } else {
    body(Walk<ColumnKernel, Op, Io>(geometry, io));
  }
}

// Runs one of core/passes/.
template <class Source, class Result, class Op>
void run_pass(const Problem& problem, const Op& op) {
  const Buffers<Source, Result> buffers(problem);
  const Divisor span(problem.geometry.span);
  if constexpr (Op::kFolds) {
    using Factors = typename Op::Factors;
    with_walk<SharedPass<Op, Source>>(problem.geometry, buffers, [&](const auto& walk) {
      walk.template run_with_table<Factors>(
          [&](Factors* by_line) { return SharedPass<Op, Source>{op, by_line, span}; });
    });
  } else {
    with_walk<MapPass<Op, Source>>(problem.geometry, buffers,
                                   [&](const auto& walk) { walk.apply({op, span}, Turn::First); });
  }
}

}  // namespace normops::cuda
