// Finds symbol values that make a condition true, or proves that there are none.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <tuple>
#include <vector>

#include "op/expr.hpp"

namespace kernship::core {

// A growing list of expressions in which equal ones share an index.
class ExprPool {
 public:
  uint32_t add_symbol(const Symbol& symbol);
  uint32_t add(const Expr& expr);

  [[nodiscard]] const std::vector<Expr>& exprs() const { return exprs_; }
  [[nodiscard]] const std::vector<Symbol>& symbols() const { return symbols_; }
  [[nodiscard]] Type type(uint32_t index) const { return types_.at(index); }

  // Only what `root` needs, with `root` last.
  [[nodiscard]] ExprPool slice(uint32_t root) const;
  [[nodiscard]] Value value(uint32_t root, std::span<const int64_t> symbols) const;

 private:
  std::vector<Expr> exprs_;
  std::vector<Type> types_;
  std::vector<Symbol> symbols_;
  std::map<std::tuple<ExprKind, uint32_t, uint32_t, uint32_t, int64_t>, uint32_t> known_;
};

enum class Verdict : uint8_t { Found, Impossible, Undecided };

struct Solution {
  Verdict verdict = Verdict::Undecided;
  std::vector<int64_t> point;  // one value per symbol; small ones are tried first
};

// Branch and bound over the symbols' ranges, looking at no more than `budget` boxes.
Solution solve(const ExprPool& pool, uint32_t condition, int64_t budget);

}  // namespace kernship::core
