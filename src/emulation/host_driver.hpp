// A stand-in for the CUDA driver whose memory is host memory and whose launches are callbacks.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "emulation/host_graphs.hpp"
#include "emulation/tensor_map.hpp"
#include "op/op.hpp"
#include "runtime/driver.hpp"

namespace kernship::core {

struct EmulatedDevice {
  uint32_t arch = 90;
  int multiprocessors = 132;
  int max_shared_bytes = 232448;
};

struct EmulatedLaunch {
  int device = 0;
  std::string entry;
  Digest digest;  // of the cubin or the PTX that was loaded
  std::array<uint32_t, 3> grid{};
  std::array<uint32_t, 3> block{};
  std::array<uint32_t, 3> cluster{1, 1, 1};
  uint32_t shared_bytes = 0;
  bool cooperative = false;
  bool pdl = false;
  bool in_graph = false;
  void* stream = nullptr;
  void** params = nullptr;  // as given to cuLaunchKernelEx
};

// An exception from the handler becomes the launch's driver error, with its text.
using LaunchHandler = std::function<void(const EmulatedLaunch&)>;

// Contexts prepared between these calls use the emulator, in every copy of the runtime that can
// see the exported symbol kernship_emulated_driver. After `stop` their launches fail.
void start_emulation(std::vector<EmulatedDevice> devices, LaunchHandler handler);
void stop_emulation();

// The one table that all emulated contexts call through. A test may wrap its entries.
Driver& emulated_driver();

// The number of modules loaded since the process began.
size_t emulated_module_count();

// The device memory that is allocated and not yet freed.
size_t emulated_memory_bytes();

}  // namespace kernship::core
