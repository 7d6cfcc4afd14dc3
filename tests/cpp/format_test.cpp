#include "support.hpp"

namespace kernship::core {
namespace {

TEST(Loading, RefusesEveryTruncationAndFlippedByte) {
  std::vector<uint8_t> bytes = Op::build(small_op())->serialize();
  ks_op* op = nullptr;
  for (size_t at = 0; at < bytes.size(); ++at) {
    ASSERT_EQ(ks_op_load(bytes.data(), at, &op), KS_BAD_OP);
    bytes[at] ^= 1;
    ASSERT_EQ(ks_op_load(bytes.data(), bytes.size(), &op), KS_BAD_OP);
    bytes[at] ^= 1;
  }
}

TEST(Loading, RefusesWhatTheVerifierCannotAccept) {
  const auto after = [](auto change, const char* cause) {
    OpData op = small_op();
    change(op);
    return refuses([&] { Op::build(op); }, cause);
  };
  EXPECT_TRUE(after([](OpData& op) { op.variants.clear(); }, "no variant"));
  EXPECT_TRUE(after([](OpData& op) { op.exprs[0] = {ExprKind::Not, 1, 0, 0, 0}; }, "precede"));
  EXPECT_TRUE(after([](OpData& op) { general(op).params.pop_back(); }, "cubin takes 2"));
  EXPECT_TRUE(after([](OpData& op) { general(op).params[1].bytes = 4; }, "passes 4 bytes"));
  EXPECT_TRUE(after([](OpData& op) { op.binaries[0].cubin.pop_back(); }, "malformed"));
}

}  // namespace
}  // namespace kernship::core
