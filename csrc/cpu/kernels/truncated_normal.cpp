#include "core/truncated_normal.h"

#include "cpu/kernels/entry_points.h"
#include "cpu/runtime.h"
#include "cpu/walk/write_slice.h"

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
    // Lanes differ in the counter's lowest word alone, which wraps in one batch of 32768 at most.
    const auto steps = static_cast<uint32_t>(groups) << Stream<S>::kGroupShift;
    if (static_cast<uint32_t>(first.low) <= UINT32_MAX - steps) {
      draw_in_lanes(groups);
      return;
    }
    for (int group = 0; group < groups; ++group) {
      draw_alone(group);
    }
  }

  const S* values() const { return values_; }

 private:
  using V = Vector<S>;
  using Bits = BitsOf<V>;

  static constexpr int kStride = 2 * kWidth<V>;

  __attribute__((noinline)) void draw_alone(uint64_t group) {
    const Candidates<S> drawn = draw_group<S>(key_, first_.advanced(group, Stream<S>::kGroupShift));
    std::memcpy(values_ + group * kGroupSize, drawn.value, sizeof drawn);
  }

  void draw_in_lanes(int groups) {
    const auto numbers_from = [](int group) NORMOPS_BODY {
      return reinterpret<Bits>(lane_numbers<V>() + group);
    };
    int short_count = 0;
    draw(groups, 0, numbers_from, [&](int group, const Candidates<V>& drawn) NORMOPS_BODY {
      store_by_group(values_ + group * kGroupSize, drawn);
      short_count += store_selected(short_groups_ + short_count, numbers_from(group),
                                    farthest(drawn) > Stream<S>::kBound - Stream<S>::kDoubt);
    });

    // Gathered well before `complete` loads them as vectors, which would wait for these stores.
    alignas(V) S first_blocks[kMostGroups * kGroupSize];
    for (int index = 0; index < round_up(short_count, kWidth<V>); ++index) {
      std::memcpy(first_blocks + index * kGroupSize,
                  values_ + short_groups_[smaller(index, short_count - 1)] * kGroupSize,
                  sizeof(Candidates<S>));
    }

    const auto short_numbers_from = [&](int index) NORMOPS_BODY {
      Bits numbers;
      std::memcpy(&numbers, short_groups_ + index, sizeof numbers);
      return numbers;
    };
    Candidates<V> second_blocks[kMostGroups / kWidth<V>];
    draw(short_count, 1, short_numbers_from,
         [&](int index, const Candidates<V>& drawn) NORMOPS_BODY {
           unrolled<kGroupSize>([&](int i) NORMOPS_BODY {
             second_blocks[index / kWidth<V>].value[i] = drawn.value[i];
           });
         });
    for (int index = 0; index < short_count; index += kWidth<V>) {
      complete(short_groups_ + index, lanes_for<V>(short_count - index),
               first_blocks + index * kGroupSize, second_blocks[index / kWidth<V>]);
    }
  }

  // Block `step` of each lane's group.
  NORMOPS_INLINE PhiloxBlock<V> blocks_of(Bits groups, uint32_t step) const {
    using Wide = Vector<double>;
    const Bits lowest =
        (groups << Stream<S>::kGroupShift) + (static_cast<uint32_t>(first_.low) + step);
    if constexpr (kIsFloat32<S>) {
      // Spread out and packed again within blocks of 16 bytes, where shuffles are cheapest.
      const auto from_spread = [&](Bits spread) NORMOPS_BODY {
        return reinterpret<std::array<V, 4>>(
            philox_wide<Wide>(key_, first_, reinterpret<BitsOf<Wide>>(spread)));
      };
      const auto lower = from_spread(shuffle<Zip<4, 0>>(lowest, lowest));
      const auto upper = from_spread(shuffle<Zip<4, 1>>(lowest, lowest));
      PhiloxBlock<V> block;
      unrolled<4>([&](int i) NORMOPS_BODY {
        block.word[i] = to_bits(shuffle<Unzip<4, 0>>(lower[i], upper[i]));
      });
      return block;
    } else {
      return philox_wide<Wide>(key_, first_, lowest);
    }
  }

  // Calls take(i, candidates) for block `step` of the groups numbers_from(i), a vector's worth at a
  // time, up to `count` or a little beyond.
  //
  // Ten rounds of Philox, then a logarithm, then a root are too long a chain for the CPU to see
  // past. So they are three loops, each over two vectors at a time.
  template <class NumbersFrom, class Take>
  NORMOPS_INLINE void draw(int count, uint32_t step, const NumbersFrom& numbers_from,
                           const Take& take) const {
    const int strides = divide_up(count, kStride);
    std::array<PhiloxBlock<V>, 2> blocks[kMostGroups / kStride];
    for (int i = 0; i < strides; ++i) {
      blocks[i] = {blocks_of(numbers_from(i * kStride), step),
                   blocks_of(numbers_from(i * kStride + kWidth<V>), step)};
    }
    std::array<PolarPoints<V>, 2> points[kMostGroups / kStride];
    for (int i = 0; i < strides; ++i) {
      points[i] = {polar_points(blocks[i][0]), polar_points(blocks[i][1])};
    }
    for (int i = 0; i < strides; ++i) {
      const Candidates<V> first_half = candidates(points[i][0]);
      const Candidates<V> second_half = candidates(points[i][1]);
      take(i * kStride, first_half);
      take(i * kStride + kWidth<V>, second_half);
    }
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

  // Fills up `count` groups from their first two blocks. `by_group` holds the first, and is reused.
  void complete(const BitsOf<S>* groups, int count, S* by_group,
                const Candidates<V>& second_block) {
    Candidates<V> first_block;
    unrolled<kGroupSize>(
        [&](int i) NORMOPS_BODY { first_block.value[i] = load(by_group + i * kWidth<V>); });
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
        draw_alone(groups[lane]);
      }
    }
  }

  uint64_t key_;
  Counter first_;
  alignas(V) S values_[kMostGroups * kGroupSize];
  BitsOf<S> short_groups_[kMostGroups]{};  // read and written in whole vectors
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
    const Buffers<Compute<T>, T> io{batch.values() + skipped, nullptr, output};
    write_slice(RowSlice<V>{{}, 0, 0, taken}, io, [&](Position at) NORMOPS_BODY {
      return round_to<T>(round_to<T>(io.source_at(at)) * deviation) + mean;
    });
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
