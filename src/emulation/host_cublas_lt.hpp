// A stand-in for cuBLASLt, which checks the library's documented rules and computes on the CPU.
#pragma once

#include <cstddef>

#include "runtime/cublas_lt_abi.hpp"

namespace kernship::core {

// The one table that all emulated contexts call through. A test may wrap its entries.
lt::Functions& emulated_cublas_lt();

// The number of descriptors that are alive.
size_t emulated_descriptor_count();

}  // namespace kernship::core
