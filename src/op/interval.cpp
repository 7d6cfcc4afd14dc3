#include "op/interval.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <optional>

namespace kernship::core {
namespace {

using enum ExprKind;

// Larger figures give up on congruences, which keeps their products within 64 bits.
constexpr int64_t kMaxStep = int64_t{1} << 30;

double real(int64_t bits) { return Value::of(bits).real(); }

bool less(Type type, int64_t a, int64_t b) { return type == Type::Int ? a < b : real(a) < real(b); }

Interval condition(bool always, bool never) { return {int64_t{always}, int64_t{!never}, 1}; }

bool never_zero(const Interval& x) { return x.low > 0 || x.high < 0; }
bool always_zero(const Interval& x) { return x.low == 0 && x.high == 0; }

// The step as a modulus, where a point is known modulo anything.
int64_t modulus(const Interval& x) { return x.is_point() ? 0 : x.step; }

bool small(int64_t value) { return value > -kMaxStep && value < kMaxStep; }

int64_t step_of(ExprKind kind, const Interval& a, const Interval& b) {
  const int64_t m = modulus(a);
  const int64_t n = modulus(b);
  if (kind == Add || kind == Sub) return std::gcd(m, n);
  if (kind == Mul) {
    const int64_t r = m == 0 ? a.low : a.low % m;
    const int64_t s = n == 0 ? b.low : b.low % n;
    return small(r) && small(s) ? std::gcd(m * n, std::gcd(m * s, n * r)) : 1;
  }
  if ((kind == FloorDiv || kind == CeilDiv) && b.is_point() && b.low > 0 && m % b.low == 0) {
    return m / b.low;
  }
  return 1;
}

// Whether the extremes over the operands' box lie at its corners.
bool extremes_at_corners(ExprKind kind, const Interval& a, const Interval& b) {
  switch (kind) {
    case FloorDiv:
    case CeilDiv: return never_zero(b);
    case FDiv: return real(b.low) > 0 || real(b.high) < 0;
    case Pow: return a.low >= 1;
    case FPow: return real(a.low) > 0;
    case BitLength: return a.low >= 0;
    case BitAnd:
    case BitOr:
    case BitXor: return false;
    default: return true;
  }
}

std::optional<Interval> corners(ExprKind kind, Type type, const Interval& a, const Interval& b) {
  if (!extremes_at_corners(kind, a, b)) return std::nullopt;
  std::optional<Interval> result;
  for (const int64_t x : {a.low, a.high}) {
    for (const int64_t y : {b.low, b.high}) {
      const Value value = apply(kind, Value::of(x), Value::of(y));
      if (!value.valid || (type == Type::Float && std::isnan(value.real()))) return std::nullopt;
      if (!result) result = Interval::point(value.bits);
      if (less(type, value.bits, result->low)) result->low = value.bits;
      if (less(type, result->high, value.bits)) result->high = value.bits;
    }
  }
  return result;
}

Interval modulo(const Interval& a, const Interval& b) {
  if (b.low <= 0) return Interval::any(Type::Int);
  if (a.low >= 0 && a.high < b.low) return a;
  if (!b.is_point()) return {0, b.high - 1, 1};
  const auto of = [&](ExprKind kind, int64_t x, int64_t y) {
    return apply(kind, Value::of(x), Value::of(y)).bits;
  };
  if (of(FloorDiv, a.low, b.low) == of(FloorDiv, a.high, b.low)) {
    return {of(Mod, a.low, b.low), of(Mod, a.high, b.low), a.step};
  }
  const int64_t step = std::gcd(a.step, b.low);
  const int64_t first = of(Mod, a.low, step);
  return {first, b.low - step + first, step};
}

Interval equal(const Interval& a, const Interval& b) {
  const int64_t step = std::gcd(modulus(a), modulus(b));
  const bool out_of_step = (a.low % step - b.low % step) % step != 0;
  return condition(false, a.high < b.low || b.high < a.low || out_of_step);
}

// NaN lies in no interval. It can only arise where the range is unbounded, so those decide nothing.
bool bounded(const Interval& x) {
  return std::isfinite(real(x.low)) && std::isfinite(real(x.high));
}

}  // namespace

Interval Interval::any(Type type) {
  if (type == Type::Int) {
    return {std::numeric_limits<int64_t>::min(), std::numeric_limits<int64_t>::max(), 1};
  }
  return {Value::of(-HUGE_VAL).bits, Value::of(HUGE_VAL).bits, 1};
}

Interval apply(ExprKind kind, Type type, const Interval& a, const Interval& b, const Interval& c) {
  const Operator info = operator_of(kind);
  if (kind == Select) {
    if (never_zero(a)) return b;
    if (always_zero(a)) return c;
    if (type == Type::Float) return Interval::any(type);
    return {std::min(b.low, c.low), std::max(b.high, c.high), 1};
  }
  const Interval& second = info.arity == 1 ? a : b;
  if (a.is_point() && second.is_point()) {
    const Value value = apply(kind, Value::of(a.low), Value::of(second.low));
    return value.valid ? Interval::point(value.bits) : Interval::any(type);
  }
  if (info.operands == Type::Float && !(bounded(a) && bounded(second))) {
    return kind == FEq || kind == FLt || kind == FLe ? Interval{0, 1, 1} : Interval::any(type);
  }
  const Type of = info.operands;
  switch (kind) {
    case Mod: return modulo(a, b);
    case Eq: return equal(a, b);
    case FEq: return condition(false, less(of, a.high, b.low) || less(of, b.high, a.low));
    case Lt:
    case FLt: return condition(less(of, a.high, b.low), !less(of, a.low, b.high));
    case Le:
    case FLe: return condition(!less(of, b.low, a.high), less(of, b.high, a.low));
    case Not: return condition(always_zero(a), never_zero(a));
    case And: return condition(never_zero(a) && never_zero(b), always_zero(a) || always_zero(b));
    case Or: return condition(never_zero(a) || never_zero(b), always_zero(a) && always_zero(b));
    default: break;
  }
  if (kind == BitAnd && a.low >= 0 && b.low >= 0) return {0, std::min(a.high, b.high), 1};
  std::optional<Interval> result = corners(kind, type, a, second);
  if (!result) return Interval::any(type);
  if (type == Type::Int) {
    const int64_t step = kind == NextPow2 ? result->low : step_of(kind, a, second);
    result->step = step > 0 && small(step) ? step : 1;
  }
  return *result;
}

}  // namespace kernship::core
