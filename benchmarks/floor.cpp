// Loops for the floor that PyTorch has no op for. floor.py builds them where it can.
//
// A streaming store does not first read the line that it overwrites, so past the cache size it
// moves less. Pointers are 64-byte aligned, and `lines` counts 64 bytes.

#include <immintrin.h>

#include <cstdint>

namespace {

constexpr int64_t kVectorsPerLine = 64 / sizeof(__m256);

template <typename Value>
void stream(__m256* out, int64_t lines, int threads, Value value) {
#pragma omp parallel num_threads(threads)
  {
#pragma omp for schedule(static) nowait
    for (int64_t line = 0; line < lines; ++line) {
      for (int64_t i = line * kVectorsPerLine; i < (line + 1) * kVectorsPerLine; ++i) {
        _mm256_stream_ps(reinterpret_cast<float*>(out + i), value(i));
      }
    }
    _mm_sfence();
  }
}

}  // namespace

extern "C" {

void stream_zeros(__m256* out, int64_t lines, int threads) {
  stream(out, lines, threads, [](int64_t) { return _mm256_setzero_ps(); });
}

void stream_copy(__m256* out, int64_t lines, int threads, const __m256* x) {
  stream(out, lines, threads, [=](int64_t i) { return x[i]; });
}

void stream_sum(__m256* out, int64_t lines, int threads, const __m256* x, const __m256* y) {
  stream(out, lines, threads, [=](int64_t i) { return x[i] + y[i]; });
}
}
