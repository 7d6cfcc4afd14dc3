#include "emulated.hpp"

namespace kernship::core {
namespace {

// A plain launch, and then one with a map of two rows of n floats that starts 16 bytes into x.
class TensorMaps : public Emulated {
 public:
  TensorMaps() {
    Alternative launch = kernel(op, {map_param(0), number(ParamKind::Int, 4, kN)});
    launch.tensor_maps = {matrix_map({0, constant(op, 16)}, constant(op, 2), kN,
                                     expr(op, ExprKind::Mul, kN, constant(op, 4)))};
    op.variants[0].steps.push_back(launch_step({launch}));
  }

  [[nodiscard]] EmulatedTensorMap last_map() const {
    EmulatedTensorMap map{};
    std::memcpy(&map, issued.back().words.data(), sizeof map);
    return map;
  }
};

TEST_F(TensorMaps, FollowTheAddressAndTheSizeWhenOnlyOneChanges) {
  Context context = prepare();
  for (const auto [at, n] : {std::array{0, 8}, {0, 8}, {256, 8}, {256, 12}, {0, 12}, {0, 8}}) {
    run(context, {tensor(at, {n})});
    ASSERT_EQ(issued.back().words.at(16), n);
    const EmulatedTensorMap map = last_map();
    EXPECT_EQ(map.address, address(at + 16));
    EXPECT_EQ(map.rank, 2);
    EXPECT_EQ(map.sizes[0], n);
    EXPECT_EQ(map.sizes[1], 2);
    EXPECT_EQ(map.strides[0], 4 * n);
    EXPECT_EQ(map.box, (std::array<uint32_t, 5>{4, 2}));
  }
}

TEST_F(TensorMaps, OneThatCannotBeEncodedStopsTheStepsBeforeItEveryTime) {
  Context context = prepare();
  run(context, {tensor(0, {8})});
  for (int i = 0; i < 2; ++i) EXPECT_TRUE(refused(context, "x to TMA", {tensor(4, {8})}));
  for (int i = 0; i < 2; ++i) EXPECT_TRUE(refused(context, "x to TMA", {tensor(0, {7})}));
  EXPECT_TRUE(refused(context, "x to TMA", {tensor(0, {0})}));
  run(context, {tensor(0, {8})});
  ASSERT_EQ(issued.size(), 4);
  EXPECT_EQ(issued[3], issued[1]);
}

TEST_F(TensorMaps, AnEmptyGridNeedsNoMap) {
  op.variants[0].steps[1].alternatives[0].grid = {kN, kOne, kOne};
  Context context = prepare();
  run(context, {tensor(0, {8})});
  run(context, {tensor(4, {0})});
  EXPECT_EQ(issued.size(), 2);
}

}  // namespace
}  // namespace kernship::core
