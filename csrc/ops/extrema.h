#pragma once

#include "ops/checks.h"
#include "ops/operator.h"

namespace normops::ops {

enum class Ends : uint8_t { Min, Max, Both };

// For each end, the minimum first: its values, then its indices if they are wanted.
using ExtremaResults = c10::SmallVector<Tensor, 4>;

ExtremaResults run_extrema(const char* op, Ends which, bool indexed, const Tensor& input,
                           at::OptionalIntArrayRef dim, bool keepdim);

template <Ends kEnds, bool kWithIndices>
struct Extrema {
  static constexpr bool kIndexed = kWithIndices;
  static constexpr bool kNansTie = false;  // and so share the gradient
  static constexpr size_t kEndCount = kEnds == Ends::Both ? 2 : 1;

  // A tensor or a tuple of them.
  static auto run(const Tensor& input, at::OptionalIntArrayRef dim, bool keepdim) {
    ExtremaResults r = run_extrema(kName, kEnds, kIndexed, input, dim, keepdim);
    if constexpr (kEndCount == 2 && kIndexed) {
      return std::tuple(r[0], r[1], r[2], r[3]);
    } else if constexpr (kEndCount == 2 || kIndexed) {
      return std::tuple(r[0], r[1]);
    } else {
      return Tensor(std::move(r[0]));
    }
  }

  static constexpr const char* kNames[2][3] = {{"amin", "amax", "aminmax"},
                                               {"reduce_min", "reduce_max", "reduce_minmax"}};
  static constexpr const char* kName = kNames[kIndexed][static_cast<int>(kEnds)];

#define NORMOPS_EXTREMA(results) "(Tensor input, int[1]? dim=None, bool keepdim=False) -> " results
  static constexpr const char* kSchemas[2][2] = {
      {NORMOPS_EXTREMA("Tensor"), NORMOPS_EXTREMA("(Tensor min, Tensor max)")},
      {NORMOPS_EXTREMA("(Tensor values, Tensor indices)"),
       NORMOPS_EXTREMA("(Tensor min, Tensor argmin, Tensor max, Tensor argmax)")}};
#undef NORMOPS_EXTREMA
  static constexpr const char* kSchema = kSchemas[kIndexed][kEndCount - 1];
};

// For torch.max(x) and torch.min(x), which differ from amax and amin only in the gradient at NaN.
template <Ends kEnd>
struct ExtremeWithTiedNans : Extrema<kEnd, false> {
  static constexpr const char* kName = kEnd == Ends::Min ? "_min" : "_max";
  static constexpr bool kNansTie = true;
};

// For torch.argmax and torch.argmin. With no values among its results, it has no derivative.
template <Ends kEnd>
struct ExtremeIndex {
  static constexpr const char* kName = kEnd == Ends::Min ? "_argmin" : "_argmax";
  static constexpr const char* kSchema = Extrema<kEnd, false>::kSchema;

  static Tensor run(const Tensor& input, at::OptionalIntArrayRef dim, bool keepdim);
};

// Calls `body` with a value of each operator that returns values.
template <class Body>
void for_each_extrema_op(const Body& body) {
  body(Extrema<Ends::Min, false>{});
  body(Extrema<Ends::Max, false>{});
  body(Extrema<Ends::Both, false>{});
  body(Extrema<Ends::Min, true>{});
  body(Extrema<Ends::Max, true>{});
  body(Extrema<Ends::Both, true>{});
  body(ExtremeWithTiedNans<Ends::Min>{});
  body(ExtremeWithTiedNans<Ends::Max>{});
}

}  // namespace normops::ops
