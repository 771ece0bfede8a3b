// The stage that adds a residual.
#pragma once

#include "core/dtype.h"

namespace normops::cpu::NORMOPS_ISA {

void add_run(void* to, const void* a, const void* b, int64_t count, DType dtype);

}  // namespace normops::cpu::NORMOPS_ISA
