#include "cpu/kernels/backend.h"
#include "cpu/kernels/sieve.h"

namespace normops::cpu::NORMOPS_ISA {
namespace {

// The Row of core/sampling.h.
template <class T>
class Row {
 public:
  using S = Compute<T>;
  using Key = IndexOf<S>;

  static int64_t room_for(int64_t length) { return round_up(length + kLanes, kCacheLine); }

  Row(const T* data, int64_t length, Key* room) : row_{data, length}, sieve_(row_), room_(room) {}

  int64_t length() const { return row_.count; }
  KeyRange<S> ends() const { return ends_of(row_); }

  // Lists the keys that pass the sieve's bound. Those at it may be the whole row, and are counted.
  KeyRange<S> top(int64_t k) {
    const SievePlan<S> plan(row_.count, k);
    if (plan.depth == 1 || plan.keys() > room_for(row_.count)) {
      return {kth_by_histogram(row_, k, room_).key, ends().high};
    }
    const Key bound = bound_ = sieve_.sift(plan, k, room_);
    KeyList<S> passing{room_ + plan.maxima};
    int64_t ties = 0;
    sieve_.for_each_reaching(bound, [&](Range segment) NORMOPS_BODY {
      for_each_vector(row_, segment, [&](KeyVector<S> keys, int64_t /*i*/) NORMOPS_BODY {
        passing.append(keys, keys > bound);
        ties += count_selected(keys == bound);
      });
      return true;
    });
    passing_ = passing;
    ties_ = ties;
    room_ += plan.maxima + plan.candidates;
    return {passing.count < k ? bound : kth_highest(passing, k, room_),
            std::max(bound, ends_of(passing).high)};
  }

  template <class GoalOf>
  Crossing<S> cross(KeyRange<S> range, const Masses<S>& masses, const GoalOf& goal_of) const {
    if (passing_.data == nullptr) {
      return NORMOPS_ISA::cross(row_, range, masses, goal_of, room_);
    }
    const uint64_t unlisted = range.low == bound_ ? ties_ * masses.whole(bound_) : 0;
    return NORMOPS_ISA::cross(passing_, range, masses, goal_of, room_, unlisted);
  }

  int64_t index_of(Key key, int64_t n) const {
    constexpr int64_t kBlock = 16 * kLanes;
    int64_t found = 0;
    sieve_.for_each_reaching(key, [&](Range segment) NORMOPS_BODY {
      for (found = segment.begin; found < segment.end; found += kBlock) {
        const int64_t ties = count(key, {found, std::min(found + kBlock, segment.end)});
        if (n < ties) {
          return false;
        }
        n -= ties;
      }
      return true;
    });
    for (;; found += kLanes) {
      const int lanes = lanes_for<Vector<S>>(row_.count - found);
      const KeyVector<S> keys = row_.at(found, lanes);
      for (int lane = 0; lane < lanes; ++lane) {
        if (keys[lane] == key && n-- == 0) {
          return found + lane;
        }
      }
    }
  }

  void write(S* result, const FilteredLogits<S> filtered) const {
    for (int64_t i = 0; i < row_.count; i += kLanes) {
      const int lanes = lanes_for<Vector<S>>(row_.count - i);
      store(result + i, filtered.of(load(row_.data + i, lanes)), lanes);
    }
    if (filtered.only >= 0) {
      result[filtered.only] = load(row_.data + filtered.only, 1)[0];
    }
  }

 private:
  static constexpr int kLanes = kWidth<Vector<S>>;

  NORMOPS_INLINE int64_t count(Key key, Range range) const {
    int64_t ties = 0;
    for_each_vector(row_, range, [&](KeyVector<S> keys, int64_t /*i*/) NORMOPS_BODY {
      ties += count_selected(keys == key);
    });
    return ties;
  }

  ElementKeys<T> row_;
  Sieve<T> sieve_;
  Key* room_;
  KeyList<S> passing_{nullptr};
  Key bound_ = 0;
  int64_t ties_ = 0;
};

template <class T>
void run_rows(const SampleArgs& args) {
  using S = Compute<T>;
  const Problem& problem = args.problem;
  const int64_t length = problem.geometry.reduced;
  const int64_t room = Row<T>::room_for(length);
  const int64_t cost = length + 1024;  // the searches take as long as so many elements
  const int workers = workers_for(problem.geometry.outer, cost);
  const Scratch scratch(workers * room * sizeof(S));
  share_out(workers, problem.geometry.outer, cost, [&](int worker, Range rows) {
    for (int64_t i = rows.begin; i < rows.end; ++i) {
      Row<T> row(static_cast<const T*>(problem.source.data) + problem.strides.offset_of(i), length,
                 scratch.as<IndexOf<S>>() + worker * room);
      const Filters filters = args.filters.of(i);
      const KeyRange<S> kept = kept_keys<S>(row, filters);
      if (problem.result) {
        row.write(static_cast<S*>(problem.result.data) + i * length,
                  {row, kept, filters.temperature});
      } else {
        args.tokens[i] = draw(row, kept, filters.temperature, args.seeds[i], args.step);
      }
    }
  });
}

}  // namespace

template <>
void Backend::run(const SampleArgs& args) {
  with_dtype(args.problem.source.dtype, [&](auto element) { run_rows<decltype(element)>(args); });
}

}  // namespace normops::cpu::NORMOPS_ISA
