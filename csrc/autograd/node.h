// A backward node like those that ATen generates for its own ops, which is the only kind that
// works with torch.func and compiled autograd. PyTorch's autograd internals differ between
// releases, and this is the one file that touches them.
//
// A Formula supplies:
//
//   kName                 of the node
//   kInputs               how many tensor inputs may take a gradient
//   kSavedInputs          how many tensors are saved: first this many inputs...
//   kSavedOutputs         ...then this many outputs
//   Options               a tuple of the other arguments that backward needs
//   backward(grads, saved, wanted, options...)   one gradient for each of the kInputs
#pragma once

#include <ATen/TensorSubclassLikeUtils.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include "ops/operator.h"

namespace normops::autograd {

using Tensors = std::vector<Tensor>;

template <class Formula>
class Node final : public torch::autograd::Node {
 public:
  static constexpr size_t kSaved = Formula::kSavedInputs + Formula::kSavedOutputs;
  using Options = typename Formula::Options;

  // Nodes were held by shared_ptr up to torch 2.11, and by intrusive_ptr since.
  template <class Self = Node>
  static auto make(Options options) {
    if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Self>) {
      return c10::make_intrusive<Self>(std::move(options));
    } else {
      return std::shared_ptr<Self>(new Self(std::move(options)),
                                   [](Self* node) { deleteNode(node); });
    }
  }

  explicit Node(Options options) : options_(std::move(options)) {}

  std::string name() const override { return Formula::kName; }

  // Last to first, unlike ATen's nodes. A checkpoint matches the tensors of its two passes by
  // position and shape, so it raises if one pass ran PyTorch's GroupNorm and the other ours,
  // instead of taking the one's rstd for the other's variance.
  void save(const std::array<Tensor, kSaved>& tensors) {
    for (size_t i = kSaved; i-- > 0;) {
      saved_[i] = torch::autograd::SavedVariable(tensors[i], is_output(i));
    }
  }

  void release_variables() override {
    const std::scoped_lock lock(mutex_);
    for (auto& variable : saved_) {
      variable.reset_data();
    }
  }

  // These two are for compiled autograd: a cache key, and a call to a stateless function.
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& args) const override {
    for (size_t i = 0; i < kSaved; ++i) {
      args.collect(saved_[i], is_output(i));
    }
    std::apply([&](const auto&... option) { (args.collect(option), ...); }, options_);
  }

  Tensors apply_with_saved(const Tensors& grads,
                           torch::dynamo::autograd::SwapSavedVariables& swap) override {
    namespace compiled = torch::dynamo::autograd;
    for_each_member([&](auto& member) { swap.before(member); });
    compiled::PackedArgs packed;
    std::vector<at::TypePtr> types;
    const auto pack = [&](const auto& value) {
      packed.pack(value);
      types.push_back(compiled::IValuePacker<std::decay_t<decltype(value)>>::packed_type());
    };
    pack(wanted());
    for (const Tensor& tensor : unpack()) {
      pack(tensor.defined() ? OptionalTensor(tensor) : std::nullopt);
    }
    std::apply([&](const auto&... option) { (pack(option), ...); }, options_);

    const auto& compiler = compiled::getPyCompilerInterface();
    static const std::string bound_name =
        compiler->bind_function(swap.get_py_compiler(), name(), evaluate_packed, types);
    const auto metadata = compiled::get_input_metadata(next_edges());
    Tensors results = compiler->call_function(
        swap.get_py_compiler(), "apply_functional", bound_name, grads, packed.vec(),
        compiled::IValuePacker<std::decay_t<decltype(metadata)>>::pack(metadata));
    for_each_member([&](auto& member) { swap.after(member); });
    return results;
  }

 protected:
  Tensors apply(Tensors&& grads) override {
    const std::scoped_lock lock(mutex_);
    return evaluate(grads, unpack(), wanted(), options_);
  }

 private:
  using Saved = std::array<Tensor, kSaved>;
  using Wanted = std::array<bool, Formula::kInputs>;

  static bool is_output(size_t saved) { return saved >= Formula::kSavedInputs; }

  static Tensors evaluate(const Tensors& grads, const Saved& saved, Wanted wanted,
                          const Options& options) {
    if (std::none_of(grads.begin(), grads.end(), [](const Tensor& t) { return t.defined(); })) {
      return Tensors(Formula::kInputs);
    }
    return std::apply(
        [&](const auto&... option) { return Formula::backward(grads, saved, wanted, option...); },
        options);
  }

  static Tensors evaluate_packed(const Tensors& grads, const std::vector<c10::IValue>& values) {
    torch::dynamo::autograd::PackedArgs packed(values);
    const auto wanted = packed.unpack<Wanted>();
    Saved saved;
    for (Tensor& tensor : saved) {
      tensor = packed.unpack<OptionalTensor>().value_or(Tensor());
    }
    Options options;
    std::apply(
        [&](auto&... option) { ((option = packed.unpack<std::decay_t<decltype(option)>>()), ...); },
        options);
    return evaluate(grads, saved, wanted, options);
  }

  Wanted wanted() const {
    Wanted result{};
    for (size_t i = 0; i < result.size(); ++i) {
      result[i] = task_should_compute_output(i);
    }
    return result;
  }

  Saved unpack() {
    Saved tensors;
    for (size_t i = 0; i < kSaved; ++i) {
      tensors[i] = saved_[i].unpack(getptr());
    }
    return tensors;
  }

  template <class Visit>
  void for_each_member(const Visit& visit) {
    std::for_each(saved_.begin(), saved_.end(), visit);
    std::apply([&](auto&... option) { (visit(option), ...); }, options_);
  }

  std::array<torch::autograd::SavedVariable, kSaved> saved_;
  Options options_;
};

template <class... Inputs>
bool needs_grad(const Inputs&... inputs) {
  return torch::autograd::compute_requires_grad(inputs...);
}

template <class... Inputs>
bool has_tangent(const Inputs&... inputs) {
  return (torch::autograd::isFwGradDefined(inputs) || ...);
}

template <class... Inputs>
bool is_differentiated(const Inputs&... inputs) {
  return needs_grad(inputs...) || has_tangent(inputs...);
}

// Whether a formula may work on these in place, or on their bits.
inline bool are_plain_constants(at::TensorList tensors) {
  return std::none_of(tensors.begin(), tensors.end(), [](const Tensor& tensor) {
    return at::isTensorSubclassLike(tensor) || is_differentiated(tensor);
  });
}

// Forward mode. All three pass an undefined tensor through.
inline Tensor tangent_of(const Tensor& dual) { return dual.defined() ? dual._fw_grad(0) : dual; }

inline Tensor primal_of(const Tensor& dual) {
  return has_tangent(dual) ? dual._fw_primal(0) : dual;
}

inline void set_tangent(const Tensor& output, const Tensor& tangent) {
  if (tangent.defined()) {
    output._set_fw_grad(tangent, /*level=*/0, /*is_inplace_op=*/false);
  }
}

// Records one call for reverse mode, if any input needs a gradient. The steps are in this order:
// construct, set the outputs' tangents, `save`. A tangent that is computed from an output must
// find its history, and a saved output must carry its tangent.
template <class Formula>
class Recording {
 public:
  // `make_options` is called only if there is something to record.
  template <class MakeOptions>
  Recording(const std::array<Tensor, Formula::kInputs>& inputs, at::TensorList outputs,
            const MakeOptions& make_options) {
    if (needs_grad(at::TensorList(inputs))) {
      node_ = Node<Formula>::make(make_options());
      node_->set_next_edges(torch::autograd::collect_next_edges(at::TensorList(inputs)));
      for (const Tensor& output : outputs) {
        torch::autograd::set_history(output, node_);
      }
    }
  }

  template <class... Saved>
  void save(const Saved&... tensors) const {
    if (node_) {
      node_->save({tensors...});
#if __has_include(<torch/csrc/autograd/node_creation_hook.h>)
      torch::autograd::fire_node_creation_hooks(node_);
#endif
    }
  }

 private:
  decltype(Node<Formula>::make({})) node_;
};

// Runs the operator's kernels below autograd.
template <class Op, class... Args>
auto run_below(c10::DispatchKeySet keys, Args&&... args) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  return handle<Op>().redispatch(keys & c10::after_autograd_keyset, std::forward<Args>(args)...);
}

}  // namespace normops::autograd
