#include "core/truncated_normal.h"

#include "cpu/kernels/entry_points.h"
#include "cpu/runtime.h"
#include "cpu/simd/memory.h"
#include "cpu/simd/shuffle.h"

namespace normops::cpu::NORMOPS_ISA {
namespace {

// Draws consecutive groups of the stream, a group in each lane.
//
// Five groups in six keep their whole first block. The others are gathered into full vectors
// again for their second, and the very few that need more, or come near the bound, are left to
// the scalar definition.
template <class S>
class GroupBatch {
 public:
  static constexpr int kGroupSize = Stream<S>::kGroupSize;
  // Enough that the second blocks fill several vectors; the values take 8 KB.
  static constexpr int kMostGroups = 512;

  GroupBatch(uint64_t key, Counter first, int groups) : key_(key), first_(first) {
    const auto numbers_from = [](int group) NORMOPS_BODY {
      return reinterpret<Bits>(lane_numbers<V>() + group);
    };
    // Ten rounds of Philox, then a logarithm and a root, are too long a chain for the CPU to see
    // past. So they are two loops, each over two vectors at a time.
    constexpr int kStride = 2 * kWidth<V>;
    std::array<PhiloxBlock<V>, 2> blocks[kMostGroups / kStride];
    for (int group = 0; group < groups; group += kStride) {
      blocks[group / kStride] = {block_of(numbers_from(group), 0),
                                 block_of(numbers_from(group + kWidth<V>), 0)};
    }
    int short_count = 0;
    const auto keep = [&](int group, const Candidates<V>& drawn) NORMOPS_BODY {
      store_by_group(values_ + group * kGroupSize, drawn);
      short_count += store_selected(short_groups_ + short_count, numbers_from(group),
                                    farthest(drawn) > Stream<S>::kBound - Stream<S>::kDoubt);
    };
    for (int group = 0; group < groups; group += kStride) {
      const Candidates<V> first_half = candidates(blocks[group / kStride][0]);
      const Candidates<V> second_half = candidates(blocks[group / kStride][1]);
      keep(group, first_half);
      keep(group + kWidth<V>, second_half);
    }
    for (int i = 0; i < short_count; i += kWidth<V>) {
      complete(short_groups_ + i, lanes_for<V>(short_count - i));
    }
  }

  const S* values() const { return values_; }

 private:
  using V = Vector<S>;
  using Bits = BitsOf<V>;

  NORMOPS_INLINE PhiloxBlock<V> block_of(Bits groups, uint32_t step) const {
    return philox<V>(key_, first_, (groups << Stream<S>::kGroupShift) + step);
  }

  static NORMOPS_INLINE V farthest(const Candidates<V>& drawn) {
    V result{};
    for (const V& value : drawn.value) {
      result = larger(result, magnitude(value));
    }
    return result;
  }

  static NORMOPS_INLINE void store_by_group(S* to, Candidates<V> drawn) {
    interleave(drawn.value);
    for (int i = 0; i < kGroupSize; ++i) {
      store(to + i * kWidth<V>, drawn.value[i]);
    }
  }

  // Fills up `count` groups from their first two blocks.
  void complete(const BitsOf<S>* groups, int count) {
    Bits numbers{};
    Candidates<V> first_block;
    S by_group[kGroupSize * kWidth<V>];
    for (int lane = 0; lane < kWidth<V>; ++lane) {
      const BitsOf<S> group = groups[smaller(lane, count - 1)];
      std::memcpy(by_group + lane * kGroupSize, values_ + group * kGroupSize,
                  sizeof(Candidates<S>));
    }
    std::memcpy(&numbers, groups, sizeof numbers);
    const Candidates<V> second_block = candidates(block_of(numbers, 1));
    std::memcpy(&first_block, by_group, sizeof first_block);
    deinterleave(first_block.value);

    Candidates<V> kept{};
    IndexOf<V> filled{};
    V clearance = splat<V>(1);
    for (const Candidates<V>& block : {first_block, second_block}) {
      for (const V& value : block.value) {
        offer(kept, filled, value);
        clearance = smaller(clearance, distance_to_bound(value));
      }
    }

    store_by_group(by_group, kept);
    for (int lane = 0; lane < count; ++lane) {
      S* group = values_ + groups[lane] * kGroupSize;
      if (filled[lane] >= kGroupSize && clearance[lane] >= Stream<S>::kDoubt) {
        std::memcpy(group, by_group + lane * kGroupSize, sizeof(Candidates<S>));
      } else {
        const Counter counter = first_.advanced(groups[lane], Stream<S>::kGroupShift);
        std::memcpy(group, draw_group<S>(key_, counter).value, sizeof(Candidates<S>));
      }
    }
  }

  uint64_t key_;
  Counter first_;
  alignas(V) S values_[kMostGroups * kGroupSize];
  BitsOf<S> short_groups_[kMostGroups + kWidth<V>]{};  // read and written in whole vectors
};

// Writes `count` values, from element `position` of the stream on.
template <class T>
void fill(T* output, uint64_t position, int64_t count, const TruncatedNormalArgs& args) {
  using V = VectorFor<T>;
  using Batch = GroupBatch<Compute<T>>;
  const V mean = round_to<T>(splat<V>(args.mean));
  const V deviation = round_to<T>(splat<V>(args.std));
  const Counter origin{args.counter[0], args.counter[1]};
  while (count > 0) {
    const auto skipped = static_cast<int64_t>(position % Batch::kGroupSize);
    const int64_t taken = smaller(count, Batch::kMostGroups * Batch::kGroupSize - skipped);
    const Batch batch(*args.key,
                      origin.advanced(position / Batch::kGroupSize, Stream<V>::kGroupShift),
                      static_cast<int>(divide_up(skipped + taken, Batch::kGroupSize)));
    for (int64_t i = 0; i < taken; i += kWidth<V>) {
      const int lanes = lanes_for<V>(taken - i);
      const V z = round_to<T>(load(batch.values() + skipped + i, lanes));
      store(output + i, round_to<T>(z * deviation) + mean, lanes);
    }
    output += taken;
    position += taken;
    count -= taken;
  }
}

}  // namespace

void truncated_normal(const TruncatedNormalArgs& args) {
  constexpr int64_t kCost = 4;  // of a value, in elements of the memory-bound ops
  with_dtype(args.dtype, [&](auto element) {
    auto* output = static_cast<decltype(element)*>(args.output);
    parallel_for(args.count, kCost, [&](int64_t begin, int64_t end) {
      fill(output + begin, args.offset + begin, end - begin, args);
    });
  });
}

}  // namespace normops::cpu::NORMOPS_ISA
