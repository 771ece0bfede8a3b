// How GroupNorm's two memory layouts are cut into units, chunks and slices.
//
// A unit can be normalized alone: a group, a few small ones, or with channels last a whole sample.
// A chunk is contiguous, and holds the same band of pixels for a range of the unit's channels.
#pragma once

#include "core/kernels.h"
#include "cpu/runtime.h"
#include "cpu/walk/chunk_states.h"
#include "cpu/walk/row_stream.h"

namespace normops::cpu::NORMOPS_ISA {

template <class T>
using GroupBuffers = Buffers<T, T, Rounding::NativeFirst>;

struct GroupChunk {
  int64_t offset;
  int64_t first_channel, channels;  // within the unit
  int64_t band, pixels;
};

// Which channels the lanes of a slice hold: all the same one...
template <class V>
struct OneChannel {
  int64_t channel;

  NORMOPS_INLINE V read(const ScalarOf<V>* per_channel) const {
    return splat<V>(per_channel[channel]);
  }
  NORMOPS_INLINE void add_to(ScalarOf<V>* per_channel, V sums) const {
    per_channel[channel] += sums[0];
  }
};

// ...one each...
template <class V>
struct ChannelStrip {
  int64_t first;
  int count;

  NORMOPS_INLINE V read(const ScalarOf<V>* per_channel) const {
    return load(per_channel + first, count);
  }
  NORMOPS_INLINE void add_to(ScalarOf<V>* per_channel, V sums) const {
    store(per_channel + first, read(per_channel) + sums, count);
  }
};

// ...or a few over and over.
template <class V>
struct RepeatedChannels {
  const PackedLanes<V>& lanes;

  NORMOPS_INLINE V read(const ScalarOf<V>* per_channel) const {
    return permute(load(per_channel, lanes.inner()), lanes.column());
  }
  NORMOPS_INLINE void add_to(ScalarOf<V>* per_channel, V sums) const {
    ChannelStrip<V>{0, lanes.inner()}.add_to(per_channel, sums);
  }
};

template <class T>
class GroupTiling {
  using V = VectorFor<T>;

 public:
  static constexpr int64_t kSliceElements = kMapSteps * kWidth<V>;

  // Where channels come first, a chunk holds up to `chunk_slices` slices' worth of elements.
  GroupTiling(const GroupGeometry& geometry, int64_t chunk_slices)
      : geometry_(geometry),
        unit_groups_(geometry.channels_last ? geometry.groups : groups_per_unit(geometry)),
        unit_channels_(unit_groups_ * geometry.channels_per_group()),
        pixel_stride_(geometry.channels_last ? geometry.channels : 1),
        lanes_(in_columns() ? 1 : pixel_stride_),
        band_pixels_(!geometry.channels_last ? chunk_slices * kSliceElements
                     : in_columns()          ? column_band_pixels(geometry)
                                             : kMapSteps * lanes_.rows_per_step()),
        bands_(divide_up(geometry.pixels, band_pixels_)),
        chunk_channels_(geometry.channels_last || unit_groups_ > 1
                            ? unit_channels_
                            : larger<int64_t>(1, band_pixels_ / geometry.pixels)) {}

  int64_t unit_groups() const { return unit_groups_; }
  int64_t unit_channels() const { return unit_channels_; }
  int64_t units_per_sample() const { return geometry_.groups / unit_groups_; }
  int64_t first_channel(int64_t unit) const { return unit * unit_channels_ % geometry_.channels; }
  int64_t bands() const { return bands_; }
  int64_t chunks() const { return bands_ * divide_up(unit_channels_, chunk_channels_); }

  // Whether a chunk's groups are best measured one after another. With one pixel, they are
  // contiguous in either layout.
  bool groups_are_rows() const {
    return !geometry_.channels_last ||
           (geometry_.pixels == 1 && geometry_.group_elements() <= kSliceElements);
  }

  GroupBuffers<T> buffers(const GroupNormProblem& problem, const void* grad, void* result) const {
    auto io = GroupBuffers<T>::from({{1, geometry_.elements(), 1}, problem.input, grad, result});
    io.ahead = prefetch_distance(unit_channels_ * geometry_.pixels,
                                 /*has_time=*/problem.activation != Activation::None);
    return io;
  }

  Workload workload(int64_t samples, size_t workspace_bytes) const {
    return {samples * units_per_sample(), chunks(), unit_channels_ * geometry_.pixels,
            workspace_bytes};
  }

  GroupChunk chunk(int64_t unit, int64_t index) const {
    const int64_t band = bands_ == 1 ? 0 : index % bands_;
    const int64_t channel = (bands_ == 1 ? index : index / bands_) * chunk_channels_;
    const int64_t pixel = band * band_pixels_;
    return {(unit * unit_channels_ + channel) * geometry_.pixels + pixel * pixel_stride_, channel,
            smaller(chunk_channels_, unit_channels_ - channel), band,
            smaller(band_pixels_, geometry_.pixels - pixel)};
  }

  // Calls visit(slice, channels) on slices that cover the chunk.
  template <int64_t kRows, class Visit>
  NORMOPS_INLINE void for_each_slice(const GroupChunk chunk, const Visit& visit) const {
    if (geometry_.channels_last) {
      return for_each_interleaved_slice<kRows>(chunk, visit);
    }
    const int64_t pixels = geometry_.pixels;
    for (int64_t channel = 0; channel < chunk.channels; ++channel) {
      visit(RowSlice<V>{{}, chunk.offset + channel * pixels, 0, chunk.pixels},
            OneChannel<V>{chunk.first_channel + channel});
    }
  }

  // The same, where channels are known to be last.
  template <int64_t kRows = kColumnRows, class Visit>
  NORMOPS_INLINE void for_each_interleaved_slice(const GroupChunk chunk, const Visit& visit) const {
    if (in_columns()) {
      return for_each_column<kRows>(chunk, visit);
    }
    visit(RowSlice<V, PackedLanes<V>>{lanes_, chunk.offset, 0, chunk.pixels},
          RepeatedChannels<V>{lanes_});
  }

  // Writes io's result all over the chunk. value_for(channels) gives the function of a position.
  template <Activation kActivation, int64_t kRows, class ValueFor>
  NORMOPS_INLINE void write(const GroupChunk chunk, const GroupBuffers<T>& io,
                            const ValueFor& value_for) const {
    constexpr bool kIsCheap = kActivation == Activation::None;
    const auto visit = [&](const auto& slice, const auto& channels) NORMOPS_BODY {
      if constexpr (kIsCheap) {
        write_cheap_slice(slice, io, value_for(channels));
      } else {
        write_slice(slice, io, value_for(channels));
      }
    };
    if constexpr (kIsCheap && std::is_same_v<T, float>) {
      const bool are_short = geometry_.pixels >= kWidth<V> && geometry_.pixels < kLeastAligned<V>;
      if (io.streams && are_short && !geometry_.channels_last) {
        return stream_channels(chunk, io, value_for);
      }
    }
    if constexpr (kIsCheap && GroupBuffers<T>::kStreamsRowByRow) {
      if (io.streams_row_by_row(pixel_stride_)) {
        return for_each_column<1>(chunk, visit);
      }
    }
    // A copy of whole cache lines is about 10% quicker with two streams. That needs enough strips
    // to pay for a band, and few enough for their parameters to stay in the L1 cache.
    if constexpr (kIsCheap && GroupBuffers<T>::kStoresPerLine == 1) {
      if (pixel_stride_ >= 8 * kWidth<V> && pixel_stride_ <= 64 * kWidth<V>) {
        return for_each_column<2>(chunk, visit);
      }
    }
    for_each_slice<kRows>(chunk, visit);
  }

 private:
  bool in_columns() const { return pixel_stride_ >= kWidth<V>; }

  // Channels that are too short to be worth aligning one by one.
  template <class ValueFor>
  NORMOPS_INLINE void stream_channels(const GroupChunk chunk, const GroupBuffers<T>& io,
                                      const ValueFor& value_for) const {
    RowStream<V> out(io.result + chunk.offset, chunk.pixels);
    for (int64_t channel = 0; channel < chunk.channels; ++channel) {
      out.write_row(io, chunk.offset + channel * chunk.pixels,
                    value_for(OneChannel<V>{chunk.first_channel + channel}));
    }
    out.end_last_row();
  }

  template <int64_t kRows, class Visit>
  NORMOPS_INLINE void for_each_column(const GroupChunk chunk, const Visit& visit) const {
    // One name for both widths shows the compiler that the tile is contiguous.
    const Tile tile{chunk.offset, pixel_stride_, 0, chunk.pixels, pixel_stride_};
    for_each_column_slice<V, LastStrip::Partial, kRows>(
        tile, [&](const auto& slice, int64_t strip)
                  NORMOPS_BODY { visit(slice, ChannelStrip<V>{strip * kWidth<V>, slice.lanes}); });
  }

  // Groups of a single slice go together, so that one's square root and divisions overlap with work
  // on the others.
  static int64_t groups_per_unit(const GroupGeometry& geometry) {
    if (geometry.group_elements() > kSliceElements) {
      return 1;
    }
    constexpr int64_t kCachedElements = 2 * kMapSteps * sizeof(V) / sizeof(T);
    int64_t groups = smaller(geometry.groups, kCachedElements / geometry.group_elements());
    while (geometry.groups % groups != 0) {
      --groups;
    }
    return groups;
  }

  // Each band leaves per-channel sums to be merged, but a small image needs bands to share out.
  static int64_t column_band_pixels(const GroupGeometry& geometry) {
    constexpr int64_t kBands = 8;
    constexpr int64_t kLeastElements = 32768;
    const int64_t wanted = larger(geometry.pixels / kBands, kLeastElements / geometry.channels);
    return kColumnRows * larger<int64_t>(8, smaller<int64_t>(64, wanted / kColumnRows));
  }

  GroupGeometry geometry_;
  int64_t unit_groups_, unit_channels_, pixel_stride_;
  PackedLanes<V> lanes_;
  int64_t band_pixels_, bands_, chunk_channels_;
};

}  // namespace normops::cpu::NORMOPS_ISA
