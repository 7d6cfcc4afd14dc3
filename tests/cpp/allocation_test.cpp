#include <cstdlib>
#include <new>

#include "busy_op.hpp"
#include "hosts/tensorrt/plugin/layer.hpp"
#include "node_text.hpp"
#include "random_op.hpp"
#include "support.hpp"

namespace {

thread_local size_t allocations = 0;

void* allocate(size_t bytes, size_t alignment = alignof(std::max_align_t)) noexcept {
  ++allocations;
  void* block = nullptr;
  return posix_memalign(&block, std::max(alignment, sizeof block), bytes) == 0 ? block : nullptr;
}

void* or_throw(void* block) { return block != nullptr ? block : throw std::bad_alloc(); }

}  // namespace

// These serve the whole executable and libkernship.so. The array forms call them.
void* operator new(size_t bytes) { return or_throw(allocate(bytes)); }
void* operator new(size_t bytes, const std::nothrow_t&) noexcept { return allocate(bytes); }
void* operator new(size_t bytes, std::align_val_t alignment) {
  return or_throw(allocate(bytes, static_cast<size_t>(alignment)));
}
void operator delete(void* block) noexcept { std::free(block); }
void operator delete(void* block, size_t) noexcept { std::free(block); }
void operator delete(void* block, std::align_val_t) noexcept { std::free(block); }
void operator delete(void* block, size_t, std::align_val_t) noexcept { std::free(block); }

namespace kernship::core {
namespace {

// The emulator allocates for a thread's first context, which ks_prepare enters, and for a kernel's
// name unless it is as short as these. So whatever is counted here is the runtime's.
TEST(Allocation, ARunAllocatesOnlyToBuildAGraph) {
  int launches = 0;
  start_emulation({{}}, [&](const EmulatedLaunch&) { ++launches; });
  const std::vector<uint8_t> bytes = Op::build(busy_op())->serialize();
  ks_op* op = nullptr;
  ks_context* context = nullptr;
  ASSERT_EQ(ks_op_load(bytes.data(), bytes.size(), &op), KS_OK);
  const size_t unprepared = allocations;
  ASSERT_EQ(ks_prepare(op, 0, &context), KS_OK);
  ASSERT_GT(allocations, unprepared) << "the library's allocations are not counted";
  alignas(256) std::array<uint8_t, 16384> memory{};
  size_t building = 0;
  for (const auto [rows, x, k] : {std::array{4, 0, 5},
                                  {4, 4, 5},
                                  {4, 4, 101},
                                  {40, 0, 80},
                                  {0, 0, 5},
                                  {9, 0, 4},
                                  {8, 16, 5}}) {
    std::array<int64_t, 2> shape{rows, 8};
    const auto tensor = [&](size_t offset, int32_t rank) {
      return DLTensor{&memory[offset],  {kDLCPU, 0}, rank, {kDLFloat, 32, 1},
                      &shape[2 - rank], nullptr,     0};
    };
    const std::array inputs{tensor(x, 2), tensor(4096, 1)};
    const DLTensor out = tensor(8192, 2);
    const std::array<ks_scalar, 2> scalars{{{0, k, 0}, {1, 0, 0.5}}};
    const ks_arguments arguments{inputs.data(), 2, scalars.data(), 2};
    const size_t graphs = emulated_graph_count();
    const size_t before = allocations;
    const ks_status status = ks_run(context, &arguments, &out, 1, &memory[12288], 4096, nullptr);
    const size_t during = allocations - before;
    EXPECT_EQ(status, KS_OK) << ks_last_error();
    building += emulated_graph_count() > graphs ? 1 : 0;
    EXPECT_EQ(during > 0, emulated_graph_count() > graphs) << "with " << rows << " rows";
  }
  EXPECT_EQ(building, 3);
  EXPECT_EQ(launches, 6);
  ks_context_free(context);
  ks_op_free(op);
  stop_emulation();
}

TEST(Allocation, AnOpThatDrawsAllocatesNothingInARun) {
  int launches = 0;
  start_emulation({{}}, [&](const EmulatedLaunch&) { ++launches; });
  const std::vector<uint8_t> bytes = Op::build(random_op())->serialize();
  ks_op* op = nullptr;
  ks_context* context = nullptr;
  ASSERT_EQ(ks_op_load(bytes.data(), bytes.size(), &op), KS_OK);
  ASSERT_EQ(ks_prepare(op, 0, &context), KS_OK);
  alignas(256) std::array<uint8_t, 512> memory{};
  int64_t size = 4;
  const DLTensor x{memory.data(), {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, &size, nullptr, 0};
  const ks_arguments arguments{&x, 1, nullptr, 0};
  const size_t before = allocations;
  const ks_status status = ks_run(context, &arguments, nullptr, 0, &memory[256], 256, nullptr);
  EXPECT_EQ(allocations, before);
  EXPECT_EQ(status, KS_OK) << ks_last_error();
  EXPECT_EQ(launches, 2);
  ks_context_free(context);
  ks_op_free(op);
  stop_emulation();
}

TEST(Allocation, ATensorRTLayerAllocatesOnlyInAThreadsFirstCall) {
  int launches = 0;
  start_emulation({{}}, [&](const EmulatedLaunch&) { ++launches; });
  trt::Layer layer(node_text(small_op()), 0);
  layer.attach();
  alignas(256) const std::array<float, 32> memory{};
  const void* source = memory.data();
  size_t before = 0;
  for (const int64_t size : {1, 2, 16, 31}) {
    const trt::Tensor input{trt::Element::Float, 1, {size}};
    layer.check_shapes({&input, 1});
    layer.enqueue({&input, 1}, {}, &source, nullptr, nullptr, nullptr);
    if (size == 1) before = allocations;
  }
  EXPECT_EQ(allocations, before);
  EXPECT_EQ(launches, 4);
  stop_emulation();
}

}  // namespace
}  // namespace kernship::core
