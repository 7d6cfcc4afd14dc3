// The driver fails each of its calls in turn. `make sanitize` also runs this under LeakSanitizer.
#include <set>

#include "busy_op.hpp"
#include "export_files.hpp"
#include "hosts/tensorrt/plugin/layer.hpp"
#include "node_text.hpp"
#include "op/cubin.hpp"
#include "random_op.hpp"
#include "runtime/random.hpp"
#include "struct_op.hpp"
#include "support.hpp"

namespace kernship::core {
namespace {

struct Faults {
  size_t calls = 0;
  size_t first = SIZE_MAX;  // the calls from here to `last` fail
  size_t last = 0;
  std::set<std::string> failed;
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
} faults;

// What gives something back does so even where it reports an error. Nobody could do it again.
bool gives_back(std::string_view name) {
  return name.ends_with("Destroy") || name == "cuMemFree" || name == "cuCtxPopCurrent" ||
         (name.ends_with("CaptureMode") && faults.mode == CU_STREAM_CAPTURE_MODE_RELAXED);
}

template <auto Member, typename... Arguments>
void wrap(CUresult (*function)(Arguments...), const char* name) {
  static CUresult (*real)(Arguments...) = nullptr;
  static const char* called = nullptr;
  real = function;
  called = name;
  emulated_driver().*Member = [](Arguments... arguments) {
    const size_t call = faults.calls++;
    if (call < faults.first || call > faults.last) return real(arguments...);
    faults.failed.insert(called);
    if (gives_back(called)) real(arguments...);
    return CUDA_ERROR_OUT_OF_MEMORY;
  };
}

class DriverFaults : public testing::Test {
 public:
  void SetUp() override {
    start_emulation({{}}, [this](const EmulatedLaunch& launch) { record(launch); });
    Driver& driver = emulated_driver();
    driver.cuThreadExchangeStreamCaptureMode = [](CUstreamCaptureMode* mode) {
      std::swap(*mode, faults.mode);
      return CUDA_SUCCESS;
    };
#define KERNSHIP_WRAP(name) wrap<&Driver::name>(driver.name, #name);
    KERNSHIP_DRIVER_FUNCTIONS(KERNSHIP_WRAP)
    KERNSHIP_GRAPH_FUNCTIONS(KERNSHIP_WRAP)
#undef KERNSHIP_WRAP
  }
  void TearDown() override {
    emulated_driver() = real;
    stop_emulation();
  }

  // Runs `step` until it succeeds, which it must once the driver works again.
  template <typename Step>
  void insist(Step step) {
    const size_t before = launches.size();
    try {
      step();
      return;
    } catch (const Failure& failure) {
      // The driver does not say why it cannot encode a tensor map.
      const bool map = std::strstr(failure.what(), "to TMA") != nullptr;
      EXPECT_EQ(failure.status(), map ? KS_BAD_ARGUMENT : KS_DRIVER_ERROR) << failure.what();
      EXPECT_GT(faults.calls, faults.first) << failure.what();
    }
    faults.last = 0;
    faults.first = SIZE_MAX;
    launches.resize(before);
    step();
  }

  static void check(ks_status status) {
    if (status != KS_OK) throw Failure(status, ks_last_error());
  }

  DLTensor tensor(size_t offset, std::span<int64_t> shape) {
    const auto rank = static_cast<int32_t>(shape.size());
    return {&memory[offset], {kDLCPU, 0}, rank, {kDLFloat, 32, 1}, shape.data(), nullptr, 0};
  }

  // Makes its binaries new to the cache of modules.
  void adopt(OpData next) {
    static uint64_t serial = 0;
    op = std::move(next);
    for (Binary& binary : op.binaries) {
      std::memcpy(&binary.cubin[offsetof(Elf64_Ehdr, e_entry)], &++serial, sizeof serial);
    }
    binaries += op.binaries.size();
  }

  template <typename Runs>
  void through_c(const OpData& data, Runs runs) {
    adopt(data);
    const std::vector<uint8_t> bytes = Op::build(op)->serialize();
    ks_op* loaded = nullptr;
    ks_context* context = nullptr;
    check(ks_op_load(bytes.data(), bytes.size(), &loaded));
    insist([&] { check(ks_prepare(loaded, 0, &context)); });
    runs([&](const ks_arguments& arguments, std::span<const DLTensor> outputs) {
      insist([&] {
        check(ks_run(context, &arguments, outputs.data(), outputs.size(), &memory[12288], 4096,
                     nullptr));
      });
    });
    ks_context_free(context);
    ks_op_free(loaded);
  }

  // Fills, copies, tensor maps and plain launches; graphs; and a layer that copies its input.
  void serve() {
    through_c(busy, [&](auto run) {
      for (const int64_t rows : {4, 40}) {
        std::array<int64_t, 2> shape{rows, 8};
        const std::array inputs{tensor(0, shape), tensor(4096, std::span(shape).last(1))};
        const std::array<ks_scalar, 2> scalars{{{0, 8, 0}, {1, 0, 0.5}}};
        run({inputs.data(), 2, scalars.data(), 2}, std::array{tensor(8192, shape)});
      }
    });
    through_c(graphed, [&](auto run) {
      for (int64_t n : {3, 3, 5}) {
        const DLTensor x = tensor(0, {&n, 1});
        run({&x, 1, nullptr, 0}, {});
      }
    });
    serve_layer();
    serve_export();
  }

  void serve_export() {
    adopt(files.op);
    files.op = op;
    files.write();
    ks_context* context = nullptr;
    const size_t before = emulated_memory_bytes();
    insist([&] { check(ks_open(files.folder.c_str(), 0, &context)); });
    insist([&] { check(ks_reset_state(context, nullptr)); });
    ks_context_free(context);
    EXPECT_EQ(emulated_memory_bytes(), before);
  }

  void serve_layer() {
    adopt(small_op());
    op.inputs[0].access = Access::Write;
    op.outputs = {{{}, "y", kDLFloat, 32, {kN}, {kOne}, 0, kZero}};
    trt::Layer layer(node_text(op), 0);
    const trt::Tensor shape{trt::Element::Float, 1, {3}};
    const void* source = memory.data();
    void* target = &memory[4096];
    real.cuCtxPushCurrent(primary());
    insist([&] { layer.attach(); });
    CUcontext popped = nullptr;
    real.cuCtxPopCurrent(&popped);
    insist([&] { layer.enqueue({&shape, 1}, {&shape, 1}, &source, &target, nullptr, nullptr); });
  }

  // A device's random state is made once, so each of the calls that make it fails on a new device.
  void make_random_states() {
    constexpr int kFirst = 8;  // past the devices of other tests
    constexpr int kCalls = 16;
    start_emulation(std::vector<EmulatedDevice>(kFirst + kCalls), {});
    for (int call = 0; call < kCalls; ++call) {
      faults.first = SIZE_MAX;
      const Device device = Device::open(kFirst + call);
      faults.calls = 0;
      faults.first = faults.last = call;
      insist([&] {
        const CUdeviceptr state = RandomSource(random_op(), device).state();
        EXPECT_NE(std::bit_cast<const uint64_t*>(state)[0], 0);
        EXPECT_NE(std::bit_cast<const uint64_t*>(state)[1], 0);
      });
      EXPECT_EQ(faults.mode, CU_STREAM_CAPTURE_MODE_GLOBAL);
    }
  }

  [[nodiscard]] CUcontext primary() const {
    CUcontext context = nullptr;
    real.cuDevicePrimaryCtxRetain(&context, 0);
    return context;
  }

  void record(const EmulatedLaunch& launch) {
    const auto binary = std::ranges::find(op.binaries, launch.digest,
                                          [](const Binary& b) { return Digest::of(b.cubin); });
    const std::vector<uint32_t> widths = read_kernel_table(binary->cubin, "k").param_bytes;
    std::string& text = launches.emplace_back(cat(launch.grid[0], " ", launch.grid[1], " "));
    for (size_t i = 0; i < widths.size(); ++i) {
      text.append(static_cast<const char*>(launch.params[i]), widths[i]);
    }
  }

  const Driver real = emulated_driver();
  const OpData busy = busy_op();
  const OpData graphed = struct_op();
  OpData op;
  ExportFiles files;
  size_t binaries = 0;
  std::vector<std::string> launches;
  alignas(256) std::array<uint8_t, 16384> memory{};
};

TEST_F(DriverFaults, EachIsReportedOrHarmlessAndLeavesNothingBehind) {
  const size_t graphs = emulated_graph_count();
  const size_t modules = emulated_module_count();
  serve();
  const std::vector<std::string> expected = std::exchange(launches, {});
  const size_t calls = faults.calls;
  ASSERT_EQ(expected.size(), 9);
  // A lost GPU fails every later call too, until `insist` has seen an error.
  for (const bool lasting : {false, true}) {
    for (size_t call = 0; call < calls; ++call) {
      SCOPED_TRACE(cat("call ", call, lasting ? " and all after it" : ""));
      faults.calls = 0;
      faults.first = call;
      faults.last = lasting ? SIZE_MAX : call;
      serve();
      ASSERT_EQ(std::exchange(launches, {}), expected);
      CUcontext current = nullptr;
      real.cuCtxGetCurrent(&current);
      ASSERT_EQ(current, nullptr);
      ASSERT_EQ(faults.mode, CU_STREAM_CAPTURE_MODE_GLOBAL);
      ASSERT_EQ(emulated_graph_count(), graphs);
      ASSERT_EQ(emulated_module_count() - modules, binaries);
    }
  }
  make_random_states();
  // Only the real driver is initialised.
  faults.failed.insert("cuInit");
#define KERNSHIP_FAILED(name) EXPECT_TRUE(faults.failed.contains(#name)) << #name;
  KERNSHIP_DRIVER_FUNCTIONS(KERNSHIP_FAILED)
#undef KERNSHIP_FAILED
}

}  // namespace
}  // namespace kernship::core
