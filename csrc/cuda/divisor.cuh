// Division by a number that the host knows. A GPU has no instruction for it: its own 64-bit
// division is a call to some hundred, which takes registers from the row that a thread is holding.
#pragma once

#include "core/lanes.h"

namespace normops::cuda {

// For numbers below 2^50.
struct Divisor {
  int64_t value;
  double reciprocal;

  explicit Divisor(int64_t divisor)
      : value(divisor), reciprocal(1 / static_cast<double>(divisor)) {}

  // The half keeps the exact quotient further from an integer than the rounding errors reach.
  NORMOPS_KERNEL_CODE int64_t quotient(int64_t n) const {
    return static_cast<int64_t>((static_cast<double>(n) + 0.5) * reciprocal);
  }
  NORMOPS_KERNEL_CODE int64_t remainder(int64_t n) const { return n - quotient(n) * value; }
};

// A multiplication and a shift, for numbers and divisors below 2^20.
struct SmallDivisor {
  int value;
  uint64_t reciprocal;  // in units of 2^-40, and a little too large

  explicit SmallDivisor(int divisor)
      : value(divisor), reciprocal((uint64_t{1} << 40) / divisor + 1) {}

  NORMOPS_KERNEL_CODE int quotient(int n) const {
    return static_cast<int>(reciprocal * static_cast<uint32_t>(n) >> 40);
  }
};

}  // namespace normops::cuda
