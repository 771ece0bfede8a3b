// What the driver hands to the stages: a box of a problem's elements, and room to work in.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/problem.h"

namespace normops::cpu {

// How vector lanes are laid over a tile.
enum class Regime : uint8_t {
  Rows,           // along each strand, which is contiguous
  Columns,        // across neighbouring strands
  ShortRows,      // too short to fill vectors, and so copied to columns
  NarrowColumns,  // too few to fill vectors, and so copied to rows
};

// One operand's part of a tile, with strides in elements. An absent one is all zeros.
struct View {
  void* data;
  int64_t outer_stride, reduced_stride;
  int64_t element_bytes;

  void* address(int64_t outer, int64_t step, int64_t more) const {
    const int64_t offset = outer * outer_stride + step * reduced_stride + more;
    return static_cast<std::byte*>(data) + offset * element_bytes;
  }
};

// Numbers in the compute type, a few for each strand or line: field f of entry i is number
// f * pitch + i. Every field can be read and written for two vectors past its last entry.
struct Table {
  void* data;
  int64_t pitch;
};

struct Tile {
  Geometry shape;  // whose `span` is how many strands of each line the tile has
  int64_t first_strand, first_line;
  int64_t first_step;  // along `reduced`
  bool is_rows;
  bool is_widened;       // whether the views are of a copy in the compute type
  bool is_whole;         // whether each strand is a whole line
  bool is_written_soon;  // after its fold, so that the result is worth fetching meanwhile
  bool has_kept;         // whether `kept` holds what the fold left there
  bool streams;
  bool opens_batch;  // whether `memory` has no sums of positions yet
  View source, grad, result, kept;
  // For the strands' states between the fold and the write, or for the batch's sums of positions.
  Table memory;

  // As seen in a view.
  template <class T>
  static T* at(const View& view, int64_t outer, int64_t step) {
    return static_cast<T*>(view.data) + outer * view.outer_stride + step * view.reduced_stride;
  }
};

// Where a stage makes its tables. They last until the driver moves on to another stage.
struct Room {
  std::byte* first;
  int64_t pitch;
  int fields, used = 0;
};

// `count` short runs of `length` adjacent elements, and their transposed copy in the compute type:
// element j of run i is its number j * pitch + i. It has room for whole vectors.
struct Transposition {
  int64_t count, length;
  void* runs;
  int64_t stride;
  void* copy;
  int64_t pitch;
};

// An op's loops for one set of dtypes and one instruction set.
class Stages {
 public:
  // Returns a state for each of the tile's lines.
  virtual Table fold(const Tile& tile, Room& room) const = 0;
  // Merges consecutive sets of `lines` states each into the first set.
  virtual void merge(Table states, int64_t sets, int64_t lines) const = 0;
  // Stores the per-line results, and leaves the lines' factors in that table.
  virtual void finish(Table states, int64_t first_line, int64_t lines, Table factors) const = 0;
  virtual void write(const Tile& tile, Table factors, Room& room) const = 0;

  // To the copy, and back.
  virtual void gather(const Transposition& runs, DType dtype) const = 0;
  virtual void scatter(const Transposition& runs, DType dtype) const = 0;
  // Rounds each sum to the dtype. `to` may be one of the other two.
  virtual void add(void* to, const void* a, const void* b, int64_t count, DType dtype) const = 0;
  // From the compute type.
  virtual void store(Buffer<void> to, int64_t first, int64_t count, const void* values) const = 0;

 protected:
  ~Stages() = default;
};

}  // namespace normops::cpu
