// The tests' end of the pipes. The first call starts the server.
#pragma once

#include "protocol.h"

namespace normops::aarch64 {

// Returns once the kernel has finished. Calls from several threads take turns.
cpu::Plan run_on_server(const Request& request, const void* arguments);

}  // namespace normops::aarch64
