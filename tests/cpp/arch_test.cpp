#include "emulated.hpp"

namespace kernship::core {
namespace {

class Architectures : public Emulated {
 public:
  // One binary for each architecture, with PTX where the flag is set.
  void build_for(const std::vector<std::pair<uint32_t, bool>>& targets) {
    op.archs.clear();
    op.binaries.clear();
    const uint32_t chosen = symbol(op, "arch", SymbolKind::Arch, 0, 1000);
    std::vector<Alternative> alternatives;
    for (const auto& [arch, ptx] : targets) {
      alternatives.push_back(kernel(op, {number(ParamKind::Int, 4, chosen)}));
      op.archs.push_back(arch);
      op.binaries.back() = {{}, "k", arch, cubin({4}, arch), ptx ? cat(".target sm_", arch) : "",
                            ""};
    }
    op.variants[0].steps = {launch_step(alternatives)};
  }

  std::string image_on(uint32_t arch) {
    start({{.arch = arch}});
    Context context = prepare();
    run(context, {tensor(0, {1})});
    const uint32_t built = op.binaries[issued.back().binary].arch;
    EXPECT_EQ(issued.back().words.at(0), built);
    return cat(issued.back().from_ptx ? "ptx " : "cubin ", built);
  }
};

TEST_F(Architectures, TheNearestEarlierOneRunsAsACubinWithinItsMajorAndAsPtxBeyond) {
  build_for({{86, true}, {80, true}});
  EXPECT_EQ(image_on(80), "cubin 80");
  EXPECT_EQ(image_on(86), "cubin 86");
  EXPECT_EQ(image_on(89), "cubin 86");
  EXPECT_EQ(image_on(90), "ptx 86");
  EXPECT_TRUE(refuses([&] { image_on(75); }, "the emulated GPU (sm_75)"));
}

TEST_F(Architectures, CodeWithoutPtxRunsOnlyOnItsOwn) {
  build_for({{80, true}, {90, false}, {100, false}});
  EXPECT_EQ(image_on(90), "cubin 90");
  EXPECT_EQ(image_on(103), "ptx 80");
  EXPECT_EQ(image_on(120), "ptx 80");
  build_for({{90, false}});
  EXPECT_TRUE(refuses([&] { image_on(100); }, "built for sm_90"));
}

}  // namespace
}  // namespace kernship::core
