// Contiguous lines. A team of threads loads its line, or a chunk of it, into registers once.
#pragma once

#include "cuda/walk/pass.cuh"
#include "cuda/walk/team.cuh"

namespace normops::cuda {

struct Position {
  int step;  // which of the thread's elements
  int row;   // from the slice's first
};

// A thread has every team-th pack of the slice. The first and last packs may reach outside it.
template <int kPack, int kPacks>
struct RegisterSlice : SlicePlace {
  static constexpr int kMostSteps = kPack * kPacks;

  int team;
  int first;  // the row at which this thread's first pack starts; negative in a lead-in

  NORMOPS_KERNEL_CODE int start_of(int pack) const { return first + pack * team * kPack; }

  NORMOPS_KERNEL_CODE bool all(bool condition) const {
    return __all_sync(kWholeWarp, condition || rows == 0);  // a larger team agrees already
  }

  // Calls visit(pack, start) for each of this thread's packs that has an element of the slice.
  template <class Visit>
  NORMOPS_KERNEL_CODE void for_each_pack(const Visit& visit) const {
    NORMOPS_UNROLL
    for (int pack = 0; pack < kPacks; ++pack) {
      if (start_of(pack) < rows) {
        visit(pack, start_of(pack));
      }
    }
  }

  NORMOPS_KERNEL_CODE bool holds(int row) const {
    return static_cast<unsigned>(row) < static_cast<unsigned>(rows);
  }

  template <class State, class Absorb>
  NORMOPS_KERNEL_CODE State reduce(State state, const Absorb& absorb) const {
    for_each_pack([&](int pack, int start) {
      NORMOPS_UNROLL
      for (int i = 0; i < kPack; ++i) {
        // Computed either way, which keeps a pack free of branches.
        const State with = absorb(state, Position{pack * kPack + i, start + i});
        state = holds(start + i) ? with : state;
      }
    });
    return merge_team(state, team);
  }
};

template <class Io, int kPacks, bool kReadsGrad>
class Registers : public NoPrefetch {
 public:
  using V = Compute<typename Io::S>;
  using Slice = RegisterSlice<Io::kPack, kPacks>;

  NORMOPS_KERNEL_CODE Registers(const Io& io, const Slice& slice, int64_t begin)
      : result_(io.result == nullptr ? nullptr : io.result + begin) {
    load(source_, io.source, slice, begin);
    if constexpr (kReadsGrad) {
      load(grad_, io.grad, slice, begin);
    }
  }

  NORMOPS_KERNEL_CODE V source_at(Position at) const { return element(source_, at); }
  NORMOPS_KERNEL_CODE V grad_at(Position at) const { return element(grad_, at); }

  // `value` is also asked about the positions of a pack that lie outside the slice.
  template <class Value>
  NORMOPS_KERNEL_CODE void write_steps(const Slice& slice, const Value& value) const {
    slice.for_each_pack([&](int pack, int start) {
      V values[kPack];
      NORMOPS_UNROLL
      for (int i = 0; i < kPack; ++i) {
        values[i] = value(Position{pack * kPack + i, start + i});
      }
      Pack<typename Io::R, kPack>::of(values).store(result_, start, slice.rows);
    });
  }

 private:
  static constexpr int kPack = Io::kPack;
  using Loaded = Pack<typename Io::S, kPack>;

  static NORMOPS_KERNEL_CODE V element(const Loaded (&packs)[kPacks], Position at) {
    return widen(packs[at.step / kPack][at.step % kPack]);
  }

  // The choice is made once, so that the aligned loads are all in flight together.
  static NORMOPS_KERNEL_CODE void load(Loaded (&packs)[kPacks],
                                       const Source<typename Io::S>& source, const Slice& slice,
                                       int64_t begin) {
    if (source.has_quads(begin + slice.first, (slice.rows - slice.first + kPack - 1) & -kPack)) {
      slice.for_each_pack([&](int pack, int start) {
        packs[pack] = Loaded::template load<true>(source, begin + start);
      });
    } else {
      slice.for_each_pack([&](int pack, int start) {
        packs[pack] = Loaded::template load<false>(source, begin + start);
      });
    }
  }

  Loaded source_[kPacks]{};
  Loaded grad_[kPacks]{};
  typename Io::R* result_;
};

template <class Op, class Io>
struct RowKernel {
  using Plan = RowPlan;
  static constexpr int kMostThreads = kMostTeam<Op>;
  static constexpr int kLeastBlocks = kMostThreads == kBlockThreads ? 3 : 1;

  Op op;
  Io io;
  Geometry geometry;
  RowPlan plan;
  Phase phase;
  typename Op::State* partials;

  NORMOPS_KERNEL_CODE void run() const {
    using Held = Registers<Io, kThreadPacks<Op, Io>, Op::kReadsGrad>;
    const unsigned block = block_number(phase);
    // Split lines have a block to each chunk, so a slice's number is also that of its partial.
    const int64_t number = (int64_t{block} * blockDim.x + threadIdx.x) >> (__ffs(plan.team) - 1);
    const int member = static_cast<int>(threadIdx.x) & (plan.team - 1);
    const int64_t line = plan.chunks == 1 ? number : block / static_cast<unsigned>(plan.chunks);
    const bool exists = line < geometry.outer;

    typename Held::Slice slice;
    slice.line = exists ? line : 0;
    slice.first_row = (number - line * plan.chunks) * plan.chunk_rows;
    slice.rows = exists ? static_cast<int>(
                              smaller<int64_t>(plan.chunk_rows, geometry.reduced - slice.first_row))
                        : 0;
    slice.leads = exists && member == 0;
    slice.team = plan.team;
    const int64_t begin = slice.line * geometry.reduced + slice.first_row;
    slice.first = exists ? member * Io::kPack - io.lead_in(begin) : 0;

    const Held held(io, slice, begin);
    if constexpr (Op::kHasShortcut) {
      if (phase == Phase::Whole) {
        return op.map_whole(slice, held);
      }
    }
    run_phase(op, phase, slice, held, partials, number);
  }
};

}  // namespace normops::cuda
