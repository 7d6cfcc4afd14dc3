// A kernel that stands in for a small memset node in a graph.
//
// The driver launches a chain of kernels in constant time, but each memset in the chain costs the
// host over a microsecond more. cuBLASLt puts one before many of its larger products.
#pragma once

#include <array>

#include "runtime/driver.hpp"

namespace kernship::core {

class FillNode {
 public:
  // Whether the node is a memset that the kernel can do, and can be loaded for. The device's
  // context must be current.
  [[nodiscard]] static bool can_replace(const Driver& driver, const CUgraphNodeParams& node);

  FillNode(const Driver& driver, const CUgraphNodeParams& replaced);
  FillNode(const FillNode&) = delete;
  FillNode& operator=(const FillNode&) = delete;

  // It points into this object.
  [[nodiscard]] CUgraphNodeParams& params() { return node_; }

 private:
  CUdeviceptr target_;
  uint32_t bytes_;
  uint32_t pattern_;
  uint32_t pattern_bytes_;
  std::array<void*, 4> arguments_{&target_, &bytes_, &pattern_, &pattern_bytes_};
  CUgraphNodeParams node_{};
};

}  // namespace kernship::core
