#pragma once

#include <cstddef>
#include <utility>

#include "runtime/driver.hpp"

namespace kernship::core {

// One allocation, aligned to 256 bytes. It is freed after the work that is queued on the device.
class DeviceMemory {
 public:
  // `doing` goes into the error if there is no room.
  DeviceMemory(Device device, size_t bytes, const char* doing) : device_(std::move(device)) {
    const ContextScope scope(device_);
    const RelaxedCapture relaxed(*device_.driver);
    // The driver gives no empty block, and an empty tensor still wants an address.
    device_.driver->check(device_.driver->cuMemAlloc(&address_, bytes == 0 ? 1 : bytes), doing);
  }

  // cuMemFree waits for launches in flight, as PyTorch's allocator also assumes. Synchronising the
  // context first would break any stream capture in the process.
  ~DeviceMemory() {
    const Driver& driver = *device_.driver;
    const RelaxedCapture relaxed(driver);
    // Not a ContextScope, which may throw.
    const bool entered = driver.cuCtxPushCurrent(device_.context) == CUDA_SUCCESS;
    driver.cuMemFree(address_);
    CUcontext popped = nullptr;
    if (entered) driver.cuCtxPopCurrent(&popped);
  }

  DeviceMemory(const DeviceMemory&) = delete;
  DeviceMemory& operator=(const DeviceMemory&) = delete;

  [[nodiscard]] CUdeviceptr address() const { return address_; }

 private:
  Device device_;
  CUdeviceptr address_ = 0;
};

}  // namespace kernship::core
