// Building blocks for intrinsics that are written lane by lane.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace by_lane {

// For what the instruction would fault on, and for modes that are not written here.
inline void require(bool condition) {
  if (!condition) {
    std::abort();
  }
}

template <class Element, int kBytes = 64>
struct Lanes {
  static constexpr int kCount = kBytes / sizeof(Element);
  Element lane[kCount];
};

template <class Element, class V>
Element at(const V& vector, int i) {
  Element lane;
  std::memcpy(&lane, reinterpret_cast<const char*>(&vector) + i * sizeof lane, sizeof lane);
  return lane;
}

template <class V, class Element, class Lane>
V make(const Lane& lane, uint64_t mask = ~uint64_t{0}) {
  Lanes<Element, sizeof(V)> result{};
  for (int i = 0; i < result.kCount; ++i) {
    if ((mask >> i & 1) != 0) {
      result.lane[i] = static_cast<Element>(lane(i));
    }
  }
  return __builtin_bit_cast(V, result);
}

template <class Lane>
uint32_t mask_of(int count, const Lane& lane) {
  uint32_t mask = 0;
  for (int i = 0; i < count; ++i) {
    mask |= lane(i) ? 1U << i : 0;
  }
  return mask;
}

template <class Element, class V>
void store(void* to, uint32_t mask, V vector) {
  for (int i = 0; i < Lanes<Element, sizeof(V)>::kCount; ++i) {
    if ((mask >> i & 1) != 0) {
      static_cast<Element*>(to)[i] = at<Element>(vector, i);
    }
  }
}

template <class V, class Element>
V load(uint32_t mask, const void* from) {
  return make<V, Element>([&](int i) { return static_cast<const Element*>(from)[i]; }, mask);
}

// The function that applies `operation` to the matching lanes of vectors.
template <class Element, class Operation>
constexpr auto lanewise(Operation operation) {
  return [=](auto first, auto... others) {
    return make<decltype(first), Element>(
        [&](int i) { return operation(at<Element>(first, i), at<Element>(others, i)...); });
  };
}

template <class S>
S fraction(S x) {
  // The instruction rounds down, so that the fraction stays below 1.
  const S rest = std::isinf(x) ? 0 : x - std::floor(x);
  return rest == 1 ? std::nextafter(S{1}, S{0}) : rest;
}

template <class S>
S scale(S value, S exponent) {
  if (!std::isfinite(exponent)) {
    return value * std::exp2(exponent);
  }
  return std::ldexp(value, static_cast<int>(std::floor(std::clamp<S>(exponent, -9999, 9999))));
}

}  // namespace by_lane
