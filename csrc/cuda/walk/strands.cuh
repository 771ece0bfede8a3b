// Strided lines that are read twice in any case. A thread owns a pack of columns and runs down
// their rows, with what it knows of each column in registers.
#pragma once

#include "cuda/divisor.cuh"
#include "cuda/walk/merge.cuh"
#include "cuda/walk/pass.cuh"

namespace normops::cuda {

// One track of a StrandPlan. Past the last one it has no rows and no columns.
struct Track {
  int64_t line;   // of its first column
  int64_t begin;  // in the buffers
  int64_t chunk;
  int64_t first_row;  // counted over all samples
  int rows, columns;
};

// What every thread of a launch is given.
template <class Io>
struct Strands {
  static constexpr int kPack = Io::kPack;

  Io io;
  Geometry geometry;
  StrandPlan plan;
  Divisor packs{plan.packs}, chunks{plan.chunks};
  int tracks = kBlockThreads / plan.team;
  bool is_aligned = geometry.inner % kPack == 0 && skew_of(io.source.data) == 0 &&
                    skew_of(io.grad.data) == 0 && skew_of(io.result) == 0 &&
                    io.gaps.start_rows_at_multiples_of(kPack);

  NORMOPS_KERNEL_CODE Track track(unsigned block, int place) const {
    const int64_t number = int64_t{block} * tracks + place;
    const int64_t piece = packs.quotient(number);
    const int64_t sample = chunks.quotient(piece);
    if (sample >= geometry.outer) {
      return {};
    }
    const int64_t chunk = piece - sample * chunks.value;
    const int64_t first_row = chunk * plan.chunk_rows;
    const int64_t column = (number - piece * packs.value) * kPack;
    return {sample * geometry.inner + column,
            (sample * geometry.reduced + first_row) * geometry.inner + column,
            chunk,
            sample * geometry.reduced + first_row,
            static_cast<int>(smaller<int64_t>(plan.chunk_rows, geometry.reduced - first_row)),
            static_cast<int>(smaller<int64_t>(kPack, geometry.inner - column))};
  }

  // For a kernel that calls `look_up` with such entries, and `sum_over_team` with such sums.
  Grid grid(size_t entry_bytes, size_t sum_bytes) const {
    Grid grid = plan.grid;
    grid.shared_bytes = kPack * larger(tracks * entry_bytes, kBlockThreads * sum_bytes);
    return grid;
  }
};

// One thread's share of a track: every team-th row. It holds a batch of them at a time, and starts
// by loading the first. With kHasRowGaps, the source's rows are where its gaps have `outer`.
template <class Io, bool kReadsGrad, bool kHasRowGaps = false>
class Strand {
 public:
  static constexpr int kPack = Io::kPack;
  static constexpr int kBatch = kThreadPacks<kReadsGrad, Io>;
  using V = Compute<typename Io::S>;

  NORMOPS_KERNEL_CODE Strand(const Strands<Io>& all, Phase phase)
      : all_(all), block_(block_number(phase)), track_(all.track(block_, place())), row_(member()) {
    load();
  }

  // How many rows the whole team holds at first.
  NORMOPS_KERNEL_CODE int first_rows() const { return smaller(track_.rows, kBatch * team()); }
  NORMOPS_KERNEL_CODE int rows() const { return track_.rows; }
  NORMOPS_KERNEL_CODE int columns() const { return track_.columns; }

  // Sets each column's entry to entry_of(line), which one thread of the block computes.
  template <class Entry, class EntryOf>
  NORMOPS_KERNEL_CODE void look_up(Entry (&entries)[kPack], const EntryOf& entry_of) const {
    auto* table = reinterpret_cast<Entry*>(shared_memory());
#pragma unroll 1
    for (int slot = static_cast<int>(threadIdx.x); slot < kPack * all_.tracks;
         slot += kBlockThreads) {
      const Track track = all_.track(block_, slot / kPack);
      const int column = slot % kPack;
      table[column * all_.tracks + slot / kPack] =
          entry_of(column < track.columns ? track.line + column : 0);
    }
    __syncthreads();
    NORMOPS_UNROLL
    for (int column = 0; column < kPack; ++column) {
      entries[column] = table[column * all_.tracks + place()];
    }
    __syncthreads();  // before the table is overwritten
  }

  // Replaces each column's sum by that of the whole team.
  template <class Sum>
  NORMOPS_KERNEL_CODE void sum_over_team(Sum (&sums)[kPack]) const {
    auto* table = reinterpret_cast<Sum*>(shared_memory());
    NORMOPS_UNROLL
    for (int column = 0; column < kPack; ++column) {
      table[column * kBlockThreads + threadIdx.x] = sums[column];
    }
    __syncthreads();
#pragma unroll 1
    for (int column = member(); column < kPack; column += team()) {
      Sum* of_members = table + column * kBlockThreads + place();
      Sum total = of_members[0];
#pragma unroll 8
      for (int i = all_.tracks; i < kBlockThreads; i += all_.tracks) {
        total = merge(total, of_members[i]);
      }
      of_members[0] = total;
    }
    __syncthreads();
    NORMOPS_UNROLL
    for (int column = 0; column < kPack; ++column) {
      sums[column] = table[column * kBlockThreads + place()];
    }
    __syncthreads();  // before the table is overwritten
  }

  // Has one member of the team store state_of(column), among the [lines, chunks] states.
  template <class State, class StateOf>
  NORMOPS_KERNEL_CODE void store_states(State* partials, const StateOf& state_of) const {
    NORMOPS_UNROLL
    for (int column = 0; column < kPack; ++column) {
      if ((column & (team() - 1)) == member() && column < track_.columns) {
        partials[(track_.line + column) * all_.plan.chunks + track_.chunk] = state_of(column);
      }
    }
  }

  // Calls visit(column, source, grad) for each element of the batch that is held.
  template <class Visit>
  NORMOPS_KERNEL_CODE void visit_batch(const Visit& visit) const {
    for_each_row([&](int step, int64_t /*index*/) { visit_row(step, visit); });
  }

  // The same for that batch and all later ones.
  template <class Visit>
  NORMOPS_KERNEL_CODE void visit_all(const Visit& visit) {
    for_each_batch([&] { visit_batch(visit); });
  }

  // Calls visit(row, sources, grads) for each row of those, with arrays that it may overwrite.
  template <class Visit>
  NORMOPS_KERNEL_CODE void visit_rows(const Visit& visit) {
    for_each_widened_row([&](int step, int64_t /*index*/, V(&x)[kPack], V(&grads)[kPack]) {
      visit(row_of(step), x, grads);
    });
  }

  // Writes what map(sources, grads) leaves in the first of these.
  template <class Map>
  NORMOPS_KERNEL_CODE void write_all(const Map& map) {
    for_each_widened_row([&](int /*step*/, int64_t index, V(&values)[kPack], V(&grads)[kPack]) {
      map(values, grads);
      const auto pack = Pack<typename Io::R, kPack>::of(values);
      if (all_.is_aligned) {
        pack.store(all_.io.result + index, 0, kPack);
      } else {
        pack.scatter(all_.io.result + index, coverage<kPack>(0, track_.columns));
      }
    });
  }

 private:
  NORMOPS_KERNEL_CODE int team() const { return all_.plan.team; }
  NORMOPS_KERNEL_CODE int place() const {
    return static_cast<int>(threadIdx.x) & (all_.tracks - 1);
  }
  NORMOPS_KERNEL_CODE int member() const {
    return static_cast<int>(threadIdx.x) >> (__ffs(all_.tracks) - 1);
  }

  NORMOPS_KERNEL_CODE int64_t row_of(int step) const {
    return track_.first_row + row_ + step * team();
  }

  template <class Body>
  NORMOPS_KERNEL_CODE void for_each_batch(const Body& body) {
#pragma unroll 1
    while (true) {
      body();
      row_ += kBatch * team();
      if (row_ >= track_.rows) {
        return;
      }
      load();
    }
  }

  // Calls visit(step, index in the buffers) for the rows of the batch.
  template <class Visit>
  NORMOPS_KERNEL_CODE void for_each_row(const Visit& visit) const {
    int64_t index = track_.begin + opaque(row_) * all_.geometry.inner;
    NORMOPS_UNROLL
    for (int step = 0; step < kBatch; ++step, index += team() * all_.geometry.inner) {
      if (row_ + step * team() < track_.rows) {
        visit(step, index);
      }
    }
  }

  // The same for that batch and all later ones, with the row's sources and gradients too.
  template <class Visit>
  NORMOPS_KERNEL_CODE void for_each_widened_row(const Visit& visit) {
    for_each_batch([&] {
      for_each_row([&](int step, int64_t index) {
        V x[kPack];
        V grads[kPack];
        source_[step].widen_into(x);
        grad_[step].widen_into(grads);
        visit(step, index, x, grads);
      });
    });
  }

  template <class Visit>
  NORMOPS_KERNEL_CODE void visit_row(int step, const Visit& visit) const {
    NORMOPS_UNROLL
    for (int column = 0; column < kPack; ++column) {
      visit(column, widen(source_[step][column]), widen(grad_[step][column]));
    }
  }

  NORMOPS_KERNEL_CODE void load() {
    load(source_, all_.io.source, kHasRowGaps && all_.io.gaps.exist);
    if constexpr (kReadsGrad) {
      load(grad_, all_.io.grad, false);
    }
  }

  template <class T>
  NORMOPS_KERNEL_CODE void load(Pack<T, kPack> (&packs)[kBatch], const Source<T>& source,
                                bool has_gaps) const {
    const auto placed = [&](int step, int64_t index) {
      const int64_t row = row_of(step);
      return has_gaps ? index - row * all_.geometry.inner + all_.io.gaps.offset_of(row, 0) : index;
    };
    if (all_.is_aligned) {
      for_each_row([&](int step, int64_t index) {
        packs[step] = Pack<T, kPack>::template load<true>(source, placed(step, index));
      });
    } else {
      for_each_row([&](int step, int64_t index) {
        packs[step] = Pack<T, kPack>::gather(source.data + placed(step, index), track_.columns);
      });
    }
  }

  const Strands<Io>& all_;
  unsigned block_;
  Track track_;
  int row_;  // the batch's first, within the chunk
  Pack<typename Io::S, kPack> source_[kBatch]{};
  Pack<typename Io::G, kPack> grad_[kBatch]{};
};

// The second read. A pass has an Entry for each line, `recall(line)`, and
// `apply(sources, grads, entry_of)`, which replaces a pack of sources by its results.
template <class Op, class Io>
struct StrandWriteKernel {
  static constexpr int kMostThreads = kBlockThreads;
  static constexpr int kLeastBlocks = 2;

  Op op;
  Strands<Io> strands;

  NORMOPS_KERNEL_CODE void run() const {
    Strand<Io, Op::kReadsGrad> strand(strands, Phase::Apply);
    await_earlier_launch();
    typename Op::Entry entries[Io::kPack];
    strand.look_up(entries, [&](int64_t line) { return op.recall(line); });
    strand.write_all([&](auto& values, auto& grads) {
      op.apply(values, grads, [&](int i) { return entries[i]; });
    });
  }
};

template <class Op, class Io>
void write_strands(const Op& op, const Geometry& geometry, const Io& io, Turn turn) {
  const Strands<Io> strands{io, geometry, plan_writing_strands(geometry, Io::kPack)};
  launch(StrandWriteKernel<Op, Io>{op, strands}, strands.grid(sizeof(typename Op::Entry), 0), turn);
}

}  // namespace normops::cuda
