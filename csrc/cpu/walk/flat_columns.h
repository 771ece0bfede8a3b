// Writing a contiguous block of columns as the one run of memory that it is. Whatever its width,
// every vector is then full and aligned, and can stream.
#pragma once

#include "cpu/walk/streamed_rows.h"

namespace normops::cpu::NORMOPS_ISA {

// A map's factors by column. After the last column they start over, for a vector that spans rows.
template <class V, class Factors>
class FactorTable {
 public:
  static int64_t bytes_for(int64_t columns) {
    return kFields * pitch_for(columns) * sizeof(ScalarOf<V>);
  }

  FactorTable(char* tables, int64_t index, int64_t columns)
      : table_(reinterpret_cast<ScalarOf<V>*>(tables + index * bytes_for(columns))),
        columns_(columns),
        pitch_(pitch_for(columns)) {}

  // For a block that is at least a vector wide.
  NORMOPS_INLINE void set_strip(int64_t column, const Factors& factors) const {
    put(column, factors);
    if (column == 0) {
      put(columns_, factors);
    }
  }

  // For a narrower one.
  NORMOPS_INLINE void set_packed(const PackedLanes<V>& lanes, const Factors& factors) const {
    const auto permuted = [&](IndexOf<V> sources) NORMOPS_BODY {
      return fieldwise<V>(factors, factors,
                          [&](V x, V) NORMOPS_BODY { return permute(x, sources); });
    };
    put(0, permuted(lanes.column()));
    put(kWidth<V>, permuted(lanes.next_column()));
  }

  NORMOPS_INLINE Factors from_column(int64_t column) const {
    return reinterpret<Factors>(array_of<kFields>(
        [&](int field) NORMOPS_BODY { return load(table_ + field * pitch_ + column); }));
  }

 private:
  static constexpr int kFields = kFieldCount<Factors>;

  static int64_t pitch_for(int64_t columns) { return round_up(columns, kWidth<V>) + kWidth<V>; }

  NORMOPS_INLINE void put(int64_t column, const Factors& factors) const {
    const auto fields = reinterpret<std::array<V, kFields>>(factors);
    unrolled<kFields>([&](int field)
                          NORMOPS_BODY { store(table_ + field * pitch_ + column, fields[field]); });
  }

  ScalarOf<V>* table_;
  int64_t columns_, pitch_;
};

// With narrower vectors, 16-bit results or a gradient, this loses about as often as it wins.
template <class Op, class Io>
constexpr bool can_write_flat() {
  if constexpr (can_stream_batches<Op, Io>()) {
    return kIsWholeLine<typename Io::V> && !Op::kReadsGrad;
  }
  return false;
}

// Writes consecutive blocks of one shape, each of at least a vector's worth.
template <class Op, class Io>
class FlatWriter {
  using V = typename Io::V;

 public:
  using Table = FactorTable<V, typename Op::Factors>;

  FlatWriter(const Op& op, const Io& io, int64_t offset, int64_t rows, int64_t columns)
      : out_(io.result + offset, rows * columns, io.streams),
        op_(op),
        io_(io),
        offset_(offset),
        elements_(rows * columns),
        columns_(columns),
        reciprocal_(divide_up(int64_t{1} << kFractionBits, columns)) {
    io_.ahead = io.prefetch_distance(elements_);
  }

  // The next `count` blocks, given a table for each.
  __attribute__((noinline)) void write(char* tables, int64_t count) {
    FlatWriter own = *this;  // or every store makes the compiler load the members again
    for (int64_t block = 0; block < count; ++block, own.offset_ += own.elements_) {
      const Table table(tables, block, own.columns_);
      own.out_.write_row(own.io_, own.offset_, [&](Position at) NORMOPS_BODY {
        return op_.apply(table.from_column(own.column_of(at)), own.io_, at);
      });
    }
    out_ = own.out_;
    offset_ = own.offset_;
  }

  void finish() const { out_.end_last_row(); }

 private:
  // A fixed-point reciprocal spares a division. It is exact while a block's elements times its
  // columns are within 2^40.
  static constexpr int kFractionBits = 40;

  NORMOPS_INLINE int64_t column_of(Position at) const {
    const int64_t element = at.offset - offset_;
    return element - (element * reciprocal_ >> kFractionBits) * columns_;
  }

  RowStream<V> out_;
  const Op& op_;
  Io io_;
  int64_t offset_, elements_, columns_, reciprocal_;
};

// Writes a single block, whose table fill(table) sets.
template <class Op, class Io, class Fill>
void write_flat_block(const Op& op, const Io& io, int64_t offset, int64_t rows, int64_t columns,
                      const Fill& fill) {
  using Writer = FlatWriter<Op, Io>;
  const Scratch table(Writer::Table::bytes_for(columns));
  fill(typename Writer::Table(table.as<char>(), 0, columns));
  Writer writer(op, io, offset, rows, columns);
  writer.write(table.as<char>(), 1);
  writer.finish();
}

// Maps samples that fit the L1 cache, a few at a time. fill(first, count, tables) sets a table for
// each.
template <class Op, class Io, class Fill>
void map_flat_samples(const Geometry geometry, const Io& io, const Op& op, const Fill& fill) {
  using Writer = FlatWriter<Op, Io>;
  const int64_t sample = geometry.reduced * geometry.inner;
  const int64_t batch =
      lines_per_batch<Op, Io>(divide_up(sample, kWidth<typename Io::V>), kBatchLines);
  parallel_for(geometry.outer, sample, [&](int64_t begin, int64_t end) {
    const Scratch tables(batch * Writer::Table::bytes_for(geometry.inner));
    Writer writer(op, io, begin * sample, geometry.reduced, geometry.inner);
    for (int64_t first = begin; first < end; first += batch) {
      const int64_t count = smaller(batch, end - first);
      fill(first, count, tables.as<char>());
      writer.write(tables.as<char>(), count);
    }
    writer.finish();
  });
}

}  // namespace normops::cpu::NORMOPS_ISA
