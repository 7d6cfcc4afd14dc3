#include "runtime/fill_kernel.hpp"

#include <map>
#include <mutex>

namespace kernship::core {
namespace {

constexpr size_t kMostBytes = size_t{1} << 16;
constexpr unsigned kThreads = 256;

// Thread i writes byte i of the target, which is byte i % pattern_bytes of the pattern.
constexpr const char* kSource = R"(
.version 7.0
.target sm_75
.address_size 64
.visible .entry kernship_fill(.param .u64 target, .param .u32 bytes, .param .u32 pattern,
                              .param .u32 pattern_bytes) {
  .reg .pred beyond;
  .reg .u32 i, block, threads, count, value, shift;
  .reg .u64 address, offset;
  mov.u32 i, %tid.x;
  mov.u32 block, %ctaid.x;
  mov.u32 threads, %ntid.x;
  mad.lo.u32 i, block, threads, i;
  ld.param.u32 count, [bytes];
  setp.ge.u32 beyond, i, count;
  @beyond ret;
  ld.param.u32 shift, [pattern_bytes];
  rem.u32 shift, i, shift;
  shl.b32 shift, shift, 3;
  ld.param.u32 value, [pattern];
  shr.u32 value, value, shift;
  ld.param.u64 address, [target];
  cvt.u64.u32 offset, i;
  add.u64 address, address, offset;
  st.u8 [address], value;
  ret;
}
)";

// Null if the driver cannot compile PTX. Like every module, it is never unloaded.
CUfunction kernel_for(const Driver& driver, CUcontext context) {
  static std::mutex mutex;
  static auto& loaded = *new std::map<CUcontext, CUfunction>;
  const std::scoped_lock lock(mutex);
  const auto [entry, is_new] = loaded.try_emplace(context);
  CUmodule module = nullptr;
  if (is_new && driver.cuModuleLoadData(&module, kSource) == CUDA_SUCCESS) {
    driver.check(driver.cuModuleGetFunction(&entry->second, module, "kernship_fill"),
                 "finding a kernel");
  }
  return entry->second;
}

}  // namespace

bool FillNode::can_replace(const Driver& driver, const CUgraphNodeParams& node) {
  const CUDA_MEMSET_NODE_PARAMS_v2& fill = node.memset;
  return node.type == CU_GRAPH_NODE_TYPE_MEMSET && fill.height == 1 && fill.width > 0 &&
         fill.width * fill.elementSize <= kMostBytes && kernel_for(driver, fill.ctx) != nullptr;
}

FillNode::FillNode(const Driver& driver, const CUgraphNodeParams& replaced)
    : target_(replaced.memset.dst),
      bytes_(static_cast<uint32_t>(replaced.memset.width * replaced.memset.elementSize)),
      pattern_(replaced.memset.value),
      pattern_bytes_(replaced.memset.elementSize) {
  node_.type = CU_GRAPH_NODE_TYPE_KERNEL;
  CUDA_KERNEL_NODE_PARAMS_v3& kernel = node_.kernel;
  kernel.func = kernel_for(driver, replaced.memset.ctx);
  kernel.gridDimX = (bytes_ + kThreads - 1) / kThreads;
  kernel.blockDimX = kThreads;
  kernel.gridDimY = kernel.gridDimZ = kernel.blockDimY = kernel.blockDimZ = 1;
  kernel.kernelParams = arguments_.data();
}

}  // namespace kernship::core
