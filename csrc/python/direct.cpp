// torch_normops._direct: the drop-ins' common cases, without the microseconds that torch.ops takes
// to box its arguments. Calls still go through the dispatcher, so autograd, autocast and the
// profiler see them as usual. torch_normops/functional has the general case of each.
#include <ATen/SavedTensorHooks.h>

#include <cfloat>
#include <numeric>

#include "ops/extrema.h"
#include "ops/group_norm.h"
#include "ops/l2_normalize.h"
#include "ops/layer_norm.h"
#include "ops/log_probs.h"
#include "ops/softmax.h"
#include "ops/topk.h"
#include "ops/variance.h"
#include "python/binding.h"
#include "python/formats.h"
#include "python/override.h"

namespace normops::python {
namespace {

using ops::Ends;

// Those of torch.return_types, set on import.
PyTypeObject* min_type = nullptr;
PyTypeObject* max_type = nullptr;
PyTypeObject* aminmax_type = nullptr;
PyTypeObject* topk_type = nullptr;
// Also for minmax, whose named tuple is Python's to make.
PyTypeObject* plain_tuple = nullptr;

// Whether the parameters can go to an operator as they are. Python fits others to it.
bool are_alike(const Tensor& input, const OptionalTensor& weight, const OptionalTensor& bias) {
  const auto suits = [&](const OptionalTensor& parameter) {
    if (!parameter.has_value()) {
      return true;
    }
    const at::ScalarType dtype = parameter->scalar_type();
    return (dtype == input.scalar_type() || dtype == at::kFloat) &&
           (parameter->dim() < 2 || parameter->size(0) != 1 || input.dim() == 0 ||
            input.size(0) == 1);
  };
  return suits(weight) && suits(bias) &&
         (!weight.has_value() || !bias.has_value() || weight->dim() == bias->dim());
}

// A result that is contiguous or channels-last, from run(the input as it is to be read).
template <class Run>
Tensor in_nearest_format(const Tensor& input, const Run& run) {
  const at::MemoryFormat format = input.suggest_memory_format();
  const bool is_read_in_place =
      format == at::MemoryFormat::Contiguous && ops::has_only_gaps_between_samples(input);
  auto results = run(is_read_in_place ? input : in_format(input, format));
  return with_standard_strides(std::move(std::get<0>(results)), format);
}

OptionalTensor group_norm(const Tensor& input, int64_t num_groups, const OptionalTensor& weight,
                          const OptionalTensor& bias, double eps, std::string_view activation,
                          double weight_offset, double negative_slope) {
  // For the first two, PyTorch has exceptions of its own.
  if (num_groups <= 0 || input.numel() / 2 < num_groups || !are_alike(input, weight, bias)) {
    return std::nullopt;
  }
  return in_nearest_format(input, [&](const Tensor& source) {
    return handle<ops::GroupNorm>().call(source, num_groups, weight, bias, eps, activation,
                                         weight_offset, negative_slope);
  });
}

// Without running statistics.
OptionalTensor instance_norm(const Tensor& input, const OptionalTensor& weight,
                             const OptionalTensor& bias, double eps, std::string_view activation,
                             double negative_slope) {
  if (input.dim() < 3 || input.numel() <= input.size(0) * input.size(1) ||
      !are_alike(input, weight, bias)) {
    return std::nullopt;
  }
  return in_nearest_format(input, [&](const Tensor& source) {
    return handle<ops::InstanceNorm>().call(source, weight, bias, eps, activation,
                                            /*weight_offset=*/0.0, negative_slope);
  });
}

// Like any function here, it is reached only in a plain eager call on tensors that have kernels.
bool is_plain(const Tensor& /*tensor*/) { return true; }
bool are_plain_indices(const Indices& /*indices*/) { return true; }

// The dims that have this shape, from `first` on or at the end. None if it does not match.
std::optional<at::DimVector> dims_of(const Tensor& input, const Sizes& shape,
                                     std::optional<int64_t> first) {
  const auto count = static_cast<int64_t>(shape.values.size());
  const int64_t given = first.value_or(-count);
  const int64_t start = given < 0 ? given + input.dim() : given;
  if (count == 0 || start < 0 || start > input.dim() - count ||
      input.sizes().slice(start, count) != at::IntArrayRef(shape.values)) {
    return std::nullopt;
  }
  at::DimVector dims(count);
  std::iota(dims.begin(), dims.end(), start);
  return dims;
}

// rms_norm's eps defaults to that of the compute type.
template <bool kCentered>
std::optional<double> eps_for(const Tensor& input, std::optional<double> eps) {
  return kCentered ? eps
                   : eps.value_or(input.scalar_type() == at::kDouble ? DBL_EPSILON : FLT_EPSILON);
}

template <bool kCentered>
OptionalTensor layer_norm(const Tensor& input, const Sizes& shape, std::optional<int64_t> dim,
                          const OptionalTensor& weight, const OptionalTensor& bias,
                          std::optional<double> given_eps, std::string_view activation,
                          double weight_offset, double negative_slope) {
  const auto dims = dims_of(input, shape, dim);
  const auto eps = eps_for<kCentered>(input, given_eps);
  if (!dims.has_value() || !eps.has_value() || !are_alike(input, weight, bias)) {
    return std::nullopt;
  }
  const auto run = [&](const Tensor& source) {
    return handle<ops::LayerNorm<kCentered>>().call(source, *dims, weight, bias, *eps, activation,
                                                    weight_offset, negative_slope);
  };
  if (dim.has_value()) {
    return run(input);
  }
  const auto format = kCentered ? at::MemoryFormat::Contiguous : input.suggest_memory_format();
  return with_standard_strides(
      run(format == at::MemoryFormat::Contiguous ? for_contiguous_result(input)
                                                 : in_format(input, format)),
      format);
}

template <bool kCentered>
std::optional<Record<ops::TwoTensors>> add_layer_norm(
    const Tensor& input, const Tensor& residual, const Sizes& shape, std::optional<int64_t> dim,
    const OptionalTensor& weight, const OptionalTensor& bias, std::optional<double> given_eps,
    std::string_view activation, double weight_offset, double negative_slope) {
  const auto dims = dims_of(input, shape, dim);
  const auto eps = eps_for<kCentered>(input, given_eps);
  if (!dims.has_value() || !eps.has_value() || !are_alike(input, weight, bias) ||
      !input.is_contiguous() || !residual.is_contiguous() || input.sizes() != residual.sizes() ||
      input.scalar_type() != residual.scalar_type() || input.device() != residual.device()) {
    return std::nullopt;
  }
  return Record<ops::TwoTensors>{plain_tuple, handle<ops::AddLayerNorm<kCentered>>().call(
                                                  input, residual, *dims, weight, bias, *eps,
                                                  activation, weight_offset, negative_slope)};
}

template <bool kLogarithmic>
OptionalTensor softmax(const Tensor& input, const DimList& dims,
                       std::optional<at::ScalarType> dtype) {
  const int64_t extent = std::max<int64_t>(input.dim(), 1);
  at::DimVector axes;
  for (const int64_t dim : dims.values) {
    const int64_t axis = dim < 0 ? dim + extent : dim;
    if (axis < 0 || axis >= extent || (!axes.empty() && axis != axes.back() + 1)) {
      return std::nullopt;
    }
    axes.push_back(axis);
  }
  if (axes.empty()) {
    return std::nullopt;
  }
  return with_standard_strides(
      handle<ops::Softmax<kLogarithmic>>().call(for_contiguous_result(input), axes, dtype),
      at::MemoryFormat::Contiguous);
}

OptionalTensor normalize(const Tensor& input, double p, const DimList& dims, double eps) {
  // PyTorch's result has the input's order of dims, and ours for an input with gaps is contiguous.
  if (p != 2 || !(input.is_non_overlapping_and_dense() || is_in_order(input))) {
    return std::nullopt;
  }
  return handle<ops::L2Normalize>().call(input, dims.or_all(), eps);
}

template <bool kRoot>
Record<std::tuple<Tensor, Tensor>> var_mean(const Tensor& input, const DimList& dims,
                                            double correction, bool keepdim) {
  return {plain_tuple,
          handle<ops::VarMean<kRoot>>().call(input, dims.or_all(), correction, keepdim)};
}

Record<ops::LogProbs::Results> log_probs(const Tensor& logits, const std::optional<Indices>& target,
                                         const DimList& dims, double temperature,
                                         std::optional<double> softcap, int64_t ignore_index,
                                         bool entropy, bool total, const OptionalTensor& weight) {
  return {plain_tuple,
          handle<ops::LogProbs>().call(
              logits, target.has_value() ? OptionalTensor(target->values) : std::nullopt,
              dims.or_all(), temperature, softcap, ignore_index, entropy, total, weight)};
}

Record<std::tuple<Tensor, Tensor>> topk(const Tensor& input, int64_t k, int64_t dim, bool largest,
                                        bool sorted) {
  return {topk_type, handle<ops::TopK>().call(input, k, dim, largest, sorted)};
}

template <class Op>
auto reduce(const Tensor& input, const DimList& dims, bool keepdim) {
  return handle<Op>().call(input, dims.or_all(), keepdim);
}

template <class Op, PyTypeObject** kType>
auto reduce_to_record(const Tensor& input, const DimList& dims, bool keepdim) {
  return Record<decltype(reduce<Op>(input, dims, keepdim))>{*kType,
                                                            reduce<Op>(input, dims, keepdim)};
}

template <class Op>
PyMethodDef reduction() noexcept {
  return method<reduce<Op>>(Op::kName);
}

template <class Op, PyTypeObject** kType>
PyMethodDef reduction_to_record() noexcept {
  return method<reduce_to_record<Op, kType>>(Op::kName);
}

PyObject* has_saved_tensor_hooks(PyObject* /*module*/, PyObject* /*nothing*/) {
  return wrap(at::SavedTensorDefaultHooks::get_hooks(/*ignore_is_tracing=*/true).has_value());
}

// A reduction has the name of its operator.
PyMethodDef methods[] = {
    method<group_norm>("group_norm"),
    method<instance_norm>("instance_norm"),
    {"has_saved_tensor_hooks", has_saved_tensor_hooks, METH_NOARGS, nullptr},
    method<is_plain>("is_plain"),
    method<are_plain_indices>("are_plain_indices"),
    method<layer_norm<true>>("layer_norm"),
    method<layer_norm<false>>("rms_norm"),
    method<add_layer_norm<true>>("add_layer_norm"),
    method<add_layer_norm<false>>("add_rms_norm"),
    method<softmax<false>>("softmax"),
    method<softmax<true>>("log_softmax"),
    method<log_probs>("log_probs"),
    method<normalize>("normalize"),
    method<topk>("topk"),
    method<var_mean<false>>("var_mean"),
    method<var_mean<true>>("std_mean"),
    reduction<ops::Extrema<Ends::Min, false>>(),
    reduction<ops::Extrema<Ends::Max, false>>(),
    reduction<ops::ExtremeWithTiedNans<Ends::Min>>(),
    reduction<ops::ExtremeWithTiedNans<Ends::Max>>(),
    reduction<ops::ExtremeIndex<Ends::Min>>(),
    reduction<ops::ExtremeIndex<Ends::Max>>(),
    reduction_to_record<ops::Extrema<Ends::Min, true>, &min_type>(),
    reduction_to_record<ops::Extrema<Ends::Max, true>, &max_type>(),
    reduction_to_record<ops::Extrema<Ends::Both, false>, &aminmax_type>(),
    reduction_to_record<ops::Extrema<Ends::Both, true>, &plain_tuple>(),
    {},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "torch_normops._direct", nullptr, -1, methods, {}, {}, {}, {}};

// The reference is kept for good.
PyTypeObject* return_type(const char* name) {
  pybind11::object type = pybind11::module_::import("torch.return_types").attr(name);
  return reinterpret_cast<PyTypeObject*>(type.release().ptr());
}

PyObject* create_module() {
  HANDLE_TH_ERRORS
  min_type = return_type("min");
  max_type = return_type("max");
  aminmax_type = return_type("aminmax");
  topk_type = return_type("topk");
  auto module = pybind11::reinterpret_steal<pybind11::module_>(PyModule_Create(&definition));
  if (module) {
    bind_override(module);
  }
  return module.release().ptr();
  END_HANDLE_TH_ERRORS
}

}  // namespace
}  // namespace normops::python

// NOLINTNEXTLINE(bugprone-reserved-identifier, readability-identifier-naming): Python looks for it
PyMODINIT_FUNC PyInit__direct() { return normops::python::create_module(); }
