// Runs one of core/passes/ as a DevicePass.
#pragma once

#include "core/states/sums.h"
#include "cuda/walk/pass.cuh"

namespace normops::cuda {

// Values for the positions along a slice, which are value_at(row). A row may lie outside it.
template <class ValueAt>
struct ByPosition {
  ValueAt value_at;
};

template <class Given>
NORMOPS_KERNEL_CODE Given at_row(const Given& given, int /*row*/) {
  return given;
}

template <class ValueAt>
NORMOPS_KERNEL_CODE auto at_row(const ByPosition<ValueAt>& given, int row) {
  return given.value_at(row);
}

// The slice of core/passes/pass.h. A thread has one strand, so what it gives are plain values.
template <class Slice, class Io, bool kReadsGrad = false, bool kKeeps = false>
struct ThreadSlice {
  using V = typename Io::V;

  const Slice& slice;
  const Io& io;
  V* values = nullptr;  // with kKeeps, one for each of the thread's steps

  template <class At>
  NORMOPS_KERNEL_CODE Element<V> element(At at) const {
    if constexpr (kReadsGrad) {
      return {io.source_at(at), io.grad_at(at)};
    } else {
      return {io.source_at(at), V{}};
    }
  }

  template <class State, class Absorb, class... Given>
  NORMOPS_KERNEL_CODE State reduce(StartFrom<State> /*none*/, const Absorb& absorb,
                                   Given... given) const {
    return slice.reduce(State::none(), [&](State state, auto at) {
      return absorb(state, element(at), at_row(given, at.row)...);
    });
  }

  template <class... Args>
  NORMOPS_KERNEL_CODE auto reduce_costly(const Args&... args) const {
    return reduce(args...);
  }

  template <class Formula, class Given>
  NORMOPS_KERNEL_CODE Sum<V> keep_and_sum(const Formula& formula, Given given) const {
    return slice.reduce(Sum<V>{}, [&](Sum<V> sum, auto at) {
      const V value = formula(element(at), given);
      if constexpr (kKeeps) {
        values[at.step] = value;
      }
      return merge(sum, {value});
    });
  }

  template <class Formula, class... Given>
  NORMOPS_KERNEL_CODE void write(const Formula& formula, Given... given) const {
    io.write_steps(slice, [&](auto at) { return formula(element(at), at_row(given, at.row)...); });
  }

  template <class Function, class... Values>
  static NORMOPS_KERNEL_CODE auto each(const Function& function, Values... given) {
    return function(given...);
  }

  template <class Condition, class Value>
  NORMOPS_KERNEL_CODE bool all(const Condition& condition, Value value) const {
    return slice.all(condition(value));
  }

  static NORMOPS_KERNEL_CODE V constant(V value) { return value; }
  NORMOPS_KERNEL_CODE int length() const { return slice.rows; }
  NORMOPS_KERNEL_CODE ThreadSlice front() const { return *this; }  // all of it is at hand

  static NORMOPS_KERNEL_CODE constexpr bool has_kept() { return kKeeps; }

  template <class Formula, class Given>
  NORMOPS_KERNEL_CODE void write_kept(const Formula& formula, Given given) const {
    if constexpr (kKeeps) {
      io.write_steps(slice,
                     [&](auto at) { return formula(Element<V>{values[at.step], V{}}, given); });
    }
  }
};

// T is the source's element type.
template <class Op, class T>
struct SharedPass : Op {
  static constexpr bool kRunsWhole = true;
  static constexpr int kMostThreads = kMostRowThreads;
  using State = typename Op::State;
  using Factors = typename Op::Factors;

  Factors* by_line;  // null unless a launch of its own merges the lines' states
  Divisor span;

  template <class Slice>
  NORMOPS_KERNEL_CODE void prefetch(const Slice& /*slice*/) const {}

  template <class Slice, class Io>
  NORMOPS_KERNEL_CODE State fold(const Slice& slice, const Io& io) const {
    return Op::fold(ThreadSlice<Slice, Io, Op::kReadsGrad>{slice, io});
  }

  NORMOPS_KERNEL_CODE void emit(State state, int64_t line) const {
    Op::emit(state, Line<T>{line});
    if constexpr (Op::kWrites) {
      if (by_line != nullptr) {
        by_line[line] = finish(state, line);
      }
    }
  }

  NORMOPS_KERNEL_CODE Factors finish(State state, int64_t line) const {
    return Op::finish(state, Line<T>{line});
  }

  NORMOPS_KERNEL_CODE Factors recall(int64_t strand) const {
    return by_line[span.quotient(strand)];
  }

  template <class Slice, class Io>
  NORMOPS_KERNEL_CODE void write(const Slice& slice, const Io& io, Factors factors) const {
    Op::write(ThreadSlice<Slice, Io, Op::kReadsGrad>{slice, io}, factors);
  }

  // All of the above for a whole line in registers, where there is room to keep its values.
  template <class Slice, class Io>
  NORMOPS_KERNEL_CODE void run_keeping(const Slice& slice, const Io& io) const {
    typename Io::V values[Slice::kMostSteps];
    const ThreadSlice<Slice, Io, Op::kReadsGrad, true> own{slice, io, values};
    const State state = Op::fold(own);
    if (slice.leads) {
      Op::emit(state, Line<T>{slice.line});
    }
    Op::write(own, finish(state, slice.line));
  }
};

// The same for a pass that does not fold, whose one launch is an `apply`.
template <class Op, class T>
struct MapPass : Op {
  static constexpr bool kRunsWhole = false;
  static constexpr int kMostThreads = kBlockThreads;
  using State = typename Op::State;

  template <class Slice, class Io>
  struct LineSlice : ThreadSlice<Slice, Io> {
    int64_t line;

    template <class Function>
    NORMOPS_KERNEL_CODE auto per_line(const Function& function) const {
      return function(Line<T>{line});
    }
  };

  Divisor span;

  template <class Slice>
  NORMOPS_KERNEL_CODE void prefetch(const Slice& /*slice*/) const {}

  NORMOPS_KERNEL_CODE int64_t recall(int64_t strand) const { return span.quotient(strand); }

  template <class Slice, class Io>
  NORMOPS_KERNEL_CODE void write(const Slice& slice, const Io& io, int64_t line) const {
    Op::write(LineSlice<Slice, Io>{{slice, io}, line});
  }
};

}  // namespace normops::cuda
