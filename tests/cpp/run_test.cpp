#include <elf.h>
#include <gtest/gtest.h>

#include <cstring>

#include "emulation/host_driver.hpp"

namespace kernship::core {
namespace {

// An sm_90 ELF with only the parameter table of k(pointer, 16-bit integer).
std::vector<uint8_t> cubin() {
  struct Image {
    Elf64_Ehdr header{};
    std::array<char, 16> names{".nv.info.k"};
    std::array<uint32_t, 8> info{0xc1704, 0, 0, 8 << 18, 0xc1704, 0, 1, 2 << 18};
    std::array<Elf64_Shdr, 2> sections{};
  } image;
  std::memcpy(image.header.e_ident, ELFMAG "\2", SELFMAG + 1);
  image.header.e_machine = EM_CUDA;
  image.header.e_flags = 90;
  image.header.e_shoff = offsetof(Image, sections);
  image.header.e_shentsize = sizeof(Elf64_Shdr);
  image.header.e_shnum = 2;
  image.sections[0] = {15, 0, 0, 0, offsetof(Image, names), sizeof image.names, 0, 0, 0, 0};
  image.sections[1] = {0, 0, 0, 0, offsetof(Image, info), sizeof image.info, 0, 0, 0, 0};
  const auto bytes = std::bit_cast<std::array<uint8_t, sizeof image>>(image);
  return {bytes.begin(), bytes.end()};
}

// Launches k(x, n) on a grid of (1, n, 1), with 32 threads if 16 divides n and otherwise with 1.
std::vector<uint8_t> op_bytes() {
  OpData op;
  const auto add = [&](ExprKind kind, uint32_t a, uint32_t b, int64_t value) {
    op.exprs.emplace_back(kind, a, b, 0, value);
    return static_cast<uint32_t>(op.exprs.size() - 1);
  };
  const auto number = [&](int64_t value) { return add(ExprKind::Int, 0, 0, value); };
  const uint32_t zero = number(0);
  const uint32_t one = number(1);
  const uint32_t n = add(ExprKind::Symbol, 0, 0, 0);
  op.symbols.emplace_back().max = 70000;
  op.archs = {90};
  op.binaries = {{{}, "k", 90, cubin(), "", ""}};
  op.inputs = {{{}, "x", kDLFloat, 32, {n}, {one}}};
  Alternative general;
  general.guard = one;
  general.grid = {one, n, one};
  general.block = general.cluster = {one, one, one};
  general.params = {{{}, "x", ParamKind::Pointer, 8, zero, 0}, {{}, "n", ParamKind::Int, 2, n, 0}};
  Alternative special = general;
  special.guard = add(ExprKind::Eq, add(ExprKind::Mod, n, number(16), 0), zero, 0);
  special.block = {number(32), one, one};
  op.variants.emplace_back().guard = one;
  op.variants[0].steps.emplace_back().alternatives = {special, general};
  return Op::build(op)->serialize();
}

class Running : public testing::Test {
 public:
  void SetUp() override {
    start_emulation({{}}, [this](const EmulatedLaunch& launch) {
      seen.push_back({launch.grid[1], launch.block[0], *static_cast<int16_t*>(launch.params[1])});
    });
    const std::vector<uint8_t> bytes = op_bytes();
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

TEST(Loading, RefusesEveryTruncationAndFlippedByte) {
  std::vector<uint8_t> bytes = op_bytes();
  ks_op* op = nullptr;
  for (size_t at = 0; at < bytes.size(); ++at) {
    ASSERT_EQ(ks_op_load(bytes.data(), at, &op), KS_BAD_OP);
    bytes[at] ^= 1;
    ASSERT_EQ(ks_op_load(bytes.data(), bytes.size(), &op), KS_BAD_OP);
    bytes[at] ^= 1;
  }
}

}  // namespace
}  // namespace kernship::core
