#include "runtime/random.hpp"

#include <dlfcn.h>

#include <map>
#include <mutex>
#include <random>

#include "runtime/side_stream.hpp"

namespace kernship::core {
namespace {

constexpr size_t kStateBytes = 16;

void fill_with_entropy(const Device& device, CUdeviceptr state) {
  const Driver& driver = *device.driver;
  std::random_device entropy;
  run_and_wait(device, "seeding random numbers", [&](CUstream stream) {
    for (size_t at = 0; at < kStateBytes; at += sizeof(uint32_t)) {
      driver.check(driver.cuMemsetD32Async(state + at, entropy(), 1, stream),
                   "seeding random numbers");
    }
  });
}

// Like a module, it is never freed: a caller's CUDA graph may outlive the context that it captured.
CUdeviceptr shared_state(const Device& device) {
  struct Shared {
    CUdeviceptr address = 0;
    bool seeded = false;
  };
  static std::mutex mutex;
  static auto& states = *new std::map<CUcontext, Shared>;
  const std::scoped_lock lock(mutex);
  Shared& state = states[device.context];
  if (state.seeded) return state.address;
  const Driver& driver = *device.driver;
  if (state.address == 0) {
    const ContextScope scope(device);
    const RelaxedCapture relaxed(driver);
    CUdeviceptr address = 0;
    driver.check(driver.cuMemAlloc(&address, kStateBytes), "allocating the random state");
    state.address = address;
  }
  fill_with_entropy(device, state.address);
  state.seeded = true;
  return state.address;
}

}  // namespace

RandomSource::RandomSource(const OpData& op, const Device& device) {
  if (!is_random(op)) return;
  shared_ = shared_state(device);
  // Each host library carries its own copy of the runtime, so all find Python's function by name.
  lent_ = reinterpret_cast<decltype(lent_)>(dlsym(RTLD_DEFAULT, "kernship_lent_random_state"));
}

}  // namespace kernship::core
