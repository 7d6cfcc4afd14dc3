#include "emulation/host_driver.hpp"

#include <elf.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "emulation/host_calls.hpp"
#include "op/cubin.hpp"
#include "op/error.hpp"

namespace kernship::core {
namespace {

constexpr int kDefaultSharedBytes = 48 * 1024;

struct Kernel {
  int device = 0;
  std::string entry;
  Digest digest;
  std::optional<std::vector<uint32_t>> param_bytes;  // unknown for PTX
  std::atomic<int> max_shared_bytes = kDefaultSharedBytes;
};

struct Module {
  int device = 0;
  Digest digest;
  std::vector<uint8_t> cubin;
  std::map<std::string, Kernel> kernels;
};

struct Machine {
  std::vector<EmulatedDevice> devices;
  LaunchHandler handler;
};

struct State {
  std::mutex mutex;
  std::shared_ptr<const Machine> machine;
  std::deque<Module> modules;
  std::map<CUdeviceptr, std::vector<uint8_t>> allocations;  // each has room to be aligned
};

State& state() {
  static State& instance = *new State;
  return instance;
}

std::shared_ptr<const Machine> machine() {
  const std::scoped_lock lock(state().mutex);
  return state().machine;
}

thread_local std::vector<CUcontext> context_stack;
thread_local std::string error_text;

// A context is its device's ordinal plus one.
int current_device() {
  if (context_stack.empty()) throw std::runtime_error("no context is current on this thread");
  return static_cast<int>(std::bit_cast<intptr_t>(context_stack.back())) - 1;
}

std::shared_ptr<const Machine> running_machine() {
  std::shared_ptr<const Machine> running = machine();
  if (!running) throw std::runtime_error("this was prepared under emulation, which has ended");
  return running;
}

template <typename Body>
CUresult call(Body body) {
  return emulated_call([&] { body(*running_machine()); });
}

// The driver's interface carries no length: an ELF ends with its header tables, PTX with a zero.
std::span<const uint8_t> image_bytes(const void* image) {
  const auto* bytes = static_cast<const uint8_t*>(image);
  if (bytes[0] != ELFMAG0) return {bytes, std::strlen(static_cast<const char*>(image))};
  Elf64_Ehdr header;
  std::memcpy(&header, image, sizeof header);
  return {bytes, std::max(header.e_shoff + size_t{header.e_shnum} * header.e_shentsize,
                          header.e_phoff + size_t{header.e_phnum} * header.e_phentsize)};
}

int device_attribute(const EmulatedDevice& device, CUdevice_attribute which) {
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return static_cast<int>(device.arch / 10);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return static_cast<int>(device.arch % 10);
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return device.multiprocessors;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return device.max_shared_bytes;
    default: throw std::runtime_error("this device attribute is not emulated");
  }
}

void launch_kernel(const Machine& running, const CUlaunchConfig& config, CUfunction function,
                   void** params, bool in_graph) {
  const Kernel& kernel = *reinterpret_cast<Kernel*>(function);
  if (kernel.device != current_device()) {
    throw std::runtime_error("the kernel was loaded on another device");
  }
  if (std::cmp_greater(config.sharedMemBytes, kernel.max_shared_bytes.load())) {
    throw std::runtime_error("the kernel has not opted in to this much shared memory");
  }
  EmulatedLaunch launch;
  launch.device = kernel.device;
  launch.entry = kernel.entry;
  launch.digest = kernel.digest;
  launch.grid = {config.gridDimX, config.gridDimY, config.gridDimZ};
  launch.block = {config.blockDimX, config.blockDimY, config.blockDimZ};
  launch.shared_bytes = config.sharedMemBytes;
  launch.stream = config.hStream;
  launch.params = params;
  launch.in_graph = in_graph;
  for (const CUlaunchAttribute& attribute : std::span(config.attrs, config.numAttrs)) {
    launch.cooperative |= attribute.id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE;
    launch.pdl |= attribute.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    if (attribute.id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) {
      const auto& cluster = attribute.value.clusterDim;
      launch.cluster = {cluster.x, cluster.y, cluster.z};
    }
  }
  running.handler(launch);
}

template <typename T>
CUresult fill(CUdeviceptr target, T pattern, size_t count, CUstream /*stream*/) {
  return call([&](const Machine&) {
    current_device();
    if (target % sizeof(T) != 0) throw std::runtime_error("a fill is not aligned to its pattern");
    std::fill_n(std::bit_cast<T*>(target), count, pattern);
  });
}

CUresult encode_map(CUtensorMap* map, CUtensorMapDataType dtype, cuuint32_t rank, void* base,
                    const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                    const cuuint32_t* element_strides, CUtensorMapInterleave interleave,
                    CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                    CUtensorMapFloatOOBfill fill) {
  if (rank < 1 || rank > 5) return CUDA_ERROR_INVALID_VALUE;
  EmulatedTensorMap plain{std::bit_cast<uint64_t>(base), {}, {}, {}, rank, {}, {}};
  std::ranges::copy(std::array<int, 5>{dtype, interleave, swizzle, promotion, fill},
                    plain.modes.begin());
  std::copy_n(element_strides, rank, plain.element_strides.begin());
  std::copy_n(sizes, rank, plain.sizes.begin());
  std::copy_n(strides, rank - 1, plain.strides.begin());
  std::copy_n(box, rank, plain.box.begin());
  const auto misaligned = [](uint64_t value) { return value % 16 != 0; };
  if (misaligned(plain.address) || std::ranges::any_of(plain.strides, misaligned) ||
      std::count(sizes, sizes + rank, 0) > 0) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  static_assert(sizeof plain <= sizeof *map);
  *map = {};
  std::memcpy(map, &plain, sizeof plain);
  return CUDA_SUCCESS;
}

void add_device_functions(Driver& driver) {
  driver.cuInit = [](unsigned) { return CUDA_SUCCESS; };
  driver.cuGetErrorString = [](CUresult, const char** text) {
    *text = error_text.c_str();
    return CUDA_SUCCESS;
  };
  driver.cuDeviceGetCount = [](int* count) {
    return call([&](const Machine& running) { *count = static_cast<int>(running.devices.size()); });
  };
  driver.cuDeviceGet = [](CUdevice* device, int ordinal) {
    return call([&](const Machine&) { *device = ordinal; });
  };
  driver.cuDeviceGetName = [](char* name, int length, CUdevice) {
    return call([&](const Machine&) { std::strncpy(name, "the emulated GPU", length); });
  };
  driver.cuDeviceGetAttribute = [](int* value, CUdevice_attribute which, CUdevice device) {
    return call([&](const Machine& m) { *value = device_attribute(m.devices.at(device), which); });
  };
  driver.cuDevicePrimaryCtxRetain = [](CUcontext* context, CUdevice device) {
    return call([&](const Machine&) { *context = std::bit_cast<CUcontext>(intptr_t{device} + 1); });
  };
  driver.cuCtxGetCurrent = [](CUcontext* context) {
    *context = emulated_context();
    return CUDA_SUCCESS;
  };
  driver.cuCtxGetDevice = [](CUdevice* device) {
    return call([&](const Machine&) { *device = current_device(); });
  };
  driver.cuCtxPushCurrent = [](CUcontext context) {
    return call([&](const Machine&) { context_stack.push_back(context); });
  };
  driver.cuCtxPopCurrent = [](CUcontext* context) {
    *context = context_stack.back();
    context_stack.pop_back();
    return CUDA_SUCCESS;
  };
  driver.cuThreadExchangeStreamCaptureMode = [](CUstreamCaptureMode*) { return CUDA_SUCCESS; };
}

void add_module_functions(Driver& driver) {
  driver.cuModuleLoadData = [](CUmodule* module, const void* image) {
    return call([&](const Machine&) {
      const std::scoped_lock lock(state().mutex);
      const std::span<const uint8_t> bytes = image_bytes(image);
      const auto cubin = bytes.first(!bytes.empty() && bytes[0] == ELFMAG0 ? bytes.size() : 0);
      state().modules.push_back(
          {current_device(), Digest::of(bytes), {cubin.begin(), cubin.end()}, {}});
      *module = reinterpret_cast<CUmodule>(&state().modules.back());
    });
  };
  driver.cuModuleGetFunction = [](CUfunction* function, CUmodule handle, const char* name) {
    return call([&](const Machine&) {
      const std::scoped_lock lock(state().mutex);
      Module& module = *reinterpret_cast<Module*>(handle);
      const auto [entry, fresh] = module.kernels.try_emplace(name);
      Kernel& kernel = entry->second;
      if (fresh) {
        kernel.device = module.device;
        kernel.entry = name;
        kernel.digest = module.digest;
        if (!module.cubin.empty()) {
          kernel.param_bytes = read_kernel_table(module.cubin, name).param_bytes;
        }
      }
      *function = reinterpret_cast<CUfunction>(&kernel);
    });
  };
  driver.cuFuncGetAttribute = [](int* value, CUfunction_attribute which, CUfunction) {
    *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
    return CUDA_SUCCESS;
  };
  driver.cuFuncSetAttribute = [](CUfunction function, CUfunction_attribute which, int value) {
    if (which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
      reinterpret_cast<Kernel*>(function)->max_shared_bytes = value;
    }
    return CUDA_SUCCESS;
  };
}

// Nothing is asynchronous, so a stream is only a name.
void add_stream_functions(Driver& driver) {
  driver.cuStreamCreate = [](CUstream* stream, unsigned) {
    static std::atomic<uintptr_t> next = uintptr_t{1} << 40;
    return call([&](const Machine&) { *stream = std::bit_cast<CUstream>(++next); });
  };
  driver.cuStreamSynchronize = [](CUstream) { return CUDA_SUCCESS; };
  driver.cuStreamDestroy = [](CUstream) { return CUDA_SUCCESS; };
}

CUresult allocate(CUdeviceptr* address, size_t bytes) {
  return call([&](const Machine&) {
    current_device();
    const std::scoped_lock lock(state().mutex);
    // New memory is not zero on a GPU either.
    std::vector<uint8_t> block(bytes + kAlignment, 0xff);
    *address = (std::bit_cast<CUdeviceptr>(block.data()) / kAlignment + 1) * kAlignment;
    state().allocations[*address] = std::move(block);
  });
}

// It works after emulation has ended too.
CUresult release(CUdeviceptr address) {
  const std::scoped_lock lock(state().mutex);
  return state().allocations.erase(address) == 1 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

Driver make_driver() {
  Driver driver;
  driver.emulated = true;
  add_device_functions(driver);
  add_module_functions(driver);
  add_graph_functions(driver);
  add_stream_functions(driver);
  driver.cuLaunchKernelEx = [](const CUlaunchConfig* config, CUfunction function, void** params,
                               void** /*extra*/) {
    return call([&](const Machine& m) { launch_kernel(m, *config, function, params, false); });
  };
  driver.cuMemAlloc = allocate;
  driver.cuMemFree = release;
  driver.cuMemcpyHtoDAsync = [](CUdeviceptr to, const void* from, size_t bytes, CUstream) {
    return call([&](const Machine&) {
      current_device();
      std::memcpy(std::bit_cast<void*>(to), from, bytes);
    });
  };
  driver.cuMemsetD8Async = fill<unsigned char>;
  driver.cuMemsetD16Async = fill<unsigned short>;
  driver.cuMemsetD32Async = fill<unsigned>;
  driver.cuMemcpyDtoDAsync = [](CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream) {
    return call([&](const Machine&) {
      current_device();
      std::memmove(std::bit_cast<void*>(to), std::bit_cast<const void*>(from), bytes);
    });
  };
  driver.cuTensorMapEncodeTiled = encode_map;
  return driver;
}

void install(std::shared_ptr<const Machine> next) {
  // The earlier machine dies after the lock is released, because its handler may run Python.
  const std::scoped_lock lock(state().mutex);
  state().machine.swap(next);
}

}  // namespace

void start_emulation(std::vector<EmulatedDevice> devices, LaunchHandler handler) {
  install(std::make_shared<Machine>(Machine{std::move(devices), std::move(handler)}));
}

void stop_emulation() { install(nullptr); }

Driver& emulated_driver() {
  static Driver driver = make_driver();
  return driver;
}

size_t emulated_module_count() {
  const std::scoped_lock lock(state().mutex);
  return state().modules.size();
}

size_t emulated_memory_bytes() {
  const std::scoped_lock lock(state().mutex);
  size_t bytes = 0;
  for (const auto& [address, block] : state().allocations) bytes += block.size() - kAlignment;
  return bytes;
}

void require_emulation() { running_machine(); }

CUresult emulated_failure(const std::exception& error) {
  error_text = error.what();
  return CUDA_ERROR_UNKNOWN;
}

CUcontext emulated_context() { return context_stack.empty() ? nullptr : context_stack.back(); }

std::span<const uint32_t> emulated_param_bytes(CUfunction function) {
  const auto& widths = reinterpret_cast<Kernel*>(function)->param_bytes;
  if (!widths) throw std::runtime_error("graphs of kernels loaded from PTX are not emulated");
  return *widths;
}

void launch_emulated_node(const CUlaunchConfig& config, CUfunction function, void** params) {
  launch_kernel(*running_machine(), config, function, params, true);
}

extern "C" KS_API const Driver* kernship_emulated_driver(const char* version) {
  return machine() && std::strcmp(version, KERNSHIP_VERSION) == 0 ? &emulated_driver() : nullptr;
}

}  // namespace kernship::core
