// The Row of core/sampling.h, for the threads of one block. They all make each call, and all get
// its result. A search reads the row once for every four bits, from the L2 cache after the first.
#pragma once

#include "core/sampling.h"
#include "core/states/sums.h"
#include "cuda/walk/operands.cuh"
#include "cuda/walk/team.cuh"

namespace normops::cuda {

// Each thread has bins of its own, and so needs no atomic addition.
inline constexpr int kKeyBins = 16;

// After the warps' states, shared memory has the bins' totals, then `extra_bytes`, then the bins.
inline constexpr int kExtraAt = kRowSharedBytes + kKeyBins * sizeof(uint64_t);

inline Grid search_grid(int64_t rows, int64_t length, int extra_bytes) {
  int threads = kWarp;
  while (threads < kBlockThreads && threads * int64_t{kKeyBins} < length) {
    threads *= 2;
  }
  // Blocks take turns at rows, if there are more than a grid can have.
  return {Regime::Other, smaller<int64_t>(rows, 1 << 30), threads,
          kExtraAt + extra_bytes + threads * kKeyBins * sizeof(uint64_t)};
}

// How many elements have a higher key than some key, and how many have that one.
struct Tally {
  int64_t higher, equal;
};

template <class T, int kExtraBytes = 0>
class Row {
 public:
  using S = Compute<T>;
  using Key = IndexOf<S>;

  NORMOPS_KERNEL_CODE Row(Source<T> source, int64_t begin, int64_t length, BitsOf<S> flip = 0)
      : source_(source), begin_(begin), length_(length), flip_(flip) {}

  NORMOPS_KERNEL_CODE int64_t length() const { return length_; }
  NORMOPS_KERNEL_CODE T operator[](int64_t index) const { return source_.data[begin_ + index]; }

  NORMOPS_KERNEL_CODE KeyRange<S> ends() const {
    KeyRange<S> range = KeyRange<S>::none();
    in_turns([&](Key key, int64_t /*index*/) { range = merge(range, {key, key}); });
    return merge_team(range, static_cast<int>(blockDim.x));
  }

  NORMOPS_KERNEL_CODE Crossing<S> kth_highest(KeyRange<S> range, int64_t k) const {
    return cross(range, Counts{}, [k](uint64_t /*total*/) { return static_cast<uint64_t>(k); });
  }

  NORMOPS_KERNEL_CODE KeyRange<S> top(int64_t k) const {
    const KeyRange<S> all = ends();
    return {kth_highest(all, k).key, all.high};
  }

  template <class Weights, class GoalOf>
  NORMOPS_KERNEL_CODE Crossing<S> cross(KeyRange<S> range, const Weights& weights,
                                        const GoalOf& goal_of) const {
    uint64_t remaining = 0;
    int shift = 0;
#pragma unroll 1
    do {
      shift = range.shift_for(kKeyBins, kZeroBits);
      fill_bins(range, shift, weights);
      if (remaining == 0) {
        uint64_t total = 0;
        for (int bin = 0; bin < kKeyBins; ++bin) {
          total += totals()[bin];
        }
        remaining = goal_of(total);
      }
      range = range.narrowed(totals(), shift, remaining);
    } while (shift > kZeroBits);
    return {range.high, remaining};
  }

  NORMOPS_KERNEL_CODE int64_t index_of(Key key, int64_t n) const {
    Tally own{};
    int64_t seen = tally_before(key, own).equal;
    if (seen <= n && n < seen + own.equal) {
      in_own_run([&](Key other, int64_t index) {
        if (other == key && seen++ == n) {
          totals()[0] = index;
        }
      });
    }
    __syncthreads();
    return static_cast<int64_t>(totals()[0]);
  }

  // Of the runs before this thread's. `own` gets that of its own.
  NORMOPS_KERNEL_CODE Tally tally_before(Key key, Tally& own) const {
    in_own_run([&](Key other, int64_t /*index*/) {
      own = {own.higher + (other > key ? 1 : 0), own.equal + (other == key ? 1 : 0)};
    });
    auto* tallies = reinterpret_cast<Tally*>(bins());
    tallies[threadIdx.x] = own;
    __syncthreads();
    Tally before{};
    for (unsigned thread = 0; thread < threadIdx.x; ++thread) {
      before = {before.higher + tallies[thread].higher, before.equal + tallies[thread].equal};
    }
    __syncthreads();  // before the bins are used again
    return before;
  }

  // Calls visit(key, index) in order, for one run of the row. The threads' runs are in order too.
  template <class Visit>
  NORMOPS_KERNEL_CODE void in_own_run(const Visit& visit) const {
    const int64_t each = (packs() + blockDim.x - 1) >> (__ffs(static_cast<int>(blockDim.x)) - 1);
    const int64_t first = threadIdx.x * each;
    visit_packs(first, smaller(first + each, packs()), 1, visit);
  }

 private:
  static constexpr int kPack = kPerQuad<T>;
  static constexpr int kBatch = 4;  // packs whose loads are in flight together
  // That end the key of every widened element.
  static constexpr int kZeroBits = sizeof(T) > 2 ? 0 : (std::is_same_v<T, BFloat16> ? 16 : 13);

  static NORMOPS_KERNEL_CODE uint64_t* totals() {
    return reinterpret_cast<uint64_t*>(shared_memory() + kRowSharedBytes);
  }
  static NORMOPS_KERNEL_CODE uint64_t* bins() {
    return reinterpret_cast<uint64_t*>(shared_memory() + kExtraAt + kExtraBytes);
  }

  static NORMOPS_KERNEL_CODE uint64_t weight_of(Key /*key*/, Counts /*weights*/) { return 1; }
  static NORMOPS_KERNEL_CODE uint64_t weight_of(Key key, const Masses<S>& masses) {
    return masses.whole(key);
  }

  template <class Weights>
  NORMOPS_KERNEL_CODE void fill_bins(KeyRange<S> range, int shift, const Weights& weights) const {
    uint64_t* own = bins() + threadIdx.x;
    for (int bin = 0; bin < kKeyBins; ++bin) {
      own[bin * blockDim.x] = 0;
    }
    in_turns([&](Key key, int64_t /*index*/) {
      if (const auto depth = range.template depth_of<BitsOf<S>>(key); depth <= range.width()) {
        own[(depth >> shift) * blockDim.x] += weight_of(key, weights);
      }
    });
    __syncthreads();
    const unsigned team = blockDim.x / kKeyBins;
    const unsigned bin = threadIdx.x / team;
    Sum<uint64_t> sum{0};
    for (unsigned thread = threadIdx.x % team; thread < blockDim.x; thread += team) {
      sum.total += bins()[bin * blockDim.x + thread];
    }
    sum = merge_lanes(sum, static_cast<int>(team));
    if (threadIdx.x % team == 0) {
      totals()[bin] = sum.total;
    }
    __syncthreads();
  }

  // Packs line up with memory, so the first and the last may reach outside the row.
  NORMOPS_KERNEL_CODE int lead_in() const { return skew_of(source_.data, begin_); }
  NORMOPS_KERNEL_CODE int64_t packs() const { return divide_up(lead_in() + length_, kPack); }

  template <class Visit>
  NORMOPS_KERNEL_CODE void in_turns(const Visit& visit) const {
    visit_packs(threadIdx.x, packs(), static_cast<int>(blockDim.x), visit);
  }

  template <class Visit>
  NORMOPS_KERNEL_CODE void visit_packs(int64_t first, int64_t end, int stride,
                                       const Visit& visit) const {
    const auto start_of = [&](int64_t pack) { return pack * kPack - lead_in(); };
    const auto is_whole = [&](int64_t pack) {
      return start_of(pack) >= 0 && start_of(pack) + kPack <= length_;
    };
#pragma unroll 1
    for (int64_t pack = first; pack < end;) {
      const int64_t last = pack + (kBatch - 1) * stride;
      if (last < end && is_whole(pack) && is_whole(last)) {
        Pack<T, kPack> batch[kBatch];
        NORMOPS_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          batch[i] =
              Pack<T, kPack>::template load<true>(source_, begin_ + start_of(pack + i * stride));
        }
        NORMOPS_UNROLL
        for (int i = 0; i < kBatch * kPack; ++i) {
          visit(key_of(widen(batch[i / kPack][i % kPack]), flip_),
                start_of(pack + i / kPack * stride) + i % kPack);
        }
        pack = last + stride;
        continue;
      }
      const int64_t stop = smaller(start_of(pack + 1), length_);
#pragma unroll 1
      for (auto i = larger<int64_t>(start_of(pack), 0); i < stop; ++i) {
        visit(key_of(widen((*this)[i]), flip_), i);
      }
      pack += stride;
    }
  }

  Source<T> source_;
  int64_t begin_, length_;
  BitsOf<S> flip_;
};

}  // namespace normops::cuda
