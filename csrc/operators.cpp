// The operators and their formulas, compiled as one unit. Most of the time that each would take
// alone goes to torch's headers, so this is five times as fast. They share an unnamed namespace.
// NOLINTBEGIN(bugprone-suspicious-include)
#include "autograd/extrema.cpp"
#include "autograd/group_norm.cpp"
#include "autograd/group_norm_in_place.cpp"
#include "autograd/l2_normalize.cpp"
#include "autograd/layer_norm.cpp"
#include "autograd/softmax.cpp"
#include "autograd/variance.cpp"
#include "ops/autocast.cpp"
#include "ops/backend.cpp"
#include "ops/checks.cpp"
#include "ops/extrema.cpp"
#include "ops/group_norm.cpp"
#include "ops/group_norm_in_place.cpp"
#include "ops/l2_normalize.cpp"
#include "ops/layer_norm.cpp"
#include "ops/layout.cpp"
#include "ops/norm.cpp"
#include "ops/softmax.cpp"
#include "ops/truncated_normal.cpp"
// NOLINTEND(bugprone-suspicious-include)
