#include <cmath>

#include "emulated.hpp"

namespace kernship::core {
namespace {

using Launches = Emulated;
using Words = std::vector<uint64_t>;

TEST_F(Launches, TheFirstVariantWhoseGuardHoldsRunsOrRefuses) {
  const auto up_to = [&](int64_t n, const char* refusal) {
    const uint32_t limit = constant(op, n);
    return Variant{{},
                   expr(op, ExprKind::Le, kN, limit),
                   refusal,
                   {},
                   {launch_step({kernel(op, {number(ParamKind::Int, 4, limit)})})}};
  };
  op.variants = {up_to(4, ""), up_to(8, "no kernel compiles here"), up_to(16, "")};
  Context context = prepare();
  for (const int64_t n : {16, 4, 9, 1}) {
    run(context, {tensor(0, {n})});
    EXPECT_EQ(issued.back().words, Words{n <= 4 ? 4U : 16U});
    EXPECT_TRUE(refused(context, "no kernel compiles here", {tensor(0, {5})}));
    EXPECT_TRUE(refused(context, "no variant accepts", {tensor(0, {17})}));
  }
  EXPECT_EQ(issued.size(), 4);
}

TEST_F(Launches, StepsKeepTheirOrderAndALateRefusalStopsThemAll) {
  op.variants[0].steps = {launch_step({kernel(op, {pointer(0)})}),
                          launch_step({kernel(op, {number(ParamKind::Int, 1, kN)})})};
  Context context = prepare();
  EXPECT_TRUE(refused(context, "8-bit", {tensor(0, {128})}));
  run(context, {tensor(0, {127})});
  ASSERT_EQ(issued.size(), 2);
  EXPECT_EQ(issued[0].words, Words{address(0)});
  EXPECT_EQ(issued[1].words, Words{127});
}

TEST_F(Launches, AGridOfTwoToThe32BlocksIsNotTakenForEmpty) {
  general(op).grid = {constant(op, 65536), constant(op, 256), constant(op, 256)};
  Context context = prepare();
  run(context, {tensor(0, {1})});
  EXPECT_EQ(issued.at(0).grid, (std::array<uint32_t, 3>{65536, 256, 256}));
}

TEST_F(Launches, FloatsArriveInEveryWidth) {
  const uint32_t a = symbol(op, "a", SymbolKind::FloatScalar);
  op.variants[0].steps = {
      launch_step({kernel(op, {number(ParamKind::Float, 2, a), number(ParamKind::BFloat, 2, a),
                               number(ParamKind::Float, 4, a), number(ParamKind::Float, 8, a)})})};
  Context context = prepare();
  const auto packed = [&](ks_scalar scalar) {
    run(context, {tensor(0, {1})}, {}, {scalar});
    return issued.back().words;
  };
  EXPECT_EQ(packed({1, 0, 0.25}), (Words{0x3400, 0x3e80, 0x3e800000, 0x3fd0000000000000}));
  EXPECT_EQ(packed({1, 0, -3.5}), (Words{0xc300, 0xc060, 0xc0600000, 0xc00c000000000000}));
  EXPECT_EQ(packed({1, 0, 0.0}), (Words{0, 0, 0, 0}));
  EXPECT_EQ(packed({1, 0, -0.0}), (Words{0x8000, 0x8000, 0x80000000, 0x8000000000000000}));
  EXPECT_EQ(packed({1, 0, HUGE_VAL}), (Words{0x7c00, 0x7f80, 0x7f800000, 0x7ff0000000000000}));
  EXPECT_EQ(packed({1, 0, NAN}), (Words{0x7e00, 0x7fc0, 0x7fc00000, 0x7ff8000000000000}));
  // bfloat16 is cut off as Triton's launcher does it; rounding would give 0x3dcd.
  EXPECT_EQ(packed({1, 0, 0.1}), (Words{0x2e66, 0x3dcc, 0x3dcccccd, 0x3fb999999999999a}));
  EXPECT_EQ(packed({0, 2, 0}), (Words{0x4000, 0x4000, 0x40000000, 0x4000000000000000}));
}

TEST_F(Launches, IntegersArriveInEveryWidthAndANullShiftsNothing) {
  const uint32_t v =
      expr(op, ExprKind::FloorDiv, expr(op, ExprKind::Sub, kN, constant(op, 10)), constant(op, 4));
  const uint32_t k = symbol(op, "k", SymbolKind::IntScalar, INT64_MIN, INT64_MAX);
  op.variants[0].steps = {
      launch_step({kernel(op, {number(ParamKind::Int, 1, v), number(ParamKind::Null, 8, 0),
                               number(ParamKind::Int, 2, v), number(ParamKind::Int, 4, v),
                               number(ParamKind::Int, 8, v), number(ParamKind::UInt, 4, k)})})};
  Context context = prepare();
  const DLTensor x = tensor(0, {7});
  run(context, {x}, {}, {{0, 0xfffffffe, 0}});
  EXPECT_EQ(issued.at(0).words, (Words{0xff, 0, 0xffff, 0xffffffff, UINT64_MAX, 0xfffffffe}));
  EXPECT_TRUE(refused(context, "32-bit", {x}, {}, {{0, int64_t{1} << 32, 0}}));
  EXPECT_TRUE(refused(context, "32-bit", {x}, {}, {{0, -1, 0}}));
  EXPECT_TRUE(refused(context, "k must be an integer", {x}, {}, {{1, 0, 1.0}}));
}

}  // namespace
}  // namespace kernship::core
