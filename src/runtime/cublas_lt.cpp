#include "runtime/cublas_lt.hpp"

#include <dlfcn.h>

#include <map>
#include <mutex>

#include "op/error.hpp"

namespace kernship::core {
namespace {

constexpr std::array kLibraries{"libcublasLt.so.13", "libcublasLt.so.12"};

// A release that the process has loaded comes first, since it suits the process's driver.
void* open_library(std::span<const char* const> names) {
  for (const int flags : {RTLD_NOLOAD, 0}) {
    for (const char* name : names) {
      if (void* library = dlopen(name, RTLD_NOW | RTLD_LOCAL | flags)) return library;
    }
  }
  fail(KS_UNSUPPORTED, "this op has matrix products, which need cuBLASLt, and ",
       join(names, " or ", [](const char* name) { return name; }),
       " cannot be opened; install the CUDA toolkit or the nvidia-cublas package, and add the"
       " library's folder to LD_LIBRARY_PATH (",
       dlerror(), ")");
}

void* resolve(void* library, const char* name) {
  void* function = dlsym(library, name);
  if (function == nullptr) fail(KS_UNSUPPORTED, "this cuBLASLt lacks ", name);
  return function;
}

const lt::Functions& functions_for(const Driver& driver) {
  if (driver.emulated) {
    // The emulated driver has been found in the same way, and has checked the release.
    using Query = const lt::Functions* (*)();
    return *reinterpret_cast<Query>(resolve(RTLD_DEFAULT, "kernship_emulated_cublas_lt"))();
  }
  static const lt::Functions functions = open_cublas_lt(kLibraries);
  return functions;
}

}  // namespace

lt::Functions open_cublas_lt(std::span<const char* const> names) {
  void* library = open_library(names);
  lt::Functions functions;
#define KERNSHIP_RESOLVE(member, name, result, params) \
  functions.member = reinterpret_cast<decltype(functions.member)>(resolve(library, #name));
  KERNSHIP_LT_FUNCTIONS(KERNSHIP_RESOLVE)
#undef KERNSHIP_RESOLVE
  return functions;
}

CublasLt::CublasLt(const Device& device) : functions(functions_for(*device.driver)) {
  static std::mutex& mutex = *new std::mutex;
  static auto& handles = *new std::map<std::pair<const Driver*, int>, lt::Handle*>;
  const std::scoped_lock lock(mutex);
  lt::Handle*& known = handles[{device.driver, device.ordinal}];
  if (known == nullptr) {
    const ContextScope scope(device);
    const RelaxedCapture relaxed(*device.driver);
    check(functions.create(&handle), "starting");
    known = handle;
  }
  handle = known;
}

void CublasLt::raise(lt::Status status, const std::string& doing) const {
  fail(KS_DRIVER_ERROR, "cuBLASLt failed while ", doing, ": ", functions.status_text(status), " (",
       status, ")");
}

}  // namespace kernship::core
