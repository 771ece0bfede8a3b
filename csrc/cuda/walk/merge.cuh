// The launch between a fold and an apply. A job has a State, and
//
//   State partial(line, i)
//   void emit(State, line)
#pragma once

#include "cuda/walk/team.cuh"

namespace normops::cuda {

template <class Job>
struct MergeKernel {
  static constexpr int kMostThreads = kBlockThreads;
  // A thread merges in batches, so that no float32 sum runs for long.
  static constexpr int kBatch = 32;
  using State = typename Job::State;

  Job job;
  int64_t lines, count;
  int team;

  NORMOPS_KERNEL_CODE State batch_from(int64_t line, int64_t first) const {
    State state = job.partial(line, first);
    const int64_t end = smaller<int64_t>(count, first + kBatch * team);
    for (int64_t i = first + team; i < end; i += team) {
      state = merge(state, job.partial(line, i));
    }
    return state;
  }

  NORMOPS_KERNEL_CODE void run() const {
    const int64_t number = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) / team;
    const int64_t line = smaller(number, lines - 1);  // spare threads repeat the last line
    const int member = static_cast<int>(threadIdx.x) % team;
    State state = batch_from(line, member);
    for (int64_t first = member + kBatch * team; first < count; first += kBatch * team) {
      state = merge(state, batch_from(line, first));
    }
    state = merge_team(state, team);
    if (number == line && member == 0) {
      job.emit(state, line);
    }
  }
};

template <class Job>
void launch_merge(const Job& job, int64_t lines, int64_t count) {
  const MergePlan plan = plan_merge(lines, count);
  launch(MergeKernel<Job>{job, lines, count, plan.team}, plan.grid);
}

// The usual job: each line's `count` states lie side by side, and a pass takes their merge.
template <class Op>
struct MergeInto {
  using State = typename Op::State;

  Op op;
  const State* partials;
  int64_t count;

  NORMOPS_KERNEL_CODE State partial(int64_t line, int64_t i) const { return partials[line * count + i]; }
  NORMOPS_KERNEL_CODE void emit(State state, int64_t line) const { op.emit(state, line); }
};

template <class Op>
void merge_into(const Op& op, const Scratch<typename Op::State>& partials, int64_t lines, int64_t count) {
  launch_merge(MergeInto<Op>{op, partials.get(), count}, lines, count);
}

}  // namespace normops::cuda
