// The extrema of contiguous rows, found on the elements' bits. That takes three integer
// instructions a vector for both ends and NaN, and converts no 16-bit element. An index is sought
// only in the block that won.
#pragma once

#include <algorithm>

#include "core/kernels.h"
#include "cpu/kernels/extrema_bits.h"
#include "cpu/runtime.h"
#include "cpu/walk/slice.h"

namespace normops::cpu::NORMOPS_ISA {

// Rows must hold at least one vector's worth of bytes.
template <class T>
class RowExtrema {
 public:
  RowExtrema(const Geometry& geometry, const T* input, const ExtremeResult* ends, int end_count)
      : rows_(geometry.outer),
        length_(geometry.reduced),
        input_(input),
        ends_(ends),
        end_count_(end_count) {}

  void run() const {
    const int64_t chunks = divide_up(length_, kChunk);
    if (chunks == 1) {
      // A search waits for the merge across its row's lanes, and meanwhile there are other rows.
      const int64_t batch = std::clamp<int64_t>(kBatchLines * kBlock / length_, 1, kBatchLines);
      return parallel_for(rows_, length_, [&](int64_t begin, int64_t end) {
        for (int64_t first = begin; first < end; first += batch) {
          const int64_t count = smaller(batch, end - first);
          Leaders leaders[kBatchLines];
          for (int64_t i = 0; i < count; ++i) {
            leaders[i] = scan(first + i, 0, length_);
          }
          for (int64_t i = 0; i < count; ++i) {
            emit(first + i, leaders[i]);
          }
        }
      });
    }
    const auto fold = [&](int64_t row, int64_t chunk, void* workspace) {
      const int64_t first = chunk * kChunk;
      static_cast<Leaders*>(workspace)[chunk] = scan(row, first, smaller(first + kChunk, length_));
    };
    const auto finish = [&](int64_t row, void* workspace) {
      auto* leaders = static_cast<Leaders*>(workspace);
      for (int64_t chunk = 1; chunk < chunks; ++chunk) {
        leaders[0].challenge(leaders[chunk]);
      }
      emit(row, leaders[0]);
    };
    run_phases({rows_, chunks, length_, chunks * sizeof(Leaders)},
               {nullptr, fold, finish, nullptr});
  }

 private:
  // A key orders elements as an integer. For the maximum it is the magnitude's bits, complemented
  // if the element is negative; for the minimum, if it is positive. NaN has the highest key.
  using Word = typename ElementBits<T>::Word;
  using Key = typename ElementBits<T>::Key;
  using Words = Vector<Word>;
  using Keys = Vector<Key>;

  static constexpr int64_t kLanes = kWidth<Words>;
  // The price of merging lanes once more, against that of searching a longer block.
  static constexpr int64_t kBlock = 32 * kLanes;
  static constexpr int64_t kChunk = 32768;
  static constexpr Key kMagnitude = ElementBits<T>::kMagnitude;
  static constexpr Word kSign = ElementBits<T>::kSign;
  static constexpr Key kInfinity = ElementBits<T>::kInfinity;
  static constexpr Key kNan = kMagnitude;

  // The first block that holds the best key so far.
  struct Leader {
    Key key;
    int64_t block;

    NORMOPS_INLINE void challenge(Leader later) {
      // The two zeros, 0 and ~0, tie.
      const bool beaten = later.key + Key{later.key < 0} > key + Key{key < 0};
      key = beaten ? later.key : key;
      block = beaten ? later.block : block;
    }
  };

  struct Leaders {
    Leader minimum, maximum;

    NORMOPS_INLINE void challenge(const Leaders& later) {
      minimum.challenge(later.minimum);
      maximum.challenge(later.maximum);
    }
  };

  template <int kDistance = kLanes / 2>
  static NORMOPS_INLINE Key highest_lane(Keys keys) {
    if constexpr (kDistance == 0) {
      return keys[0];
    } else {
      return highest_lane<kDistance / 2>(higher(keys, shuffle<Butterfly<kDistance>>(keys, keys)));
    }
  }

  static NORMOPS_INLINE Words words_at(const T* from) {
    Words words;
    std::memcpy(&words, from, sizeof words);
    return words;
  }

  // Between them, these three hold the ends of both signs.
  struct Bounds {
    Keys signed_high;
    Words low, high;

    static NORMOPS_INLINE Bounds of(Words words) {
      return {reinterpret<Keys>(words), words, words};
    }

    NORMOPS_INLINE Bounds with(Bounds other) const {
      return {higher(signed_high, other.signed_high), lower(low, other.low),
              higher(high, other.high)};
    }

    NORMOPS_INLINE Leaders leaders(int64_t block) const {
      const Keys most_positive = signed_high;                      // negative if there is none
      const auto most_negative = reinterpret<Keys>(high ^ kSign);  // likewise
      const Keys least = ~(reinterpret<Keys>(low) & kMagnitude);
      const Keys nan = higher(most_positive, most_negative) > kInfinity ? Keys{} + kNan : least;
      return {{highest_lane(higher(most_negative < 0 ? least : most_negative, nan)), block},
              {highest_lane(higher(most_positive < 0 ? least : most_positive, nan)), block}};
    }
  };

  // A short remainder joins the block before it, and saves a merge.
  static NORMOPS_INLINE int64_t block_end(int64_t block, int64_t end) {
    return end - block < kBlock + kBlock / 2 ? end : block + kBlock;
  }

  static NORMOPS_INLINE void prefetch_past(const T* row, int64_t element) {
    prefetch<Cache::L1>(row, element + 8192 / int64_t{sizeof(T)});
  }

  // The first and last vectors of a block may overlap the aligned ones between them, which changes
  // no result. Loads that span two cache lines took 30% longer.
  NORMOPS_INLINE Leaders scan_block(const T* row, int64_t first, int64_t end) const {
    Bounds bounds = Bounds::of(words_at(row + end - kLanes));
    int64_t next = first;
    const int64_t skew = elements_past_multiple<sizeof(Words)>(row + first);
    if (skew != 0 && first + kLanes < end) {
      bounds = bounds.with(Bounds::of(words_at(row + first)));
      prefetch_past(row, first);
      next += kLanes - skew;
    }
    for (; next + 4 * kLanes <= end; next += 4 * kLanes) {
      const auto of = [&](int64_t i) NORMOPS_BODY {
        if (i * sizeof(Words) % 64 == 0) {
          prefetch_past(row, next + i * kLanes);
        }
        return Bounds::of(words_at(row + next + i * kLanes));
      };
      bounds = bounds.with(of(0).with(of(1)).with(of(2).with(of(3))));
    }
    for (; next + kLanes < end; next += kLanes) {
      prefetch_past(row, next);  // a few missed lines in each block cost a third of the speed
      bounds = bounds.with(Bounds::of(words_at(row + next)));
    }
    return bounds.leaders(first);
  }

  NORMOPS_INLINE Leaders scan(int64_t row, int64_t first, int64_t end) const {
    const Leader nobody{~kMagnitude, first};
    Leaders leaders{nobody, nobody};
    for (int64_t block = first; block < end; block = block_end(block, end)) {
      leaders.challenge(scan_block(input_ + row * length_, block, block_end(block, end)));
    }
    return leaders;
  }

  static NORMOPS_INLINE Word bits_of(Key key, bool is_minimum) {
    return static_cast<Word>((key < 0 ? ~key : key) | ((key < 0) != is_minimum ? kSign : 0));
  }

  // The block's first element that ties with `bits`. The search runs backwards to the start: an
  // early exit is mispredicted, and cost twice as much in rows of 256.
  NORMOPS_INLINE int64_t locate(const T* row, int64_t block, Word bits) const {
    const Word size = bits & kMagnitude;
    const Word compared = size == 0 || size == kNan ? kMagnitude : kMagnitude | kSign;
    const Word least = size == kNan ? kInfinity + 1 : bits & compared;
    const Word span = size == kNan ? kMagnitude - least : 0;
    const int64_t end = block_end(block, length_);
    const int64_t first = smaller(block, end - kLanes);
    // Counted back from the last element, so that the earliest is the highest.
    const Keys last_vector =
        from_lanes<Keys>([](int lane) { return static_cast<Key>(kLanes - 1 - lane); });
    const auto mark = [&](Keys found, int64_t at, Keys distances) NORMOPS_BODY {
      return (words_at(row + at) & compared) - least <= span ? distances : found;
    };
    Keys found{};
    Keys distances = last_vector;
    for (int64_t at = end - kLanes; at > first; at -= kLanes, distances += Key{kLanes}) {
      found = mark(found, at, distances);
    }
    found = mark(found, first, last_vector + static_cast<Key>(end - kLanes - first));
    return end - 1 - highest_lane(found);
  }

  NORMOPS_INLINE void emit(int64_t row, const Leaders& leaders) const {
    const T* elements = input_ + row * length_;
    for (int i = 0; i < end_count_; ++i) {
      const ExtremeResult& end = ends_[i];
      const Leader leader = end.is_minimum ? leaders.minimum : leaders.maximum;
      const Word bits = bits_of(leader.key, end.is_minimum);
      T value = reinterpret<T>(bits);
      if (end.indices != nullptr) {
        end.indices[row] = locate(elements, leader.block, bits);
        value = elements[end.indices[row]];
      }
      static_cast<T*>(end.values)[row] = value;
    }
  }

  int64_t rows_, length_;
  const T* input_;
  const ExtremeResult* ends_;
  int end_count_;
};

}  // namespace normops::cpu::NORMOPS_ISA
