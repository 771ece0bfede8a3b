// Puts a switch in the place of ATen's CPU and CUDA kernels, which picks ours under override().
//
// Nothing above a kernel can tell. Autograd keeps PyTorch's formulas and saves the same tensors,
// and tracers, modes and tensor subclasses see PyTorch's operators.
#include "python/override.h"

#include "python/aten_kernels.h"
#include "python/binding.h"
#include "python/override_blocks.h"

namespace normops::python {
namespace {

using c10::DispatchKey;
using torch::jit::Stack;

// An absent tensor comes as None, or as an undefined one.
bool is_present_tensor(const c10::IValue& argument) {
  return argument.isTensor() && argument.toTensor().defined();
}

bool suits_our_kernels(const c10::IValue& argument) {
  return !is_present_tensor(argument) ||
         (has_kernel(argument.toTensor()) && argument.toTensor().numel() > 0);
}

template <class T>
T unbox(const c10::IValue& argument) {
  if constexpr (std::is_same_v<T, OptionalTensor>) {
    return is_present_tensor(argument) ? OptionalTensor(argument.toTensor()) : std::nullopt;
  } else {
    return argument.to<T>();
  }
}

template <class Result, class... Parameters, size_t... kPositions>
Result call_unboxed(Result (*kernel)(Parameters...), c10::ArrayRef<c10::IValue> arguments,
                    std::index_sequence<kPositions...> /*positions*/) {
  return kernel(unbox<std::decay_t<Parameters>>(arguments[kPositions])...);
}

void push(Stack& stack, Tensor result) { stack.emplace_back(std::move(result)); }

template <class... Results>
void push(Stack& stack, std::tuple<Results...> results) {
  std::apply([&](auto&... result) { (push(stack, std::move(result)), ...); }, results);
}

// Whether `kernel` took the arguments on the stack, and left its results in their place.
template <class Result, class... Parameters>
bool try_kernel(std::optional<Result> (*kernel)(Parameters...), Stack& stack) {
  const auto arguments = torch::jit::last(stack, sizeof...(Parameters));
  if (!std::all_of(arguments.begin(), arguments.end(), suits_our_kernels)) {
    return false;
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const c10::impl::ExcludeDispatchKeyGuard below_autocast(c10::autocast_dispatch_keyset);
  std::optional<Result> result =
      call_unboxed(kernel, arguments, std::index_sequence_for<Parameters...>());
  if (result.has_value()) {
    torch::jit::drop(stack, sizeof...(Parameters));
    push(stack, std::move(*result));
  }
  return result.has_value();
}

template <auto kOurs, DispatchKey kDevice>
class Switch {
 public:
  static void install(torch::Library& library, const char* name) {
    const c10::OperatorName full_name = torch::jit::parseName(std::string("aten::") + name);
    const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(
        full_name.name.c_str(), full_name.overload_name.c_str());
    stock_ = new c10::SafeKernelFunction(op.getComputedKernelForDispatchKey(kDevice));
    library.impl(name, torch::dispatch(kDevice, torch::CppFunction::makeFromBoxedFunction<run>()));
  }

 private:
  static void run(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    if (!OverrideBlock::applies() || !try_kernel(kOurs, *stack)) {
      stock_->callBoxed(op, keys, stack);
    }
  }

  static inline const c10::SafeKernelFunction* stock_ = nullptr;
};

template <auto kOurs>
void install_switch(torch::Library& library, const char* name) {
  Switch<kOurs, DispatchKey::CPU>::install(library, name);
#ifdef NORMOPS_WITH_CUDA
  Switch<kOurs, DispatchKey::CUDA>::install(library, name);
#endif
}

// PyTorch warns when a kernel is replaced, which here is just what the user asked for.
struct IgnoringWarnings final : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

// For good: another thread may be inside a switch at any time.
void install_switches() {
  using ops::Ends;
  IgnoringWarnings ignoring;
  const c10::WarningUtils::WarningHandlerGuard quiet(&ignoring);
  auto& library =
      *new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  install_switch<aten::group_norm>(library, "native_group_norm");
  install_switch<aten::group_norm_backward>(library, "native_group_norm_backward");
  install_switch<aten::softmax<false>>(library, "_softmax");
  install_switch<aten::softmax<true>>(library, "_log_softmax");
  install_switch<aten::softmax_backward<false>>(library, "_softmax_backward_data");
  install_switch<aten::softmax_backward<true>>(library, "_log_softmax_backward_data");
  install_switch<aten::topk>(library, "topk");
  install_switch<aten::logsumexp>(library, "logsumexp");
  install_switch<aten::reduce_all<ops::ExtremeWithTiedNans<Ends::Min>>>(library, "min");
  install_switch<aten::reduce_all<ops::ExtremeWithTiedNans<Ends::Max>>>(library, "max");
  install_switch<aten::reduce_dim<ops::Extrema<Ends::Min, true>>>(library, "min.dim");
  install_switch<aten::reduce_dim<ops::Extrema<Ends::Max, true>>>(library, "max.dim");
  install_switch<aten::reduce_dim<ops::ExtremeIndex<Ends::Min>>>(library, "argmin");
  install_switch<aten::reduce_dim<ops::ExtremeIndex<Ends::Max>>>(library, "argmax");
  install_switch<aten::reduce_dim<ops::Extrema<Ends::Both, false>>>(library, "aminmax");
  install_switch<aten::reduce_dims<ops::Extrema<Ends::Min, false>>>(library, "amin");
  install_switch<aten::reduce_dims<ops::Extrema<Ends::Max, false>>>(library, "amax");
}

// Returns what ends the block.
pybind11::cpp_function begin_override() {
  static std::once_flag installed;
  std::call_once(installed, install_switches);
  return {[block = OverrideBlock()] { block.end(); }};
}

}  // namespace

void bind_override(pybind11::module_ module) {
  module.def("begin_override", begin_override);
  module.def("is_overridden", OverrideBlock::applies);
}

}  // namespace normops::python
