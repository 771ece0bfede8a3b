#include "ops/sampling.h"

#include "ops/launch.h"
#include "ops/layout.h"

namespace normops::ops {
namespace {

// The logits as rows, with their checked settings.
class FilteredRows {
 public:
  // `by_row` is in the order of Filters.
  FilteredRows(const Checks& check, const Tensor& logits, at::IntArrayRef dim, Filters common,
               const std::array<OptionalTensor, 4>& by_row)
      : check_(check), common_(common) {
    check.dtype("logits", logits.scalar_type());
    dim_ = check.single_dim(dim, logits.dim());
    TORCH_CHECK(logits.dim() > 0, check.prefix(), "logits must have a dim, but have rank 0");
    check_ranges(common, "");
    shape_ = reduced_shape(logits, {dim_}, /*keepdim=*/false);
    rows_ = dim_ == logits.dim() - 1 ? logits : logits.movedim(dim_, -1);
    constexpr const char* kNames[] = {"row_temperature", "row_top_k", "row_top_p", "row_min_p"};
    for (size_t i = 0; i < by_row.size(); ++i) {
      if (const Tensor values = or_undefined(by_row[i]); values.defined()) {
        by_row_[i] = checked_values(kNames[i], values, i == 1 ? at::kLong : at::kDouble);
      }
    }
  }

  int64_t dim() const { return dim_; }
  const Tensor& rows() const { return rows_; }
  const Shape& shape() const { return shape_; }  // with one element for each row

  // On a GPU, the kernel checks the rows' own values, since the host would have to wait.
  RowFilters filters() const {
    const auto reals = [&](size_t i) {
      return by_row_[i].defined() ? by_row_[i].const_data_ptr<double>() : nullptr;
    };
    const RowFilters filters{common_, reals(0),
                             by_row_[1].defined() ? by_row_[1].const_data_ptr<int64_t>() : nullptr,
                             reals(2), reals(3)};
    const int64_t checked = rows_.is_cpu() ? rows_.numel() / rows_.size(-1) : 0;
    for (int64_t row = 0; row < checked; ++row) {
      if (!filters.of(row).are_valid()) {
        check_ranges(filters.of(row), c10::str(" in row ", row));
      }
    }
    return filters;
  }

 private:
  Tensor checked_values(const char* name, const Tensor& values, at::ScalarType dtype) const {
    const bool is_integer = c10::isIntegralType(values.scalar_type(), /*includeBool=*/false);
    TORCH_CHECK(is_integer || (dtype == at::kDouble && values.is_floating_point()), check_.prefix(),
                name, " must hold ", dtype == at::kLong ? "integers" : "real numbers", ", but is ",
                dtype_name(values.scalar_type()));
    check_.shape(name, values, shape_);
    check_.same_device(name, values, "logits", rows_);
    return values.is_meta() ? values : values.to(dtype).contiguous();
  }

  void check_ranges(const Filters& filters, const std::string& where) const {
    TORCH_CHECK(filters.has_valid_temperature(), check_.prefix(),
                "temperature must be 0, or from 1e-12 to 1e12, but got ", filters.temperature,
                where);
    TORCH_CHECK(filters.top_k >= 0, check_.prefix(), "top_k must be 0 or more, but got ",
                filters.top_k, where);
    for (const auto& [name, value] :
         {std::pair("top_p", filters.top_p), {"min_p", filters.min_p}}) {
      TORCH_CHECK(value >= 0 && value <= 1, check_.prefix(), name, " must be from 0 to 1, but got ",
                  value, where);
    }
  }

  const Checks& check_;
  Filters common_;
  int64_t dim_ = 0;
  Shape shape_;
  Tensor rows_;
  std::array<Tensor, 4> by_row_;
};

}  // namespace

Tensor FilterLogits::run(const Tensor& logits, at::IntArrayRef dim, double temperature,
                         int64_t top_k, double top_p, double min_p,
                         const OptionalTensor& row_temperature, const OptionalTensor& row_top_k,
                         const OptionalTensor& row_top_p, const OptionalTensor& row_min_p) {
  const Checks check(kName);
  const FilteredRows call(check, logits, dim, {temperature, top_k, top_p, min_p},
                          {row_temperature, row_top_k, row_top_p, row_min_p});
  const Tensor result =
      allocate(call.rows().sym_sizes(), compute_dtype(logits.scalar_type()), logits);
  if (!logits.is_meta() && logits.numel() > 0) {
    run_on_rows(call.rows(), [&](Problem problem) {
      problem.result = to_write<Role::Full>(result);
      launch(logits, SampleArgs{problem, call.filters()});
    });
  }
  return call.dim() == logits.dim() - 1 ? result : result.movedim(-1, call.dim()).contiguous();
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): the dispatcher passes a SymInt by value
Tensor Sample::run(const Tensor& logits, const Tensor& seeds, c10::SymInt step, at::IntArrayRef dim,
                   double temperature, int64_t top_k, double top_p, double min_p,
                   const OptionalTensor& row_temperature, const OptionalTensor& row_top_k,
                   const OptionalTensor& row_top_p, const OptionalTensor& row_min_p) {
  const Checks check(kName);
  const FilteredRows call(check, logits, dim, {temperature, top_k, top_p, min_p},
                          {row_temperature, row_top_k, row_top_p, row_min_p});
  check.companion("seeds", seeds, call.shape(), at::kLong, "logits", logits);
  TORCH_CHECK(step.sym_ge(0).expect_true(__FILE__, __LINE__), check.prefix(),
              "step must be 0 or more, but got ", step);
  TORCH_CHECK_INDEX(call.rows().sym_size(-1).sym_gt(0).expect_true(__FILE__, __LINE__),
                    check.prefix(), "a row of logits must have a token, but the shape is ",
                    logits.sym_sizes());
  Tensor tokens = allocate(call.shape(), at::kLong, logits);
  if (logits.is_meta() || tokens.numel() == 0) {
    return tokens;
  }
  const Tensor dense_seeds = seeds.contiguous();
  auto* first = tokens.mutable_data_ptr<int64_t>();
  run_on_rows(call.rows(), [&](const Problem& problem) {
    launch(logits, SampleArgs{problem, call.filters(), dense_seeds.const_data_ptr<int64_t>(),
                              static_cast<uint64_t>(step.expect_int()), first, !logits.is_cpu()});
  });
  if (logits.is_cpu()) {
    const int64_t row = std::find(first, first + tokens.numel(), SampleArgs::kNoToken) - first;
    TORCH_CHECK(row == tokens.numel(), check.prefix(), "row ", row,
                " of logits cannot be drawn from: it has NaN or +inf, or nothing but -inf");
  }
  return tokens;
}

TORCH_LIBRARY_FRAGMENT(normops, library) {
  define<FilterLogits>(library);
  define_without_autograd<Sample>(library);
}

}  // namespace normops::ops
