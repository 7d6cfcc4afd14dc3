// An op that is one matrix product, of an input with held weights.
#pragma once

#include "op/product.hpp"
#include "small_op.hpp"

namespace kernship::core {

inline constexpr int64_t kDepth = 3;
inline constexpr int64_t kColumns = 2;

// y = x w^T + bias, where x is n x kDepth. The buffers are x, y, w, bias and the scratch memory.
inline OpData product_op() {
  using enum MatrixRole;
  OpData op = small_op();
  const uint32_t depth = constant(op, kDepth);
  const uint32_t columns = constant(op, kColumns);
  op.binaries.clear();
  op.inputs = {{{}, "x", kDLFloat, 32, {kN, depth}, {depth, kOne}}};
  op.outputs = {{{}, "y", kDLFloat, 32, {kN, columns}, {columns, kOne}}};
  op.held = {{{}, "w", kDLFloat, 32, {kColumns, kDepth}, {kDepth, 1}, false, 4},
             {{}, "bias", kDLFloat, 32, {kColumns}, {1}, false, 4}};
  const auto matrix = [](MatrixRole role, uint32_t buffer, uint32_t leading) {
    return Matrix{{}, role, {buffer, kZero}, kDLFloat, 32, role == B, leading, kZero};
  };
  Step step;
  step.kind = StepKind::Product;
  step.name = "the product";
  step.product = {{{}, kOne, kN, columns, depth, {}}};
  step.product[0].matrices = {matrix(A, 0, depth), matrix(B, 2, depth), matrix(Out, 1, columns),
                              matrix(Bias, 3, kZero)};
  step.product[0].scratch = 4;
  op.variants[0].steps = {step};
  op.variants[0].temporaries = {constant(op, 512)};
  return op;
}

inline ProductData& product_of(OpData& op) { return op.variants[0].steps[0].product[0]; }

}  // namespace kernship::core
