#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <random>

#include "op/solver.hpp"

namespace kernship::core {
namespace {

TEST(Expr, DivisionRoundsAsPythonDoes) {
  for (int64_t a = -40; a <= 40; ++a) {
    for (int64_t b = -17; b <= 17; ++b) {
      const auto of = [&](ExprKind kind) { return apply(kind, Value::of(a), Value::of(b)); };
      ASSERT_EQ(of(ExprKind::Mod).valid, b != 0);
      if (b == 0) continue;
      const double exact = static_cast<double>(a) / static_cast<double>(b);
      ASSERT_EQ(of(ExprKind::FloorDiv).bits, std::floor(exact));
      ASSERT_EQ(of(ExprKind::CeilDiv).bits, std::ceil(exact));
      ASSERT_EQ(of(ExprKind::Mod).bits, a - b * of(ExprKind::FloorDiv).bits);
    }
  }
}

TEST(Expr, OnlyADecidingOperandHidesAnUndefinedOne) {
  const Value no = Value::of(int64_t{0});
  const Value yes = Value::of(int64_t{1});
  const Value overflow = apply(ExprKind::Add, Value::of(INT64_MAX), yes);
  EXPECT_FALSE(overflow.valid);
  EXPECT_TRUE(apply(ExprKind::And, overflow, no).valid);
  EXPECT_FALSE(apply(ExprKind::And, yes, overflow).valid);
  EXPECT_TRUE(apply(ExprKind::Or, yes, overflow).holds());
  EXPECT_FALSE(apply(ExprKind::Or, overflow, no).valid);
  EXPECT_TRUE(apply(ExprKind::Not, no, overflow).holds());
}

TEST(Solver, AgreesWithBruteForce) {
  for (unsigned seed = 0; seed < 10000; ++seed) {
    std::mt19937 random(seed);
    const auto below = [&](size_t n) { return static_cast<uint32_t>(random() % n); };
    ExprPool pool;
    for (int s = 0; s < 2; ++s) {
      Symbol symbol;
      symbol.kind = SymbolKind::IntScalar;
      symbol.min = int64_t{below(30)} - 20;
      symbol.max = symbol.min + below(24);
      pool.add_symbol(symbol);
      pool.add({ExprKind::Int, 0, 0, 0, int64_t{below(14)} - 4});
    }
    while (pool.exprs().size() < 18) {
      const auto kind = static_cast<ExprKind>(3 + below(static_cast<size_t>(ExprKind::MAX) - 2));
      const Operator info = operator_of(kind);
      std::array<uint32_t, 3> at{};
      bool typed = true;
      for (int k = 0; k < info.arity; ++k) {
        at[k] = below(pool.exprs().size());
        typed &= pool.type(at[k]) == info.operands;
      }
      if (typed) pool.add({kind, at[0], at[1], at[2], 0});
    }
    const auto integer = [&] {
      uint32_t index = 17 - below(8);
      while (pool.type(index) != Type::Int) --index;
      return index;
    };
    const uint32_t equal = pool.add({ExprKind::Eq, integer(), integer(), 0, 0});
    const uint32_t root = pool.add({ExprKind::And, integer(), equal, 0, 0});
    Evaluator values(pool.exprs(), 2);
    bool exists = false;
    for (int64_t x = pool.symbols()[0].min; x <= pool.symbols()[0].max; ++x) {
      for (int64_t y = pool.symbols()[1].min; y <= pool.symbols()[1].max; ++y) {
        values.set(0, x);
        values.set(1, y);
        values.update();
        exists |= values[root].holds();
      }
    }
    const Solution solution = solve(pool, root, 100000);
    ASSERT_EQ(solution.verdict, exists ? Verdict::Found : Verdict::Impossible) << "seed " << seed;
    ASSERT_TRUE(!exists || pool.value(root, solution.point).holds()) << "seed " << seed;
  }
}

}  // namespace
}  // namespace kernship::core
