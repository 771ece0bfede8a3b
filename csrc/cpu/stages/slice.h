// A tile as a pass sees it: see core/passes/pass.h. Each call is one loop over the whole tile, and
// what it gives is a table with an entry for each strand.
#pragma once

#include "core/states/sums.h"
#include "cpu/stages/fold.h"
#include "cpu/stages/positions.h"
#include "cpu/stages/write.h"

namespace normops::cpu::NORMOPS_ISA {

template <class Source, class Grad, class Result = Absent>
class Slice {
 public:
  using V = VectorFor<Source>;
  using S = ScalarOf<V>;
  template <class Entry>
  using Each = Entries<V, Entry>;

  Slice(const Tile& tile, Room& room) : tile_(tile), room_(room) {}

  template <class State, class Absorb, class... Given>
  Each<State> reduce(StartFrom<State> /*none*/, Absorb absorb, Given... given) const {
    return fold</*kIsCostly=*/false>(Folding<State, Absorb>{absorb, {}}, given...);
  }

  template <class State, class Absorb, class... Given>
  Each<State> reduce_costly(StartFrom<State> /*none*/, Absorb absorb, Given... given) const {
    return fold</*kIsCostly=*/true>(Folding<State, Absorb>{absorb, {}}, given...);
  }

  template <class Formula, class Given>
  Each<Sum<V>> keep_and_sum(Formula formula, Each<Given> given) const {
    const auto add = [](Sum<V> sum, Element<V> element, const Given& /*given*/)
                         NORMOPS_BODY { return merge(sum, {element.x}); };
    return fold</*kIsCostly=*/true>(Folding<Sum<V>, decltype(add), Formula>{add, formula}, given);
  }

  template <class Formula, class... Given>
  void write(Formula formula, Given... given) const {
    write_tile<Inputs<Source, Grad>, Result>(tile_, formula, given...);
  }

  template <class Function, class... Values>
  NORMOPS_INLINE auto each(const Function& function, Each<Values>... values) const {
    const auto results = Each<decltype(function(values.from(0)...))>::made_in(room_);
    for (int64_t i = 0, strands = tile_.shape.strands(); i < strands; i += kWidth<V>) {
      results.set(i, function(values.from(i)...));
    }
    return results;
  }

  template <class Condition, class Value>
  NORMOPS_INLINE bool all(const Condition& condition, Each<Value> values) const {
    auto holds = ~IndexOf<V>{};
    for (int64_t i = 0, strands = tile_.shape.strands(); i < strands; i += kWidth<V>) {
      holds &= condition(values.from(i)) | (lane_numbers<V>() >= lanes_for<V>(strands - i));
    }
    return all_lanes(holds);
  }

  Each<V> constant(V value) const {
    const auto values = Each<V>::made_in(room_);
    for (int64_t i = 0; i < tile_.shape.strands(); i += kWidth<V>) {
      values.set(i, value);
    }
    return values;
  }

  int64_t length() const { return tile_.shape.reduced; }

  Slice front() const {
    Slice part = *this;
    const int64_t whole = tile_.is_rows ? kWidth<V> : kBandRows;
    part.tile_.shape.reduced = std::min(length(), round_up(divide_up(length(), 4), whole));
    return part;
  }

  bool has_kept() const { return tile_.has_kept; }

  template <class Formula, class Factors>
  void write_kept(Formula formula, Each<Factors> factors) const {
    Tile tile = tile_;
    tile.source = tile.kept;
    tile.is_whole = false;  // there is no next tile of these to fetch
    write_tile<Inputs<S, Absent>, Result>(tile, formula, factors);
  }

  template <class Function>
  auto per_line(const Function& function) const {
    const auto by_line = Each<decltype(function(Lines<V>{}))>::made_in(room_);
    for_each_vector_of_lines<V>(tile_.first_line, tile_.shape.lines(),
                                [&](int64_t i, Lines<V> lines)
                                    NORMOPS_BODY { by_line.set(i, function(lines)); });
    return for_strands(by_line, tile_.shape, room_);
  }

  // The rest is for the CPU's own passes.

  const Tile& tile() const { return tile_; }
  Room& room() const { return room_; }

  Each<V> per_channel(Input<Role::PerChannel> operand, S if_absent, int64_t channels) const {
    const auto values = Each<V>::made_in(room_);
    read_channels(values.data, operand, if_absent, tile_.first_strand % channels,
                  tile_.shape.strands(), channels);
    return values;
  }

  // Other threads' strands lie next to these, so not a lane too many is written.
  template <class State>
  void remember(Each<State> states) const {
    for (int field = 0; field < states.kFields; ++field) {
      std::copy_n(states.data + field * states.pitch, tile_.shape.strands(),
                  static_cast<S*>(tile_.memory.data) + field * tile_.memory.pitch);
    }
  }

  template <class State>
  Each<State> remembered() const {
    return Each<State>::of(tile_.memory);
  }

  template <class Formula, class... Given>
  void write_with(LastStep<S> last, Formula formula, Given... given) const {
    write_through<Source>(tile_, last, formula, given...);
  }

  // The same into `kept`, with a last step that reads the gradient.
  template <class Formula, class... Given>
  void keep_with(LastStep<S> last, Formula formula, Given... given) const {
    Tile tile = tile_;
    tile.result = tile.kept;
    tile.streams = false;
    write_through<Source>(tile, last, formula, given...);
  }

  // Folds each position's elements by absorb(sums, element, given), and adds that to `sums`.
  template <class Absorb, class Given>
  void sum_positions(const PositionSums<V>& sums, Absorb absorb, Each<Given> given) const {
    if (tile_.is_rows) {
      sum_down_rows<Inputs<Source, Grad>>(tile_, sums, absorb, given);
    } else {
      sum_across_columns<Inputs<Source, Grad>>(tile_, sums, absorb, given);
    }
  }

  Slice<Source, S, Result> with_kept_as_grad() const {
    Tile tile = tile_;
    tile.grad = tile.kept;
    return {tile, room_};
  }

 private:
  template <bool kIsCostly, class How, class... Given>
  auto fold(const How& how, Given... given) const {
    const auto states = Each<typename How::State>::made_in(room_);
    if (tile_.is_rows) {
      fold_rows<kIsCostly, Inputs<Source, Grad>>(tile_, how, states, given...);
    } else {
      fold_columns<Inputs<Source, Grad>>(tile_, how, states, given...);
    }
    return states;
  }

  Tile tile_;
  Room& room_;
};

}  // namespace normops::cpu::NORMOPS_ISA
