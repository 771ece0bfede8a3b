#include <algorithm>

#include "cpu/kernels/backend.h"
#include "cpu/kernels/candidate_blocks.h"
#include "cpu/runtime.h"
#include "cpu/simd/selected.h"
#include "cpu/stages/write.h"

namespace normops::cpu::NORMOPS_ISA {
namespace {

// Draws consecutive groups of the stream.
//
// Five groups in six keep their whole first block. The others are gathered into full vectors
// again for their second, and the very few that need more, or come near the bound, are left to
// the scalar definition.
template <class S>
class GroupBatch {
  using Blocks = CandidateBlocks<S>;

 public:
  static constexpr int kGroupSize = Blocks::kGroupSize;
  static constexpr int kMostGroups = Blocks::kMostGroups;

  // Fetching the destination meanwhile saves up to a tenth of the time.
  GroupBatch(uint64_t key, Counter first, int groups, Destination destination)
      : key_(key), first_(first) {
    // Lanes differ in the counter's lowest word alone, which wraps in one batch of 32768 at most.
    const auto steps = static_cast<uint32_t>(groups) << Stream<S>::kGroupShift;
    if (static_cast<uint32_t>(first.low) <= UINT32_MAX - steps) {
      draw_in_lanes(groups, destination);
      return;
    }
    for (int group = 0; group < groups; ++group) {
      draw_alone(group);
    }
  }

  const S* values() const { return values_; }

 private:
  using V = Vector<S>;
  using Number = typename Blocks::Number;

  static constexpr S kSurelyKept = Stream<S>::kBound - Stream<S>::kDoubt;
  static constexpr S kSurelyRejected = Stream<S>::kBound + Stream<S>::kDoubt;
  static constexpr auto kEveryGroup = [] {
    std::array<Number, kMostGroups> numbers{};
    for (int group = 0; group < kMostGroups; ++group) {
      numbers[group] = group;
    }
    return numbers;
  }();

  __attribute__((noinline)) void draw_alone(uint64_t group) {
    const Candidates<S> drawn = draw_group<S>(key_, first_.advanced(group, Stream<S>::kGroupShift));
    std::memcpy(values_ + group * kGroupSize, drawn.value, sizeof drawn);
  }

  void draw_in_lanes(int groups, Destination destination) {
    Blocks blocks;
    blocks.draw(key_, first_, kEveryGroup.data(), groups, destination);
    blocks.store_by_group(values_);

    Number short_groups[kMostGroups + Blocks::kStride];
    const int count = list_short(short_groups, blocks, groups);
    std::fill_n(short_groups + count, Blocks::kStride, 0);
    blocks.draw(key_, first_.plus(1), short_groups, count, {destination.first, 0});
    alignas(V) S second_blocks[kMostGroups * kGroupSize];
    blocks.store_by_group(second_blocks);
    for (int i = 0; i < count; ++i) {
      complete(short_groups[i], second_blocks + i * kGroupSize);
    }
  }

  // Lists the groups that may lose a candidate, and returns how many they are.
  static NORMOPS_INLINE int list_short(Number* list, const Blocks& blocks, int groups) {
    int count = 0;
    // Loads may wait for a store whose address depends on the data, so two vectors go together.
    for (int first = 0; first < groups; first += Blocks::kStride) {
      const auto is_short = array_of<2>(
          [&](int i) NORMOPS_BODY { return blocks.farthest(first / kWidth<V> + i) > kSurelyKept; });
      const auto packed = array_of<2>([&](int i) NORMOPS_BODY {
        const auto numbers = Blocks::lanes_from(kEveryGroup.data() + i * kWidth<V>);
        return pack_selected(numbers + static_cast<Number>(first), is_short[i]);
      });
      unrolled<2>([&](int i) NORMOPS_BODY {
        std::memcpy(list + count, &packed[i], sizeof packed[i]);
        count += count_selected(is_short[i]);
      });
    }
    return count;
  }

  NORMOPS_INLINE void complete(Number group, const S* second_block) {
    using Both = Vector<S, 2 * kGroupSize>;
    S* values = values_ + group * kGroupSize;
    const Both offered = load_blocks(values, second_block);
    // Plain casts: an instance of `reinterpret` for these would differ between instruction sets.
    using BothBits = Vector<Number, 2 * kGroupSize>;
    const auto magnitudes =
        reinterpret_cast<Both>(reinterpret_cast<BothBits>(offered) & ~Format<S>::kSign);
    const auto is_kept = magnitudes <= kSurelyKept;
    const int kept = count_selected(is_kept);
    if (kept < kGroupSize || kept != count_selected(magnitudes < kSurelyRejected)) {
      return draw_alone(group);
    }
    const Both packed = pack_selected(offered, is_kept);
    std::memcpy(values, &packed, sizeof(Candidates<S>));
  }

  uint64_t key_;
  Counter first_;
  alignas(V) S values_[kMostGroups * kGroupSize];
};

// Writes `count` values, from element `position` of the stream on.
template <class T>
void fill(T* output, uint64_t position, int64_t count, const TruncatedNormalArgs& args) {
  using V = VectorFor<T>;
  using Batch = GroupBatch<Compute<T>>;
  const V mean = widen<T>(narrow<T>(splat<V>(args.mean)));
  const V deviation = widen<T>(narrow<T>(splat<V>(args.std)));
  const Counter origin{args.counter[0], args.counter[1]};
  while (count > 0) {
    const auto skipped = static_cast<int64_t>(position % Batch::kGroupSize);
    const int64_t taken = smaller(count, Batch::kMostGroups * Batch::kGroupSize - skipped);
    const Batch batch(*args.key,
                      origin.advanced(position / Batch::kGroupSize, Stream<V>::kGroupShift),
                      static_cast<int>(divide_up(skipped + taken, Batch::kGroupSize)),
                      {output, Batch::kGroupSize * sizeof(T)});
    const Inputs<Compute<T>, Absent> drawn{batch.values() + skipped, nullptr};
    write_run</*kInAnyOrder=*/true>(
        drawn, output, taken, Storing::Plain, [](int64_t /*next*/, int64_t /*count*/) {},
        [&](Element<V> z, Place /*place*/)
            NORMOPS_BODY { return round_to<T>(round_to<T>(z.x) * deviation) + mean; });
    output += taken;
    position += taken;
    count -= taken;
  }
}

}  // namespace

template <>
void Backend::run(const TruncatedNormalArgs& args) {
  constexpr int64_t kCost = 4;  // of a value, in elements of the memory-bound ops
  with_dtype(args.dtype, [&](auto element) {
    auto* output = static_cast<decltype(element)*>(args.output);
    parallel_for(args.count, kCost, [&](int /*worker*/, Range range) {
      fill(output + range.begin, args.offset + range.begin, range.size(), args);
    });
  });
}

}  // namespace normops::cpu::NORMOPS_ISA
