// Runs of launches go through CUDA graphs, and that must show in nothing but speed.
#include <cstdlib>
#include <random>

#include "emulated.hpp"
#include "runtime/context_pool.hpp"

namespace kernship::core {
namespace {

void* stream_number(uintptr_t number) { return std::bit_cast<void*>(number); }

// Three launches, a fill, two launches, one with PDL, a copy, and one in clusters for some sizes.
class Graphs : public Emulated {
 public:
  Graphs() {
    using enum ExprKind;
    std::vector<Step>& steps = op.variants[0].steps;
    const uint32_t odd = expr(op, Mod, kN, constant(op, 2));
    const uint32_t sixteen = constant(op, 16);
    op.variants[0].temporaries = {constant(op, 64)};
    Alternative if_odd = kernel(op, {pointer(1), number(ParamKind::Int, 4, kN)});
    if_odd.guard = odd;
    if_odd.shared_bytes = kN;
    Alternative tiled = kernel(op, {map_param(0)});
    tiled.tensor_maps = {matrix_map({1, kZero}, sixteen, kOne, sixteen)};
    Alternative sometimes = kernel(op, {pointer(0)});
    sometimes.grid = {expr(op, Mod, kN, constant(op, 5)), kOne, kOne};
    Alternative early = kernel(op, {});
    early.pdl = true;
    steps.push_back(launch_step({if_odd, kernel(op, {pointer(0), pointer(1)})}));
    steps.push_back(launch_step({tiled}));
    steps.push_back({{}, StepKind::Fill, "fill", "", {}, {1, kZero}, {}, sixteen, 7, 1});
    for (const Alternative& launch : {sometimes, kernel(op, {pointer(1)}), early}) {
      steps.push_back(launch_step({launch}));
    }
    steps.push_back(
        {{}, StepKind::Copy, "copy", "", {}, {1, constant(op, 32)}, {1, kZero}, sixteen});
    Alternative clustered = kernel(op, {});
    clustered.grid = {constant(op, 2), kOne, kOne};
    clustered.cluster = {expr(op, Add, odd, kOne), kOne, kOne};
    steps.push_back(launch_step({clustered}));
  }

  // Adds ten launches that read the input.
  void lengthen() {
    for (int i = 0; i < 10; ++i) {
      op.variants[0].steps.push_back(launch_step({kernel(op, {pointer(0), pointer(1)})}));
    }
  }

  std::vector<Issued> call(Context& context, int64_t n, uintptr_t stream = 0, size_t x = 0) {
    const std::array inputs{tensor(x, {n})};
    memory.fill(0);
    in_graphs = 0;
    context.run({inputs, {}}, {}, &memory.at(workspace), 256, stream_number(stream));
    return std::exchange(issued, {});
  }

  // Changes the sizes, addresses and streams at random. Returns how many launches graphs made.
  size_t compare_with_plain_launches() {
    Context context = prepare();
    setenv("KERNSHIP_GRAPHS", "0", 1);
    Context plain = prepare();
    unsetenv("KERNSHIP_GRAPHS");
    std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a failure must repeat.
    int64_t n = 3;
    size_t x = 0;
    size_t total = 0;
    for (int step = 0; step < 2000 && !HasFailure(); ++step) {
      // One change at a time, since a stale node hides behind any change that refreshes it.
      const auto change = random() % 8;
      if (change == 0) n = static_cast<int64_t>(random() % 34);
      if (change == 1 || change == 2) x = 256 * (random() % 3);
      if (change == 3) workspace = 24576 + 256 * (random() % 3);
      const uintptr_t stream = step > 8 && random() % 4 == 0 ? 64 : 0;
      const std::vector<Issued> expected = call(plain, n, stream, x);
      EXPECT_EQ(in_graphs, 0);
      EXPECT_EQ(call(context, n, stream, x), expected) << "call " << step;
      total += in_graphs;
    }
    return total;
  }
};

TEST_F(Graphs, IssueWhatPlainLaunchesDo) { EXPECT_GT(compare_with_plain_launches(), 5000); }

TEST_F(Graphs, IssueWhatPlainLaunchesDoInALongOp) {
  lengthen();
  EXPECT_GT(compare_with_plain_launches(), 10000);
}

TEST_F(Graphs, TakeTheWholeCallFromItsSecondRun) {
  Context context = prepare();
  // At 5 one grid is empty, and at 4 there are no clusters. 7 differs from 3 only in arguments.
  for (const auto [n, expected] :
       {std::array{3, 0}, {3, 7}, {7, 7}, {5, 0}, {5, 6}, {4, 0}, {4, 7}, {3, 7}}) {
    call(context, n);
    EXPECT_EQ(in_graphs, expected) << "at " << n;
  }
}

TEST_F(Graphs, UpdateOnlyTheNodesOfAMovedTensorAndThenKeepRecurringAddresses) {
  lengthen();
  static size_t updates = 0;
  static const auto real = emulated_driver().cuGraphExecNodeSetParams;
  emulated_driver().cuGraphExecNodeSetParams = [](auto... arguments) {
    ++updates;
    return real(arguments...);
  };
  Context context = prepare();
  const auto updates_at = [&](size_t x) {
    updates = 0;
    call(context, 4, 0, x);
    return updates;
  };
  for (int turn = 0; turn < 3; ++turn) EXPECT_EQ(updates_at(0), 0);
  EXPECT_EQ(updates_at(256), 13);
  for (size_t turn = 0; turn < 8; ++turn) updates_at(256 * (turn % 2));
  EXPECT_EQ(updates_at(0) + updates_at(256), 0);
  EXPECT_EQ(in_graphs, 17);
  emulated_driver().cuGraphExecNodeSetParams = real;
}

TEST_F(Graphs, AreBoundedInNumberAndStayWithTheFrequentCalls) {
  lengthen();
  const size_t before = emulated_graph_count();
  Context context = prepare();
  for (int64_t turn = 0; turn < 200; ++turn) {
    workspace = 24576 + 256 * (turn / 50);
    for (int repeat = 0; repeat < 3; ++repeat) call(context, 1 + turn % 25);
    EXPECT_GT(in_graphs, 0) << "turn " << turn;
    ASSERT_LE(emulated_graph_count() - before, 2 * Replays::kMostGraphs);
  }
}

TEST_F(Graphs, LeaveOutKernelsWhoseHostCodeAddsParameters) {
  op.binaries.at(op.variants[0].steps[2].alternatives[0].binary).cubin = cubin({128}, 90, true);
  Context context = prepare();
  for (int turn = 0; turn < 3; ++turn) EXPECT_EQ(call(context, 3).size(), 7);
  EXPECT_EQ(in_graphs, 0);
}

TEST_F(Graphs, StayOutOfTheCallersCaptureAndOfGreenContexts) {
  Context context = prepare();
  for (const auto set : {set_emulated_capture, set_emulated_foreign}) {
    for (int turn = 0; turn < 2; ++turn) call(context, 3);
    EXPECT_EQ(in_graphs, 7);
    set(nullptr, true);
    EXPECT_EQ(call(context, 3).size(), 7);
    set(nullptr, false);
    EXPECT_EQ(in_graphs, 0);
  }
}

TEST_F(Graphs, NeverTieTwoStreamsTogether) {
  Context context = prepare();
  for (const auto [stream, expected] :
       {std::array{2, 0}, {2, 0}, {64, 0}, {64, 7}, {0, 0}, {0, 0}, {64, 7}}) {
    call(context, 3, stream);
    EXPECT_EQ(in_graphs, expected) << "on stream " << stream;
  }
}

TEST_F(Graphs, APoolGivesStreamsTheirOwnUpToALimitAndFreesThem) {
  const size_t before = emulated_graph_count();
  {
    ContextPool pool(Op::build(op));
    for (uintptr_t turn = 0; turn < 80; ++turn) {
      const uintptr_t stream = 64 + turn % 40;
      for (int repeat = 0; repeat < 2; ++repeat) {
        EXPECT_EQ(call(*pool.claim(0, stream_number(stream)), 3, stream).size(), 7);
      }
      EXPECT_EQ(in_graphs, turn % 40 < 16 ? 7 : 0);
    }
    EXPECT_EQ(emulated_graph_count() - before, 16 * 2);
  }
  EXPECT_EQ(emulated_graph_count(), before);
}

}  // namespace
}  // namespace kernship::core
