// Whole, aligned stores for consecutive rows that may end anywhere.
//
// A cache line that is part streamed and part stored is slow, so the vector that spans two rows is
// put together in registers.
#pragma once

#include <algorithm>

#include "cpu/walk/write_slice.h"

namespace normops::cpu::NORMOPS_ISA {

// Rows have at least one vector's worth. `value(i)` is the vector from the row's element i on.
template <class V>
class RowStream {
 public:
  // Vectors that are stored together, for the reason that kStreamedSteps gives.
  static constexpr int kBurst =
      std::min<int>(kStreamedSteps, 4 * kCacheLine / NORMOPS_VECTOR_BYTES);

  RowStream(ScalarOf<V>* first_row, int64_t length, bool streams)
      : row_(first_row), length_(length), streams_(streams) {}

  // Moves on to the next row, and takes care of all that its bursts leave out.
  template <class Value>
  NORMOPS_INLINE void begin_row(const Value& value) {
    put_held();
    row_ += has_begun_ ? length_ : 0;
    const int skew = lanes_past_alignment(row_);
    if (skew != 0) {
      join_to_row_before(value(0), skew);
    }
    start_ = partial_lanes<V>(-skew);
    vectors_ = (length_ - start_) / kWidth<V>;
    hold_half_line(value);
#pragma GCC unroll 1
    for (; (vectors_ & (kBurst - 1)) != 0; --vectors_, start_ += kWidth<V>) {
      put(row_ + start_, std::array{value(start_)});
    }
    last_ = value(length_ - kWidth<V>);
    has_begun_ = true;
  }

  // Called with steps from 0 on, as many as the row has vectors, this writes the rest of it.
  template <class Value>
  NORMOPS_INLINE void write_at_step(int64_t step, const Value& value) const {
    if (step % kBurst == 0 && step < vectors_) {
      write_burst(step, value);
    }
  }

  // The same at once.
  template <class Value>
  NORMOPS_INLINE void write_rest(const Value& value) const {
#pragma GCC unroll 1
    for (int64_t step = 0; step < vectors_; step += kBurst) {
      write_burst(step, value);
    }
  }

  // Writes value_at(position) all over the next row, whose inputs lie at `offset` in io's.
  template <class Io, class ValueAt>
  NORMOPS_INLINE void write_row(const Io& io, int64_t offset, const ValueAt& value_at) {
    const auto value = [&](int64_t element) NORMOPS_BODY {
      io.prefetch_inputs(offset + element + io.ahead, 1);  // streaming leaves the read path idle
      return value_at(Position{offset + element, kWidth<V>, 0});
    };
    begin_row(value);
    write_rest(value);
  }

  NORMOPS_INLINE void end_last_row() const {
    put_held();
    if (const int skew = lanes_past_alignment(row_ + length_); skew != 0) {
      store(row_ + length_ - skew, rotated(last_, skew), partial_lanes<V>(skew));
    }
  }

 private:
  static NORMOPS_INLINE V rotated(V x, int lanes_up) {
    return permute(x, (lane_numbers<V>() - lanes_up) & (kWidth<V> - 1));
  }

  // Bursts must be whole lines: streamed in halves with a wait between them, a row took up to
  // twice as long. So a last vector that begins a line waits for the next row.
  template <class Value>
  NORMOPS_INLINE void hold_half_line(const Value& value) {
    if constexpr (kIsHalfLine<V>) {
      holds_ = vectors_ > 0 && elements_past_multiple<kCacheLine>(end_of_bursts()) != 0;
      if (holds_) {
        --vectors_;
        held_ = value(end_of_bursts() - row_);
      }
    }
  }

  NORMOPS_INLINE void put_held() const {
    if (kIsHalfLine<V> && holds_) {
      put(end_of_bursts(), std::array{held_});
    }
  }

  NORMOPS_INLINE ScalarOf<V>* end_of_bursts() const { return row_ + start_ + vectors_ * kWidth<V>; }

  NORMOPS_INLINE void join_to_row_before(V first, int skew) const {
    if (!has_begun_) {
      return store(row_, first, partial_lanes<V>(-skew));  // that row may be another thread's
    }
    const V joined = lane_numbers<V>() < skew ? rotated(last_, skew) : rotated(first, skew);
    put(row_ - skew, std::array{joined});
  }

  template <class Value>
  NORMOPS_INLINE void write_burst(int64_t step, const Value& value) const {
    const int64_t first = start_ + step * kWidth<V>;
    put(row_ + first,
        array_of<kBurst>([&](int i) NORMOPS_BODY { return value(first + i * kWidth<V>); }));
  }

  template <size_t kCount>
  NORMOPS_INLINE void put(ScalarOf<V>* to, const std::array<V, kCount>& vectors) const {
    if (streams_) {
      unrolled<kCount>([&](int i) NORMOPS_BODY { stream(to + i * kWidth<V>, vectors[i]); });
    } else {
      prefetch_lines(to, kNearElements, kCount * kWidth<V>);
      unrolled<kCount>([&](int i) NORMOPS_BODY { store(to + i * kWidth<V>, vectors[i]); });
    }
  }

  V last_{};  // ends where the row does
  V held_{};
  ScalarOf<V>* row_;
  int64_t length_;
  int64_t start_ = 0, vectors_ = 0;  // of the bursts
  bool streams_;
  bool has_begun_ = false, holds_ = false;
};

}  // namespace normops::cpu::NORMOPS_ISA
