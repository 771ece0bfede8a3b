#include "connection.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>

#include <filesystem>
#include <mutex>
#include <string>

#include "shared_allocator.h"

namespace normops::aarch64 {
namespace {

struct Pipes {
  int requests, replies;
};

// Beside the package that holds this library.
std::string server_path() {
  Dl_info library;
  dladdr(reinterpret_cast<void*>(&server_path), &library);
  return std::filesystem::path(library.dli_fname).parent_path().parent_path() / "server";
}

Pipes start_server() {
  constexpr int kRead = 0;
  constexpr int kWrite = 1;
  int requests[2];
  int replies[2];
  require(pipe2(requests, O_CLOEXEC) == 0 && pipe2(replies, O_CLOEXEC) == 0, "cannot open pipes");
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, requests[kRead], kRequests);
  posix_spawn_file_actions_adddup2(&files, replies[kWrite], kReplies);
  posix_spawn_file_actions_adddup2(&files, tensor_memory_file(), kTensorMemory);
  const std::string server = server_path();
  // The core of Graviton2. Spinning threads would take the time of those with work.
  const char* command[] = {"qemu-aarch64", "-cpu", "neoverse-n1", "-E", "OMP_WAIT_POLICY=passive",
                           server.c_str(), nullptr};
  require(
      posix_spawnp(nullptr, command[0], &files, nullptr, const_cast<char**>(command), environ) == 0,
      "cannot start qemu-aarch64");
  posix_spawn_file_actions_destroy(&files);
  // Each end is then open in one process alone, so each sees the other's death.
  close(requests[kRead]);
  close(replies[kWrite]);
  return {requests[kWrite], replies[kRead]};
}

}  // namespace

cpu::Plan run_on_server(const Request& request, const void* arguments) {
  static const Pipes pipes = start_server();
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  cpu::Plan plan;
  require(send(pipes.requests, &request, sizeof(request)) &&
              send(pipes.requests, arguments, request.argument_bytes) &&
              receive(pipes.replies, &plan, sizeof(plan)),
          "the server has ended");
  return plan;
}

}  // namespace normops::aarch64
