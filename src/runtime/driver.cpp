#include "runtime/driver.hpp"

#include <dlfcn.h>

#include <array>

#include "op/error.hpp"

namespace kernship::core {
namespace {

#define KERNSHIP_QUOTE(name) #name

void* resolve(void* library, const char* name) {
  void* function = dlsym(library, name);
  if (function == nullptr) {
    fail(KS_UNSUPPORTED, "the CUDA driver lacks ", name,
         "; kernship needs one for CUDA 12 or later");
  }
  return function;
}

Driver open_cuda() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    // glibc keeps the message of dlerror per thread.
    fail(KS_UNSUPPORTED, "there is no CUDA driver on this machine: ", dlerror());
  }
  Driver driver;
#define KERNSHIP_RESOLVE(name) \
  driver.name = reinterpret_cast<decltype(driver.name)>(resolve(library, KERNSHIP_QUOTE(name)));
  KERNSHIP_DRIVER_FUNCTIONS(KERNSHIP_RESOLVE)
#undef KERNSHIP_RESOLVE
#define KERNSHIP_LOOK_UP(name)                                                                 \
  driver.name = reinterpret_cast<decltype(driver.name)>(dlsym(library, KERNSHIP_QUOTE(name))); \
  driver.has_graphs &= driver.name != nullptr;
  KERNSHIP_GRAPH_FUNCTIONS(KERNSHIP_LOOK_UP)
#undef KERNSHIP_LOOK_UP
  driver.check(driver.cuInit(0), "initialising CUDA");
  return driver;
}

}  // namespace

// Each host library carries its own copy of the runtime, so they all find the emulator by name.
// It answers only its own release, to which the table's layout is private.
const Driver* Driver::emulator() {
  using Query = const Driver* (*)(const char*);
  const auto query = reinterpret_cast<Query>(dlsym(RTLD_DEFAULT, "kernship_emulated_driver"));
  return query == nullptr ? nullptr : query(KERNSHIP_VERSION);
}

const Driver& Driver::current() {
  if (const Driver* table = emulator()) return *table;
  static const Driver cuda = open_cuda();
  return cuda;
}

void Driver::raise(CUresult result, const std::string& doing) const {
  const char* text = nullptr;
  if (cuGetErrorString(result, &text) != CUDA_SUCCESS) text = "unknown error";
  fail(KS_DRIVER_ERROR, emulated ? "the emulator" : "CUDA", " failed while ", doing, ": ", text,
       " (", static_cast<int>(result), ")");
}

Device Device::open(int ordinal) {
  const Driver& driver = Driver::current();
  int count = 0;
  driver.check(driver.cuDeviceGetCount(&count), "counting devices");
  if (ordinal < 0 || ordinal >= count) {
    fail(KS_UNSUPPORTED, "there is no CUDA device ", ordinal, "; this machine has ", count);
  }
  CUdevice handle = 0;
  driver.check(driver.cuDeviceGet(&handle, ordinal), "finding the device");
  const auto attribute = [&](CUdevice_attribute which) {
    int value = 0;
    driver.check(driver.cuDeviceGetAttribute(&value, which, handle), "querying the device");
    return value;
  };
  std::array<char, 256> name{};
  driver.check(driver.cuDeviceGetName(name.data(), name.size() - 1, handle), "naming the device");
  Device device;
  device.driver = &driver;
  device.ordinal = ordinal;
  device.name = name.data();
  device.arch = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) * 10 +
                attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  device.multiprocessors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  device.max_shared_bytes = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  driver.check(driver.cuDevicePrimaryCtxRetain(&device.context, handle), "opening the device");
  return device;
}

}  // namespace kernship::core
