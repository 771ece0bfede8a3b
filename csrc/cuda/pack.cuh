// Conversions, and 16-byte access to memory at any alignment.
#pragma once

#include "core/dtype.h"
#include "core/lanes.h"
#include "cuda/launch.cuh"

namespace normops::cuda {

template <class T>
NORMOPS_KERNEL_CODE Compute<T> widen(T x) {
  if constexpr (std::is_same_v<T, Float16>) {
    return __half2float(__ushort_as_half(x.bits));
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return reinterpret<float>(uint32_t{x.bits} << 16);
  } else {
    return x;
  }
}

template <class T>
NORMOPS_KERNEL_CODE T narrow(Compute<T> x) {
  if constexpr (std::is_same_v<T, Float16>) {
    return {__half_as_ushort(__float2half_rn(x))};
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return {__bfloat16_as_ushort(__float2bfloat16_rn(x))};
  } else {
    return x;
  }
}

// What one instruction moves. Words, not elements, so that 16-bit data takes half the registers.
struct alignas(16) Quad {
  uint32_t word[4];
};

// A plain copy of the struct is sometimes split into words.
NORMOPS_KERNEL_CODE uint4 as_vector(Quad quad) {
  return {quad.word[0], quad.word[1], quad.word[2], quad.word[3]};
}

NORMOPS_KERNEL_CODE Quad as_quad(uint4 words) { return {{words.x, words.y, words.z, words.w}}; }

template <class T>
inline constexpr int kPerQuad = sizeof(Quad) / sizeof(T);

template <class T>
NORMOPS_INLINE int skew_of(const T* buffer, int64_t index = 0) {
  return static_cast<int>((reinterpret_cast<uintptr_t>(buffer) / sizeof(T) + index) % kPerQuad<T>);
}

// The 16 bytes that start `bytes` into two consecutive quads, for an even number below 16.
NORMOPS_KERNEL_CODE Quad funnel(Quad low, Quad high, int bytes) {
  uint32_t words[8];
  NORMOPS_UNROLL
  for (int i = 0; i < 4; ++i) {
    words[i] = low.word[i];
    words[i + 4] = high.word[i];
  }
  NORMOPS_UNROLL
  for (int step = 2; step > 0; --step) {
    NORMOPS_UNROLL
    for (int i = 0; i < 4 + step; ++i) {
      words[i] = (bytes & (4 * step)) != 0 ? words[i + step] : words[i];
    }
  }
  Quad result;
  NORMOPS_UNROLL
  for (int i = 0; i < 4; ++i) {
    result.word[i] = (bytes & 2) != 0 ? (words[i] >> 16) | (words[i + 1] << 16) : words[i];
  }
  return result;
}

// A buffer with its size, so that whole quads can be read wherever they exist.
template <class T>
struct Source {
  const T* data;
  int64_t size;

  // Whether the `count` elements from `index` on start at a quad and all exist.
  NORMOPS_KERNEL_CODE bool has_quads(int64_t index, int64_t count) const {
    return skew_of(data, index) == 0 && index >= 0 && index + count <= size;
  }

  NORMOPS_KERNEL_CODE Quad aligned_quad(int64_t index) const {
    return as_quad(load_quad(reinterpret_cast<const uint4*>(data + index)));
  }

  // Any quad's worth of elements; those outside the buffer are zero.
  NORMOPS_KERNEL_CODE Quad quad(int64_t index) const {
    const int skew = skew_of(data, index);
    if (has_quads(index - skew, 2 * kPerQuad<T>)) {
      // The second is the next thread's first, so memory still delivers each byte once.
      return funnel(aligned_quad(index - skew), aligned_quad(index - skew + kPerQuad<T>),
                    skew * sizeof(T));
    }
    // At the buffer's two ends, elements are shifted in one at a time.
    Quad result{};
#pragma unroll 1
    for (int64_t i = index; i < index + kPerQuad<T>; ++i) {
      Quad next{};
      const T element = i >= 0 && i < size ? data[i] : T{};
      std::memcpy(&next, &element, sizeof(T));
      result = funnel(result, next, sizeof(T));
    }
    return result;
  }
};

// Whether the pack that starts at element `first` lies within [0, count).
template <int kSize>
NORMOPS_KERNEL_CODE bool is_inside(int first, int count) {
  return first >= 0 && first <= count - kSize;
}

// Which elements do, of a pack that has at least one there.
struct Coverage {
  unsigned bits;

  NORMOPS_KERNEL_CODE bool has(int i) const { return (bits & 1U << i) != 0; }
};

template <int kSize>
NORMOPS_KERNEL_CODE Coverage coverage(int first, int count) {
  return {(1U << smaller(count - first, kSize)) - (1U << larger(-first, 0))};
}

// Replaces those elements by what `map` makes of them.
template <class S, int kSize, class Map>
NORMOPS_KERNEL_CODE void map_inside(S (&values)[kSize], int first, int count, const Map& map) {
  if (is_inside<kSize>(first, count)) {
    NORMOPS_UNROLL
    for (S& value : values) {
      value = map(value);
    }
    return;
  }
  const Coverage inside = coverage<kSize>(first, count);
  NORMOPS_UNROLL
  for (int i = 0; i < kSize; ++i) {
    values[i] = inside.has(i) ? map(values[i]) : values[i];
  }
}

// kSize elements: one quad, or two where another buffer of the op has elements half as wide.
template <class T, int kSize>
struct Pack {
  static constexpr int kQuads = kSize / kPerQuad<T>;

  Quad quad[kQuads];

  template <bool kAligned>
  static NORMOPS_KERNEL_CODE Pack load(const Source<T>& source, int64_t index) {
    Pack pack;
    NORMOPS_UNROLL
    for (int i = 0; i < kQuads; ++i) {
      const int64_t first = index + i * kPerQuad<T>;
      pack.quad[i] = kAligned ? source.aligned_quad(first) : source.quad(first);
    }
    return pack;
  }

  static NORMOPS_KERNEL_CODE Pack load_anywhere(const Source<T>& source, int64_t index) {
    return source.has_quads(index, kSize) ? load<true>(source, index) : load<false>(source, index);
  }

  // The first `count` elements, one at a time.
  static NORMOPS_KERNEL_CODE Pack gather(const T* from, int count) {
    T elements[kSize];
    NORMOPS_UNROLL
    for (int i = 0; i < kSize; ++i) {
      elements[i] = i < count ? from[i] : T{};
    }
    return reinterpret<Pack>(elements);
  }

  static NORMOPS_KERNEL_CODE Pack load_shared(const T* from) {
    Pack pack;
    NORMOPS_UNROLL
    for (int i = 0; i < kQuads; ++i) {
      pack.quad[i] = as_quad(reinterpret_cast<const uint4*>(from)[i]);
    }
    return pack;
  }

  static NORMOPS_KERNEL_CODE Pack of(const Compute<T> (&values)[kSize]) {
    T elements[kSize];
    NORMOPS_UNROLL
    for (int i = 0; i < kSize; ++i) {
      elements[i] = narrow<T>(values[i]);
    }
    return reinterpret<Pack>(elements);
  }

  NORMOPS_KERNEL_CODE void widen_into(Compute<T> (&values)[kSize]) const {
    NORMOPS_UNROLL
    for (int i = 0; i < kSize; ++i) {
      values[i] = widen((*this)[i]);
    }
  }

  // `i` must be a constant once loops are unrolled, or the pack leaves the registers.
  NORMOPS_KERNEL_CODE T operator[](int i) const {
    const uint32_t* words = quad[i / kPerQuad<T>].word + i % kPerQuad<T> * sizeof(T) / 4;
    if constexpr (sizeof(T) == 2) {
      return {static_cast<uint16_t>(words[0] >> (i % 2 * 16))};
    } else if constexpr (sizeof(T) == 4) {
      return reinterpret<T>(words[0]);
    } else {
      return reinterpret<T>(words[0] | uint64_t{words[1]} << 32);
    }
  }

  NORMOPS_KERNEL_CODE void store_shared(T* to) const {
    NORMOPS_UNROLL
    for (int i = 0; i < kQuads; ++i) {
      reinterpret_cast<uint4*>(to)[i] = as_vector(quad[i]);
    }
  }

  // The pack that starts `skew` elements into this one, which the quad `next` follows.
  NORMOPS_KERNEL_CODE Pack shifted(Quad next, int skew) const {
    Pack pack;
    NORMOPS_UNROLL
    for (int i = 0; i < kQuads; ++i) {
      pack.quad[i] =
          funnel(quad[i], i + 1 < kQuads ? quad[(i + 1) % kQuads] : next, skew * sizeof(T));
    }
    return pack;
  }

  NORMOPS_KERNEL_CODE Pack padded(Coverage inside, T padding) const {
    T elements[kSize];
    NORMOPS_UNROLL
    for (int i = 0; i < kSize; ++i) {
      elements[i] = inside.has(i) ? (*this)[i] : padding;
    }
    return reinterpret<Pack>(elements);
  }

  // Stores the pack at element `first` of a run, leaving out what lies outside [0, count).
  // `first` must fall on a quad.
  NORMOPS_KERNEL_CODE void store(T* run, int first, int count) const {
    T* to = run + first;
    if (is_inside<kSize>(first, count)) {
      NORMOPS_UNROLL
      for (int i = 0; i < kQuads; ++i) {
        store_quad(reinterpret_cast<uint4*>(to) + i, as_vector(quad[i]));
      }
      return;
    }
    scatter(to, coverage<kSize>(first, count));
  }

  NORMOPS_KERNEL_CODE void scatter(T* to, Coverage inside) const {
    NORMOPS_UNROLL
    for (int i = 0; i < kSize; ++i) {
      if (inside.has(i)) {
        to[i] = (*this)[i];
      }
    }
  }
};

// Word by word. Choosing between the structs would choose between their addresses, in local memory.
template <class T, int kSize>
NORMOPS_KERNEL_CODE Pack<T, kSize> select(bool condition, const Pack<T, kSize>& if_so,
                                          Pack<T, kSize> otherwise) {
  NORMOPS_UNROLL
  for (int i = 0; i < 4 * Pack<T, kSize>::kQuads; ++i) {
    uint32_t& word = otherwise.quad[i / 4].word[i % 4];
    const uint32_t other = if_so.quad[i / 4].word[i % 4];
    word = condition ? other : word;
  }
  return otherwise;
}

}  // namespace normops::cuda
