// One block of candidates for each of many groups of the truncated normal stream, a group in a
// lane.
//
// Philox, a division, a logarithm and a root are too long a chain for the CPU to see past. So each
// stage is a loop of its own.
#pragma once

#include "core/problem.h"
#include "core/truncated_normal.h"
#include "cpu/simd/memory.h"

namespace normops::cpu::NORMOPS_ISA {

// Memory to prefetch on the way: `group_bytes` more of it with each group.
struct Destination {
  const void* first;
  int64_t group_bytes;
};

template <class S>
class CandidateBlocks {
 public:
  using V = Vector<S>;
  using Bits = BitsOf<V>;
  using Number = BitsOf<S>;

  static constexpr int kGroupSize = Stream<S>::kGroupSize;
  // Enough that the second blocks fill several vectors; the values take 8 KB.
  static constexpr int kMostGroups = 512;
  // Every count of groups is rounded up to a multiple of this.
  static constexpr int kStride = 2 * kWidth<V>;

  // Which of some consecutive groups each lane takes. A group fills 16 bytes, and in this order
  // `store_by_group` moves nothing from one such block of a vector to another.
  static NORMOPS_INLINE Bits lanes_from(const Number* groups) {
    Bits in_order;
    std::memcpy(&in_order, groups, sizeof in_order);
    return shuffle<StoringOrder>(in_order, in_order);
  }

  // Group g's block is the one at `origin` plus g's distance, which must not carry out of the
  // counter's lowest word.
  __attribute__((noinline)) void draw(uint64_t key, Counter origin, const Number* groups, int count,
                                      Destination destination) {
    vectors_ = round_up(count, kStride) / kWidth<V>;
    PhiloxBlock<V> blocks[kMostVectors];
    run_philox(blocks, key, origin, groups, destination);
    run_box_muller(blocks);
  }

  // The greatest magnitude among each group's candidates.
  NORMOPS_INLINE V farthest(int vector) const {
    V result = magnitude(drawn_[vector].value[0]);
    unrolled<kGroupSize - 1>([&](int i) NORMOPS_BODY {
      result = larger(result, magnitude(drawn_[vector].value[i + 1]));
    });
    return result;
  }

  NORMOPS_INLINE void store_by_group(S* to) const {
    for (int vector = 0, end = vectors_; vector < end; ++vector, to += kGroupSize * kWidth<V>) {
      auto rows = array_of<kGroupSize>([&](int i) NORMOPS_BODY { return drawn_[vector].value[i]; });
      transpose_blocks<V, kGroupSize>(rows.data());
      unrolled<kGroupSize>([&](int i) NORMOPS_BODY { store(to + i * kWidth<V>, rows[i]); });
    }
  }

 private:
  static constexpr int kMostVectors = kMostGroups / kWidth<V>;
  static constexpr int kParts = kWidth<V> / kWidth<Doubles>;

  struct StoringOrder {
    static constexpr int source(int lane, int width) {
      return lane % kGroupSize * (width / kGroupSize) + lane / kGroupSize;
    }
  };

  // Philox takes 64-bit lanes. Others are spread out and packed again within blocks of 16 bytes,
  // where shuffles are cheapest.
  static NORMOPS_INLINE BitsOf<Doubles> spread(Bits words, [[maybe_unused]] int part) {
    if constexpr (kParts == 2) {
      words = part == 0 ? shuffle<Zip<4, 0>>(words, words) : shuffle<Zip<4, 1>>(words, words);
    }
    return reinterpret<BitsOf<Doubles>>(words);
  }

  static NORMOPS_INLINE Bits pack(const std::array<PhiloxBlock<Doubles>, kParts>& parts, int word) {
    if constexpr (kParts == 2) {
      return to_bits(shuffle<Unzip<4, 0>>(reinterpret<V>(parts[0].word[word]),
                                          reinterpret<V>(parts[1].word[word])));
    } else {
      return parts[0].word[word];
    }
  }

  NORMOPS_INLINE void run_philox(PhiloxBlock<V>* blocks, uint64_t key, Counter origin,
                                 const Number* groups, Destination destination) const {
    constexpr uint32_t kEarlyRounds = 6;  // the first two of which are half constant
    const int vectors = vectors_;
    PhiloxBlock<Doubles> early[kMostVectors][kParts];
    const auto begin = [&](int i) NORMOPS_BODY {
      const Bits lowest = (lanes_from(groups + i * kWidth<V>) << Stream<S>::kGroupShift) +
                          static_cast<uint32_t>(origin.low);
      unrolled<kParts>([&](int part) NORMOPS_BODY {
        const auto block = after_rounds<0, kEarlyRounds>(
            before_rounds<Doubles>(origin, spread(lowest, part)), key);
        unrolled<4>([&](int word) NORMOPS_BODY { early[i][part].word[word] = block.word[word]; });
      });
      prefetch<Cache::L2>(static_cast<const char*>(destination.first),
                          i * kWidth<V> * destination.group_bytes, sizeof(Candidates<V>));
    };
    for (int i = 0; i < vectors; i += 2) {
      begin(i);
      begin(i + 1);
    }
    for (int i = 0; i < vectors; ++i) {
      const auto parts = array_of<kParts>(
          [&](int part) NORMOPS_BODY { return after_rounds<kEarlyRounds>(early[i][part], key); });
      unrolled<4>([&](int word) NORMOPS_BODY { blocks[i].word[word] = pack(parts, word); });
    }
  }

  NORMOPS_INLINE void run_box_muller(const PhiloxBlock<V>* blocks) {
    constexpr int kPairs = kGroupSize / 2;
    const auto each_pair = [vectors = vectors_](const auto& stage) NORMOPS_BODY {
      for (int i = 0; i < vectors; i += 2) {
        unrolled<2 * kPairs>([&](int k) NORMOPS_BODY { stage(i + k / kPairs, k % kPairs); });
      }
    };
    PolarPoint<V> points[kMostVectors][kPairs];
    V radii[kMostVectors][kPairs];
    each_pair([&](int i, int pair)
                  NORMOPS_BODY { points[i][pair] = polar_point(blocks[i], pair); });
    each_pair([&](int i, int pair) NORMOPS_BODY { radii[i][pair] = radius_of(points[i][pair].u); });
    each_pair([&](int i, int pair) NORMOPS_BODY {
      set_pair(drawn_[i], pair, radii[i][pair], points[i][pair].angle);
    });
  }

  Candidates<V> drawn_[kMostVectors];
  int vectors_ = 0;
};

}  // namespace normops::cpu::NORMOPS_ISA
