// Weights and state: what the verifier demands of them, and what a context accepts for them.
#include "emulated.hpp"

namespace kernship::core {
namespace {

// A launch that takes x, a weight of 2 by 4 in column order, and a state of 8.
class Holding : public Emulated {
 public:
  Holding() {
    op.held = {{{}, "weight", kDLFloat, 32, {2, 4}, {1, 2}, false, 16},
               {{}, "state", kDLFloat, 32, {8}, {1}, true, 4}};
    op.variants[0].temporaries = {constant(op, 64)};
    op.variants[0].steps = {launch_step({kernel(op, {pointer(0), pointer(1), pointer(2)})}),
                            launch_step({kernel(op, {pointer(2), pointer(3)})})};
  }

  std::array<DLTensor, 2> held(size_t weight, size_t state) {
    return {tensor(weight, {2, 4}, {1, 2}), tensor(state, {8})};
  }
};

TEST_F(Holding, LaunchesAndGraphsFollowWhatIsBound) {
  Context context = prepare();
  for (const size_t weight : {1024, 1024, 1024, 4096, 1024}) {
    context.hold(held(weight, 2048));
    run(context, {tensor(0, {3})});
    EXPECT_EQ(issued.at(issued.size() - 2).words,
              (std::vector{address(0), address(weight), address(2048)}));
  }
  EXPECT_EQ(in_graphs, 8);
}

TEST_F(Holding, RefusesTensorsThatDoNotFitAndThenHasNoneBound) {
  Context context = prepare();
  EXPECT_TRUE(refused(context, "are not bound", {tensor(0, {3})}));
  DLTensor integers = tensor(1024, {2, 4}, {1, 2});
  integers.dtype.code = kDLInt;
  DLTensor elsewhere = tensor(1024, {2, 4}, {1, 2});
  elsewhere.device.device_id = 1;
  for (const auto& [weight, cause] : {std::pair{tensor(1024, {2, 4}), "has other strides"},
                                      {tensor(1024, {4, 2}), "has another shape"},
                                      {tensor(1024, {8}), "has another shape"},
                                      {integers, "has another dtype"},
                                      {elsewhere, "is on another device"},
                                      {held(1028, 0)[0], "is less aligned"},
                                      {held(2032, 0)[0], "overlap in memory"}}) {
    context.hold(held(1024, 2048));
    const std::array tensors{weight, tensor(2048, {8})};
    EXPECT_TRUE(refuses([&] { context.hold(tensors); }, cause));
    EXPECT_FALSE(context.try_hold(tensors));
    EXPECT_TRUE(refused(context, "are not bound", {tensor(0, {3})}));
  }
}

TEST_F(Holding, RefusesOverlapsOnlyWithWhatIsWritten) {
  Context context = prepare();
  context.hold(held(1024, 2048));
  for (const size_t x : {1024, 2036, 2080}) run(context, {tensor(x, {3})});
  for (const size_t x : {2040, 2076}) {
    EXPECT_TRUE(refused(context, "and state overlap", {tensor(x, {3})}));
  }
  workspace = 1024;
  EXPECT_TRUE(refused(context, "weight overlaps the workspace", {tensor(0, {3})}));
  workspace = 24576;
  op.inputs[0].access = Access::Write;
  Context writing = prepare();
  writing.hold(held(1024, 2048));
  EXPECT_TRUE(refused(writing, "and weight overlap", {tensor(1052, {3})}));
}

TEST_F(Holding, TheVerifierRefusesUnsoundOnes) {
  const OpData sound = op;
  const auto invalid = [&](const char* cause) {
    const auto result = refuses([&] { Op::build(op); }, cause);
    op = sound;
    return result;
  };
  op.held[0].strides = {8, 2};
  EXPECT_TRUE(invalid("is not dense"));
  op.held[1].sizes = {int64_t{1} << 62};
  EXPECT_TRUE(invalid("is too large"));
  op.held[0].alignment = 2;
  EXPECT_TRUE(invalid("an alignment of 2"));
  op.variants[0].steps.push_back({{}, StepKind::Fill, "fill", "", {}, {1, kZero}, {}, kOne, 7, 1});
  EXPECT_TRUE(invalid("is not declared as state"));
}

}  // namespace
}  // namespace kernship::core
