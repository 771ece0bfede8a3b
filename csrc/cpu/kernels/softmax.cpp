#include "core/maps/softmax.h"

#include "cpu/kernels/entry_points.h"
#include "cpu/walk/walk.h"

namespace normops::cpu::NORMOPS_ISA {

void softmax(const SoftmaxArgs& args) {
  with_softmax_dtypes(args, [&](auto input, auto output) {
    using V = VectorFor<decltype(input)>;
    const auto io = Buffers<decltype(input), decltype(output)>::from(args.buffers);
    if (args.logarithmic) {
      // Every merge across lanes and every logarithm weighs more, the wider the vectors.
      walk<std::max(kUsuallyTransposed, 7 * kWidth<V>)>(args.buffers.geometry, io, LogSoftmax<V>{});
    } else {
      walk<63>(args.buffers.geometry, io, Softmax<V>{});
    }
  });
}

}  // namespace normops::cpu::NORMOPS_ISA
