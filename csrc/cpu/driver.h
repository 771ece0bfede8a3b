// Runs an op's stages over a problem, tile by tile. This is compiled once, and owns the threads,
// the scratch and the order of every merge.
#pragma once

#include "cpu/plan.h"

namespace normops::cpu {

// With this machine's threads and cache.
Plan plan_here(const Problem& problem, const Needs& needs);

// All scratch is allocated before the first element is written.
void drive(const Problem& problem, const Needs& needs, const Stages& stages);

}  // namespace normops::cpu
