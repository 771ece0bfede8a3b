// Adding up the gradients of a weight and a bias, in an order that the threads do not affect.
#pragma once

#include <algorithm>
#include <iterator>

#include "cpu/plan.h"
#include "cpu/runtime.h"

namespace normops::cpu {

// Each field of the table has `bands` runs of `size` terms, `stride` apart. Term i of a run belongs
// to element i % elements of the gradient.
struct Terms {
  Table table;
  int64_t bands, stride, size;
  bool are_first = true, are_last = true;
};

// S is the compute type. An element may have millions of terms, so its sum is taken in a wider one.
template <class S>
class ParameterSums {
 public:
  ParameterSums(const Needs& needs, const Stages& stages, int64_t elements, bool come_in_waves)
      : needs_(needs),
        stages_(stages),
        elements_(elements),
        totals_(come_in_waves ? std::size(needs.sums) * elements * sizeof(Wide) : 0) {}

  // After the last terms, it stores the sums.
  void add(const Terms& terms) const {
    const int64_t block_terms = kBlock * terms.bands * (terms.size / elements_);
    parallel_for(divide_up(elements_, kBlock), block_terms, [&](int /*worker*/, Range blocks) {
      for (int64_t block = blocks.begin; block < blocks.end; ++block) {
        for (size_t field = 0; field < std::size(needs_.sums); ++field) {
          if (needs_.sums[field]) {
            add_block(field, block * kBlock, terms);
          }
        }
      }
    });
  }

 private:
  using Wide = std::conditional_t<sizeof(S) == 4, double, long double>;
  static constexpr int64_t kBlock = 256;

  void add_block(size_t field, int64_t first, const Terms& terms) const {
    const int64_t step = elements_;
    const int64_t count = std::min(kBlock, elements_ - first);
    const auto carried = [&] { return totals_.as<Wide>() + field * elements_ + first; };
    Wide sums[kBlock];
    if (terms.are_first) {
      std::fill_n(sums, count, Wide{});
    } else {
      std::copy_n(carried(), count, sums);
    }
    for (int64_t band = 0; band < terms.bands; ++band) {
      const S* run =
          static_cast<const S*>(terms.table.data) + field * terms.table.pitch + band * terms.stride;
      int64_t next = first;
      // Several terms at once spare most of the loads and stores of the sums.
      for (; next + 3 * step < terms.size; next += 4 * step) {
        const S* own = run + next;
        for (int64_t i = 0; i < count; ++i) {
          sums[i] += (Wide{own[i]} + own[step + i]) + (Wide{own[2 * step + i]} + own[3 * step + i]);
        }
      }
      for (; next < terms.size; next += step) {
        for (int64_t i = 0; i < count; ++i) {
          sums[i] += run[next + i];
        }
      }
    }
    if (terms.are_last) {
      S rounded[kBlock];
      std::copy_n(sums, count, rounded);
      stages_.store(needs_.sums[field], first, count, rounded);
    } else {
      std::copy_n(sums, count, carried());
    }
  }

  const Needs& needs_;
  const Stages& stages_;
  int64_t elements_;
  Scratch totals_;
};

}  // namespace normops::cpu
