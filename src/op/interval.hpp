// What can be said about an expression over a whole box of symbol values.
#pragma once

#include <cstdint>

#include "op/expr.hpp"

namespace kernship::core {

// Where the expression is valid, it lies in [low, high] and an integer equals `low` modulo `step`.
// For a float, both ends hold the bits of doubles.
struct Interval {
  int64_t low = 0;
  int64_t high = 0;
  int64_t step = 1;

  static Interval point(int64_t bits) { return {bits, bits, 1}; }
  static Interval any(Type type);
  [[nodiscard]] bool is_point() const { return low == high; }
};

// `type` is the type of the expression's result.
Interval apply(ExprKind kind, Type type, const Interval& a, const Interval& b, const Interval& c);

}  // namespace kernship::core
