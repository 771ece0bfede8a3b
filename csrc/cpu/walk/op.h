// What `walk` asks of an op. It is either a map (see core/maps/map.h), or a ReduceOp, which has
// `fold` too but keeps only the state:
//
//   void emit(State, Slots)
#pragma once

#include "core/maps/map.h"
#include "cpu/walk/buffers.h"

namespace normops::cpu::NORMOPS_ISA {

struct ReduceOp {
  static constexpr bool kMaps = false;
};

// Where the lanes of a finished state belong in an [outer, inner] result.
struct Slots {
  int64_t first, stride;
  int lanes;
};

template <class Op, class Slice, class Io>
NORMOPS_INLINE void apply_to_slice(const Op& op, const typename Op::Factors factors,
                                   const Slice& slice, const Io& io) {
  write_slice(slice, io, [&](Position at) NORMOPS_BODY { return op.apply(factors, io, at); });
}

// Runs an op from start to end on reductions that lie within one slice.
template <class Op, class Slice, class Io>
NORMOPS_INLINE void run_whole(const Op& op, const Slice& slice, const Io& io,
                              [[maybe_unused]] Slots slots) {
  if constexpr (!Op::kMaps) {
    op.emit(op.fold(slice, io), slots);
  } else if constexpr (Op::kHasShortcut) {
    op.map_whole(slice, io);
  } else {
    apply_to_slice(op, op.finish(op.fold(slice, io)), slice, io);
  }
}

}  // namespace normops::cpu::NORMOPS_ISA
