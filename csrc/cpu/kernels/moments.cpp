#include "cpu/kernels/moments.h"

namespace normops::cpu::NORMOPS_ISA {

template <class T>
auto MomentFolds<T>::centered(const Tile& tile, Room& room, double least) -> States {
  return normops::fold_moments<VectorFor<T>>(Slice<T, Absent>(tile, room), least);
}

template <class T>
auto MomentFolds<T>::uncentered(const Tile& tile, Room& room, double least) -> States {
  return normops::fold_mean_square<VectorFor<T>>(Slice<T, Absent>(tile, room), least);
}

template struct MomentFolds<float>;
template struct MomentFolds<Float16>;
template struct MomentFolds<BFloat16>;
template struct MomentFolds<double>;

}  // namespace normops::cpu::NORMOPS_ISA
