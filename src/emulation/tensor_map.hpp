#pragma once

#include <array>
#include <cstdint>

namespace kernship::core {

// What the emulator writes into a CUtensorMap in place of the hardware's opaque encoding.
struct EmulatedTensorMap {
  uint64_t address;
  std::array<uint64_t, 5> sizes;
  std::array<uint64_t, 4> strides;
  std::array<uint32_t, 5> box;
  uint32_t rank;
  std::array<uint8_t, 5> element_strides;
  std::array<uint8_t, 5> modes;  // dtype, interleave, swizzle, L2 promotion and fill
};

}  // namespace kernship::core
