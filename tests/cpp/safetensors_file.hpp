#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

namespace kernship::core {

inline std::vector<uint8_t> safetensors_file(std::string_view header,
                                             std::span<const uint8_t> data) {
  const auto length = std::bit_cast<std::array<uint8_t, 8>>(uint64_t{header.size()});
  std::vector<uint8_t> file(length.begin(), length.end());
  file.insert(file.end(), header.begin(), header.end());
  file.insert(file.end(), data.begin(), data.end());
  return file;
}

}  // namespace kernship::core
