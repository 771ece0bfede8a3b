// Loads and stores at any alignment. A partial one touches no byte beyond its lanes.
#pragma once

#include "cpu/runtime.h"
#include "cpu/simd/convert.h"

namespace normops::cpu::NORMOPS_ISA {

#ifndef __AVX2__
// Copies fewer than 2 * kPiece bytes, an even number, in pieces of fixed size: no library call.
template <size_t kPiece>
NORMOPS_INLINE void copy_few_bytes(void* to, const void* from, size_t bytes) {
  if (bytes >= kPiece) {
    const size_t last = bytes - kPiece;
    std::memcpy(to, from, kPiece);
    std::memcpy(static_cast<char*>(to) + last, static_cast<const char*>(from) + last, kPiece);
  } else if constexpr (kPiece > 2) {
    copy_few_bytes<kPiece / 2>(to, from, bytes);
  }
}

// Out of line, for the instruction sets that have no masked move.
template <class T>
__attribute__((noinline)) Stored<T> load_unmasked(const T* from, int lanes) {
  Stored<T> stored{};
  copy_few_bytes<sizeof stored / 2>(&stored, from, lanes * sizeof(T));
  return stored;
}
#endif

template <class T>
NORMOPS_INLINE Stored<T> load_partial(const T* from, int lanes) {
#if defined(__AVX512F__)
  const unsigned mask = (1U << lanes) - 1;
  if constexpr (sizeof(T) == 2) {
    return reinterpret<Shorts>(_mm256_maskz_loadu_epi16(mask, from));
  } else if constexpr (sizeof(T) == 4) {
    return _mm512_maskz_loadu_ps(mask, from);
  } else {
    return _mm512_maskz_loadu_pd(mask, from);
  }
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 2) {
    // AVX2 masks 32-bit words, so 16-bit elements move in pairs, and the last one also by itself.
    const __m128i whole = _mm_cmpgt_epi32(_mm_set1_epi32(lanes / 2), _mm_setr_epi32(0, 1, 2, 3));
    const auto pairs =
        reinterpret<Shorts>(_mm_maskload_epi32(reinterpret_cast<const int*>(from), whole));
    const auto is_last = Shorts{1, 2, 3, 4, 5, 6, 7, 8} == static_cast<uint16_t>(lanes);
    return is_last ? Shorts{} + from[lanes - 1].bits : pairs;
  } else {
    const auto mask = lane_numbers<VectorFor<T>>() < lanes;
    return reinterpret<Stored<T>>(
        _mm256_maskload_ps(reinterpret_cast<const float*>(from), reinterpret<__m256i>(mask)));
  }
#else
  return load_unmasked(from, lanes);
#endif
}

// Stores the first `lanes` of `piece`, which are not all of them: half, a quarter and so on, as
// the bits of `lanes` say. AMD takes several times as long over AVX2's masked store.
template <class T, class Piece>
NORMOPS_INLINE void store_in_pieces(T* to, Piece piece, int lanes) {
  constexpr int kHalf = sizeof(Piece) / sizeof(T) / 2;
  using Half = Vector<uint16_t, sizeof(Piece) / 4>;
  const auto halves = reinterpret<std::array<Half, 2>>(piece);
  Half rest = halves[0];
  if ((lanes & kHalf) != 0) {
    std::memcpy(static_cast<void*>(to), &rest, sizeof rest);
    to += kHalf;
    rest = halves[1];
  }
  if constexpr (kHalf > 1) {
    store_in_pieces(to, rest, lanes);
  }
}

template <class T>
NORMOPS_INLINE void store_partial(T* to, Stored<T> stored, int lanes) {
#if defined(__AVX512F__)
  const unsigned mask = (1U << lanes) - 1;
  if constexpr (sizeof(T) == 2) {
    _mm256_mask_storeu_epi16(to, mask, reinterpret<__m256i>(stored));
  } else if constexpr (sizeof(T) == 4) {
    _mm512_mask_storeu_ps(to, mask, stored);
  } else {
    _mm512_mask_storeu_pd(to, mask, stored);
  }
#else
  store_in_pieces(to, stored, lanes);
#endif
}

// A vector that is only as aligned as its lanes. Unlike memcpy, a store through it does not make
// the compiler reload every pointer and count in the loop.
template <class V>
struct Unaligned {
  using Lane = std::remove_reference_t<decltype(V{}[0])>;
  // NOLINTNEXTLINE(modernize-use-using): as in VectorType
  typedef Lane type __attribute__((vector_size(sizeof(V)), aligned(sizeof(Lane))));
};

template <class V>
NORMOPS_INLINE V load_vector(const void* from) {
  return *static_cast<const typename Unaligned<V>::type*>(from);
}

template <class V>
NORMOPS_INLINE void store_vector(void* to, V vector) {
  *static_cast<typename Unaligned<V>::type*>(to) = vector;
}

// The first `lanes` elements, in the compute type; the other lanes are zero.
template <class T>
NORMOPS_INLINE VectorFor<T> load(const T* from, int lanes = kWidth<VectorFor<T>>) {
  if (__builtin_expect(lanes == kWidth<VectorFor<T>>, 1)) {
    return widen<T>(load_vector<Stored<T>>(from));
  }
  return widen<T>(load_partial(from, lanes));
}

template <class T>
NORMOPS_INLINE void store_narrowed(T* to, Stored<T> stored, int lanes = kWidth<VectorFor<T>>) {
  if (__builtin_expect(lanes == kWidth<VectorFor<T>>, 1)) {
    store_vector(to, stored);
  } else {
    store_partial(to, stored, lanes);
  }
}

template <class T>
NORMOPS_INLINE void store(T* to, VectorFor<T> x, int lanes = kWidth<VectorFor<T>>) {
  store_narrowed(to, narrow<T>(x), lanes);
}

// Two blocks of kBlockBytes as one vector.
template <class S, class Both = Vector<S, 2 * kBlockBytes / sizeof(S)>>
NORMOPS_INLINE Both load_blocks(const S* lower, const S* upper) {
#ifdef __AVX2__
  return reinterpret<Both>(_mm256_loadu2_m128(reinterpret_cast<const float*>(upper),
                                              reinterpret_cast<const float*>(lower)));
#else
  constexpr int kHalf = kWidth<Both> / 2;
  return from_lanes<Both>([&](int i)
                              NORMOPS_BODY { return i < kHalf ? lower[i] : upper[i - kHalf]; });
#endif
}

template <size_t kBytes, class T>
NORMOPS_INLINE int elements_past_multiple(const T* address) {
  return static_cast<int>(reinterpret_cast<uintptr_t>(address) % kBytes / sizeof(T));
}

// With `streams`, an aligned store that bypasses the cache, where x86 has one. share_out ends with
// the fence.
template <class V>
NORMOPS_INLINE void store_or_stream(void* to, V vector, [[maybe_unused]] bool streams) {
#ifdef NORMOPS_X86
  if constexpr (sizeof vector == sizeof(Floats)) {
    if (streams) {
      return NORMOPS_X86(stream_ps)(static_cast<float*>(to), reinterpret<Floats>(vector));
    }
  }
#endif
  store_vector(to, vector);
}

// Where their order does not matter, two vectors' worth of bfloat16 are taken as the even elements
// and the odd ones. Each then stays within its 32 bits, and converting takes a quarter less time.
template <class... T>
inline constexpr bool kCanAlternate =
    (std::is_same_v<T, BFloat16> && ...) && NORMOPS_VECTOR_BYTES >= 32;

// Vector i of consecutive ones.
template <bool kAlternates, class T>
NORMOPS_INLINE VectorFor<T> load_of_run(const T* from, int i) {
  if constexpr (kAlternates) {
    return widen_alternate(load_vector<Words>(from + i / 2 * kWidth<Halves>), i % 2 != 0);
  } else {
    return load(from + i * kWidth<VectorFor<T>>);
  }
}

// Consecutive vectors. Two of 16-bit elements are narrowed and stored as one.
template <bool kAlternates, class T, size_t kCount>
NORMOPS_INLINE void store_run(T* to, const std::array<VectorFor<T>, kCount>& values, bool streams) {
  constexpr int kLanes = kWidth<VectorFor<T>>;
#ifdef __AVX2__
  if constexpr (std::is_same_v<T, BFloat16>) {
    return unrolled<kCount / 2>([&](int i) NORMOPS_BODY {
      const Halves pair = kAlternates ? narrow_alternate(values[2 * i], values[2 * i + 1])
                                      : narrow_bfloat16(values[2 * i], values[2 * i + 1]);
      store_or_stream(to + 2 * i * kLanes, pair, streams);
    });
  }
  if constexpr (std::is_same_v<T, Float16>) {
    if (streams) {
      return unrolled<kCount / 2>([&](int i) NORMOPS_BODY {
        store_or_stream(to + 2 * i * kLanes,
                        join(narrow<T>(values[2 * i]), narrow<T>(values[2 * i + 1])), true);
      });
    }
  }
#endif
  unrolled<kCount>(
      [&](int i) NORMOPS_BODY { store_or_stream(to + i * kLanes, narrow<T>(values[i]), streams); });
}

// The values are __builtin_prefetch's localities. On a Zen 5, the folds and writes took up to 30%
// longer to fetch from L3 into L2 than into L1. Residual sums and activations gained nothing by L1.
enum class Cache : uint8_t { L1 = 3, L2 = 2 };

// The elements may lie past the end of the buffer: a prefetch never faults.
template <Cache kCache, class T>
NORMOPS_INLINE void prefetch(const T* buffer, int64_t first, int64_t count = 1) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(buffer) + first * sizeof(T);
  for (size_t i = 0; i < count * sizeof(T); i += kCacheLine) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    __builtin_prefetch(reinterpret_cast<const void*>(address + i), /*rw=*/0,
                       static_cast<int>(kCache));
  }
}

// How many lanes the `remaining` elements fill.
template <class V>
NORMOPS_INLINE int lanes_for(int64_t remaining) {
  return remaining < kWidth<V> ? static_cast<int>(remaining) : kWidth<V>;
}

// The same where they are known not to fill it, which spares `load` and `store` a branch.
template <class V>
NORMOPS_INLINE int partial_lanes(int64_t remaining) {
  return static_cast<int>(remaining & (kWidth<V> - 1));
}

template <class To, class From>
void convert(To* to, const From* from, int64_t count) {
  using V = VectorFor<From>;
  if constexpr (std::is_same_v<V, VectorFor<To>>) {
    int64_t i = 0;
    for (; i + kWidth<V> <= count; i += kWidth<V>) {
      store(to + i, load(from + i));
    }
    if (const int lanes = partial_lanes<V>(count); lanes != 0) {
      store(to + i, load(from + i, lanes), lanes);
    }
  } else if constexpr (std::is_floating_point_v<To> && std::is_floating_point_v<From>) {
    for (int64_t i = 0; i < count; ++i) {
      to[i] = static_cast<To>(from[i]);
    }
  } else {
    for (int64_t i = 0; i < count; ++i) {
      store(to + i, splat<VectorFor<To>>(load(from + i, 1)[0]), 1);
    }
  }
}

}  // namespace normops::cpu::NORMOPS_ISA
