// The two loops that fold a tile's strands into a table of states: along rows, and down columns.
#pragma once

#include "cpu/stages/operands.h"
#include "cpu/stages/table.h"

namespace normops::cpu::NORMOPS_ISA {

// What a loop does with each element. If there is a `Keep`, that first maps it to a value, which is
// both absorbed and stored in the tile's `kept`, if it has one.
template <class StateType, class Absorb, class Keep = Absent>
struct Folding {
  using State = StateType;
  static constexpr bool kKeeps = !std::is_same_v<Keep, Absent>;

  Absorb absorb;
  Keep keep;

  // put(i, value) stores what is kept of elements[i], and each given(i) belongs to that element.
  template <class V, size_t kCount, class Put, class... Given>
  NORMOPS_INLINE State run(State state, std::array<Element<V>, kCount> elements,
                           [[maybe_unused]] const Put& put, const Given&... given) const {
    if constexpr (kKeeps) {
      unrolled<kCount>([&](int i) NORMOPS_BODY { elements[i].x = keep(elements[i], given(i)...); });
      unrolled<kCount>([&](int i) NORMOPS_BODY { put(i, elements[i].x); });
    }
    unrolled<kCount>([&](int i) NORMOPS_BODY { state = absorb(state, elements[i], given(i)...); });
    return state;
  }
};

// A state for each of a vector's worth of rows, with lanes along the row. They are stored by field,
// since GCC copies a struct in 16-byte pieces, and a load that spans two of those must wait.
template <class V, class State>
class RowStates {
 public:
  NORMOPS_INLINE void set(int row, const State& state) {
    const auto own = reinterpret<std::array<V, kFields>>(state);
    unrolled<kFields>([&](int field) NORMOPS_BODY { fields_[field][row] = own[field]; });
  }

  // Merges each block of kCount lanes into its lane i, for row `first + i`. Lanes pair up alike in
  // every row, so that its bits do not depend on its place.
  template <int kCount = kWidth<V>>
  NORMOPS_INLINE State merged(int first = 0) const {
    if constexpr (kCount == 1) {
      return reinterpret<State>(
          array_of<kFields>([&](int field) NORMOPS_BODY { return fields_[field][first]; }));
    } else {
      constexpr int kHalf = kCount / 2;
      const State a = merged<kHalf>(first);
      const State b = merged<kHalf>(first + kHalf);
      return merge(
          fieldwise<V>(a, b,
                       [](V x, V y) NORMOPS_BODY { return shuffle<SwapBlocks<kHalf, 0>>(x, y); }),
          fieldwise<V>(a, b,
                       [](V x, V y) NORMOPS_BODY { return shuffle<SwapBlocks<kHalf, 1>>(x, y); }));
    }
  }

 private:
  static constexpr int kFields = kFieldCount<State>;

  V fields_[kFields][kWidth<V>];
};

// Gives a state for each lane. Runs are folded apart, then blocks of them: that hides their
// latency, and keeps the chains of additions short. `kept` may be null. Each `given` is a
// function of a Place, which it must ignore with kInAnyOrder.
template <bool kInAnyOrder, class In, class S, class Fetch, class How, class... Given>
NORMOPS_INLINE auto fold_row(In row, S* kept, int64_t length, const Fetch& fetch, const How& how,
                             const Given&... given) {
  using V = typename In::V;
  using State = typename How::State;
  constexpr int64_t kRun = kRunSteps * kWidth<V>;
  constexpr int64_t kBlock = 16 * kRun;
  int64_t next = 0;
  const auto fold = [&](const auto& elements, int lanes) NORMOPS_BODY {
    const auto put = [&](int i, auto value) NORMOPS_BODY {
      if (kept != nullptr) {
        store(kept + next + i * kWidth<V>, value, lanes);
      }
    };
    [[maybe_unused]] const auto by_element = [&](const auto& at) NORMOPS_BODY {
      return [&](int i) NORMOPS_BODY { return at(Place{next + i * kWidth<V>, lanes}); };
    };
    return how.run(State::none(), elements, put, by_element(given)...);
  };
  State total = State::none();
  for (const int64_t runs_end = length / kRun * kRun; next < runs_end;) {
    State block = State::none();
    const int64_t end = std::min(next + kBlock, runs_end);
#pragma GCC unroll 1
    do {
      fetch(next, kRun);
      block = merge(block, fold(row.template read_run<kInAnyOrder>(next), kWidth<V>));
      next += kRun;
    } while (next < end);
    total = merge(total, block);
  }
  if (next < length) {
    fetch(next, kRun);
#pragma GCC unroll 1
    do {
      const int lanes = lanes_for<V>(length - next);
      total = first_lanes<V>(lanes, merge(total, fold(std::array{row.read(next, lanes)}, lanes)),
                             total);
      next += kWidth<V>;
    } while (next < length);
  }
  return total;
}

// A quick loop waits for memory, and so fetches what it will itself read. A costly one has time to
// fetch the next tile, and this one's result.
template <bool kIsCostly, class In, class How, class States, class... Givens>
__attribute__((noinline)) void fold_rows(const Tile& tile, const How how, States states,
                                         Givens... givens) {
  using V = typename In::V;
  constexpr bool kInAnyOrder = !(How::kKeeps || ... || Givens::kVariesAlongRows);
  const int64_t rows = tile.shape.outer;
  const int64_t length = tile.shape.reduced;
  const int64_t source_stride = tile.source.outer_stride;
  const int64_t grad_stride = tile.grad.outer_stride;
  const int64_t ahead = kIsCostly ? to_next_tile(tile) : near_distance(tile, tile.source);
  In row = In::at(tile, 0, 0);
  auto* kept = static_cast<ScalarOf<V>*>(tile.kept.data);
  const int64_t kept_stride = tile.kept.outer_stride;
  const Upcoming result = upcoming_result(tile);

  RowStates<V, typename How::State> by_lane;
  for (int64_t first = 0; first < rows; first += kWidth<V>) {
    const int count = lanes_for<V>(rows - first);
#pragma GCC unroll 1
    for (int64_t i = first; i < first + count; ++i) {
      const In own = row.moved(i * source_stride, i * grad_stride);
      const auto fetch = [&](int64_t next, int64_t elements) NORMOPS_BODY {
        own.template fetch<kIsCostly ? Cache::L2 : Cache::L1>(next + ahead, next + ahead, elements);
        if constexpr (kIsCostly) {
          prefetch<Cache::L2>(result.data, (i * result.stride + next) * result.element_bytes,
                              elements * sizeof(*own.source));
        }
      };
      by_lane.set(i - first,
                  fold_row<kInAnyOrder>(own, How::kKeeps ? kept + i * kept_stride : nullptr, length,
                                        fetch, how, givens.along_row(i)...));
    }
#pragma GCC unroll 1
    for (int i = count; i < kWidth<V>; ++i) {
      by_lane.set(i, How::State::none());
    }
    states.set(first, by_lane.merged());
  }
}

// Rows that are folded at once. Each is a stream of its own, and at a stride that is a power of two
// they all compete for one set of the cache.
inline constexpr int kBandRows = 8;

// Goes over the tile band by band, so that memory is read in long runs. The states wait in their
// table. Hardware prefetchers lose track between bands, so each fetches the next.
template <class In, class How, class States, class... Givens>
__attribute__((noinline)) void fold_columns(const Tile& tile, const How how, States states,
                                            Givens... givens) {
  using V = typename In::V;
  using S = ScalarOf<V>;
  using State = typename How::State;
  constexpr int kStripsPerLine = std::min<int>(kCacheLine / kWidth<V> / sizeof(*In::source), 8);
  const Geometry shape = tile.shape;
  const int64_t source_stride = tile.source.reduced_stride;
  const int64_t grad_stride = tile.grad.reduced_stride;
  const int64_t kept_stride = tile.kept.reduced_stride;
  // A last strip reaches into the entries of the next block, which has yet to set them.
  for (int64_t outer = 0, first = 0; outer < shape.outer; ++outer, first += shape.inner) {
    for (int64_t step = 0; step < shape.reduced; step += kBandRows) {
      const In band = In::at(tile, outer, step);
      S* kept = How::kKeeps ? Tile::at<S>(tile.kept, outer, step) : nullptr;
      const int rows = static_cast<int>(std::min<int64_t>(kBandRows, shape.reduced - step));
      int64_t column = 0;
      const auto run = [&](State state, auto steps, int row, int lanes) NORMOPS_BODY {
        const auto read = [&](int i) NORMOPS_BODY {
          return band.moved((row + i) * source_stride, (row + i) * grad_stride).read(column, lanes);
        };
        const auto put = [&](int i, auto value) NORMOPS_BODY {
          if (kept != nullptr) {
            store(kept + (row + i) * kept_stride + column, value, lanes);
          }
        };
        [[maybe_unused]] const auto by_element = [&](const auto& given) NORMOPS_BODY {
          return [&](int i) NORMOPS_BODY {
            return given.across_columns(first, step + row + i)(Place{column, lanes});
          };
        };
        return how.run(state, array_of<steps.value>(read), put, by_element(givens)...);
      };
      const auto add = [&](State part) NORMOPS_BODY {
        if (step > 0) {
          part = merge(states.from(first + column), part);
        }
        states.set(first + column, part);
      };
      for (; rows == kBandRows && column + kWidth<V> <= shape.inner; column += kWidth<V>) {
        // Strips that share a cache line fetch different rows of it.
        const auto turn = static_cast<size_t>(column) / kWidth<V> % kStripsPerLine;
        unrolled<kBandRows / kStripsPerLine>([&](int i) NORMOPS_BODY {
          const int64_t row = kBandRows + i * kStripsPerLine + turn;
          band.template fetch<Cache::L1>(row * source_stride + column, row * grad_stride + column,
                                         1);
        });
        constexpr std::integral_constant<int, kBandRows / 2> kHalf;
        add(run(run(State::none(), kHalf, 0, kWidth<V>), kHalf, kHalf, kWidth<V>));
      }
      for (; column < shape.inner; column += kWidth<V>) {
        State part = State::none();
#pragma GCC unroll 1
        for (int row = 0; row < rows; ++row) {
          part =
              run(part, std::integral_constant<int, 1>{}, row, lanes_for<V>(shape.inner - column));
        }
        add(part);
      }
    }
  }
}

}  // namespace normops::cpu::NORMOPS_ISA
