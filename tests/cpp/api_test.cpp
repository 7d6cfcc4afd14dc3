#include <kernship/kernship.hpp>

#include <filesystem>
#include <fstream>
#include <thread>

#include "emulated.hpp"

namespace kernship::core {
namespace {

// k(x, n) with a scalar, an output of [n, 3] and temporaries of n and 1 bytes.
class Api : public Emulated {
 public:
  Api() {
    const uint32_t three = constant(op, 3);
    op.name = "demo";
    op.outputs = {{{}, "out", kDLFloat, 32, {kN, three}, {three, kOne}}};
    op.variants[0].temporaries = {kN, kOne};
    general(op).params = {pointer(3),
                          number(ParamKind::Int, 2, symbol(op, "k", SymbolKind::IntScalar, 0, 9))};
    bytes = Op::build(op)->serialize();
  }
  void TearDown() override {
    std::filesystem::remove(path);
    Emulated::TearDown();
  }

  [[nodiscard]] kernship::Op load() const {
    return kernship::Op::from_bytes(std::as_bytes(std::span(bytes)));
  }

  std::vector<uint8_t> bytes;
  const std::string path = cat(testing::TempDir(), "kernship-", getpid(), ".ksop");
  const std::array<ks_scalar, 1> scalars{int_scalar(7)};
};

testing::AssertionResult failed(ks_status status, ks_status expected, const std::string& cause) {
  return testing::AssertionResult(status == expected &&
                                  std::strstr(ks_last_error(), cause.c_str()) != nullptr)
         << "status " << status << ": " << ks_last_error();
}

TEST_F(Api, EveryNullArgumentIsRefusedByName) {
  const auto null = [](ks_status status, const char* name) {
    return failed(status, KS_BAD_ARGUMENT, cat(name, " is null"));
  };
  const kernship::Op loaded = load();
  kernship::Context prepared = loaded.prepare();
  const DLTensor x = tensor(0, {5});
  const ks_arguments good{&x, 1, scalars.data(), 1};
  const ks_arguments no_tensors{nullptr, 1, scalars.data(), 1};
  const ks_arguments no_scalars{&x, 1, nullptr, 1};
  ks_op* handle = nullptr;
  ks_context* context = nullptr;
  const char* text = nullptr;
  ks_tensor_info info{};
  ks_layout layout{};
  size_t size = 0;
  EXPECT_TRUE(null(ks_op_load(nullptr, 8, &handle), "data"));
  EXPECT_TRUE(null(ks_op_load(bytes.data(), bytes.size(), nullptr), "op"));
  EXPECT_TRUE(null(ks_op_load_file(nullptr, &handle), "path"));
  EXPECT_TRUE(null(ks_op_load_file(path.c_str(), nullptr), "op"));
  EXPECT_TRUE(null(ks_op_save_file(loaded.get(), nullptr), "path"));
  EXPECT_TRUE(null(ks_op_save_file(nullptr, path.c_str()), "op"));
  EXPECT_TRUE(null(ks_op_describe(loaded.get(), nullptr), "text"));
  EXPECT_TRUE(null(ks_op_describe(nullptr, &text), "op"));
  EXPECT_TRUE(null(ks_op_input(loaded.get(), 0, nullptr), "info"));
  EXPECT_TRUE(null(ks_op_input(nullptr, 0, &info), "op"));
  EXPECT_TRUE(null(ks_op_output(loaded.get(), 0, nullptr), "info"));
  EXPECT_TRUE(null(ks_op_output(nullptr, 0, &info), "op"));
  EXPECT_TRUE(null(ks_op_infer_outputs(loaded.get(), nullptr, &layout, 1), "arguments"));
  EXPECT_TRUE(null(ks_op_infer_outputs(loaded.get(), &good, nullptr, 1), "outputs"));
  EXPECT_TRUE(null(ks_op_infer_outputs(nullptr, &good, &layout, 1), "op"));
  EXPECT_TRUE(null(ks_prepare(loaded.get(), 0, nullptr), "context"));
  EXPECT_TRUE(null(ks_prepare(nullptr, 0, &context), "op"));
  EXPECT_TRUE(null(ks_workspace_size(nullptr, &good, &size), "context"));
  EXPECT_TRUE(null(ks_workspace_size(prepared.get(), &good, nullptr), "bytes"));
  EXPECT_TRUE(null(ks_workspace_size(prepared.get(), &no_tensors, &size), "tensors"));
  EXPECT_TRUE(null(ks_workspace_size(prepared.get(), &no_scalars, &size), "scalars"));
  EXPECT_TRUE(null(ks_run(nullptr, &good, &x, 1, nullptr, 0, nullptr), "context"));
  EXPECT_TRUE(null(ks_run(prepared.get(), nullptr, &x, 1, nullptr, 0, nullptr), "arguments"));
  EXPECT_TRUE(null(ks_run(prepared.get(), &good, nullptr, 1, nullptr, 0, nullptr), "outputs"));
  EXPECT_EQ(ks_op_num_inputs(nullptr) + ks_op_num_scalars(nullptr) + ks_op_num_outputs(nullptr), 0);
  ks_op_free(nullptr);
  ks_context_free(nullptr);
}

TEST_F(Api, AnOpSurvivesSavingAndLoadingTwice) {
  load().save(path);
  kernship::Op::load(path).save(path);
  std::ifstream file(path, std::ios::binary);
  EXPECT_EQ(std::vector<uint8_t>(std::istreambuf_iterator<char>(file), {}), bytes);
  const std::string text = kernship::Op::load(path).describe();
  EXPECT_EQ(text, load().describe());
  EXPECT_NE(text.find("demo"), std::string::npos);
}

TEST_F(Api, AFileThatFailsIsNamed) {
  ks_op* handle = nullptr;
  EXPECT_TRUE(failed(ks_op_load_file(path.c_str(), &handle), KS_IO_ERROR, path));
  EXPECT_TRUE(failed(ks_op_save_file(load().get(), cat(path, "/op").c_str()), KS_IO_ERROR, path));
  load().save(path);
  std::filesystem::resize_file(path, bytes.size() - 1);
  EXPECT_TRUE(
      failed(ks_op_load_file(path.c_str(), &handle), KS_BAD_OP, path + ": the op is truncated"));
}

TEST_F(Api, TheSignatureAndOutputsNeedNoDriverOrData) {
  stop_emulation();
  const kernship::Op loaded = load();
  EXPECT_STREQ(loaded.inputs().at(0).name, "x");
  EXPECT_EQ(loaded.inputs().at(0).written, 0);
  EXPECT_EQ(ks_op_num_scalars(loaded.get()), 1);
  ks_tensor_info info = loaded.outputs().at(0);
  EXPECT_EQ((std::array{info.shape[0], info.shape[1]}), (std::array<int64_t, 2>{-1, 3}));
  EXPECT_TRUE(failed(ks_op_input(loaded.get(), 1, &info), KS_BAD_ARGUMENT, "index 1"));
  for (const int64_t n : {0, 5}) {
    DLTensor x = tensor(0, {n});
    x.data = nullptr;
    const ks_layout out = loaded.infer_outputs({&x, 1}, scalars).at(0);
    EXPECT_EQ((std::array{out.shape[0], out.shape[1], out.strides[0], out.strides[1]}),
              (std::array<int64_t, 4>{n, 3, 3, 1}));
    EXPECT_EQ(out.bytes, 12 * n);
    EXPECT_EQ(out.input, -1);
    const ks_arguments arguments{&x, 1, scalars.data(), 1};
    EXPECT_TRUE(failed(ks_op_infer_outputs(loaded.get(), &arguments, nullptr, 0), KS_BAD_ARGUMENT,
                       "room for 1"));
  }
}

TEST_F(Api, AContextOutlivesItsOpAndRunsInTheWorkspaceItAskedFor) {
  kernship::Context context = load().prepare();
  const auto needed = [&](int64_t n) {
    return context.workspace_size(std::array{tensor(0, {n})}, scalars);
  };
  EXPECT_EQ(needed(0), 256);
  EXPECT_EQ(needed(256), 512);
  EXPECT_EQ(needed(257), 768);
  context.run(std::array{tensor(0, {257})}, std::array{tensor(4096, {257, 3})}, &memory[workspace],
              768, &context, scalars);
  EXPECT_EQ(issued.at(0).words, (std::vector<uint64_t>{address(workspace + 512), 7}));
  EXPECT_EQ(issued.at(0).stream, &context);
}

TEST_F(Api, TheWrapperThrowsTheStatusAndTheReason) {
  try {
    std::ignore = load().prepare(1);
    FAIL() << "there is only device 0";
  } catch (const Error& error) {
    EXPECT_EQ(error.status(), KS_UNSUPPORTED);
    EXPECT_STREQ(error.what(), "there is no CUDA device 1; this machine has 1");
  }
}

TEST_F(Api, TheLastErrorBelongsToItsThreadAndOutlastsASuccess) {
  ASSERT_EQ(ks_op_load(nullptr, 0, nullptr), KS_BAD_ARGUMENT);
  std::jthread([] {
    EXPECT_STREQ(ks_last_error(), "");
    EXPECT_TRUE(failed(ks_prepare(nullptr, 0, nullptr), KS_BAD_ARGUMENT, "context is null"));
  }).join();
  std::ignore = load();
  EXPECT_STREQ(ks_last_error(), "op is null");
}

}  // namespace
}  // namespace kernship::core
