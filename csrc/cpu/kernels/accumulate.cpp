#include "core/short_float.h"
#include "cpu/kernels/backend.h"
#include "cpu/simd/memory.h"

namespace normops::cpu::NORMOPS_ISA {
namespace {

using V = Vector<float>;

template <class Part>
NORMOPS_INLINE BitsOf<V> load_part(const Part* from, int lanes) {
  Vector<Part, kWidth<V>> parts{};
  std::memcpy(&parts, from, lanes * sizeof(Part));
  return __builtin_convertvector(parts, BitsOf<V>);
}

template <class Part>
NORMOPS_INLINE void store_part(Part* to, BitsOf<V> bits, int lanes) {
  const auto parts = __builtin_convertvector(bits, Vector<Part, kWidth<V>>);
  std::memcpy(to, &parts, lanes * sizeof(Part));
}

template <class T>
void accumulate(uint16_t* high, uint8_t* low, const T* addend, Range range) {
  const auto add = [&](int64_t first, int lanes) NORMOPS_BODY {
    const ShortFloat<V> old{load_part(high + first, lanes), load_part(low + first, lanes)};
    const ShortFloat<V> sum = old.plus(load(addend + first, lanes));
    store_part(high + first, sum.high, lanes);
    store_part(low + first, sum.low, lanes);
  };
  int64_t next = range.begin;
  for (; next + kWidth<V> <= range.end; next += kWidth<V>) {
    add(next, kWidth<V>);
  }
  if (next < range.end) {
    add(next, partial_lanes<V>(range.end - next));
  }
}

}  // namespace

template <>
void Backend::run(const AccumulateArgs& args) {
  with_dtype(args.addend.dtype, [&](auto element) {
    using T = decltype(element);
    if constexpr (sizeof(T) <= sizeof(float)) {
      parallel_for(args.count, 1, [&](int /*worker*/, Range range) {
        accumulate(args.high, args.low, static_cast<const T*>(args.addend.data), range);
      });
    }
  });
}

}  // namespace normops::cpu::NORMOPS_ISA
