// The one table through which the runtime reaches CUDA.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <string>

// cuda.h renames some of these with macros (cuCtxPushCurrent is cuCtxPushCurrent_v2); the members
// and the exported names that they are looked up by follow.
#define KERNSHIP_DRIVER_FUNCTIONS(X)   \
  X(cuInit)                            \
  X(cuGetErrorString)                  \
  X(cuDeviceGetCount)                  \
  X(cuDeviceGet)                       \
  X(cuDeviceGetName)                   \
  X(cuDeviceGetAttribute)              \
  X(cuDevicePrimaryCtxRetain)          \
  X(cuCtxGetCurrent)                   \
  X(cuCtxGetDevice)                    \
  X(cuCtxPushCurrent)                  \
  X(cuCtxPopCurrent)                   \
  X(cuThreadExchangeStreamCaptureMode) \
  X(cuModuleLoadData)                  \
  X(cuModuleGetFunction)               \
  X(cuFuncGetAttribute)                \
  X(cuFuncSetAttribute)                \
  X(cuLaunchKernelEx)                  \
  X(cuMemAlloc)                        \
  X(cuMemFree)                         \
  X(cuMemcpyHtoDAsync)                 \
  X(cuMemsetD8Async)                   \
  X(cuMemsetD16Async)                  \
  X(cuMemsetD32Async)                  \
  X(cuMemcpyDtoDAsync)                 \
  X(cuTensorMapEncodeTiled)            \
  X(cuStreamCreate)                    \
  X(cuStreamSynchronize)               \
  X(cuStreamDestroy)                   \
  X(cuStreamIsCapturing)               \
  X(cuStreamGetCtx)

// A driver for CUDA before 12.3 lacks some of these, and then every step is launched plainly.
#define KERNSHIP_GRAPH_FUNCTIONS(X) \
  X(cuGraphCreate)                  \
  X(cuGraphAddNode)                 \
  X(cuGraphAddDependencies)         \
  X(cuGraphDestroyNode)             \
  X(cuGraphKernelNodeSetAttribute)  \
  X(cuStreamBeginCaptureToGraph)    \
  X(cuStreamGetCaptureInfo)         \
  X(cuStreamEndCapture)             \
  X(cuGraphGetNodes)                \
  X(cuGraphNodeGetType)             \
  X(cuGraphKernelNodeGetParams)     \
  X(cuGraphMemsetNodeGetParams)     \
  X(cuGraphInstantiateWithFlags)    \
  X(cuGraphExecNodeSetParams)       \
  X(cuGraphLaunch)                  \
  X(cuGraphExecDestroy)             \
  X(cuGraphDestroy)

namespace kernship::core {

struct Driver {
// NOLINTNEXTLINE(bugprone-macro-parentheses): declares a member.
#define KERNSHIP_MEMBER(name) decltype(&::name) name = nullptr;
  KERNSHIP_DRIVER_FUNCTIONS(KERNSHIP_MEMBER)
  KERNSHIP_GRAPH_FUNCTIONS(KERNSHIP_MEMBER)
#undef KERNSHIP_MEMBER

  // Device memory is host memory, and nothing is asynchronous.
  bool emulated = false;
  bool has_graphs = true;

  // Null unless emulation is on.
  static const Driver* emulator();
  // The emulator's table, or else CUDA's, which is opened at first use.
  static const Driver& current();

  void check(CUresult result, const char* doing) const {
    if (result != CUDA_SUCCESS) raise(result, doing);
  }
  [[noreturn, gnu::cold]] void raise(CUresult result, const std::string& doing) const;
};

struct Device {
  const Driver* driver = nullptr;
  int ordinal = 0;
  CUcontext context = nullptr;
  std::string name;
  uint32_t arch = 0;
  int multiprocessors = 0;
  int max_shared_bytes = 0;

  // Retains the device's primary context for the life of the process.
  static Device open(int ordinal);
};

// Makes the device's context current, which on a new thread nothing has done yet.
class ContextScope {
 public:
  explicit ContextScope(const Device& device) : driver_(*device.driver) {
    CUcontext current = nullptr;
    driver_.check(driver_.cuCtxGetCurrent(&current), "reading the current context");
    pushed_ = current != device.context;
    if (pushed_) driver_.check(driver_.cuCtxPushCurrent(device.context), "entering the device");
  }
  ~ContextScope() {
    CUcontext popped = nullptr;
    if (pushed_) driver_.cuCtxPopCurrent(&popped);
  }
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;

 private:
  const Driver& driver_;
  bool pushed_ = false;
};

// While a stream is being captured, loading modules and making graphs need the relaxed mode.
class RelaxedCapture {
 public:
  explicit RelaxedCapture(const Driver& driver)
      : driver_(driver),
        exchanged_(driver.cuThreadExchangeStreamCaptureMode(&mode_) == CUDA_SUCCESS) {}
  ~RelaxedCapture() {
    if (exchanged_) driver_.cuThreadExchangeStreamCaptureMode(&mode_);
  }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  const Driver& driver_;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  bool exchanged_;
};

}  // namespace kernship::core
