// The folds of core/passes/moments.h, compiled once for all the ops that start from them.
#pragma once

#include "core/passes/moments.h"
#include "cpu/stages/slice.h"

namespace normops::cpu::NORMOPS_ISA {

// Of the tables that either fold makes.
inline constexpr int kMomentFields = 21;

template <class T>
struct MomentFolds {
  using States = Entries<VectorFor<T>, Moments<VectorFor<T>>>;

  static States centered(const Tile& tile, Room& room, double least);
  static States uncentered(const Tile& tile, Room& room, double least);
};

// A pass finds these two in place of the general ones, by the type of its slice.
template <class V, class Source, class Grad>
auto fold_moments(const Slice<Source, Grad>& slice, double least) {
  return MomentFolds<Source>::centered(slice.tile(), slice.room(), least);
}

template <class V, class Source, class Grad>
auto fold_mean_square(const Slice<Source, Grad>& slice, double least) {
  return MomentFolds<Source>::uncentered(slice.tile(), slice.room(), least);
}

}  // namespace normops::cpu::NORMOPS_ISA
