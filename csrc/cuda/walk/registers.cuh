// A contiguous slice, held in the registers of a team of threads.
#pragma once

#include "cuda/walk/pass.cuh"
#include "cuda/walk/team.cuh"

namespace normops::cuda {

struct Position {
  int step;  // which of the thread's elements
  int row;   // from the slice's first

  NORMOPS_KERNEL_CODE Position after(int steps) const { return {step + steps, row + steps}; }
};

// Which slice a thread works on, and with whom.
struct Seat {
  int64_t line;  // one that exists, even if the seat does not
  int chunk;
  bool exists;
  int member, first_warp;  // in its team, and of its team

  NORMOPS_KERNEL_CODE bool leads() const { return exists && member == 0; }
};

// Each warp has one run of the slice's packs, at which its threads take turns. The first and last
// packs may reach outside the slice, and if kPadded, what they hold there leaves every state as it
// is.
//
// Packs start with the slice, so that the order of a sum does not depend on where a row lies. They
// can be stored only once they have been lined up with memory.
template <int kPack, int kPacks, bool kPadded>
struct RegisterSlice : SlicePlace {
  static constexpr int kMostSteps = kPack * kPacks;

  int64_t begin;  // in the dense buffers
  int team, first_warp, depth;
  int first;  // the row at which this thread's first pack starts; negative in a lead-in

  NORMOPS_KERNEL_CODE RegisterSlice(Seat seat, const RowPlan& plan, int64_t reduced)
      : team(plan.team), first_warp(seat.first_warp), depth(plan.depth) {
    line = seat.line;
    first_row = int64_t{seat.chunk} * plan.chunk_rows;
    leads = seat.leads();
    rows =
        seat.exists ? static_cast<int>(smaller<int64_t>(plan.chunk_rows, reduced - first_row)) : 0;
    begin = line * reduced + first_row;
    const int lane = seat.member & (kWarp - 1);
    first = ((seat.member - lane) * depth + lane) * kPack;
  }

  // Returns whether the packs have moved.
  template <class Io>
  NORMOPS_KERNEL_CODE bool line_up(const Io& io) {
    const int lead_in = rows == 0 ? 0 : io.lead_in(begin);
    first -= lead_in;
    return lead_in != 0;
  }

  // From each of this thread's packs to its next, and the row before which they all start.
  NORMOPS_KERNEL_CODE int stride() const { return smaller(team, kWarp) * kPack; }
  NORMOPS_KERNEL_CODE int end() const { return smaller(rows, first + depth * stride()); }

  NORMOPS_KERNEL_CODE bool all(bool condition) const {
    return __all_sync(kWholeWarp, condition || rows == 0);  // a larger team agrees already
  }

  // Calls visit(pack, start) for each of this thread's packs that has an element of the slice.
  template <class Visit>
  NORMOPS_KERNEL_CODE void for_each_pack(const Visit& visit) const {
    int start = opaque(first);  // or every start would keep a register from pass to pass
    NORMOPS_UNROLL
    for (int pack = 0; pack < kPacks; ++pack, start += stride()) {
      if (pack >= depth || start >= rows) {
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

  // Folds by absorb(state, prepare(the pack's first position), place in the pack).
  template <class State, class Prepare, class Absorb>
  NORMOPS_KERNEL_CODE State reduce_packs(State state, const Prepare& prepare,
                                         const Absorb& absorb) const {
    for_each_pack([&](int pack, int start) {
      const auto prepared = prepare(Position{pack * kPack, start});
      state = fold_pack(pack, start, state, [&](State so_far, Position at) {
        return absorb(so_far, prepared, at.step % kPack);
      });
    });
    return merge_members(state);
  }
};

template <class Op, class Io>
class Registers {
 public:
  static constexpr int kPack = Io::kPack;
  static constexpr int kPacks = kThreadPacks<Op::kReadsGrad, Io>;
  using S = typename Io::S;
  using V = Compute<S>;
  using Slice = RegisterSlice<kPack, kPacks, Op::kPads>;
  using Loaded = Pack<S, kPack>;

  template <class FindSlice>
  NORMOPS_KERNEL_CODE Registers(const Io& io, const Slice& slice, const FindSlice& find_slice)
      : result_(io.result) {
    load<Op::kPads>(io, slice, find_slice);
  }

  // Returns the slice as it is to be written. A ragged one that was loaded for a fold is read
  // again, from the cache. find_slice() is called anew after that, which leaves the load registers.
  template <class FindSlice>
  NORMOPS_KERNEL_CODE Slice line_up(const Io& io, const FindSlice& find_slice, bool was_folded) {
    if (Slice loaded = find_slice(); was_folded && loaded.line_up(io)) {
      load<false>(io, loaded, find_slice);
    }
    Slice slice = find_slice();
    slice.line_up(io);
    return slice;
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
      Pack<typename Io::R, kPack>::of(values).store(result_ + slice.begin, start, slice.rows);
    });
  }

  template <class Value>
  NORMOPS_KERNEL_CODE void write_steps(const Slice& slice, const Value& value) const {
    write_packs(slice, [&](V(&values)[kPack], Position first) {
      NORMOPS_UNROLL
      for (int i = 0; i < kPack; ++i) {
        values[i] = value(first.after(i));
      }
    });
  }

 private:
  template <class T>
  using Packs = Pack<T, kPack>[kPacks];

  template <class T>
  static NORMOPS_KERNEL_CODE V element(const Packs<T>& packs, Position at) {
    return widen(packs[at.step / kPack][at.step % kPack]);
  }

  // Every load from memory is under way before the first is used.
  template <bool kPads, class FindSlice>
  NORMOPS_KERNEL_CODE void load(const Io& io, const Slice& slice, const FindSlice& find_slice) {
    const int64_t begin =
        io.gaps.exist ? io.gaps.offset_of(slice.line, slice.first_row) : slice.begin;
    int end = safe_end(io.source, begin, slice);  // NOLINT(misc-const-correctness)
    if constexpr (Op::kReadsGrad) {
      end = smaller(end, safe_end(io.grad, slice.begin, slice));
    }
    load_quads(source_, io.source, begin, slice, end);
    if constexpr (Op::kReadsGrad) {
      load_quads(grad_, io.grad, slice.begin, slice, end);
    }
    complete<kPads>(source_, io.source, begin, slice, end);
    if constexpr (Op::kReadsGrad) {
      complete<kPads>(grad_, io.grad, find_slice().begin, slice, end);
    }
  }

  // The packs that start before this row have all their quads inside the buffer, in which the
  // slice starts at `begin`.
  template <class T>
  static NORMOPS_KERNEL_CODE int safe_end(const Source<T>& source, int64_t begin,
                                          const Slice& slice) {
    const int skew = skew_of(source.data, begin + slice.first);
    const int reach = kPack + (skew == 0 ? 0 : kPerQuad<T> - skew);
    const int64_t room = source.size - begin - (reach - 1);
    return begin + slice.first >= skew ? static_cast<int>(smaller<int64_t>(slice.end(), room))
                                       : -kPack;
  }

  // Loads the quads in which those packs start.
  template <class T>
  static NORMOPS_KERNEL_CODE void load_quads(Packs<T>& packs, const Source<T>& source,
                                             int64_t begin, const Slice& slice, int end) {
    const int64_t index = begin + slice.first;
    const Source<T> own{source.data + index - skew_of(source.data, index), 0};
    NORMOPS_UNROLL
    for (int pack = 0; pack < kPacks; ++pack) {
      const int offset = pack * slice.stride();
      if (offset < end - slice.first) {
        packs[pack] = Pack<T, kPack>::template load<true>(own, offset);
      }
    }
  }

  template <bool kPads, class T>
  static NORMOPS_KERNEL_CODE void complete(Packs<T>& packs, const Source<T>& source, int64_t begin,
                                           const Slice& slice, int loaded_end) {
    if (const int skew = skew_of(source.data, begin + slice.first); skew != 0) {
      // The rest of a pack is in the next thread's first quad, so memory delivers each byte once.
      const Source<T> next{source.data + begin + slice.first - skew + kPack, 0};
      NORMOPS_UNROLL
      for (int pack = 0; pack < kPacks; ++pack) {
        const int offset = pack * slice.stride();
        if (offset >= loaded_end - slice.first) {
          break;
        }
        packs[pack] = packs[pack].shifted(next.aligned_quad(offset), skew);
      }
    }
    if (loaded_end < slice.end()) {
      load_at_the_ends(packs, source, begin, slice, loaded_end);
    }
    if (kPads && ((slice.first | slice.rows) & (kPack - 1)) != 0) {
      slice.for_each_pack([&](int pack, int start) {
        if (!slice.is_whole(pack, start)) {
          packs[pack] =
              packs[pack].padded(coverage<kPack>(start, slice.rows), narrow<T>(Op::kPadding));
        }
      });
    }
  }

  // A thread or two of a launch get here, so this is written for short code.
  template <class T>
  static NORMOPS_KERNEL_CODE void load_at_the_ends(Packs<T>& packs, const Source<T>& source,
                                                   int64_t begin, const Slice& slice,
                                                   int loaded_end) {
#pragma unroll 1
    for (int pack = 0, start = slice.first; start < slice.end(); ++pack, start += slice.stride()) {
      if (start >= loaded_end) {
        const auto loaded = Pack<T, kPack>::template load<false>(source, begin + start);
        NORMOPS_UNROLL
        for (int i = 0; i < kPacks; ++i) {
          packs[i] = select(i == pack, loaded, packs[i]);
        }
      }
    }
  }

  Packs<S> source_{};
  Packs<typename Io::G> grad_{};
  typename Io::R* result_;
};

}  // namespace normops::cuda
