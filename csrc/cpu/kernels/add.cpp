#include "cpu/kernels/add.h"

#include "cpu/stages/write.h"

namespace normops::cpu::NORMOPS_ISA {

void add_run(void* to, const void* a, const void* b, int64_t count, DType dtype) {
  with_dtype(dtype, [&](auto element) {
    using T = decltype(element);
    const Inputs<T, T> in{static_cast<const T*>(a), static_cast<const T*>(b)};
    T* sum = static_cast<T*>(to);
    const auto fetch = [in, sum](int64_t next, int64_t elements) NORMOPS_BODY {
      in.template fetch<Cache::L2>(next + kNearElements<T>, next + kNearElements<T>, elements);
      prefetch<Cache::L2>(sum, next + kNearElements<T>, elements);
    };
    write_run</*kInAnyOrder=*/true>(in, sum, count, Storing::Plain, fetch,
                                    [](Element<VectorFor<T>> both, Place /*place*/)
                                        NORMOPS_BODY { return both.x + both.grad; });
  });
}

}  // namespace normops::cpu::NORMOPS_ISA
