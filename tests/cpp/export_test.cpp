// Native exports through the C and C++ interfaces.
#include <sys/stat.h>

#include <kernship/kernship.hpp>

#include <optional>
#include <thread>

#include "export_files.hpp"

namespace kernship::core {
namespace {

namespace fs = std::filesystem;

constexpr size_t kSharedBytes = 512;  // the weight, and the first value of the count
constexpr size_t kStateBytes = 768;   // the count and the cache

// A run adds 1 to both states, and gives the weight's last element and the states in x.
using Seen = std::array<float, 3>;

void kernel_body(const EmulatedLaunch& launch) {
  const auto at = [&](int index) { return *static_cast<float**>(launch.params[index]); };
  at(0)[0] = at(1)[5];
  at(0)[1] = ++at(2)[0];
  at(0)[2] = ++at(3)[99];
}

Seen run(kernship::Context& context) {
  Seen x{};
  int64_t size = 3;
  const DLTensor input{x.data(), context.device(), 1, {kDLFloat, 32, 1}, &size, nullptr, 0};
  context.run({&input, 1}, {}, nullptr, 0, nullptr);
  return x;
}

template <typename Body>
testing::AssertionResult throws(Body body, ks_status status, const std::string& cause) {
  try {
    body();
  } catch (const kernship::Error& error) {
    return testing::AssertionResult(error.status() == status &&
                                    std::strstr(error.what(), cause.c_str()) != nullptr)
           << "status " << error.status() << ": " << error.what();
  }
  return testing::AssertionFailure() << "nothing was refused";
}

class Exports : public testing::Test, public ExportFiles {
 public:
  void SetUp() override {
    start_emulation({{}, {}}, kernel_body);
    write();
  }
  void TearDown() override {
    EXPECT_EQ(allocated(), 0);
    stop_emulation();
  }

  [[nodiscard]] size_t allocated() const { return emulated_memory_bytes() - allocated_before_; }
  [[nodiscard]] kernship::Context open() const { return kernship::Context::open(folder); }
  [[nodiscard]] kernship::Op load() const { return kernship::Op::load_export(folder); }

  [[nodiscard]] testing::AssertionResult refused(ks_status status, const std::string& cause) const {
    return throws([&] { std::ignore = load(); }, status, cause);
  }

  // With a right checksum, so that only the header can be the cause.
  testing::AssertionResult refused_with(const std::string& old, const char* text,
                                        const char* cause) {
    const std::string sound = header;
    header.replace(header.find(old), old.size(), text);
    write();
    header = sound;
    return refused(KS_BAD_OP, cat(weights_path().string(), ": ", cause));
  }

 private:
  size_t allocated_before_ = emulated_memory_bytes();
};

TEST_F(Exports, OneCallOpensAFolderAndAResetRestoresItsState) {
  kernship::Context context = open();
  EXPECT_EQ(run(context), (Seen{6, 11, 1}));
  EXPECT_EQ(run(context), (Seen{6, 12, 2}));
  context.reset_state(nullptr);
  EXPECT_EQ(run(context), (Seen{6, 11, 1}));
  EXPECT_STREQ(context.op().inputs().at(0).name, "x");
}

TEST_F(Exports, ContextsShareWeightsAndNotStateAndTheLastOneFreesThem) {
  std::optional first = open();
  const kernship::Op loaded = first->op();
  std::optional second = loaded.prepare();
  EXPECT_EQ(allocated(), kSharedBytes + 2 * kStateBytes);
  run(*first);
  EXPECT_EQ(run(*second), (Seen{6, 11, 1}));
  second->reset_state(nullptr);
  EXPECT_EQ(run(*first), (Seen{6, 12, 2}));
  first.reset();
  EXPECT_EQ(allocated(), kSharedBytes + kStateBytes);
  EXPECT_EQ(run(*second), (Seen{6, 11, 1}));
  second.reset();
  EXPECT_EQ(allocated(), 0);
  first = loaded.prepare(0);
  second = loaded.prepare(1);
  EXPECT_EQ(allocated(), 2 * (kSharedBytes + kStateBytes));
  EXPECT_EQ(run(*first), (Seen{6, 11, 1}));
  EXPECT_EQ(run(*second), (Seen{6, 11, 1}));
}

TEST_F(Exports, ThreadsPrepareAndFreeContextsOfOneOp) {
  const kernship::Op loaded = load();
  std::array<std::jthread, 4> threads;
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int round = 0; round < 20; ++round) {
        kernship::Context context = loaded.prepare();
        EXPECT_EQ(run(context), (Seen{6, 11, 1}));
      }
    });
  }
}

TEST_F(Exports, AnExportThatIsReplacedKeepsItsResults) {
  const kernship::Op unprepared = load();
  kernship::Context earlier = open();
  fs::remove(weights_path());
  op.weights_file = "model.2.safetensors";
  values[5] = values[6] = 50;
  write();
  earlier.reset_state(nullptr);
  EXPECT_EQ(run(earlier), (Seen{6, 11, 1}));
  kernship::Context late = unprepared.prepare();
  EXPECT_EQ(run(late), (Seen{6, 11, 1}));
  kernship::Context later = open();
  EXPECT_EQ(run(later), (Seen{50, 51, 1}));
}

TEST_F(Exports, WeightsThatAreOverwrittenInPlaceNeverReachTheDevice) {
  fs::last_write_time(weights_path(), fs::last_write_time(weights_path()) - std::chrono::hours(1));
  const kernship::Op loaded = load();
  kernship::Context context = loaded.prepare(0);
  const std::vector<uint8_t> original = weights();
  values[5] = values[6] = 50;
  for (const std::vector<uint8_t>& bytes : {weights(), {}}) {
    overwrite_weights(bytes);
    EXPECT_TRUE(throws([&] { std::ignore = loaded.prepare(1); }, KS_IO_ERROR, "was overwritten"));
    context.reset_state(nullptr);
    EXPECT_EQ(run(context), (Seen{6, 11, 1}));
  }
  overwrite_weights(original);
  context = loaded.prepare(1);
  EXPECT_EQ(run(context), (Seen{6, 11, 1}));
}

TEST_F(Exports, EveryTruncationAndEveryChangedByteIsRefused) {
  const std::vector<uint8_t> whole = weights();
  for (size_t at = 0; at < whole.size(); ++at) {
    overwrite_weights(std::span(whole).first(at));
    ASSERT_TRUE(refused(KS_BAD_OP, "the file is truncated")) << at;
    std::vector<uint8_t> changed = whole;
    changed[at] ^= 1;
    overwrite_weights(changed);
    ASSERT_TRUE(refused(KS_BAD_OP, at < 8 + header.size() ? op.weights_file : "checksum")) << at;
  }
}

TEST_F(Exports, AHeaderThatDoesNotFitTheOpIsRefused) {
  EXPECT_TRUE(refused_with("count", "other", "the file has no tensor named count"));
  EXPECT_TRUE(refused_with("F32", "I32",
                           "weight should be F32 [3, 2] in 24 bytes, and the file has I32 [3, 2]"));
  EXPECT_TRUE(refused_with("[3,2]", "[2,3]", "weight should be"));
  EXPECT_TRUE(refused_with("[0,24]", "[0,20]", "weight should be"));
  EXPECT_TRUE(refused_with("[0,24]", "[24,0]", "the file is damaged: the offsets of weight"));
  EXPECT_TRUE(refused_with("[0,24]", "[-1,23]", "the file is damaged: its header lacks"));
  EXPECT_TRUE(refused_with("[0,24]", "[0,18446744073709551615]", "the file is truncated"));
  EXPECT_TRUE(refused_with("{", "[", "the file is damaged: its header is not a JSON object"));
}

TEST_F(Exports, WeightsMustBeAFileBesideTheOp) {
  const std::string absolute = weights_path();
  fs::remove(absolute);
  EXPECT_TRUE(refused(KS_IO_ERROR, absolute + ": No such file"));
  ASSERT_EQ(mkfifo(absolute.c_str(), 0600), 0);
  EXPECT_TRUE(refused(KS_IO_ERROR, "not a regular file"));
  for (const char* name : {absolute.c_str(), "../model.1.safetensors", "a/b", "..", "."}) {
    op.weights_file = name;
    write_op();
    EXPECT_TRUE(refused(KS_BAD_OP, "must be in a file beside it")) << name;
  }
  op.weights_file.clear();
  write_op();
  EXPECT_TRUE(refused(KS_BAD_OP, "names no file"));
}

TEST_F(Exports, AFolderNeedsExactlyOneOp) {
  std::ofstream(folder / "._model.ksop") << "what macOS adds to an archive";
  EXPECT_EQ(load().held().size(), 3);
  fs::copy(op_path, folder / "other.ksop");
  EXPECT_TRUE(refused(KS_BAD_ARGUMENT, "several ops (model.ksop, other.ksop)"));
  kernship::Context named = kernship::Context::open(op_path);
  EXPECT_EQ(run(named), (Seen{6, 11, 1}));
  fs::remove(op_path);
  fs::remove(folder / "other.ksop");
  EXPECT_TRUE(refused(KS_IO_ERROR, "has no export"));
  std::ofstream(folder / "model.onnx") << "a graph";
  EXPECT_TRUE(refused(KS_UNSUPPORTED, "has only an ONNX export"));
  fs::remove_all(folder);
  EXPECT_TRUE(refused(KS_IO_ERROR, "No such file or directory"));
}

TEST_F(Exports, AnOpThatHoldsNothingNeedsNoFile) {
  fs::remove(weights_path());
  op = small_op();
  write_op();
  open().reset_state(nullptr);
}

TEST_F(Exports, ACallerMayBindItsOwnTensors) {
  const kernship::Op bare = kernship::Op::load(op_path);
  kernship::Context context = bare.prepare();
  EXPECT_TRUE(throws([&] { run(context); }, KS_BAD_ARGUMENT, "are not bound"));
  alignas(256) std::array<std::array<float, 128>, 3> own{};
  for (auto& floats : own) floats.fill(70);
  std::vector<HeldTensor> held = bare.held();
  EXPECT_STREQ(held[2].info.name, "cache");
  EXPECT_EQ(held[2].layout.bytes, 400);
  EXPECT_EQ(held[2].info.written - held[0].info.written, 1);
  std::vector<DLTensor> tensors;
  tensors.reserve(held.size());
  for (auto& [info, layout] : held) {
    tensors.push_back(tensor_of(layout, own.at(tensors.size()).data(), context.device()));
  }
  context.hold(tensors);
  EXPECT_EQ(run(context), (Seen{70, 71, 71}));
  EXPECT_TRUE(throws([&] { context.reset_state(nullptr); }, KS_BAD_ARGUMENT, "no first values"));
  EXPECT_TRUE(throws([&] { open().hold(tensors); }, KS_BAD_ARGUMENT, "has its export's weights"));
}

TEST_F(Exports, NullArgumentsAreRefused) {
  ks_op* loaded = nullptr;
  ks_context* context = nullptr;
  ks_tensor_info info;
  ks_layout layout;
  for (const ks_status status :
       {ks_op_load_export(nullptr, &loaded), ks_op_load_export(folder.c_str(), nullptr),
        ks_open(nullptr, 0, &context), ks_open(folder.c_str(), 0, nullptr),
        ks_context_op(nullptr, &loaded), ks_reset_state(nullptr, nullptr),
        ks_hold(nullptr, nullptr, 0), ks_op_held(nullptr, 0, &info, &layout),
        ks_op_held(load().get(), 3, &info, &layout)}) {
    EXPECT_EQ(status, KS_BAD_ARGUMENT);
  }
}

}  // namespace
}  // namespace kernship::core
