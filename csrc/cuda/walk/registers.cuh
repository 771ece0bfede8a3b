// A contiguous slice, held in the registers of a team of threads.
#pragma once

#include "cuda/walk/pass.cuh"
#include "cuda/walk/team.cuh"

namespace normops::cuda {

struct Position {
  int step;  // which of the thread's elements
  int row;   // from the slice's first
};

// Which slice a thread works on, and with whom.
struct Seat {
  int64_t line;
  int chunk;
  bool exists;
  int member, first_warp;  // in its team, and of its team
};

// A thread has every team-th pack of the slice. The first and last packs may reach outside it, and
// if kPadded, what they hold there leaves every state as it is.
template <int kPack, int kPacks, bool kPadded>
struct RegisterSlice : SlicePlace {
  static constexpr int kMostSteps = kPack * kPacks;

  int64_t begin;  // in the buffers
  int team, first_warp;
  int first;  // the row at which this thread's first pack starts; negative in a lead-in

  template <class Io>
  NORMOPS_KERNEL_CODE RegisterSlice(Seat seat, const RowPlan& plan, int64_t reduced, const Io& io)
      : team(plan.team), first_warp(seat.first_warp) {
    line = seat.exists ? seat.line : 0;
    first_row = int64_t{seat.chunk} * plan.chunk_rows;
    rows =
        seat.exists ? static_cast<int>(smaller<int64_t>(plan.chunk_rows, reduced - first_row)) : 0;
    leads = seat.exists && seat.member == 0;
    begin = line * reduced + first_row;
    first = seat.exists ? seat.member * kPack - io.lead_in(begin) : 0;
  }

  NORMOPS_KERNEL_CODE bool all(bool condition) const {
    return __all_sync(kWholeWarp, condition || rows == 0);  // a larger team agrees already
  }

  // Calls visit(pack, start) for each of this thread's packs that has an element of the slice.
  template <class Visit>
  NORMOPS_KERNEL_CODE void for_each_pack(const Visit& visit) const {
    int start = opaque(first);  // or every start would keep a register from pass to pass
    NORMOPS_UNROLL
    for (int pack = 0; pack < kPacks; ++pack, start += team * kPack) {
      if (start >= rows) {
        return;
      }
      visit(pack, start);
    }
  }

  NORMOPS_KERNEL_CODE bool holds(int row) const {
    return static_cast<unsigned>(row) < static_cast<unsigned>(rows);
  }

  NORMOPS_KERNEL_CODE bool is_whole(int pack, int start) const {
    return (pack > 0 || start >= 0) && start <= rows - kPack;
  }

  template <class State, class Absorb>
  NORMOPS_KERNEL_CODE State fold_pack(int pack, int start, State state,
                                      const Absorb& absorb) const {
    if (kPadded || is_whole(pack, start)) {
      NORMOPS_UNROLL
      for (int i = 0; i < kPack; ++i) {
        state = absorb(state, Position{pack * kPack + i, start + i});
      }
      return state;
    }
    const Coverage inside = coverage<kPack>(start, rows);
    NORMOPS_UNROLL
    for (int i = 0; i < kPack; ++i) {
      // Computed either way, which keeps a pack free of branches.
      const State with = absorb(state, Position{pack * kPack + i, start + i});
      state = inside.has(i) ? with : state;
    }
    return state;
  }

  template <class State>
  NORMOPS_KERNEL_CODE State merge_members(State state) const {
    return merge_team(state, team, first_warp);
  }

  template <class State, class Absorb>
  NORMOPS_KERNEL_CODE State reduce(State state, const Absorb& absorb) const {
    for_each_pack([&](int pack, int start) { state = fold_pack(pack, start, state, absorb); });
    return merge_members(state);
  }
};

template <class Op, class Io>
class Registers : public NoPrefetch {
 public:
  static constexpr int kPack = Io::kPack;
  static constexpr int kPacks = kThreadPacks<Op, Io>;
  using S = typename Io::S;
  using V = Compute<S>;
  using Slice = RegisterSlice<kPack, kPacks, Op::kPads>;
  using Loaded = Pack<S, kPack>;

  NORMOPS_KERNEL_CODE Registers(const Io& io, const Slice& slice)
      : result_(io.result), begin_(slice.begin) {
    const int source_end = load_aligned(source_, io.source, slice);
    const int grad_end = Op::kReadsGrad ? load_aligned(grad_, io.grad, slice) : 0;
    complete(source_, io.source, slice, source_end);
    if constexpr (Op::kReadsGrad) {
      complete(grad_, io.grad, slice, grad_end);
    }
  }

  NORMOPS_KERNEL_CODE Loaded source_pack(int pack) const { return source_[pack]; }
  NORMOPS_KERNEL_CODE V source_at(Position at) const { return element(source_, at); }
  NORMOPS_KERNEL_CODE V grad_at(Position at) const { return element(grad_, at); }

  // fill(values, first) gives a pack's results, with any for the positions outside the slice.
  template <class Fill>
  NORMOPS_KERNEL_CODE void write_packs(const Slice& slice, const Fill& fill) const {
    slice.for_each_pack([&](int pack, int start) {
      V values[kPack];
      fill(values, Position{pack * kPack, start});
      Pack<typename Io::R, kPack>::of(values).store(result_ + begin_, start, slice.rows);
    });
  }

  template <class Value>
  NORMOPS_KERNEL_CODE void write_steps(const Slice& slice, const Value& value) const {
    write_packs(slice, [&](V(&values)[kPack], Position first) {
      NORMOPS_UNROLL
      for (int i = 0; i < kPack; ++i) {
        values[i] = value(Position{first.step + i, first.row + i});
      }
    });
  }

 private:
  static NORMOPS_KERNEL_CODE V element(const Loaded (&packs)[kPacks], Position at) {
    return widen(packs[at.step / kPack][at.step % kPack]);
  }

  // Loads the packs that start before the row that it returns. That is all of them, unless the
  // source is aligned otherwise than the result, or begins or ends within one.
  static NORMOPS_KERNEL_CODE int load_aligned(Loaded (&packs)[kPacks], const Source<S>& source,
                                              const Slice& slice) {
    const int64_t index = slice.begin + slice.first;
    const int64_t room = source.size - slice.begin - (kPack - 1);
    const int end = skew_of(source.data, index) == 0 && index >= 0
                        ? static_cast<int>(smaller<int64_t>(slice.rows, room))
                        : -kPack;
    const Source<S> own{source.data + index, 0};
    NORMOPS_UNROLL
    for (int pack = 0; pack < kPacks; ++pack) {
      const int offset = pack * slice.team * kPack;
      if (offset < end - slice.first) {
        packs[pack] = Loaded::template load<true>(own, offset);
      }
    }
    return end;
  }

  static NORMOPS_KERNEL_CODE void complete(Loaded (&packs)[kPacks], const Source<S>& source,
                                           const Slice& slice, int loaded_end) {
    if (loaded_end < slice.rows) {
      slice.for_each_pack([&](int pack, int start) {
        if (start >= loaded_end) {
          packs[pack] = Loaded::template load<false>(source, slice.begin + start);
        }
      });
    }
    if (Op::kPads && ((slice.first | slice.rows) & (kPack - 1)) != 0) {
      slice.for_each_pack([&](int pack, int start) {
        if (!slice.is_whole(pack, start)) {
          packs[pack] =
              packs[pack].padded(coverage<kPack>(start, slice.rows), narrow<S>(Op::kPadding));
        }
      });
    }
  }

  Loaded source_[kPacks]{};
  Loaded grad_[kPacks]{};
  typename Io::R* result_;
  int64_t begin_;
};

}  // namespace normops::cuda
