#include "ops/log_probs.h"

#include "ops/launch.h"
#include "ops/layout.h"

namespace normops::ops {
namespace {

// Within these, no step of the scaling leaves float32's range.
void check_scale(const Checks& check, const char* name, double value) {
  TORCH_CHECK(value >= 1e-12 && value <= 1e12, check.prefix(), name,
              " must be from 1e-12 to 1e12, but got ", value);
}

// On a GPU, the kernel checks them instead, since the host would have to wait.
void check_targets(const Checks& check, const Tensor& targets, int64_t classes, int64_t ignored) {
  const auto* first = targets.const_data_ptr<int64_t>();
  const int64_t* end = first + targets.numel();
  const int64_t* wrong = std::find_if(first, end, [=](int64_t target) {
    // One branch, which is never taken, wherever the ignored targets lie.
    return static_cast<uint64_t>(target == ignored ? 0 : target) >= static_cast<uint64_t>(classes);
  });
  TORCH_CHECK_INDEX(wrong == end, check.prefix(), "each target must be in [0, ", classes,
                    ") or be ignore_index, ", ignored, ", but got ", *wrong);
}

// It points into `targets` and `weights`, which are as a kernel reads them.
LogitOptions options_of(const LogitsCall& call, const Tensor& targets, const Tensor& weights,
                        int64_t first_class) {
  return {call.temperature,
          call.softcap.value_or(0),
          targets.defined() ? targets.const_data_ptr<int64_t>() : nullptr,
          call.ignore_index,
          first_class,
          to_read<Role::PerPosition>(weights)};
}

Tensor readable_weights(const LogitsCall& call) {
  return call.weight.defined()
             ? call.weight.to(compute_dtype(call.logits.scalar_type())).contiguous()
             : Tensor();
}

}  // namespace

Dims LogitsCall::check(const Checks& check, bool has_total) const {
  check.dtype("logits", logits.scalar_type());
  check_scale(check, "temperature", temperature);
  check_scale(check, "softcap", softcap.value_or(1));
  Dims dims = check.dims("dim", dim, logits.dim());
  TORCH_CHECK(dims.size() == 1 || !(target.defined() || has_total), check.prefix(),
              "with a target or a total, dim must name one dim of logits, but names ", dims.size());
  if (target.defined()) {
    check.companion("target", target, reduced_shape(logits, dims, /*keepdim=*/false), at::kLong,
                    "logits", logits);
  }
  if (weight.defined()) {
    TORCH_CHECK(has_total, check.prefix(), "weight must be None without a total");
    check.dtype("weight", weight.scalar_type());
    check.shape("weight", weight, logits.sym_size(dims[0]));
    check.same_device("weight", weight, "logits", logits);
  }
  return dims;
}

LogProbs::Results LogProbs::run(const Tensor& logits, const OptionalTensor& target,
                                at::OptionalIntArrayRef dim, double temperature,
                                std::optional<double> softcap, int64_t ignore_index, bool entropy,
                                bool total, const OptionalTensor& weight) {
  const Checks check(kName);
  const LogitsCall call{logits,       or_undefined(target), dim, temperature, softcap,
                        ignore_index, or_undefined(weight)};
  const Dims dims = call.check(check, total);
  const Shape shape = reduced_shape(logits, dims, /*keepdim=*/false);
  const auto result = [&](bool is_wanted) {
    return is_wanted ? allocate(shape, compute_dtype(logits.scalar_type()), logits) : Tensor();
  };
  const std::array results{result(call.target.defined()),
                           result(true),
                           result(entropy),
                           result(total),
                           result(true),
                           result(true)};
  if (logits.is_meta() || results[1].numel() == 0) {
    return std::make_from_tuple<Results>(results);
  }
  if (logits.numel() == 0) {  // as a line whose classes are all masked
    TORCH_CHECK_INDEX(!call.target.defined(), check.prefix(),
                      "with a target, logits must have a class, but have shape ", logits.sizes());
    for (size_t i = 0; i < results.size(); ++i) {
      if (results[i].defined()) {
        results[i].fill_(i == 1 || i == 4 ? -INFINITY : 0);
      }
    }
    return std::make_from_tuple<Results>(results);
  }
  const Tensor weights = readable_weights(call);
  const auto fill = [&](const Problem& problem, at::TensorList from, at::TensorList to) {
    if (from[0].defined() && logits.is_cpu()) {
      check_targets(check, from[0], problem.geometry.reduced, ignore_index);
    }
    const auto out = [&](size_t i) { return to_write<Role::PerLine>(to[i]); };
    launch(logits, LogProbsArgs{problem,
                                options_of(call, from[0], weights, 0),
                                {out(0), out(1), out(2), out(3)},
                                {out(4), out(5)}});
  };
  run_reduction_with_lines(logits, dims, Spans::Yes, call.target, results, fill);
  return std::make_from_tuple<Results>(results);
}

Dims LogProbsBackward::check(const LogitsCall& call, const Lines& lines) {
  const Checks check(kName);
  Dims dims = call.check(check, lines.grad_total.defined());
  const Shape shape = reduced_shape(call.logits, dims, /*keepdim=*/false);
  const auto per_line = [&](const char* name, const Tensor& values, bool is_needed = false) {
    if (is_needed || values.defined()) {
      check.companion(name, values, shape, compute_dtype(call.logits.scalar_type()), "logits",
                      call.logits);
    }
  };
  TORCH_CHECK(call.target.defined() || !lines.grad_log_prob.defined(), check.prefix(),
              "grad_log_prob must be None without a target");
  per_line("grad_log_prob", lines.grad_log_prob);
  per_line("grad_logsumexp", lines.grad_logsumexp);
  per_line("grad_entropy", lines.grad_entropy);
  per_line("grad_total", lines.grad_total);
  per_line("entropy", lines.entropy, lines.grad_entropy.defined());
  per_line("maximum", lines.maximum, true);
  per_line("log_sum", lines.log_sum, true);
  return dims;
}

Tensor LogProbsBackward::run(const OptionalTensor& grad_log_prob,
                             const OptionalTensor& grad_logsumexp,
                             const OptionalTensor& grad_entropy, const OptionalTensor& grad_total,
                             const Tensor& logits, const OptionalTensor& target,
                             at::OptionalIntArrayRef dim, double temperature,
                             std::optional<double> softcap, int64_t ignore_index,
                             const OptionalTensor& weight, const OptionalTensor& entropy,
                             const Tensor& maximum, const Tensor& log_sum, int64_t first_class) {
  const LogitsCall call{logits,       or_undefined(target), dim, temperature, softcap,
                        ignore_index, or_undefined(weight)};
  const Lines lines{or_undefined(grad_log_prob),
                    or_undefined(grad_logsumexp),
                    or_undefined(grad_entropy),
                    or_undefined(grad_total),
                    or_undefined(entropy),
                    maximum,
                    log_sum};
  const auto fill = [&](const Problem& problem, at::TensorList from) {
    const Tensor weights = readable_weights(call);
    const auto in = [&](size_t i) { return to_read<Role::PerLine>(from[i]); };
    launch(logits, LogProbsBackwardArgs{problem,
                                        options_of(call, from[7], weights, first_class),
                                        {in(0), in(1), in(2), in(3)},
                                        in(4),
                                        {in(5), in(6)}});
  };
  return run_map_with_lines(logits, check(call, lines),
                            {lines.grad_log_prob, lines.grad_logsumexp, lines.grad_entropy,
                             lines.grad_total, lines.entropy, maximum, log_sum, call.target},
                            fill);
}

TORCH_LIBRARY_FRAGMENT(normops, library) {
  define<LogProbs>(library);
  define<LogProbsBackward>(library);
}

}  // namespace normops::ops
