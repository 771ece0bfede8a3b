#include "ops/log_probs.h"

#include "autograd/node.h"
#include "ops/layout.h"

namespace normops::autograd {
namespace {

using ops::LogitsCall;

// The derivatives in ATen ops, which serve forward mode and every higher order. Masked classes and
// ignored lines are zeroed at both ends, so that no step between meets NaN.
class LogitSlopes {
 public:
  // Any `maximum` near the true one would do, so it counts as a constant.
  LogitSlopes(const LogitsCall& call, const Dims& dims, const Tensor& maximum)
      : call_(call), dims_(dims), line_shape_(reduced_shape(call.logits, dims, /*keepdim=*/true)) {
    const Tensor wide = call.logits.to(maximum.scalar_type());
    is_out_ = wide.eq(-INFINITY);
    if (call.target.defined()) {
      is_out_ = is_out_.logical_or(spread(call.target).eq(call.ignore_index));
    }
    Tensor z = wide.masked_fill(is_out_, 0);
    Tensor peak = spread(maximum.detach());
    peak = peak.masked_fill(peak.eq(-INFINITY), 0);
    if (call.softcap.has_value()) {
      // In float64, since the difference of two capped logits cancels their leading digits.
      const Tensor squashed = z.to(at::kDouble).div(*call.softcap).tanh();
      cap_slope_ = squashed.square().neg().add(1).to(wide.scalar_type());
      z = squashed.mul(*call.softcap);
      peak = peak.to(at::kDouble).div(*call.softcap).tanh().mul(*call.softcap);
    }
    const Tensor gaps = z.sub(peak).to(wide.scalar_type()).div(call.temperature).clamp_min(-1e4);
    const Tensor powers = gaps.masked_fill(is_out_, -INFINITY).exp();
    // An infinite logit's NaN stays its own, as in the kernel.
    Tensor sums = summed(powers.masked_fill(z.eq(INFINITY), 0), /*keepdim=*/true);
    sums = sums.masked_fill(sums.eq(0), 1);
    p_ = powers.div(sums);
    log_p_ = gaps.sub(sums.log()).masked_fill(is_out_, 0);
  }

  // These four are by z.
  Tensor of_logsumexp() const { return p_; }

  Tensor of_log_prob() const {
    const Tensor target = spread(call_.target);
    const Tensor in_range = target.masked_fill(target.eq(call_.ignore_index), 0);
    return p_.new_zeros_symint(p_.sym_sizes()).scatter(dims_[0], in_range, 1).sub(p_);
  }

  Tensor of_entropy() const { return p_.mul(summed(p_.mul(log_p_), /*keepdim=*/true).sub(log_p_)); }

  Tensor of_weighted_logits() const {
    if (!call_.weight.defined()) {
      return p_.new_ones_symint(p_.sym_sizes());
    }
    Shape shape(p_.dim(), 1);
    shape[dims_[0]] = p_.sym_size(dims_[0]);
    return call_.weight.to(p_.scalar_type()).reshape_symint(shape);
  }

  // Times dz/dx.
  Tensor through_scale(const Tensor& values) const {
    const Tensor scaled = values.div(call_.temperature);
    return (cap_slope_.defined() ? scaled.mul(cap_slope_) : scaled).masked_fill(is_out_, 0);
  }

  Tensor spread(const Tensor& per_line) const { return per_line.reshape_symint(line_shape_); }

  Tensor summed(const Tensor& values, bool keepdim) const { return values.sum(dims_, keepdim); }

 private:
  const LogitsCall& call_;
  Dims dims_;
  Shape line_shape_;
  Tensor is_out_, cap_slope_, p_, log_p_;
};

// The total is sum(weight * z) - sum(weight) * logsumexp.
Tensor times_all_weights(const Tensor& per_line, const LogitsCall& call, const Dims& dims) {
  return call.weight.defined() ? per_line.mul(call.weight.sum(per_line.scalar_type()))
                               : per_line.mul(call.logits.sym_size(dims[0]));
}

struct LogProbsFormula {
  static constexpr const char* kName = "NormopsLogProbsBackward";
  static constexpr size_t kInputs = 1, kSavedInputs = 5, kSavedOutputs = 1;
  using Options =
      std::tuple<std::optional<std::vector<int64_t>>, double, std::optional<double>, int64_t>;

  static Tensors backward(const Tensors& grads, const std::array<Tensor, 6>& saved,
                          std::array<bool, 1> /*wanted*/,
                          const std::optional<std::vector<int64_t>>& dim, double temperature,
                          std::optional<double> softcap, int64_t ignore_index) {
    const auto& [logits, target, weight, maximum, log_sum, entropy] = saved;
    const auto dims = dim.has_value() ? at::OptionalIntArrayRef(*dim) : std::nullopt;
    Tensor grad_logsumexp = grads[1];
    if (grads[3].defined()) {
      const Tensor share =
          times_all_weights(grads[3], {logits, target, dims, temperature, softcap, 0, weight},
                            Checks(kName).dims("dim", dims, logits.dim()));
      grad_logsumexp = grads[1].defined() ? grads[1].sub(share) : share.neg();
    }
    return {handle<ops::LogProbsBackward>().call(
        if_defined(grads[0]), if_defined(grad_logsumexp), if_defined(grads[2]),
        if_defined(grads[3]), logits, if_defined(target), dims, temperature, softcap, ignore_index,
        if_defined(grads[3].defined() ? weight : Tensor()),
        if_defined(grads[2].defined() ? entropy : Tensor()), maximum, log_sum, /*first_class=*/0)};
  }
};

void set_logit_tangents(const LogitsCall& dual, const ops::LogProbs::Results& results) {
  const auto& [log_prob, logsumexp, entropy, total, maximum, log_sum] = results;
  const Tensor primal = primal_of(dual.logits);
  const LogitsCall call{primal,       dual.target,       dual.dim,   dual.temperature,
                        dual.softcap, dual.ignore_index, dual.weight};
  const Dims dims = Checks(ops::LogProbs::kName).dims("dim", call.dim, primal.dim());
  const LogitSlopes slopes(call, dims, maximum);
  const Tensor moved = slopes.through_scale(tangent_of(dual.logits).to(maximum.scalar_type()));
  const auto along = [&](const Tensor& slope) {
    return slopes.summed(slope.mul(moved), /*keepdim=*/false);
  };
  const Tensor of_logsumexp = along(slopes.of_logsumexp());
  set_tangent(logsumexp, of_logsumexp);
  if (log_prob.defined()) {
    set_tangent(log_prob, along(slopes.of_log_prob()));
  }
  if (entropy.defined()) {
    set_tangent(entropy, along(slopes.of_entropy()));
  }
  if (total.defined()) {
    set_tangent(
        total, along(slopes.of_weighted_logits()).sub(times_all_weights(of_logsumexp, call, dims)));
  }
}

ops::LogProbs::Results log_probs(c10::DispatchKeySet keys, const Tensor& logits,
                                 const OptionalTensor& target, at::OptionalIntArrayRef dim,
                                 double temperature, std::optional<double> softcap,
                                 int64_t ignore_index, bool has_entropy, bool has_total,
                                 const OptionalTensor& weight) {
  const LogitsCall call{logits,       or_undefined(target), dim, temperature, softcap,
                        ignore_index, or_undefined(weight)};
  TORCH_CHECK(!is_differentiated(call.weight), Checks(ops::LogProbs::kName).prefix(),
              "weight has no derivative, and so must not require one");
  auto results = run_below<ops::LogProbs>(keys, logits, target, dim, temperature, softcap,
                                          ignore_index, has_entropy, has_total, weight);
  const auto& [log_prob, logsumexp, entropy, total, maximum, log_sum] = results;
  const Recording<LogProbsFormula> recording({logits}, {log_prob, logsumexp, entropy, total}, [&] {
    return std::tuple(dim.has_value() ? std::optional(dim->vec()) : std::nullopt, temperature,
                      softcap, ignore_index);
  });
  if (has_tangent(logits)) {
    set_logit_tangents(call, results);
  }
  recording.save(logits, call.target, call.weight, maximum, log_sum, entropy);
  return results;
}

// The fused kernel, unless it is itself being differentiated.
Tensor log_probs_backward(c10::DispatchKeySet keys, const OptionalTensor& grad_log_prob,
                          const OptionalTensor& grad_logsumexp, const OptionalTensor& grad_entropy,
                          const OptionalTensor& grad_total, const Tensor& logits,
                          const OptionalTensor& target, at::OptionalIntArrayRef dim,
                          double temperature, std::optional<double> softcap, int64_t ignore_index,
                          const OptionalTensor& weight, const OptionalTensor& entropy,
                          const Tensor& maximum, const Tensor& log_sum, int64_t first_class) {
  using Op = ops::LogProbsBackward;
  if (!is_differentiated(grad_log_prob, grad_logsumexp, grad_entropy, grad_total, logits)) {
    return run_below<Op>(keys, grad_log_prob, grad_logsumexp, grad_entropy, grad_total, logits,
                         target, dim, temperature, softcap, ignore_index, weight, entropy, maximum,
                         log_sum, first_class);
  }
  const LogitsCall call{logits,       or_undefined(target), dim, temperature, softcap,
                        ignore_index, or_undefined(weight)};
  const Op::Lines lines{or_undefined(grad_log_prob),
                        or_undefined(grad_logsumexp),
                        or_undefined(grad_entropy),
                        or_undefined(grad_total),
                        or_undefined(entropy),
                        maximum,
                        log_sum};
  const LogitSlopes slopes(call, Op::check(call, lines), maximum);
  TORCH_CHECK(first_class == 0, Checks(Op::kName).prefix(),
              "a part of the classes has no derivatives");
  Tensor sum = slopes.of_logsumexp().mul(0);
  const auto add = [&](const Tensor& grad, Tensor (LogitSlopes::*slope)() const) {
    if (grad.defined()) {
      sum = sum.add((slopes.*slope)().mul(slopes.spread(grad)));
    }
  };
  add(lines.grad_log_prob, &LogitSlopes::of_log_prob);
  add(lines.grad_logsumexp, &LogitSlopes::of_logsumexp);
  add(lines.grad_entropy, &LogitSlopes::of_entropy);
  add(lines.grad_total, &LogitSlopes::of_weighted_logits);
  return slopes.through_scale(sum).to(logits.scalar_type());
}

}  // namespace

TORCH_LIBRARY_IMPL(normops, Autograd, library) {
  library.impl(ops::LogProbs::kName, TORCH_FN(log_probs));
  library.impl(ops::LogProbsBackward::kName, TORCH_FN(log_probs_backward));
}

}  // namespace normops::autograd
