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

// A set of symbols, as the bits of their indices modulo 64. Sharing a bit costs only spare work.
using SymbolMask = uint64_t;

// Holds the value of every expression, and recomputes only those that a changed symbol reaches.
// Symbols start at zero. References to values stay good for as long as the evaluator lives.
class Evaluator {
 public:
  Evaluator(std::span<const Expr> exprs, size_t num_symbols);

  void set(size_t symbol, int64_t bits) {
    if (symbols_[symbol] == bits) return;
    symbols_[symbol] = bits;
    changed_ |= SymbolMask{1} << (symbol % 64);
  }
  [[nodiscard]] int64_t symbol(size_t index) const { return symbols_[index]; }

  // Values are out of date until `update`, both at first and after a symbol has changed.
  [[nodiscard]] bool stale() const { return changed_ != 0; }
  void update();

  [[nodiscard]] const Value& operator[](size_t expr) const { return values_[expr]; }
  [[nodiscard]] bool varies(size_t expr) const { return uses_[expr] != 0; }

 private:
  struct Instruction {
    SymbolMask uses;
    ExprKind kind;
    uint32_t result;
    uint32_t a;  // for a symbol, its index
    uint32_t b;
    uint32_t c;
  };

  void execute(std::span<const Instruction> program, SymbolMask changed);

  std::vector<int64_t> symbols_;
  std::vector<Value> values_;
  std::vector<SymbolMask> uses_;
  std::vector<Instruction> program_;  // leaves out constants
  SymbolMask changed_ = ~SymbolMask{0};
};

std::string expr_text(std::span<const Expr> exprs, std::span<const Symbol> symbols, uint32_t root);

inline std::string expr_text(const OpData& op, uint32_t root) {
  return expr_text(op.exprs, op.symbols, root);
}

}  // namespace kernship::core
