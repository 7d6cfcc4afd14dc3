// Parameters that are structs passed by value.
#include "emulated.hpp"
#include "op/listing.hpp"
#include "struct_op.hpp"

namespace kernship::core {
namespace {

class Structs : public Emulated {
 public:
  Structs() { op = struct_op(); }

  std::vector<Param>& params(size_t step) {
    return op.variants[0].steps[step].alternatives[0].params;
  }

  void expect_packed(Context& context, size_t x, uint64_t n) {
    issued.clear();
    run(context, {tensor(x, {static_cast<int64_t>(n)})});
    ASSERT_EQ(issued.size(), 2);
    EXPECT_EQ(issued[0].words, (std::vector<uint64_t>{address(x), 0xfffffffe00000000 | n, 0, n}));
    const std::vector<uint64_t>& words = issued[1].words;
    ASSERT_EQ(words.size(), 25);
    EXPECT_EQ(words[0], 0);
    EmulatedTensorMap map{};
    std::memcpy(&map, &words[1], sizeof map);
    EXPECT_EQ(map.address, address(workspace));
    EXPECT_EQ(map.sizes[1], n + 1);
    const uint64_t real = std::bit_cast<uint32_t>(static_cast<float>(n));
    EXPECT_EQ(std::vector(words.begin() + 17, words.end()),
              (std::vector<uint64_t>{real, address(x + 8), 0, 0, 0, 0, 0, 0}));
  }

  // One change at a time, since a stale member hides behind any change that refreshes it.
  void expect_members_to_follow() {
    Context context = prepare();
    expect_packed(context, 0, 3);
    expect_packed(context, 0, 300);
    expect_packed(context, 256, 300);
    workspace += 256;
    expect_packed(context, 256, 300);
    expect_packed(context, 256, 300);
  }
};

TEST_F(Structs, MembersFollowEachCallInAGraph) {
  expect_members_to_follow();
  EXPECT_EQ(in_graphs, 8);
}

TEST_F(Structs, MembersFollowEachCallInPlainLaunches) {
  setenv("KERNSHIP_GRAPHS", "0", 1);
  expect_members_to_follow();
  unsetenv("KERNSHIP_GRAPHS");
  EXPECT_EQ(in_graphs, 0);
}

TEST_F(Structs, ANegativeMemberStaysWithinItsWidth) {
  params(0).erase(params(0).begin() + 3, params(0).begin() + 5);
  params(0)[2].value = constant(op, -1);
  Context context = prepare();
  run(context, {tensor(0, {3})});
  EXPECT_EQ(issued.at(0).words, (std::vector<uint64_t>{address(0), 0xffff, 0, 3}));
}

TEST_F(Structs, AValueThatDoesNotFitItsMemberIsRefused) {
  params(0)[2].bytes = 1;
  Context context = prepare();
  EXPECT_TRUE(refused(context, "v = 128, which does not fit its 8-bit", {tensor(0, {128})}));
  expect_packed(context, 0, 127);
}

TEST_F(Structs, AMemberNeedsRoomOfItsOwn) {
  const auto rejected = [&](const char* cause = "no room of its own") {
    const OpData changed = std::exchange(op, struct_op());
    return refuses([&] { Op::build(changed); }, cause);
  };
  params(0)[2].member_at = 7;
  EXPECT_TRUE(rejected()) << "overlapping";
  std::swap(params(0)[2], params(0)[3]);
  EXPECT_TRUE(rejected()) << "descending";
  params(0)[4].member_at = 17;
  EXPECT_TRUE(rejected()) << "past the end";
  params(0)[4].member_at = INT32_MAX;
  EXPECT_TRUE(rejected()) << "far past the end";
  std::swap(params(0)[0], params(0)[1]);
  EXPECT_TRUE(rejected()) << "before any struct";
  std::swap(params(0)[4], params(0)[5]);
  EXPECT_TRUE(rejected()) << "after a plain parameter";
  params(0)[4] = member(16, struct_param(8));
  EXPECT_TRUE(rejected()) << "a struct in a struct";
  params(0)[2].bytes = 3;
  EXPECT_TRUE(rejected("cannot have 3 bytes"));
  params(0)[1].index = 2;
  EXPECT_TRUE(rejected("buffer 2 does not exist"));
  params(1)[0].bytes = 0;
  op.binaries[1].cubin = cubin({0, 192});
  EXPECT_TRUE(rejected("cannot have 0 bytes"));
  params(0)[0].bytes = 32;
  EXPECT_TRUE(rejected("passes 32 bytes for parameter 0 of k, whose cubin takes 24"));
}

TEST_F(Structs, TheListingPlacesEachMember) {
  EXPECT_NE(listing(Op::build(op)->data()).find("(s=struct(24 bytes), p@0=x, v@8=i16("),
            std::string::npos);
}

}  // namespace
}  // namespace kernship::core
