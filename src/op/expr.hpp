#pragma once

#include <bit>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "op/op.hpp"

namespace kernship::core {

// An integer or the bits of a double. Overflow and division by zero make a value invalid instead of
// failing, because the expression may belong to a variant that is not going to run.
struct Value {
  int64_t bits = 0;
  bool valid = false;

  static Value of(int64_t value) { return {value, true}; }
  static Value of(double value) { return {std::bit_cast<int64_t>(value), true}; }
  [[nodiscard]] double real() const { return std::bit_cast<double>(bits); }
  [[nodiscard]] bool holds() const { return valid && bits != 0; }
};

enum class Type : uint8_t { Int, Float };

struct Operator {
  int arity;
  Type operands;
  Type result;
  const char* text;
  int precedence;  // 0 for an operator that is written as a call
};

Operator operator_of(ExprKind kind);

// Throws KS_BAD_OP for an unknown kind, a forward reference or an operand of the wrong type.
Type check_expr(const Expr& expr, std::span<const Type> earlier, std::span<const Symbol> symbols);

// Applies any operator but Select. Unary ones ignore `b`.
Value apply(ExprKind kind, Value a, Value b);

void evaluate(std::span<const Expr> exprs, std::span<const int64_t> symbols,
              std::span<Value> values);

std::string expr_text(std::span<const Expr> exprs, std::span<const Symbol> symbols, uint32_t root);

inline std::string expr_text(const OpData& op, uint32_t root) {
  return expr_text(op.exprs, op.symbols, root);
}

}  // namespace kernship::core
