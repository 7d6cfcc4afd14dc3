// What the emulated driver's graphs need of its other parts.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <exception>
#include <span>

namespace kernship::core {

// Throws if emulation has ended.
void require_emulation();
// Keeps the error's text for cuGetErrorString.
CUresult emulated_failure(const std::exception& error);

// Turns what `body` throws into a driver's error.
template <typename Body>
CUresult emulated_call(Body body) {
  try {
    require_emulation();
    body();
    return CUDA_SUCCESS;
  } catch (const std::exception& error) {
    return emulated_failure(error);
  }
}

// Null if the thread has none.
CUcontext emulated_context();

// Throws for a kernel that was loaded from PTX.
std::span<const uint32_t> emulated_param_bytes(CUfunction function);
void launch_emulated_node(const CUlaunchConfig& config, CUfunction function, void** params);

}  // namespace kernship::core
