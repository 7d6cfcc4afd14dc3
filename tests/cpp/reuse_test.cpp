// A context recomputes only what a changed symbol reaches. None of that may show from outside.
#include <cmath>
#include <random>
#include <set>

#include "busy_op.hpp"
#include "emulated.hpp"

namespace kernship::core {
namespace {

enum class Fault : uint8_t { None, Dtype, OutputShape, SecondSize, Scalar, Workspace, Driver };

struct Call {
  int64_t rows = 4;
  int64_t columns = 8;
  int64_t pitch = 32;
  int64_t k = 5;
  double alpha = 0.25;
  size_t x = 0;
  size_t y = 12288;
  size_t out = 16384;
  size_t workspace = 24576;
  uintptr_t stream = 0;
  Fault fault = Fault::None;
  bool query = false;  // asks for the size of the workspace instead of running
};

struct Outcome {
  std::string refusal;
  size_t workspace_bytes = 0;
  std::vector<Issued> issued;
  Digest memory;
};

// Changes few things at a time, because a stale value hides behind any change that refreshes it.
void change(Call& call, std::mt19937& random) {
  const auto pick = [&]<typename T>(std::initializer_list<T> values) {
    return values.begin()[random() % values.size()];
  };
  for (auto changes = random() % 3; changes > 0; --changes) {
    switch (random() % 10) {
      case 0: call.rows = pick({0, 1, 2, 4, 7, 8, 9, 10, 13, 16, 22, 40, 41}); break;
      case 1: call.columns = pick({0, 1, 4, 5, 6, 8, 17, 24}); break;
      case 2: call.pitch = pick({24, 25, 28, 32, 48, 64}); break;
      case 3: call.k = pick({-1, 0, 3, 4, 5, 64, 65, 101, 128, 240}); break;
      case 4: call.alpha = pick({0.0, -0.0, 0.25, -3.5, 1e6, HUGE_VAL, std::nan("")}); break;
      case 5: call.x = pick({0, 0, 4, 8, 16, 256, 512}); break;
      case 6: call.y = pick({12288, 12288, 12292, 12304, 12544, 12800, 16400}); break;
      case 7: call.out = 16384 + pick({0, 4, 8, 16, 256}); break;
      case 8: call.workspace = 24576 + pick({0, 256, 1024}); break;
      default: call.stream = pick({0, 1, 2});
    }
  }
  call.fault = random() % 8 == 0 ? static_cast<Fault>(1 + random() % 6) : Fault::None;
  call.query = random() % 5 == 0;
}

class Reuse : public Emulated {
 public:
  Reuse() {
    std::ranges::generate(garbage_, [n = 0]() mutable { return ++n % 251; });
  }

  Outcome perform(Context& context, const Call& call) {
    const auto is = [&](Fault fault) { return call.fault == fault ? 1 : 0; };
    std::array inputs{tensor(call.x, {call.rows, call.columns}, {call.pitch, 1}),
                      tensor(call.y, {call.columns + is(Fault::SecondSize)})};
    if (call.fault == Fault::Dtype) inputs[1].dtype.code = kDLInt;
    const std::array outputs{tensor(call.out, {call.rows + is(Fault::OutputShape), call.columns})};
    const std::array<ks_scalar, 2> scalars{{{is(Fault::Scalar), call.k, 0}, {1, 0, call.alpha}}};
    launches_fail = call.fault == Fault::Driver;
    memory = garbage_;
    Outcome outcome;
    try {
      if (call.query) {
        outcome.workspace_bytes = context.bind({inputs, scalars});
      } else {
        context.run({inputs, scalars}, outputs, &memory[call.workspace],
                    call.fault == Fault::Workspace ? 1 : 4096, std::bit_cast<void*>(call.stream));
      }
    } catch (const Failure& failure) {
      // A graph fails as a whole, and so cannot name the step.
      const char* text = failure.what();
      if (failure.status() == KS_DRIVER_ERROR) text = std::strrchr(text, ':');
      outcome.refusal = cat(failure.status(), " ", text);
    }
    outcome.issued = std::exchange(issued, {});
    outcome.memory = Digest::of(memory);
    return outcome;
  }

 private:
  decltype(memory) garbage_{};
};

TEST_F(Reuse, ALongLivedContextIssuesWhatAFreshOneDoes) {
  op = busy_op();
  const std::shared_ptr<const Op> built = Op::build(op);
  std::set<std::string> unmet{"thirteen rows",
                              "no variant",
                              "outside the range",
                              "8-bit",
                              "16-bit",
                              "TMA",
                              "cluster",
                              "block of",
                              "shared memory",
                              "no sm_90 binary",
                              "undefined",
                              "a temporary of",
                              "does not fit in",
                              "overlap",
                              "dtype",
                              "out must have shape",
                              "y must have shape",
                              "must be an integer",
                              "must hold 256",
                              "the launch failed"};
  std::set<size_t> binaries;
  int launched = 0;
  for (unsigned seed = 0; seed < 50; ++seed) {
    std::mt19937 random(seed);
    Context reused(built, 0);
    Call call;
    for (int step = 0; step < 300; ++step) {
      SCOPED_TRACE(cat("seed ", seed, ", call ", step));
      change(call, random);
      Context fresh(built, 0);
      Outcome expected = perform(fresh, call);
      in_graphs = 0;
      const Outcome actual = perform(reused, call);
      // The one launch with PDL follows a fill, and a graph has no such edge.
      if (in_graphs > 0 && !expected.issued.empty()) expected.issued[0].pdl = false;
      ASSERT_EQ(actual.refusal, expected.refusal);
      ASSERT_EQ(actual.workspace_bytes, expected.workspace_bytes);
      ASSERT_EQ(actual.issued, expected.issued);
      ASSERT_EQ(actual.memory, expected.memory);
      ASSERT_TRUE(actual.refusal.empty() || actual.issued.empty());
      std::erase_if(unmet, [&](const auto& cause) {
        return actual.refusal.find(cause) != std::string::npos;
      });
      for (const Issued& launch : actual.issued) binaries.insert(launch.binary);
      launched += actual.issued.empty() ? 0 : 1;
    }
  }
  // Two contexts that refuse everything would agree as well.
  EXPECT_GT(launched, 3000);
  EXPECT_EQ(binaries.size(), op.binaries.size());
  EXPECT_EQ(unmet, std::set<std::string>{});
}

TEST_F(Reuse, AMisalignedOutputDoesNotSpoilTheNextWorkspaceQuery) {
  op = busy_op();
  Context context = prepare();
  EXPECT_NE(perform(context, {.out = 16388}).refusal.find("no sm_90 binary"), std::string::npos);
  const Outcome query = perform(context, {.query = true});
  EXPECT_EQ(query.refusal, "");
  EXPECT_EQ(query.workspace_bytes, 256);
}

}  // namespace
}  // namespace kernship::core
