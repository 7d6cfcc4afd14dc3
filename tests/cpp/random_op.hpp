#pragma once

#include "small_op.hpp"

namespace kernship::core {

inline Param random_state() { return {{}, "state", ParamKind::RandomState, 8, 0, 0}; }

// Two launches, and so one graph: k(state, tmp0), and then k(x, tmp0).
inline OpData random_op() {
  OpData op = small_op();
  op.binaries.clear();
  op.variants[0].temporaries = {constant(op, 64)};
  op.variants[0].steps = {launch_step({kernel(op, {random_state(), pointer(1)})}),
                          launch_step({kernel(op, {pointer(0), pointer(1)})})};
  return op;
}

}  // namespace kernship::core
