// Runs a pass (see pass.cuh) over an [outer, reduced, inner] array.
#pragma once

#include "cuda/walk/columns.cuh"
#include "cuda/walk/merge.cuh"
#include "cuda/walk/rows.cuh"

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

  int64_t lines() const { return geometry_.outer * geometry_.inner; }
  int64_t chunks() const { return plan_.chunks; }

  // Returns the [lines, chunks] partial states.
  Scratch<State> fold(const Op& op) const {
    Scratch<State> partials(lines() * chunks());
    start(op, Phase::Fold, partials.get());
    return partials;
  }

  void whole(const Op& op) const { start(op, Phase::Whole, nullptr); }
  void apply(const Op& op) const { start(op, Phase::Apply, nullptr); }

  // One read if lines are whole, and otherwise two.
  void run(const Op& op) const {
    if (chunks() == 1) {
      return whole(op);
    }
    merge_into(op, fold(op), lines(), chunks());
    if constexpr (Op::kMaps) {
      apply(op);
    }
  }

 private:
  void start(const Op& op, Phase phase, State* partials) const {
    launch(Kernel<Op, Io>{op, io_, geometry_, plan_, phase, partials}, plan_.grid);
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

// Runs one of core/maps/.
template <class Source, class Result, class Map>
void walk_map(const MapBuffers& buffers, const Map& map) {
  with_walk<MapPass<Map>>(buffers.geometry, Buffers<Source, Result>(buffers),
                          [&](const auto& walk) {
                            if (walk.chunks() == 1) {
                              return walk.run({map, nullptr});
                            }
                            const Scratch<typename Map::Factors> by_line(walk.lines());
                            walk.run({map, by_line.get()});
                          });
}

}  // namespace normops::cuda
