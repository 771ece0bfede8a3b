// How GroupNorm's two memory layouts are cut into units, chunks and slices.
//
// A unit is what can be normalized alone: a group, or a whole sample when channels are last.
// A chunk is contiguous, and holds the same band of pixels for a range of the unit's channels.
#pragma once

#include "core/kernels.h"
#include "cpu/runtime.h"
#include "cpu/walk/chunk_states.h"

namespace normops::cpu::NORMOPS_ISA {

struct GroupChunk {
  int64_t offset;
  int64_t first_channel, channels;  // within the unit
  int64_t band, pixels;
};

// Which channels the lanes of a slice hold.
template <class V>
struct ChannelLanes {
  using S = ScalarOf<V>;

  int64_t first;
  int count;
  const RowLanes<V>* repeated;  // null if each lane has a channel to itself

  NORMOPS_INLINE V read(const S* per_channel) const {
    if (repeated == nullptr) {
      return load(per_channel + first, count);
    }
    return count == 1 ? splat<V>(per_channel[first])
                      : permute(load(per_channel + first, count), repeated->column());
  }

  NORMOPS_INLINE void add_to(S* per_channel, V sums) const {
    if (count == 1) {
      per_channel[first] += sums[0];
    } else {
      store(per_channel + first, load(per_channel + first, count) + sums, count);
    }
  }
};

template <class V>
class GroupTiling {
 public:
  explicit GroupTiling(const GroupGeometry& geometry)
      : geometry_(geometry),
        unit_groups_(geometry.channels_last ? geometry.groups : 1),
        unit_channels_(unit_groups_ * geometry.channels_per_group()),
        pixel_stride_(geometry.channels_last ? geometry.channels : 1),
        lanes_(in_columns() ? 1 : pixel_stride_),
        band_pixels_(in_columns() ? column_band_pixels(geometry.pixels)
                                  : kMapSteps * lanes_.rows_per_step()),
        bands_(divide_up(geometry.pixels, band_pixels_)),
        chunk_channels_(geometry.channels_last
                            ? unit_channels_
                            : larger<int64_t>(1, band_pixels_ / geometry.pixels)) {}

  int64_t unit_groups() const { return unit_groups_; }
  int64_t unit_channels() const { return unit_channels_; }
  int64_t units_per_sample() const { return geometry_.groups / unit_groups_; }
  int64_t first_channel(int64_t unit) const { return unit * unit_channels_ % geometry_.channels; }
  int64_t bands() const { return bands_; }
  int64_t chunks() const { return bands_ * divide_up(unit_channels_, chunk_channels_); }
  const RowLanes<V>& lanes() const { return lanes_; }

  // Channels-last takes two full passes, so streamed stores have no reads to overlap with, and
  // pay only at twice the usual size.
  template <class T>
  bool streams() const {
    return outgrows_cache(geometry_.elements() * sizeof(T) / (in_columns() ? 2 : 1));
  }

  Workload workload(int64_t samples, size_t workspace_bytes) const {
    return {samples * units_per_sample(), chunks(), unit_channels_ * geometry_.pixels,
            workspace_bytes};
  }

  GroupChunk chunk(int64_t unit, int64_t index) const {
    const int64_t band = index % bands_;
    const int64_t channel = index / bands_ * chunk_channels_;
    const int64_t pixel = band * band_pixels_;
    return {(unit * unit_channels_ + channel) * geometry_.pixels + pixel * pixel_stride_, channel,
            smaller(chunk_channels_, unit_channels_ - channel), band,
            smaller(band_pixels_, geometry_.pixels - pixel)};
  }

  // Calls visit(slice, ChannelLanes) on slices that cover the chunk.
  template <int64_t kRows = kColumnRows, class Visit>
  NORMOPS_INLINE void for_each_slice(const GroupChunk& chunk, const Visit& visit) const {
    if (in_columns()) {
      const Tile tile{chunk.offset, pixel_stride_, 0, chunk.pixels, chunk.channels};
      return for_each_column_slice<V, kRows>(
          tile, [&](const auto& slice, int64_t strip) NORMOPS_BODY {
            visit(slice, ChannelLanes<V>{strip * kWidth<V>, slice.lanes, nullptr});
          });
    }
    for (int64_t channel = 0; channel < chunk.channels; channel += pixel_stride_) {
      visit(RowSlice<V>{lanes_, chunk.offset + channel * geometry_.pixels, 0, chunk.pixels},
            ChannelLanes<V>{chunk.first_channel + channel, lanes_.inner(), &lanes_});
    }
  }

 private:
  bool in_columns() const { return pixel_stride_ >= kWidth<V>; }

  // Each band leaves per-channel sums to be merged, but a small image needs bands to share out.
  static int64_t column_band_pixels(int64_t pixels) {
    constexpr int64_t kBands = 8;
    return kColumnRows * larger<int64_t>(8, smaller<int64_t>(32, pixels / kBands / kColumnRows));
  }

  GroupGeometry geometry_;
  int64_t unit_groups_, unit_channels_, pixel_stride_;
  RowLanes<V> lanes_;
  int64_t band_pixels_, bands_, chunk_channels_;
};

}  // namespace normops::cpu::NORMOPS_ISA
