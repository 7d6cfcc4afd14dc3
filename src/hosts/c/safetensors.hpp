// Reads the safetensors format: the length of a JSON header, the header, and the tensors' bytes.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

namespace kernship::core {

struct StoredTensor {
  std::string dtype;  // as the format names it, such as BF16
  std::vector<uint64_t> shape;
  std::span<const uint8_t> bytes;  // within the file
};

// The tensors by key. Throws KS_BAD_OP if the header is malformed or points outside the file.
std::map<std::string, StoredTensor> read_safetensors(std::span<const uint8_t> file);

}  // namespace kernship::core
