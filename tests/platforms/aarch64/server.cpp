// The aarch64 program: runs the kernel calls that it is sent, until the sender ends.
#include <ATen/Parallel.h>
#include <poll.h>

#include <fstream>
#include <thread>
#include <typeinfo>

#include "core/kernels.h"
#include "cpu/on_behalf_of.h"
#include "protocol.h"

namespace normops::cpu::baseline {
extern const Kernels kKernels;
}

namespace normops::aarch64 {
namespace {

constexpr cpu::FloatMode kFlushToZero = 1 << 24;  // the bit of FPCR that set_flush_denormal sets

// For the test that every kernel is reached.
template <class Args>
void record(const char* event) {
  if (const char* path = std::getenv("NORMOPS_AARCH64_RECORD")) {
    std::ofstream(path, std::ios::app) << event << ' ' << typeid(Args).name() << '\n';
  }
}

template <class Args>
void run_kernel(const Request& request) {
  Args args{};
  require(request.argument_bytes == sizeof(args), "the arguments' layouts differ");
  require(receive(kRequests, &args, sizeof(args)), "the arguments are missing");
  cpu::baseline::kKernels.run(args);
  [[maybe_unused]] static const bool is_recorded = (record<Args>("ran"), true);
}

template <class... Args>
void serve(const KernelTable<Args...>& /*table*/) {
  constexpr void (*kRunners[])(const Request&) = {run_kernel<Args>...};
  (record<Args>("exists"), ...);
  for (Request request; receive(kRequests, &request, sizeof(request));) {
    at::set_num_threads(request.thread_count);
    *normops_cpu_cache_bytes() = request.cache_bytes;
    const cpu::OnBehalfOf sender(request.flushes_subnormals ? kFlushToZero : 0);
    kRunners[request.kernel](request);
    send(kReplies, normops_latest_cpu_plan(), sizeof(cpu::Plan));
  }
}

// Even from within a kernel that never returns.
void exit_when_the_sender_ends() {
  pollfd hang_up{kRequests, 0, 0};
  TEMP_FAILURE_RETRY(poll(&hang_up, 1, -1));
  _exit(0);
}

}  // namespace
}  // namespace normops::aarch64

int main() {
  using namespace normops::aarch64;
  map_tensor_memory(kTensorMemory);
  std::thread(exit_when_the_sender_ends).detach();
  serve(normops::cpu::baseline::kKernels);
}
