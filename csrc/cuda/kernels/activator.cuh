// A norm's activation, a pack at a time. It is chosen at run time, which costs branches that no
// warp splits on, and spares compiling every kernel for each activation.
#pragma once

#include "core/kernels.h"
#include "cuda/launch.cuh"

namespace normops::cuda {

template <class S>
class Activator {
 public:
  explicit Activator(const NormOptions& norm) : kind_(norm.activation), ramp_(norm.ramp<S>()) {}

  NORMOPS_KERNEL_CODE bool exists() const { return kind_ != Activation::None; }

  template <int kSize>
  NORMOPS_KERNEL_CODE void apply(S (&z)[kSize]) const {
    for_each<kSize>([&](auto kind, int i) { z[i] = activate<decltype(kind)::value>(z[i], ramp_); });
  }

  // Takes the gradients to the activation's input, which is z_of(i).
  template <int kSize, class ZOf>
  NORMOPS_KERNEL_CODE void undo(S (&grads)[kSize], const ZOf& z_of) const {
    for_each<kSize>([&](auto kind, int i) {
      grads[i] = activation_backward<decltype(kind)::value>(grads[i], z_of(i), ramp_);
    });
  }

  // The same with one branch for a whole loop, which takes fewer registers and more code. It calls
  // body(through), where through(gradient, z) takes one gradient there.
  template <class Body>
  NORMOPS_KERNEL_CODE void with_slope(const Body& body) const {
    if (!exists()) {
      return body([](S grad, S /*z*/) { return grad; });
    }
    with_kind([&](auto kind) {
      body([&](S grad, S z) { return activation_backward<decltype(kind)::value>(grad, z, ramp_); });
    });
  }

 private:
  // The steps of more elements at once would take the registers that a block of 1024 lacks.
  template <int kSize, class Step>
  NORMOPS_KERNEL_CODE void for_each(const Step& step) const {
    constexpr int kAtOnce = kSize < 4 ? kSize : 4;
    NORMOPS_UNROLL
    for (int first = 0; first < kSize; first += kAtOnce) {
      for_some<kAtOnce>(first, step);
    }
  }

  template <int kCount, class Step>
  NORMOPS_KERNEL_CODE void for_some(int first, const Step& step) const {
    const auto run = [&](auto kind) {
      NORMOPS_UNROLL
      for (int i = first; i < first + kCount; ++i) {
        step(kind, i);
      }
    };
    if (exists()) {
      with_kind(run);
    }
  }

  template <class Run>
  NORMOPS_KERNEL_CODE void with_kind(const Run& run) const {
    if (kind_ == Activation::Silu) {
      run(std::integral_constant<Activation, Activation::Silu>{});
    } else if (kind_ == Activation::Gelu) {
      run(std::integral_constant<Activation, Activation::Gelu>{});
    } else if (kind_ == Activation::GeluTanh) {
      run(std::integral_constant<Activation, Activation::GeluTanh>{});
    } else {
      run(std::integral_constant<Activation, kRamp>{});
    }
  }

  Activation kind_;
  Ramp<S> ramp_;
};

}  // namespace normops::cuda
