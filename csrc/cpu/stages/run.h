// Makes a pass into stages, and has the driver run them.
#pragma once

#include "cpu/driver.h"
#include "cpu/kernels/add.h"
#include "cpu/kernels/backend.h"
#include "cpu/kernels/transpose.h"
#include "cpu/stages/slice.h"

namespace normops::cpu::NORMOPS_ISA {

// These three are apart from the class below, so that the ops' dtypes can share them.

template <class Source, class Grad, class Op>
__attribute__((noinline)) Table fold_as(const Op& op, const Tile& tile, Room& room) {
  return merge_strands(op.fold(Slice<Source, Grad>(tile, room)), tile.shape, room).table();
}

template <class V, class Op>
__attribute__((noinline)) void finish_lines(const Op& op, Table states, int64_t first_line,
                                            int64_t count, [[maybe_unused]] Table factors) {
  for_each_vector_of_lines<V>(first_line, count, [&](int64_t i, Lines<V> lines) NORMOPS_BODY {
    const auto state = Entries<V, typename Op::State>::of(states).from(i);
    op.emit(state, lines);
    if constexpr (Op::kWrites) {
      Entries<V, typename Op::Factors>::of(factors).set(i, op.finish(state, lines));
    }
  });
}

template <class Source, class Grad, class Result, class Op>
__attribute__((noinline)) void write_as(const Op& op, const Tile& tile,
                                        [[maybe_unused]] Table factors, Room& room) {
  const Slice<Source, Grad, Result> slice(tile, room);
  if constexpr (Op::kFolds) {
    const auto by_line = Entries<VectorFor<Source>, typename Op::Factors>::of(factors);
    op.write(slice, for_strands(by_line, tile.shape, room));
  } else {
    op.write(slice);
  }
}

// Grad and Result are Absent if the pass has none.
template <class Op, class Source, class Grad, class Result>
class StagesOf final : public Stages {
 public:
  using V = VectorFor<Source>;
  using S = ScalarOf<V>;
  using State = typename Op::State;
  using Factors = typename Op::Factors;

  explicit StagesOf(const Op& op) : op_(op) {}

  Table fold([[maybe_unused]] const Tile& tile, [[maybe_unused]] Room& room) const override {
    if constexpr (Op::kFolds) {
      return tile.is_widened ? fold_as<S, Wide<Grad>>(op_, tile, room)
                             : fold_as<Source, Grad>(op_, tile, room);
    } else {
      return {};
    }
  }

  void merge(Table states, int64_t sets, int64_t lines) const override {
    merge_sets(Entries<V, State>::of(states), sets, lines);
  }

  void finish([[maybe_unused]] Table states, [[maybe_unused]] int64_t first_line,
              [[maybe_unused]] int64_t count, [[maybe_unused]] Table factors) const override {
    if constexpr (Op::kFolds) {
      finish_lines<V>(op_, states, first_line, count, factors);
    }
  }

  void write([[maybe_unused]] const Tile& tile, [[maybe_unused]] Table factors,
             [[maybe_unused]] Room& room) const override {
    if constexpr (Op::kWrites) {
      return tile.is_widened ? write_as<S, Wide<Grad>, S>(op_, tile, factors, room)
                             : write_as<Source, Grad, Result>(op_, tile, factors, room);
    }
  }

  void gather(const Transposition& runs, DType dtype) const override { gather_runs(runs, dtype); }
  void scatter(const Transposition& runs, DType dtype) const override { scatter_runs(runs, dtype); }

  void add(void* to, const void* a, const void* b, int64_t count, DType dtype) const override {
    add_run(to, a, b, count, dtype);
  }

  void store(Buffer<void> to, int64_t first, int64_t count, const void* values) const override {
    write_parameter(to, first, count, static_cast<const S*>(values));
  }

 private:
  template <class T>
  using Wide = std::conditional_t<std::is_same_v<T, Absent>, Absent, S>;

  const Op& op_;
};

// With those that follow from the pass and the problem.
template <class Source, class Op>
Needs completed(Needs needs, const Problem& problem) {
  needs.lanes = kWidth<VectorFor<Source>>;
  needs.value_bytes = sizeof(Compute<Source>);
  needs.state_fields = kFieldCount<typename Op::State>;
  needs.factor_fields = kFieldCount<typename Op::Factors>;
  needs.folds = needs.folds && Op::kFolds;
  needs.writes = problem.result || needs.sum_count() > 0;
  needs.keeps = needs.keeps || Op::kKeeps;
  return needs;
}

template <class Source, class Grad, class Result, class Op>
void run_pass(const Problem& problem, const Op& op, const Needs& needs = {}) {
  drive(problem, completed<Source, Op>(needs, problem), StagesOf<Op, Source, Grad, Result>(op));
}

}  // namespace normops::cpu::NORMOPS_ISA
