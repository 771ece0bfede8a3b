// How GroupNorm's two memory layouts are cut into units and chunks.
//
// A unit can be normalized alone: a group, a few small ones, or with channels last a whole sample.
// A chunk is contiguous, and holds the same band of pixels for a range of the unit's channels.
#pragma once

#include "core/kernels.h"
#include "cpu/runtime.h"
#include "cpu/walk/chunk_states.h"

namespace normops::cpu::NORMOPS_ISA {

template <class T>
using GroupBuffers = Buffers<T, T, Rounding::NativeFirst>;

struct GroupChunk {
  int64_t offset;
  int64_t first_channel, channels;  // within the unit
  int64_t band, pixels;

  // Some of its pixels, where channels are last.
  GroupChunk with_pixels(int64_t first, int64_t count) const {
    return {offset + first * channels, first_channel, channels, band, count};
  }
};

// For channels that are last, and too few to fill a vector.
template <class V>
PackedLanes<V> packed_channels(const GroupGeometry& geometry) {
  return PackedLanes<V>(geometry.channels < kWidth<V> ? geometry.channels : 1);
}

template <class T>
class GroupTiling {
  using V = VectorFor<T>;

 public:
  static constexpr int64_t kSliceElements = kMapSteps * kWidth<V>;

  // Where channels come first, a chunk holds up to `chunk_slices` slices' worth of elements.
  GroupTiling(const GroupGeometry& geometry, int64_t chunk_slices)
      : geometry_(geometry),
        unit_groups_(geometry.channels_last ? geometry.groups
                                            : groups_per_unit(geometry, chunk_slices)),
        unit_channels_(unit_groups_ * geometry.channels_per_group()),
        pixel_stride_(geometry.channels_last ? geometry.channels : 1),
        band_pixels_(geometry.channels_last ? interleaved_band_pixels(geometry)
                                            : chunk_slices * kSliceElements),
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
    // With wider elements, even an activation waits for memory.
    const bool is_busy = problem.activation != Activation::None && sizeof(T) == 2;
    io.ahead = io.prefetch_distance(unit_channels_ * geometry_.pixels, is_busy);
    return io;
  }

  Workload workload(int64_t samples, size_t workspace_bytes) const {
    // A ChannelRun reads past the last channel.
    return {samples * units_per_sample(), chunks(), unit_channels_ * geometry_.pixels,
            workspace_bytes + sizeof(V)};
  }

  GroupChunk chunk(int64_t unit, int64_t index) const {
    const int64_t band = bands_ == 1 ? 0 : index % bands_;
    const int64_t channel = (bands_ == 1 ? index : index / bands_) * chunk_channels_;
    const int64_t pixel = band * band_pixels_;
    return {(unit * unit_channels_ + channel) * geometry_.pixels + pixel * pixel_stride_, channel,
            smaller(chunk_channels_, unit_channels_ - channel), band,
            smaller(band_pixels_, geometry_.pixels - pixel)};
  }

 private:
  // Small groups go together, so that one's square root and divisions overlap with work on the
  // others: up to 30% faster. Such a unit is one chunk, of no more than one thread would take.
  static int64_t groups_per_unit(const GroupGeometry& geometry, int64_t chunk_slices) {
    if (geometry.pixels > chunk_slices * kSliceElements) {
      return 1;
    }
    int64_t groups =
        std::clamp<int64_t>(kElementsPerThread / geometry.group_elements(), 1, geometry.groups);
    while (geometry.groups % groups != 0) {
      --groups;
    }
    return groups;
  }

  static int64_t interleaved_band_pixels(const GroupGeometry& geometry) {
    if (geometry.channels < kWidth<V>) {
      return kMapSteps * packed_channels<V>(geometry).rows_per_step();
    }
    // Each band leaves per-channel sums to be merged, but a small image needs bands to share out.
    constexpr int64_t kBands = 8;
    constexpr int64_t kLeastElements = 32768;
    const int64_t wanted = larger(geometry.pixels / kBands, kLeastElements / geometry.channels);
    return kColumnRows * larger<int64_t>(8, smaller<int64_t>(64, wanted / kColumnRows));
  }

  GroupGeometry geometry_;
  int64_t unit_groups_, unit_channels_, pixel_stride_;
  int64_t band_pixels_, bands_, chunk_channels_;
};

}  // namespace normops::cpu::NORMOPS_ISA
