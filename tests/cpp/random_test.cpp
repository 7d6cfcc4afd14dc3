#include "emulated.hpp"
#include "op/listing.hpp"
#include "random_op.hpp"

namespace kernship::core {
namespace {

thread_local uint64_t lent = 0;

}  // namespace

// Stands in for the Python extension.
extern "C" KS_API uint64_t kernship_lent_random_state() { return lent; }

namespace {

class Random : public Emulated {
 public:
  Random() { op = random_op(); }
  ~Random() override { lent = 0; }

  uint64_t state_of_a_run(Context& context, int device = 0) {
    DLTensor x = tensor(0, {4});
    x.device.device_id = device;
    issued.clear();
    run(context, {x});
    return issued.at(0).words.at(0);
  }
};

TEST_F(Random, TheContextsOfADeviceShareOneStateThatOutlivesThem) {
  start({{}, {}});
  const auto state_on = [&](int device) {
    Context context = prepare(device);
    return state_of_a_run(context, device);
  };
  const auto words = [](uint64_t at) { return *std::bit_cast<std::array<uint64_t, 2>*>(at); };
  const uint64_t state = state_on(0);
  const std::array<uint64_t, 2> before = words(state);
  EXPECT_EQ(state_on(0), state);
  EXPECT_EQ(words(state), before) << "only the op's kernel may change a state";
  EXPECT_NE(words(state_on(1))[0], before[0]);
}

TEST_F(Random, ALentStateReachesTheRuntimesGraphForThatRunAlone) {
  Context context = prepare();
  const uint64_t shared = state_of_a_run(context);
  lent = address(512);
  EXPECT_EQ(state_of_a_run(context), address(512));
  lent = 0;
  EXPECT_EQ(state_of_a_run(context), shared);
  EXPECT_EQ(in_graphs, 4);
}

TEST_F(Random, OnlyAnOpThatDrawsNeedsFormat2) {
  EXPECT_EQ(Op::build(small_op())->serialize()[4], 1);
  std::vector<uint8_t> bytes = Op::build(op)->serialize();
  EXPECT_EQ(bytes[4], 2);
  bytes[4] = 1;
  EXPECT_TRUE(refuses([&] { Op::parse(bytes); }, "needs format version 2"));
  bytes[4] = 0;
  EXPECT_TRUE(refuses([&] { Op::parse(bytes); }, "reads versions 1 to 2"));
}

TEST_F(Random, TheStateIsListedAndIsAsWideAsAPointer) {
  EXPECT_NE(listing(op).find("state=the random state"), std::string::npos);
  Param narrow = random_state();
  narrow.bytes = 4;
  op.variants[0].steps = {launch_step({kernel(op, {narrow})})};
  EXPECT_TRUE(refuses([&] { Op::build(op); }, "cannot have 4 bytes"));
}

}  // namespace
}  // namespace kernship::core
