// The `Classes` of core/passes/log_probs.h.
#pragma once

#include "core/passes/log_probs.h"
#include "cpu/stages/run.h"

namespace normops::cpu::NORMOPS_ISA {

template <class V>
struct Classes {
  using S = ScalarOf<V>;

  const Problem& problem;
  const LogitOptions& options;
  const PositionValues<V>& class_weights;

  // The targets have been checked to be in range.
  __attribute__((noinline)) Target<V> pick(const Lines<V>& lines) const {
    Target<V> picked{V{}, splat<V>(1)};
    with_dtype(problem.source.dtype, [&](auto element) {
      using T = decltype(element);
      if constexpr (std::is_same_v<Compute<T>, S>) {
        if (options.targets != nullptr) {
          picked = gather<T>(lines);
        }
      }
    });
    return picked;
  }

  template <class Slice>
  Target<V> locate(const Lines<V>& lines, const Slice& slice) const {
    return steps_from(options.first_class + slice.tile().first_step, lines);
  }

  template <class Slice>
  Steps<V> steps(const Slice& /*slice*/) const {
    return {};
  }

  template <class Slice>
  ByPosition<V> weights(const Slice& slice) const {
    return class_weights.of(slice.tile());
  }

 private:
  template <class T>
  Target<V> gather(const Lines<V>& lines) const {
    const int64_t inner = problem.geometry.inner;
    int64_t outer = lines.first / inner;
    int64_t column = lines.first % inner;
    const T* block = static_cast<const T*>(problem.source.data) + problem.strides.offset_of(outer);
    T logits[kWidth<V>] = {};
    S counts[kWidth<V>] = {};
    for (int i = 0; i < lines.lanes; ++i, ++column) {
      if (column == inner) {
        block = static_cast<const T*>(problem.source.data) + problem.strides.offset_of(++outer);
        column = 0;
      }
      const int64_t target = options.targets[lines.first + i];
      const bool is_counted = target != options.ignore_index;
      logits[i] = block[(is_counted ? target : 0) * problem.strides.reduced + column];
      counts[i] = is_counted ? 1 : 0;
    }
    return {load(logits), load(counts)};
  }

  __attribute__((noinline)) Target<V> steps_from(int64_t first_class, const Lines<V>& lines) const {
    if (options.targets == nullptr) {
      return {splat<V>(-1), splat<V>(1)};
    }
    S steps[kWidth<V>] = {};
    S counts[kWidth<V>] = {};
    for (int i = 0; i < lines.lanes; ++i) {
      const int64_t target = options.targets[lines.first + i];
      steps[i] = step_of<S>(target, first_class);
      counts[i] = target != options.ignore_index ? 1 : 0;
    }
    return {load(steps), load(counts)};
  }
};

// Runs Op<V, kGeneral, Classes<V>>, for the source's dtype.
template <template <class, bool, class> class Op, class Args>
void run_over_classes(const Args& args) {
  with_dtype(args.problem.source.dtype, [&](auto element) {
    using T = decltype(element);
    using V = VectorFor<T>;
    const PositionValues<V> weights(args.problem, args.options.weights, 1, 0);
    with_flag(args.is_general(), [&](auto general) {
      using Chosen = Op<V, general.value, Classes<V>>;
      run_pass<T, Absent, std::conditional_t<Chosen::kWrites, T, Absent>>(
          args.problem, Chosen(args, {args.problem, args.options, weights}));
    });
  });
}

}  // namespace normops::cpu::NORMOPS_ISA
