#include "ops/launch.h"
#include "ops/operator.h"

namespace normops::ops {
namespace {

// Adds to sums in the format of core/short_float.h.
struct Accumulate {
  static constexpr const char* kName = "_accumulate_";
  static constexpr const char* kSchema = "(Tensor(a!) high, Tensor(b!) low, Tensor addend) -> ()";

  static void run(const Tensor& high, const Tensor& low, const Tensor& addend) {
    const Checks check(kName);
    check.dtype("addend", addend.scalar_type());
    check.companion("high", high, addend.sym_sizes(), at::kShort, "addend", addend);
    check.companion("low", low, addend.sym_sizes(), at::kByte, "addend", addend);
    if (addend.is_meta() || addend.numel() == 0) {
      return;
    }
    TORCH_CHECK(high.is_contiguous() && low.is_contiguous(), check.prefix(),
                "high and low must be contiguous");
    const Tensor terms = (addend.element_size() == 2 ? addend : addend.to(at::kFloat)).contiguous();
    launch(terms, AccumulateArgs{static_cast<uint16_t*>(high.mutable_data_ptr()),
                                 low.mutable_data_ptr<uint8_t>(), to_read<Role::Full>(terms),
                                 terms.numel()});
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(normops, library) { define_without_autograd<Accumulate>(library); }

}  // namespace normops::ops
