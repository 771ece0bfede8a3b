// Where a plan's units and tiles lie.
#pragma once

#include <algorithm>

#include "cpu/plan.h"

namespace normops::cpu {

struct Unit {
  int64_t first_strand, strands;
  int64_t first_line, lines;
  int64_t index;
};

// The units of one wave.
class Tiling {
 public:
  Tiling(const Problem& problem, const Plan& plan, Range wave)
      : problem_(problem),
        plan_(plan),
        first_(wave.begin),
        block_(std::min(plan.block_strands, wave.size())),
        block_units_(divide_up(block_, plan.unit_strands)),
        sample_units_(plan.units_in(wave.size() / problem.samples)),
        sample_batches_(divide_up(sample_units_, plan.batch_units)) {}

  int64_t units() const { return problem_.samples * sample_units_; }
  int64_t batches() const { return problem_.samples * sample_batches_; }

  Range units_of(Range batches) const {
    const auto first_unit = [&](int64_t batch) {
      return batch / sample_batches_ * sample_units_ + batch % sample_batches_ * plan_.batch_units;
    };
    return {first_unit(batches.begin), first_unit(batches.end)};
  }

  // The place of a unit's sums of positions, among [a sample's batches, samples].
  int64_t sums_of(const Unit& unit) const {
    return unit.index % sample_units_ / plan_.batch_units * problem_.samples +
           unit.index / sample_units_;
  }

  bool opens_batch(const Unit& unit) const {
    return unit.index % sample_units_ % plan_.batch_units == 0;
  }

  Unit unit(int64_t index) const {
    const int64_t within = index % block_units_ * plan_.unit_strands;
    const int64_t first = first_ + index / block_units_ * block_ + within;
    const int64_t strands = std::min(plan_.unit_strands, block_ - within);
    const int64_t span = problem_.geometry.span;
    return {first, strands, first / span, strands / span, index};
  }

  // With the problem's own operands alone. Tiles are numbered in the order of memory.
  Tile tile(const Unit& unit, int64_t index) const {
    const Geometry& whole = problem_.geometry;
    const bool bands_are_inner = whole.inner == 1;
    const int64_t piece = bands_are_inner ? index / plan_.bands : index % plan_.pieces;
    const int64_t band = bands_are_inner ? index % plan_.bands : index / plan_.pieces;
    const int64_t skipped = piece * plan_.tile_strands;
    const int64_t strands = std::min(plan_.tile_strands, unit.strands - skipped);
    const int64_t inner = std::min(strands, whole.inner);

    Tile tile{};
    tile.first_strand = unit.first_strand + skipped;
    tile.first_line = unit.first_line;
    tile.first_step = band * plan_.tile_length;
    tile.shape = {strands / inner, std::min(plan_.tile_length, whole.reduced - tile.first_step),
                  inner, std::min(strands, whole.span)};
    tile.is_rows = whole.inner == 1;
    tile.is_whole = plan_.tiles() == 1 && whole.span == 1;
    tile.is_written_soon = plan_.is_written_soon;
    tile.streams = plan_.streams;

    const int64_t outer = tile.first_strand / whole.inner;
    const int64_t column = tile.first_strand % whole.inner;
    const auto view_of = [&](auto operand, const Strides& strides) {
      const int64_t offset = strides.offset_of(outer) + tile.first_step * strides.reduced + column;
      void* data = const_cast<void*>(operand.data);
      auto* first = static_cast<std::byte*>(data);
      return operand ? View{first + offset * size_of(operand.dtype), strides.outer[0].stride,
                            strides.reduced, size_of(operand.dtype)}
                     : View{};
    };
    tile.source =
        problem_.sum ? view_of(problem_.sum, dense_) : view_of(problem_.source, problem_.strides);
    tile.grad = view_of(problem_.grad, dense_);
    tile.result = view_of(problem_.result, dense_);
    return tile;
  }

 private:
  const Problem& problem_;
  const Plan& plan_;
  Strides dense_ = Strides::dense(problem_.geometry);
  int64_t first_, block_, block_units_, sample_units_, sample_batches_;
};

// The same elements, with the adjacent strands of each line as one row.
inline Tile joined(Tile tile) {
  const int64_t length = tile.shape.line_elements();
  tile.shape = {tile.shape.lines(), length, 1};
  tile.is_rows = true;
  tile.source.outer_stride = length;
  return tile;
}

}  // namespace normops::cpu
