#include "runtime/random.hpp"

#include <dlfcn.h>

#include <map>
#include <mutex>
#include <random>

namespace kernship::core {
namespace {

constexpr size_t kStateBytes = 16;

// On a stream of its own, because the default stream would break someone's stream capture.
void fill_with_entropy(const Driver& driver, CUdeviceptr state) {
  CUstream raw = nullptr;
  driver.check(driver.cuStreamCreate(&raw, CU_STREAM_NON_BLOCKING), "creating a stream");
  const std::unique_ptr<CUstream_st, decltype(driver.cuStreamDestroy)> stream(
      raw, driver.cuStreamDestroy);
  std::random_device entropy;
  for (size_t at = 0; at < kStateBytes; at += sizeof(uint32_t)) {
    driver.check(driver.cuMemsetD32Async(state + at, entropy(), 1, raw), "seeding random numbers");
  }
  driver.check(driver.cuStreamSynchronize(raw), "seeding random numbers");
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
  const ContextScope scope(device);
  const RelaxedCapture relaxed(driver);
  if (state.address == 0) {
    CUdeviceptr address = 0;
    driver.check(driver.cuMemAlloc(&address, kStateBytes), "allocating the random state");
    state.address = address;
  }
  fill_with_entropy(driver, state.address);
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
