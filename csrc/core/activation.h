// The activations that a norm can fuse, each with its slope.
#pragma once

#include "core/elementary.h"

namespace normops {

enum class Activation : uint8_t { None, Relu, LeakyRelu, Silu, Gelu, GeluTanh };

// The first three are straight on both sides of zero, and share the code of this one.
inline constexpr Activation kRamp = Activation::LeakyRelu;

constexpr bool is_curved(Activation activation) { return activation > kRamp; }

template <class S>
struct Ramp {
  S slope;       // up to zero
  S zero_up_to;  // NaN but for ReLU, which gives 0 even where a slope of 0 would give NaN

  static Ramp of(Activation activation, double negative_slope) {
    return {static_cast<S>(activation == Activation::LeakyRelu ? negative_slope : 1),
            activation == Activation::Relu ? S{} : S{NAN}};
  }

  // `value` times the slope at z.
  template <class V>
  NORMOPS_INLINE V pass(V value, V z) const {
    return z <= zero_up_to ? V{} : (z > V{} ? value : value * slope);
  }
};

// Every other activation is z * gate(z). The compiler drops `slope` where only `value` is used.
template <class V>
struct Gate {
  V value, slope;
};

// For float32, whose speed the exponential sets. What it costs is in the far tail: there
// the relative error is 1e-7 |z|, which is what rounding z itself does.
template <class V>
inline constexpr bool kHasQuickSigmoid = kIsFloat32<V>;

template <class V>
NORMOPS_INLINE V reciprocal_sigmoid(V z) {
  return one_plus_exp2(z * splat<V>(-1.4426950408889634));
}

template <class V>
NORMOPS_INLINE Gate<V> sigmoid_gate(V z) {
  const V one = splat<V>(1);
  if constexpr (kHasQuickSigmoid<V>) {
    // From the upper half, the slope would cancel, and z would magnify what is left.
    const V lower = quotient(one, reciprocal_sigmoid(-magnitude(z)));
    return {z < V{} ? lower : one - lower, multiply_add(-lower, lower, lower)};
  } else {
    const V decay = exp_nonpositive(-magnitude(z));
    const V upper = one / (one + decay);
    const V lower = decay * upper;
    return {z < V{} ? lower : upper, lower * upper};
  }
}

// The normal distribution function and its density.
template <class V>
NORMOPS_INLINE Gate<V> normal_gate(V z) {
  const V one = splat<V>(1);
  const V bell = exp_nonpositive(z * z * splat<V>(-0.5));
  const V density = bell * splat<V>(0.3989422804014327);
  if constexpr (kIsFloat32<V>) {
    // The tail over the bell is smooth in t: a minimax fit, within 3e-7 relative until underflow.
    const V t = quotient(one, multiply_add(magnitude(z), splat<V>(0.3125), one));
    const V tail = bell * t *
                   polynomial(t, 0.124662347, 0.124903284, 0.109672777, 0.105400845, -0.00452109985,
                              0.140355781, -0.135801852, 0.0353280045);
    return {z < V{} ? tail : one - tail, density};
  } else {
    return {Lanes<V>::erfc(z * -0.7071067811865476) * 0.5, density};
  }
}

// (1 + tanh(u)) / 2 = sigmoid(2 u), with u = sqrt(2 / pi) (z + 0.044715 z^3).
inline constexpr double kTanhLinear = 2 * 0.7978845608028654, kTanhCubic = kTanhLinear * 0.044715;

template <class V>
NORMOPS_INLINE V tanh_logit(V z) {
  return z * polynomial(z * z, kTanhLinear, kTanhCubic);
}

template <class V>
NORMOPS_INLINE Gate<V> tanh_gate(V z) {
  const Gate<V> sigmoid = sigmoid_gate(tanh_logit(z));
  return {sigmoid.value, sigmoid.slope * polynomial(z * z, kTanhLinear, 3 * kTanhCubic)};
}

template <Activation kActivation, class V>
NORMOPS_INLINE Gate<V> gate(V z) {
  if constexpr (kActivation == Activation::Silu) {
    return sigmoid_gate(z);
  } else if constexpr (kActivation == Activation::Gelu) {
    return normal_gate(z);
  } else {
    return tanh_gate(z);
  }
}

template <Activation kActivation, class V>
NORMOPS_INLINE V activate(V z, [[maybe_unused]] Ramp<ScalarOf<V>> ramp) {
  if constexpr (kActivation == kRamp) {
    return ramp.pass(z, z);
  } else if constexpr (kActivation != Activation::Gelu && kHasQuickSigmoid<V>) {
    return quotient(z, reciprocal_sigmoid(kActivation == Activation::Silu ? z : tanh_logit(z)));
  } else {
    return z * gate<kActivation>(z).value;
  }
}

template <Activation kActivation, class V>
NORMOPS_INLINE V activation_slope(V z) {
  const Gate<V> g = gate<kActivation>(z);
  return multiply_add(z, g.slope, g.value);
}

// The gradient at the activation's input, given the one at its output.
template <Activation kActivation, class V>
NORMOPS_INLINE V activation_backward(V grad, V z, [[maybe_unused]] Ramp<ScalarOf<V>> ramp) {
  if constexpr (kActivation == kRamp) {
    return ramp.pass(grad, z);
  } else {
    return grad * activation_slope<kActivation>(z);
  }
}

// Calls `body` with the activation as a compile-time constant.
template <class Body>
void with_activation(Activation activation, const Body& body) {
  switch (activation) {
    case Activation::None:
    case Activation::Relu:
    case Activation::LeakyRelu:
      return body(std::integral_constant<Activation, kRamp>{});
    case Activation::Silu:
      return body(std::integral_constant<Activation, Activation::Silu>{});
    case Activation::Gelu:
      return body(std::integral_constant<Activation, Activation::Gelu>{});
    case Activation::GeluTanh:
      return body(std::integral_constant<Activation, Activation::GeluTanh>{});
  }
}

}  // namespace normops
