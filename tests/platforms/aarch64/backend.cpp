// Puts kernels that call the aarch64 server where the CPU's would be.
#include <algorithm>
#include <iterator>
#include <type_traits>

#include "connection.h"
#include "cpu/dispatch.h"
#include "cpu/on_behalf_of.h"
#include "cpu/runtime.h"

namespace normops {
namespace {

thread_local cpu::Plan latest_plan;

template <class Chosen, class... Args>
constexpr size_t place_in(const KernelTable<Args...>& /*table*/) {
  constexpr bool kMatches[] = {std::is_same_v<Chosen, Args>...};
  return std::find(std::begin(kMatches), std::end(kMatches), true) - kMatches;
}

struct Backend {
  template <class Args>
  static void run(const Args& args) {
    static_assert(std::is_trivially_copyable_v<Args>);
    const cpu::FloatMode mode = cpu::float_mode();
    latest_plan =
        aarch64::run_on_server({place_in<Args>(Kernels{}), sizeof(args), cpu::cache_bytes(),
                                cpu::thread_count(), mode != cpu::keeping_subnormals(mode)},
                               &args);
  }
};

}  // namespace

const cpu::InstructionSet& cpu::instruction_set() {
  static constexpr Kernels kKernels = Kernels::of<Backend>();
  static constexpr InstructionSet kEmulation{"aarch64", &kKernels};
  return kEmulation;
}

}  // namespace normops

const normops::cpu::Plan* normops_latest_cpu_plan() { return &normops::latest_plan; }
