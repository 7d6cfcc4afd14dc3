// What these programs need of the CUDA driver: a stream and some memory.
#pragma once

#include <cuda.h>

#include <algorithm>
#include <bit>
#include <stdexcept>
#include <string>
#include <vector>

inline void check(CUresult result) {
  if (result != CUDA_SUCCESS) throw std::runtime_error("CUDA error " + std::to_string(result));
}

// Enters the device's primary context, in which kernship works, and makes a stream there. The
// stream is ordered with the copies of DeviceBuffer. CUDA must be initialised.
inline CUstream start_stream(int device) {
  CUcontext primary = nullptr;
  CUstream stream = nullptr;
  check(cuDevicePrimaryCtxRetain(&primary, device));
  check(cuCtxSetCurrent(primary));
  check(cuStreamCreate(&stream, CU_STREAM_DEFAULT));
  return stream;
}

class DeviceBuffer {
 public:
  explicit DeviceBuffer(size_t bytes) { check(cuMemAlloc(&address_, std::max<size_t>(bytes, 1))); }
  template <typename T>
  explicit DeviceBuffer(const std::vector<T>& values) : DeviceBuffer(values.size() * sizeof(T)) {
    write(values);
  }
  ~DeviceBuffer() { cuMemFree(address_); }
  DeviceBuffer(const DeviceBuffer&) = delete;
  DeviceBuffer& operator=(const DeviceBuffer&) = delete;

  [[nodiscard]] void* data() const { return std::bit_cast<void*>(address_); }

  template <typename T>
  void write(const std::vector<T>& values) const {
    check(cuMemcpyHtoD(address_, values.data(), values.size() * sizeof(T)));
  }

  template <typename T>
  [[nodiscard]] std::vector<T> read(size_t count) const {
    std::vector<T> values(count);
    check(cuMemcpyDtoH(values.data(), address_, count * sizeof(T)));
    return values;
  }

 private:
  CUdeviceptr address_ = 0;
};
