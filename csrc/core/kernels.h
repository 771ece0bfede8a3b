// What a backend implements: one kernel for each of these argument structs. ops/ has checked the
// arguments and allocated the results, so a kernel sees only valid buffers on its own device.
#pragma once

#include <tuple>

#include "core/activation.h"
#include "core/problem.h"

namespace normops {

// activation(standardized * (weight_offset + weight) + bias). An absent weight is 1.
struct NormOptions {
  double eps;
  Activation activation = Activation::None;
  double weight_offset = 0, negative_slope = 0;

  template <class S>
  Ramp<S> ramp() const {
    return Ramp<S>::of(activation, negative_slope);
  }
};

template <Role kRole>
struct Norm : NormOptions {
  Input<kRole> weight, bias;
};

// In the compute type. The last two are optional, and lose less: with a `scale`, the others are
// those of the elements times it, and with an `offset`, the mean is the sum of that and `mean`.
template <class Void>
struct Statistics {
  Operand<Role::PerLine, Void> mean, variance, scale{}, offset{};
};

struct GroupNormArgs {
  Problem problem;  // without a result, only the statistics are computed
  Norm<Role::PerChannel> norm;
  Statistics<void> statistics;
  bool statistics_given = false;  // and so read instead of written
};

struct GroupNormBackwardArgs {
  Problem problem;
  Norm<Role::PerChannel> norm;
  Statistics<const void> statistics;
  Input<Role::PerLine> grad_mean, grad_variance;
  Output<Role::PerChannel> grad_weight, grad_bias;
  bool statistics_given = false;  // to the forward pass, and so independent of the input
};

// LayerNorm, or RMSNorm if it is not centered. Lines are single strands, and the parameters are in
// the source's type or in the compute type.
struct LayerNormArgs {
  Problem problem;  // without a result, only the statistics are computed
  Norm<Role::PerPosition> norm;
  bool is_centered;
  Statistics<void> statistics{};
};

// The moments are taken again, while the source is on its way from memory in any case.
struct LayerNormBackwardArgs {
  Problem problem;
  Norm<Role::PerPosition> norm;
  bool is_centered;
  Output<Role::PerPosition> grad_weight, grad_bias;
};

// One of the source and the result may be float32 while the other has 16 bits.
struct SoftmaxArgs {
  Problem problem;
  bool logarithmic;
};

// The source is the forward pass's output.
struct SoftmaxBackwardArgs : SoftmaxArgs {};

// With a gradient, this is the backward pass. The source of both is the input.
struct L2NormalizeArgs {
  Problem problem;
  double eps;
};

struct ExtremeResult {
  bool is_minimum;
  Output<Role::PerLine> values;
  int64_t* indices;  // null for both ends, or for neither
};

struct ExtremaArgs {
  Problem problem;  // whose lines are single strands
  int end_count;
  ExtremeResult ends[2];  // of two, the minimum is the first
};

struct VarianceArgs {
  Problem problem;
  double factor;  // of the biased variance
  bool root;
  Output<Role::PerLine> spread, mean;
};

// The source is the input, whose moments are taken again: the forward pass rounded them.
struct VarianceBackwardArgs {
  Problem problem;
  double freedom;  // the variance's divisor
  bool root;
  Input<Role::PerLine> grad_spread, grad_mean;
};

struct LogitOptions {
  double temperature;
  double softcap;  // 0 for none
  // A class for each line, or null. Lines are then single strands.
  const int64_t* targets;
  int64_t ignore_index;
  int64_t first_class;               // the one at step 0
  Input<Role::PerPosition> weights;  // of the classes in `total`, in the compute type
};

// In the compute type, and each optional. `total` is the weighted sum of the log-probabilities.
template <class Void>
struct LogitResults {
  Operand<Role::PerLine, Void> log_prob, logsumexp, entropy, total;
};

// A log-probability is its scaled logit, less that of `maximum`, less `log_sum`.
template <class Void>
struct Normalizer {
  Operand<Role::PerLine, Void> maximum, log_sum;
};

struct LogProbsArgs {
  Problem problem;
  LogitOptions options;
  LogitResults<void> results;
  Normalizer<void> normalizer;

  bool is_general() const { return options.softcap > 0 || results.total; }
};

// The gradient of `logsumexp` includes what reaches it through `total`.
struct LogProbsBackwardArgs {
  Problem problem;
  LogitOptions options;
  LogitResults<const void> grads;
  Input<Role::PerLine> entropy;
  Normalizer<const void> normalizer;

  bool is_general() const { return options.softcap > 0 || grads.total; }
};

// The problem's lines are rows. Each is cut into parts of at least k elements and less than 2^31.
struct TopKArgs {
  static constexpr int kMostSorted = 256;  // more are left in the order of their indices

  Problem problem;
  int64_t k, parts;
  bool largest;
  void* values;      // [rows, parts, k]
  int64_t* indices;  // the same, counted from the start of the row

  int64_t part_length() const { return problem.geometry.reduced / parts; }
  // It takes what is left over.
  int64_t last_part_length() const { return part_length() + problem.geometry.reduced % parts; }
};

// Of a row of logits.
struct Filters {
  double temperature;
  int64_t top_k;
  double top_p, min_p;

  NORMOPS_INLINE bool has_valid_temperature() const {
    return temperature == 0 || (temperature >= 1e-12 && temperature <= 1e12);
  }
  NORMOPS_INLINE bool are_valid() const {
    return has_valid_temperature() && top_k >= 0 && top_p >= 0 && top_p <= 1 && min_p >= 0 &&
           min_p <= 1;
  }
};

// Each that is not null has a value for every row, which takes the place of the common one.
struct RowFilters {
  Filters common;
  const double* temperature;
  const int64_t* top_k;
  const double *top_p, *min_p;

  NORMOPS_INLINE Filters of(int64_t row) const {
    return {temperature != nullptr ? temperature[row] : common.temperature,
            top_k != nullptr ? top_k[row] : common.top_k,
            top_p != nullptr ? top_p[row] : common.top_p,
            min_p != nullptr ? min_p[row] : common.min_p};
  }
};

// The problem's lines are rows. Its result, if it has one, gets them filtered, in the compute type.
// Otherwise a token is drawn from each.
struct SampleArgs {
  static constexpr int64_t kNoToken = -1;  // for a row that cannot be drawn from

  Problem problem;
  RowFilters filters;
  const int64_t* seeds = nullptr;
  uint64_t step = 0;
  int64_t* tokens = nullptr;
  bool asserts = false;  // that there is a token, since the host will not look
};

// Adds to sums that are kept in the upper 24 bits of a float32.
struct AccumulateArgs {
  uint16_t* high;
  uint8_t* low;
  Input<Role::Full> addend;  // not float64
  int64_t count;
};

struct TruncatedNormalArgs {
  DType dtype;
  const uint64_t* key;      // one word
  const uint64_t* counter;  // two words, the low one first
  int64_t offset, count;
  double mean, std;
  void* output;
};

// A backend is a struct with `template <class Args> static void run(const Args&)`, which each of
// its kernels specializes.
template <class Backend, class Args>
constexpr auto kernel_of() {
  return &Backend::template run<Args>;
}

template <class... Args>
struct KernelTable {
  std::tuple<void (*)(const Args&)...> kernels;

  template <class Backend>
  static constexpr KernelTable of() {
    return {{kernel_of<Backend, Args>()...}};
  }

  template <class Chosen>
  void run(const Chosen& args) const {
    std::get<void (*)(const Chosen&)>(kernels)(args);
  }
};

using Kernels =
    KernelTable<GroupNormArgs, GroupNormBackwardArgs, LayerNormArgs, LayerNormBackwardArgs,
                SoftmaxArgs, SoftmaxBackwardArgs, L2NormalizeArgs, ExtremaArgs, VarianceArgs,
                VarianceBackwardArgs, LogProbsArgs, LogProbsBackwardArgs, TopKArgs, SampleArgs,
                AccumulateArgs, TruncatedNormalArgs>;

}  // namespace normops
