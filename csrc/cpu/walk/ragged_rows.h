// Streaming a tile whose rows do not begin at cache lines. Its vectors cannot stream as they are,
// so each row is put together in the L1 cache first.
#pragma once

#include "cpu/walk/buffers.h"

namespace normops::cpu::NORMOPS_ISA {

// A row's first and last lines are stored as usual, so it must have many more. 16-bit results
// lose up to 30% this way, where wider ones gain as much.
template <class Io>
NORMOPS_INLINE bool streams_ragged_rows(const Tile& tile, const Io& io) {
  constexpr int64_t kLeastLines = 24;
  constexpr int64_t kElementBytes = sizeof(*io.result);
  return kElementBytes > 2 && io.streams && tile.stride % kWidth<typename Io::V> != 0 &&
         tile.columns * kElementBytes >= kLeastLines * kCacheLine;
}

// At least a line's worth.
inline void copy_streaming(char* to, const char* from, int64_t bytes) {
  const int64_t head = (kCacheLine - elements_past_multiple<kCacheLine>(to)) % kCacheLine;
  const int64_t tail = bytes - (bytes - head) % kCacheLine;
  std::memcpy(to, from, head);
  for (int64_t next = head; next < tail; next += sizeof(Floats)) {
    Floats piece;
    std::memcpy(&piece, from + next, sizeof piece);
    stream(reinterpret_cast<float*>(to + next), piece);
  }
  std::memcpy(to + tail, from + tail, bytes - tail);
}

// Writes value(row, strip, position) all over a tile.
template <class Io, class Value>
NORMOPS_INLINE void stream_ragged_rows(const Tile tile, const Io& io, const Value& value) {
  using V = typename Io::V;
  using Result = std::remove_pointer_t<decltype(io.result)>;
  const int64_t bytes = tile.columns * sizeof(Result);
  const Scratch scratch(bytes);
  const int64_t ahead = band_ahead<kWidth<V>>(tile, 1);
  for (int64_t row = 0; row < tile.rows; ++row) {
    const int64_t first = tile.offset + row * tile.stride;
    prefetch(io.result, first + tile.stride);
    prefetch(io.result, first + tile.stride + tile.columns - 1);
    for (int64_t strip = 0; strip * kWidth<V> < tile.columns; ++strip) {
      const int64_t column = strip_of<V>(tile, strip).column;
      const Position at{first + column, kWidth<V>, strip, {true, first + column + ahead}};
      store(scratch.as<Result>() + column, value(row, strip, at));
    }
    copy_streaming(reinterpret_cast<char*>(io.result + first), scratch.as<char>(), bytes);
  }
}

}  // namespace normops::cpu::NORMOPS_ISA
