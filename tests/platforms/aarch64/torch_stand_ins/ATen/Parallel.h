// As much of torch's header as cpu/runtime.cpp needs, on OpenMP as torch's is.
#pragma once

#include <omp.h>

#include <algorithm>
#include <cstdint>

namespace at {

inline int get_num_threads() { return omp_get_max_threads(); }
inline void set_num_threads(int count) { omp_set_num_threads(count); }

template <class Body>
void parallel_for(int64_t begin, int64_t end, int64_t grain, const Body& body) {
#pragma omp parallel if (end - begin > grain)
  {
    const int64_t threads = omp_get_num_threads();
    const int64_t share = std::max(grain, (end - begin + threads - 1) / threads);
    if (const int64_t first = begin + omp_get_thread_num() * share; first < end) {
      body(first, std::min(first + share, end));
    }
  }
}

}  // namespace at
