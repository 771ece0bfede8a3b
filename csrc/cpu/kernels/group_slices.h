// Passing over one of GroupNorm's chunks: in which slices, and with which channels in their lanes.
#pragma once

#include "cpu/kernels/alternate_channels.h"
#include "cpu/kernels/channel_lanes.h"
#include "cpu/kernels/group_tiling.h"
#include "cpu/walk/batch.h"
#include "cpu/walk/row_by_row.h"
#include "cpu/walk/row_stream.h"

namespace normops::cpu::NORMOPS_ISA {

template <class T>
class GroupSlices {
  using V = VectorFor<T>;

 public:
  explicit GroupSlices(const GroupGeometry& geometry)
      : geometry_(geometry), lanes_(packed_channels<V>(geometry)), runs_(geometry.pixels) {}

  // Calls visit(slice, channels, buffers) on slices that cover the chunk, for sums by channel.
  // With an activation, it may also write the result at their positions.
  template <Activation kActivation, class SumIo, class Visit>
  NORMOPS_INLINE void for_each(const GroupChunk chunk, const SumIo& io, const Visit& visit) const {
    if (geometry_.channels_last) {
      for_each_interleaved<kPairedRows<kActivation>>(
          chunk, [&](const auto& slice, const auto& channels)
                     NORMOPS_BODY { visit(slice, channels, io); });
    } else if (geometry_.pixels <= kWidth<V>) {
      for_each_transposed<kActivation>(chunk, io, visit);
    } else {
      const auto visit_batch = [&](const RowBatch<V> batch, int64_t first) NORMOPS_BODY {
        visit(batch, ChannelStrip<V>{chunk.first_channel + first, batch.lines}, io);
      };
      for_each_row_batch<V>(chunk.offset, geometry_.pixels, chunk.pixels, chunk.channels,
                            RowBatch<V>::kMostLines, visit_batch);
    }
  }

  // Calls visit(slice, channels) likewise, where channels are known to be last.
  template <int64_t kRows = kColumnRows, class Visit>
  NORMOPS_INLINE void for_each_interleaved(const GroupChunk chunk, const Visit& visit,
                                           LastStrip last = LastStrip::Overlapping) const {
    if (geometry_.channels >= kWidth<V>) {
      return for_each_column<kRows>(tile_of(chunk, last), visit);
    }
    visit(RowSlice<V, PackedLanes<V>>{lanes_, chunk.offset, 0, chunk.pixels},
          RepeatedChannels<V>{lanes_});
  }

  // Writes io's result all over the chunk. formula_for(channels) gives a function of the buffers
  // and a position, which holds nothing but those channels' parameters.
  template <Activation kActivation, bool kHasFewParameters = false, class Io, class FormulaFor>
  NORMOPS_INLINE void write(const GroupChunk chunk, const Io& io,
                            const FormulaFor& formula_for) const {
    if (geometry_.channels_last) {
      write_interleaved<kActivation, kHasFewParameters>(chunk, io, formula_for);
    } else {
      write_channels<kActivation>(chunk, io, formula_for);
    }
  }

 private:
  // Rows in a column slice of a pass over several buffers. With 16-bit elements, an activation
  // gains more from long runs than it loses to the cache.
  template <Activation kActivation>
  static constexpr int64_t kPairedRows = kActivation != Activation::None && sizeof(T) == 2
                                             ? std::max<int64_t>(kRunSteps<V>, kCrowdedRows)
                                             : kCrowdedRows;

  // Channels of up to this many pixels are written as one row. Finding each lane's channel doubles
  // the cost of a copy, but adds less to a conversion or an activation, which both want long runs.
  static constexpr int64_t most_joined_pixels(Activation activation) {
    if (activation != Activation::None) {
      return ChannelRuns<V>::kMostPixels;
    }
    return sizeof(T) == 2 ? 2 * kWidth<V> - 1 : kWidth<V>;
  }

  template <Activation kActivation, bool kHasFewParameters, class Io, class FormulaFor>
  NORMOPS_INLINE void write_interleaved(const GroupChunk chunk, const Io& io,
                                        const FormulaFor& formula_for) const {
    constexpr bool kIsCheap = kActivation == Activation::None;
    const auto visit = [&](const auto& slice, const auto& channels) NORMOPS_BODY {
      write_slice(slice, io, on_buffers(io, formula_for, channels));
    };
    const Tile tile =
        tile_of(chunk, io.is_in_place() ? LastStrip::Partial : LastStrip::Overlapping);
    if constexpr (Io::template kAlternates<decltype(on_buffers(io, formula_for,
                                                               OneChannel<V>{}))>) {
      if (should_alternate_channels<V>(tile)) {
        return write_alternate_channels(tile, io, formula_for);
      }
    }
    if constexpr (kIsCheap) {
      // With two parameters, a band saves too few loads to pay for its scattered accesses.
      if (should_write_row_by_row(tile, io) ||
          (kHasFewParameters && fits_a_streamed_run<V>(tile))) {
        const auto value = [&](int64_t pixel, int64_t /*strip*/, Position at) NORMOPS_BODY {
          const int64_t first = at.offset - tile.offset - pixel * tile.stride;
          return on_buffers(io, formula_for, ChannelStrip<V>{first, at.lanes})(at);
        };
        return write_row_by_row(tile, io, value);
      }
    }
    // Two rows need enough strips to pay for a band, and few enough for their parameters to stay in
    // the L1 cache.
    if constexpr (kIsCheap && sizeof(T) > 2) {
      if (tile.stride >= 8 * kWidth<V> && tile.stride <= 64 * kWidth<V>) {
        const auto copy = [&](const auto& slice, const auto& channels) NORMOPS_BODY {
          // If this were const, GCC would copy it through memory.
          auto value = on_buffers(io, formula_for, channels);
          write_slice(slice, io, [&](Position at) NORMOPS_BODY {
            // With AVX2, prefetching the inputs costs 7% in cache, and gains little beyond it.
            at.next.wanted = !kIsHalfLine<V>;
            return value(at);
          });
        };
        return for_each_column<kCopiedRows>(tile, copy);
      }
    }
    for_each_interleaved<kPairedRows<kActivation>>(chunk, visit, tile.last);
  }

  // A formula as a function of a position alone. It is built in place: GCC would copy it into a
  // closure through memory, in pieces that its loads then wait for.
  template <class Formula, class Io>
  struct OnBuffers {
    Formula formula;
    const Io& io;

    template <class At>
    NORMOPS_INLINE auto operator()(At at) const -> decltype(formula(io, at)) {
      return formula(io, at);
    }
  };

  template <class Io, class FormulaFor, class Channels>
  static NORMOPS_INLINE auto on_buffers(const Io& io, const FormulaFor& formula_for,
                                        const Channels& channels) {
    return OnBuffers<decltype(formula_for(channels)), Io>{formula_for(channels), io};
  }

  // Apart from the other loops, it keeps its constants in registers from one channel to the next.
  template <class Io, class FormulaFor>
  static __attribute__((noinline)) void write_short_channels(const GroupChunk chunk, const Io io,
                                                             const FormulaFor formula_for) {
    for (int64_t channel = 0; channel < chunk.channels; ++channel) {
      const RowSlice<V> row{{}, chunk.offset + channel * chunk.pixels, 0, chunk.pixels};
      write_short_slice(row, io,
                        on_buffers(io, formula_for, OneChannel<V>{chunk.first_channel + channel}));
    }
  }

  template <Activation kActivation, class Io, class FormulaFor>
  NORMOPS_INLINE void write_channels(const GroupChunk chunk, const Io& io,
                                     const FormulaFor& formula_for) const {
    constexpr bool kIsCheap = kActivation == Activation::None;
    const int64_t pixels = geometry_.pixels;
    // Other vectors have no single instruction for a variable permutation.
    if constexpr (kIsFloat32<V> && sizeof(V) >= 32) {
      if (pixels <= most_joined_pixels(kActivation)) {
        const RowSlice<V> joined{{}, chunk.offset, 0, chunk.channels * pixels};
        return write_slice(joined, io, [&](Position at) NORMOPS_BODY {
          return on_buffers(io, formula_for,
                            runs_.at(chunk.first_channel, at.offset - chunk.offset))(at);
        });
      }
    }
    const auto value_of = [&](int64_t channel) NORMOPS_BODY {
      return on_buffers(io, formula_for, OneChannel<V>{chunk.first_channel + channel});
    };
    // write_slice would stream only those channels that it finds worth aligning one by one.
    if constexpr (kIsCheap && std::is_same_v<T, float>) {
      if (io.streams && pixels >= kWidth<V> && pixels < kLeastAligned<V>) {
        RowStream<V> out(io.result + chunk.offset, pixels, /*streams=*/true);
        for (int64_t channel = 0; channel < chunk.channels; ++channel) {
          out.write_row(io, chunk.offset + channel * pixels, value_of(channel));
        }
        return out.end_last_row();
      }
    }
    if constexpr (kIsCheap && kIsFloat32<V>) {
      if (is_short_slice(chunk.pixels, io)) {
        return write_short_channels(chunk, io, formula_for);
      }
    }
    for (int64_t channel = 0; channel < chunk.channels; ++channel) {
      const RowSlice<V> row{{}, chunk.offset + channel * pixels, 0, chunk.pixels};
      write_slice(row, io, value_of(channel));
    }
  }

  // Each lane takes one of the chunk's short channels.
  template <Activation kActivation, class SumIo, class Visit>
  NORMOPS_INLINE void for_each_transposed(const GroupChunk chunk, const SumIo& io,
                                          const Visit& visit) const {
    const int64_t pixels = geometry_.pixels;
    const int64_t most = Batch<V>::most_samples(pixels);
    for (int64_t first = 0; first < chunk.channels; first += most) {
      Batch<V> batch{chunk.offset / pixels + first, smaller(most, chunk.channels - first), pixels,
                     /*has_room=*/false};
      batch.has_room = batch.first_of(batch.strips()) * pixels + kWidth<V> <= geometry_.elements();
      typename Batch<V>::Columns source;
      typename Batch<V>::Columns grad;
      batch.gather(source, io.source);
      batch.gather(grad, io.grad);
      auto columns = columns_as_buffers(source, grad);
      columns.result = reinterpret_cast<ScalarOf<V>*>(grad);  // `visit` may read the source twice
      for (int64_t strip = 0; strip < batch.strips(); ++strip) {
        const ChannelStrip<V> channels{chunk.first_channel + first + strip * kWidth<V>,
                                       batch.lanes_of(strip)};
        visit(batch.slice(strip, 0, 1, pixels), channels, columns);
      }
      if (kActivation != Activation::None && io.result != nullptr) {
        batch.has_room = false;  // what follows may be another thread's
        batch.scatter(io.result, grad);
      }
    }
  }

  template <int64_t kRows, class Visit>
  static NORMOPS_INLINE void for_each_column(const Tile tile, const Visit& visit) {
    for_each_column_slice<V, kRows>(tile, [&](const auto& slice, int64_t strip) NORMOPS_BODY {
      const int64_t first = slice.offset - tile.offset - slice.first_row * tile.stride;
      visit(slice,
            ChannelStrip<V>{first, slice.lanes, static_cast<int>(strip * kWidth<V> - first)});
    });
  }

  NORMOPS_INLINE Tile tile_of(const GroupChunk chunk, LastStrip last) const {
    // One name for both widths shows the compiler that the tile is contiguous.
    const int64_t width = geometry_.channels;
    return {chunk.offset, width, 0, chunk.pixels, width, last};
  }

  GroupGeometry geometry_;
  PackedLanes<V> lanes_;
  ChannelRuns<V> runs_;
};

}  // namespace normops::cpu::NORMOPS_ISA
