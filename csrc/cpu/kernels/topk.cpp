#include "cpu/kernels/backend.h"
#include "cpu/kernels/sieve.h"

namespace normops::cpu::NORMOPS_ISA {
namespace {

// Keys and their indices, in the order of those.
template <class S>
struct Candidates {
  KeyList<S> keys, steps;

  // Leaves the k highest.
  void trim(int64_t k, IndexOf<S>* room) {
    const Crossing<S> last = kth_by_histogram(keys, k, room);
    uint64_t ties = last.remaining;
    int64_t kept = 0;
    for (int64_t i = 0; i < keys.count; ++i) {
      const IndexOf<S> key = keys.data[i];
      const bool is_taken_tie = key == last.key && ties > 0;
      keys.data[kept] = key;
      steps.data[kept] = steps.data[i];
      kept += key > last.key || is_taken_tie ? 1 : 0;
      ties -= is_taken_tie ? 1 : 0;
    }
    keys.count = steps.count = k;
  }

  // Writes the indices from the highest key down. Each one's place is how many come before it.
  void sort_into(IndexOf<S>* sorted) const {
    constexpr int kLanes = kWidth<Vector<S>>;
    for (int64_t first = 0; first < keys.count; first += kLanes) {
      const KeyVector<S> own = keys.at(first, kLanes);
      const KeyVector<S> own_steps = steps.at(first, kLanes);
      KeyVector<S> places{};
      for (int64_t i = 0; i < keys.count; ++i) {
        const KeyVector<S> other = KeyVector<S>{} + keys.data[i];
        const KeyVector<S> winning_ties = steps.data[i] < own_steps ? other + 1 : other;
        places = winning_ties > own ? places + 1 : places;
      }
      for (int lane = 0; lane < lanes_for<Vector<S>>(keys.count - first); ++lane) {
        sorted[places[lane]] = own_steps[lane];
      }
    }
  }
};

// Returns the indices of the k highest keys. `room` has the plan's keys, and its candidates again.
template <class T, class S = Compute<T>>
const IndexOf<S>* find_top(const ElementKeys<T> row, int64_t k, const SievePlan<S>& plan,
                           IndexOf<S>* room) {
  Sieve<T> sieve(row);
  const IndexOf<S> bound = sieve.sift(plan, k, room);
  Candidates<S> found{{room + plan.maxima}, {room + plan.keys()}};
  // Once k are found, a later key must pass the bound to displace one.
  IndexOf<S> least = bound;
  sieve.for_each_reaching(least, [&](Range segment) NORMOPS_BODY {
    for (int64_t first = segment.begin; first < segment.end; first += SievePlan<S>::kRun) {
      const Range run{first, std::min(first + SievePlan<S>::kRun, segment.end)};
      for_each_vector(row, run, [&](KeyVector<S> keys, int64_t i) NORMOPS_BODY {
        const auto chosen = keys >= least;
        found.keys.append(keys, chosen);
        found.steps.append(lane_numbers<Vector<S>>() + static_cast<IndexOf<S>>(i), chosen);
      });
      least = found.keys.count < k ? bound : bound + 1;
    }
    return true;
  });
  IndexOf<S>* spare = room + plan.maxima + plan.candidates;
  const bool is_sorted = k <= TopKArgs::kMostSorted;
  if (found.keys.count > k && (found.keys.count > kFewKeys<S> || !is_sorted)) {
    found.trim(k, spare);
  }
  if (!is_sorted) {
    return found.steps.data;
  }
  found.sort_into(spare);
  return spare;
}

template <class T>
void run_top_k(const TopKArgs& args) {
  using S = Compute<T>;
  const Problem& problem = args.problem;
  const int64_t items = problem.geometry.outer * args.parts;
  const int64_t length = args.part_length();
  const int64_t lengths[] = {length, args.last_part_length()};
  const SievePlan<S> plans[] = {{lengths[0], args.k}, {lengths[1], args.k}};
  const int64_t room = round_up(
      std::max(plans[0].keys() + plans[0].candidates, plans[1].keys() + plans[1].candidates),
      kCacheLine);
  // A short row costs as much as one of about 500 elements would at the speed of a long one.
  const int64_t cost = length + 512;
  const int workers = workers_for(items, cost);
  const Scratch scratch(workers * room * sizeof(S));
  share_out(workers, items, cost, [&](int worker, Range range) {
    int64_t row = range.begin / args.parts;
    int64_t part = range.begin % args.parts;
    for (int64_t item = range.begin; item < range.end; ++item) {
      const bool is_last = part == args.parts - 1;
      const int64_t first = part * length;
      const T* data =
          static_cast<const T*>(problem.source.data) + problem.strides.offset_of(row) + first;
      const IndexOf<S>* steps =
          find_top<T>({data, lengths[is_last ? 1 : 0], args.largest ? 0 : Format<S>::kSign}, args.k,
                      plans[is_last ? 1 : 0], scratch.as<IndexOf<S>>() + worker * room);
      for (int64_t i = 0; i < args.k; ++i) {
        static_cast<T*>(args.values)[item * args.k + i] = data[steps[i]];
        args.indices[item * args.k + i] = first + steps[i];
      }
      part = is_last ? 0 : part + 1;
      row += is_last ? 1 : 0;
    }
  });
}

}  // namespace

template <>
void Backend::run(const TopKArgs& args) {
  with_dtype(args.problem.source.dtype, [&](auto element) { run_top_k<decltype(element)>(args); });
}

}  // namespace normops::cpu::NORMOPS_ISA
