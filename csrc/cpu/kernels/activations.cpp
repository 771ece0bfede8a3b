#include "cpu/kernels/activations.h"

namespace normops::cpu::NORMOPS_ISA {
namespace {

template <class T, Activation kActivation>
void write_activated(const Compute<T>* z, const void* /*grad*/, void* to, int64_t count,
                     Storing storing, Upcoming upcoming, Ramp<Compute<T>> ramp) {
  T* result = static_cast<T*>(to);
  const T* fetched = storing == Storing::Streamed ? reinterpret_cast<const T*>(z) : result;
  const auto fetch = [&](int64_t next, int64_t elements) NORMOPS_BODY {
    prefetch<Cache::L1>(upcoming.data, next * upcoming.element_bytes, elements * sizeof(T));
    prefetch<Cache::L2>(fetched, next + kNearElements<T>, elements);
  };
  write_run</*kInAnyOrder=*/false>(
      Inputs<Compute<T>, Absent>{z, nullptr}, result, count, storing, fetch,
      [ramp](Element<VectorFor<T>> element, Place /*place*/)
          NORMOPS_BODY { return activate<kActivation>(element.x, ramp); });
}

template <class T, Activation kActivation>
void write_gradient(const Compute<T>* z, const void* grad, void* to, int64_t count, Storing storing,
                    Upcoming upcoming, Ramp<Compute<T>> ramp) {
  const Inputs<Compute<T>, T> in{z, static_cast<const T*>(grad)};
  auto* result = static_cast<Compute<T>*>(to);
  const auto fetch = [&](int64_t next, int64_t elements) NORMOPS_BODY {
    prefetch<Cache::L1>(upcoming.data, next * upcoming.element_bytes, elements * sizeof(T));
    prefetch<Cache::L1>(in.grad, next + kNearElements<T>, elements);
    prefetch<Cache::L2>(result, next + kNearElements<Compute<T>>, elements);
  };
  write_run</*kInAnyOrder=*/false>(
      in, result, count, storing, fetch,
      [ramp](Element<VectorFor<T>> element, Place /*place*/)
          NORMOPS_BODY { return activation_backward<kActivation>(element.grad, element.x, ramp); });
}

template <class T, class StepFor>
LastStep<Compute<T>> choose(const NormOptions& norm, const StepFor& step_for) {
  LastStep<Compute<T>> step{nullptr, norm.ramp<Compute<T>>()};
  with_activation(norm.activation, [&](auto chosen) { step.run = step_for(chosen); });
  return step;
}

}  // namespace

template <class T>
LastStep<Compute<T>> ActivationSteps<T>::forward(const NormOptions& norm) {
  return choose<T>(norm, [](auto chosen) { return write_activated<T, chosen.value>; });
}

template <class T>
LastStep<Compute<T>> ActivationSteps<T>::backward(const NormOptions& norm) {
  return choose<T>(norm, [](auto chosen) { return write_gradient<T, chosen.value>; });
}

template struct ActivationSteps<float>;
template struct ActivationSteps<Float16>;
template struct ActivationSteps<BFloat16>;
template struct ActivationSteps<double>;

}  // namespace normops::cpu::NORMOPS_ISA
