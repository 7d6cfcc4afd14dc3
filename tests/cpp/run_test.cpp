#include "support.hpp"

namespace kernship::core {
namespace {

class Running : public testing::Test {
 public:
  void SetUp() override {
    start_emulation({{}}, [this](const EmulatedLaunch& launch) {
      seen.push_back({launch.grid[1], launch.block[0], *static_cast<int16_t*>(launch.params[1])});
    });
    const std::vector<uint8_t> bytes = Op::build(small_op())->serialize();
    ASSERT_EQ(ks_op_load(bytes.data(), bytes.size(), &op), KS_OK);
    ASSERT_EQ(ks_prepare(op, 0, &context), KS_OK);
  }
  void TearDown() override {
    ks_context_free(context);
    ks_op_free(op);
    stop_emulation();
  }
  ks_status run(int64_t n, int64_t stride = 1, uint8_t bits = 32, int device = 0) {
    const DLTensor x{data.data(), {kDLCPU, device}, 1, {kDLFloat, bits, 1}, &n, &stride, 0};
    const ks_arguments arguments{&x, 1, nullptr, 0};
    return ks_run(context, &arguments, nullptr, 0, nullptr, 0, nullptr);
  }

  using Launches = std::vector<std::array<int64_t, 3>>;  // grid y, threads, n
  Launches seen;
  std::vector<float> data = std::vector<float>(70001);
  ks_op* op = nullptr;
  ks_context* context = nullptr;
};

TEST_F(Running, EachSizeGetsItsAlternativeAndAnEmptyGridNone) {
  for (const int64_t n : {0, 16, 3, 400, 0, 5}) ASSERT_EQ(run(n), KS_OK);
  EXPECT_EQ(seen, (Launches{{16, 32, 16}, {3, 1, 3}, {400, 32, 400}, {5, 1, 5}}));
}

TEST_F(Running, RefusalsLaunchNothingAndLeaveTheContextUsable) {
  const auto refused = [](ks_status status, const char* cause) {
    return status == KS_BAD_ARGUMENT && std::strstr(ks_last_error(), cause) != nullptr;
  };
  for (int repeat = 0; repeat < 2; ++repeat) EXPECT_TRUE(refused(run(32768), "16-bit"));
  EXPECT_TRUE(refused(run(65536), "grid y = 65536"));
  EXPECT_TRUE(refused(run(70001), "outside the range"));
  EXPECT_TRUE(refused(run(16, 2), "strides"));
  EXPECT_TRUE(refused(run(16, 1, 16), "dtype"));
  EXPECT_TRUE(refused(run(16, 1, 32, 1), "device"));
  EXPECT_EQ(run(16), KS_OK);
  EXPECT_EQ(seen, (Launches{{16, 32, 16}}));
}

}  // namespace
}  // namespace kernship::core
