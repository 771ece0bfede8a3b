// The launch between a fold and an apply. A job has a State, and
//
//   State partial(line, i)
//   void emit(State, line)
#pragma once

#include "cuda/divisor.cuh"
#include "cuda/walk/team.cuh"

namespace normops::cuda {

template <class Job>
struct MergeKernel {
  static constexpr int kMostThreads = kBlockThreads;
  static constexpr int kLeastBlocks = 4;
  using State = typename Job::State;
  // States whose loads are in flight together, as far as the registers go.
  static constexpr int kBatch = sizeof(State) <= 24 ? 4 : 2;

  Job job;
  int64_t lines, count;
  MergePlan plan;
  const State* earlier_round;  // [lines, count], or null to ask the job
  State* next_round;           // [lines, segments], or null to emit
  Divisor segments{plan.segments};

  NORMOPS_KERNEL_CODE State partial(int64_t line, int64_t i) const {
    return earlier_round == nullptr ? job.partial(line, i) : earlier_round[line * count + i];
  }

  NORMOPS_KERNEL_CODE void run() const {
    let_next_launch_start();
    const int64_t number =
        (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) >> (__ffs(plan.team) - 1);
    const int64_t part = smaller(number, lines * segments.value - 1);  // spare threads repeat it
    const int64_t line = segments.quotient(part);
    const int member = static_cast<int>(threadIdx.x) & (plan.team - 1);
    // Segments take turns at a team's worth of the line's states.
    const int64_t first = (part - line * segments.value) * plan.team + member;
    const int64_t stride = segments.value * plan.team;
    await_earlier_launch();
    State state{};
    for (int64_t next = first; next < count; next += kBatch * stride) {
      State batch[kBatch];
      NORMOPS_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        batch[i] = partial(line, smaller(next + i * stride, count - 1));
      }
      state = next == first ? batch[0] : merge(state, batch[0]);
      NORMOPS_UNROLL
      for (int i = 1; i < kBatch; ++i) {
        if (next + i * stride < count) {
          state = merge(state, batch[i]);
        }
      }
    }
    state = merge_team(state, plan.team);
    if (number != part || member != 0) {
      return;
    }
    if (next_round == nullptr) {
      job.emit(state, line);
    } else {
      next_round[part] = state;
    }
  }
};

template <class Job>
void launch_merge(const Job& job, int64_t lines, int64_t count,
                  const typename Job::State* earlier_round = nullptr) {
  const MergePlan plan = plan_merge(lines, count);
  if (plan.segments == 1) {
    return launch(MergeKernel<Job>{job, lines, count, plan, earlier_round, nullptr}, plan.grid,
                  Turn::Follows);
  }
  const Scratch<typename Job::State> merged(lines * plan.segments);
  launch(MergeKernel<Job>{job, lines, count, plan, earlier_round, merged.get()}, plan.grid,
         Turn::Follows);
  launch_merge(job, lines, plan.segments, merged.get());
}

// The usual job: each line's `count` states lie side by side, and a pass takes their merge.
template <class Op>
struct MergeInto {
  using State = typename Op::State;

  Op op;
  const State* partials;
  int64_t count;

  NORMOPS_KERNEL_CODE State partial(int64_t line, int64_t i) const {
    return partials[line * count + i];
  }
  NORMOPS_KERNEL_CODE void emit(State state, int64_t line) const { op.emit(state, line); }
};

template <class Op>
void merge_into(const Op& op, const Scratch<typename Op::State>& partials, int64_t lines,
                int64_t count) {
  launch_merge(MergeInto<Op>{op, partials.get(), count}, lines, count);
}

}  // namespace normops::cuda
