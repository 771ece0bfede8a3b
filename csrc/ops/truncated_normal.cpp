#include <c10/util/safe_numerics.h>

#include <limits>

#include "ops/launch.h"
#include "ops/layout.h"
#include "ops/operator.h"

namespace normops::ops {
namespace {

constexpr int64_t kPhilox = 1;  // TensorFlow's code for it

c10::SymDimVector joined(c10::SymIntArrayRef first, c10::SymIntArrayRef second) {
  c10::SymDimVector shape(first);
  shape.append(second.begin(), second.end());
  return shape;
}

void check_words(const Checks& check, const char* name, const Tensor& words,
                 c10::SymIntArrayRef batch, int64_t count) {
  TORCH_CHECK(words.scalar_type() == at::kUInt64 || words.scalar_type() == at::kLong,
              check.prefix(), name, " must be uint64 or int64, but got ",
              dtype_name(words.scalar_type()));
  check.shape(name, words, joined(batch, {count}));
}

void check_range(const Checks& check, c10::SymIntArrayRef shape, const c10::SymInt& offset) {
  const auto is_natural = [](const c10::SymInt& n) {
    return n.sym_ge(0).expect_true(__FILE__, __LINE__);
  };
  TORCH_CHECK(std::all_of(shape.begin(), shape.end(), is_natural), check.prefix(),
              "shape must have no negative size, but got ", shape);
  TORCH_CHECK(is_natural(offset), check.prefix(), "offset must not be negative, but got ", offset);
  const auto sizes = c10::asIntArrayRefSlowOpt(shape);
  const auto first = offset.maybe_as_int();
  if (sizes.has_value() && first.has_value()) {
    uint64_t count = 0;
    const auto room = static_cast<uint64_t>(std::numeric_limits<int64_t>::max() - *first);
    // PyTorch multiplies from the front too, and refuses an overflow even if a zero follows it.
    TORCH_CHECK(!c10::safe_multiplies_u64(*sizes, &count), check.prefix(),
                "shape must be small enough for a tensor, but got ", shape);
    TORCH_CHECK(count <= room, check.prefix(),
                "offset plus the number of elements must be below 2^63, but got offset ", offset,
                " and shape ", shape);
  }
}

// The batched form is for vmap. Its key is [*batch, 1], its counter [*batch, 2], and its result
// [*batch, *shape].
template <bool kBatched>
struct TruncatedNormal {
  static constexpr const char* kName =
      kBatched ? "_truncated_normal_streams" : "stateless_truncated_normal";
  static constexpr const char* kSchema =
      "(SymInt[] shape, Tensor key, Tensor counter, int alg=1, ScalarType? dtype=None, *, "
      "float mean=0.0, float std=1.0, SymInt offset=0) -> Tensor";

  // NOLINTBEGIN(performance-unnecessary-value-param): the dispatcher passes a SymInt by value
  static Tensor run(c10::SymIntArrayRef shape, const Tensor& key, const Tensor& counter,
                    int64_t alg, std::optional<at::ScalarType> dtype, double mean, double std,
                    c10::SymInt offset) {
    // NOLINTEND(performance-unnecessary-value-param)
    const Checks check(kName);
    check_range(check, shape, offset);
    const auto batch = key.sym_sizes().slice(0, kBatched && key.dim() > 0 ? key.dim() - 1 : 0);
    check_words(check, "key", key, batch, 1);
    check_words(check, "counter", counter, batch, 2);
    check.same_device("counter", counter, "key", key);
    TORCH_CHECK(alg == kPhilox, check.prefix(), "alg must be 1 (Philox), but got ", alg);
    check.dtype("dtype", dtype.value_or(at::kFloat));
    TORCH_CHECK(std >= 0, check.prefix(), "std must be 0 or more, but got ", std);

    Tensor output = allocate(joined(batch, shape), dtype.value_or(at::kFloat), key);
    if (output.is_meta() || output.numel() == 0) {
      return output;
    }
    const Tensor keys = key.contiguous();
    const Tensor counters = counter.contiguous();
    const int64_t count = output.numel() / keys.numel();
    const auto* first_key = static_cast<const uint64_t*>(keys.const_data_ptr());
    const auto* first_counter = static_cast<const uint64_t*>(counters.const_data_ptr());
    auto* first_output = static_cast<char*>(output.mutable_data_ptr());
    for (int64_t stream = 0; stream < keys.numel(); ++stream) {
      launch(key, TruncatedNormalArgs{kernel_dtype(output.scalar_type()), first_key + stream,
                                      first_counter + 2 * stream, offset.expect_int(), count, mean,
                                      std, first_output + stream * count * output.element_size()});
    }
    return output;
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(normops, library) {
  define_without_autograd<TruncatedNormal<false>>(library);
  define_without_autograd<TruncatedNormal<true>>(library);
}

}  // namespace normops::ops
