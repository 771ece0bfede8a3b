// The `Classes` of core/passes/log_probs.h.
#pragma once

#include "core/passes/log_probs.h"
#include "cuda/walk/walk.cuh"

namespace normops::cuda {

template <class T>
struct Classes {
  using S = Compute<T>;

  const T* source;
  Gaps gaps;
  Divisor inner;
  int64_t count;
  LogitOptions options;

  Classes(const Problem& problem, const LogitOptions& given)
      : source(static_cast<const T*>(problem.source.data)),
        gaps(problem),
        inner(problem.geometry.inner),
        count(problem.geometry.reduced),
        options(given) {}

  NORMOPS_KERNEL_CODE Target<S> pick(Line<T> line) const {
    if (options.targets == nullptr) {
      return {0, 1};
    }
    const int64_t target = options.targets[line.index];
    if (target < 0 || target >= count) {
      NORMOPS_DEVICE_CHECK(target == options.ignore_index, "a target is out of range");
      return {0, 0};
    }
    const int64_t outer = inner.quotient(line.index);
    const T logit = source[gaps.offset_of(outer, target) + (line.index - outer * inner.value)];
    return {widen(logit), static_cast<S>(target != options.ignore_index)};
  }

  template <class Slice>
  NORMOPS_KERNEL_CODE Target<S> locate(Line<T> line, const Slice& own) const {
    if (options.targets == nullptr) {
      return {-1, 1};
    }
    const int64_t target = options.targets[line.index];
    return {step_of<S>(target, options.first_class + own.slice.first_row),
            static_cast<S>(target != options.ignore_index)};
  }

  template <class Slice>
  NORMOPS_KERNEL_CODE auto steps(const Slice& /*own*/) const {
    const auto step_at = [](int row) { return static_cast<S>(row); };
    return ByPosition<decltype(step_at)>{step_at};
  }

  template <class Slice>
  NORMOPS_KERNEL_CODE auto weights(const Slice& own) const {
    const auto* first = static_cast<const S*>(options.weights.data);
    const auto weight_at = [first = first == nullptr ? first : first + own.slice.first_row,
                            rows = first == nullptr ? 0 : own.slice.rows](int row) {
      return static_cast<unsigned>(row) < static_cast<unsigned>(rows) ? load_parameter(first + row)
                                                                      : S{1};
    };
    return ByPosition<decltype(weight_at)>{weight_at};
  }
};

// Runs Op<V, kGeneral, Classes<T>>, for the source's dtype.
template <template <class, bool, class> class Op, class Args>
void run_over_classes(const Args& args) {
  with_dtype(args.problem.source.dtype, [&](auto element) {
    with_flag(args.is_general(), [&](auto general) {
      using T = decltype(element);
      using Chosen = Op<Compute<T>, decltype(general)::value, Classes<T>>;
      run_pass<T, T>(args.problem, Chosen(args, {args.problem, args.options}));
    });
  });
}

}  // namespace normops::cuda
