// The weights and state that a context is bound to.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "op/binding.hpp"

namespace kernship::core {

// Holds addresses only. The host keeps the memory alive for as long as it runs the op.
class HeldTensors {
 public:
  HeldTensors(const Binding& binding, DLDevice device);

  // Takes one tensor for each of the op's `held`. If they do not fit, nothing is bound any more,
  // and this throws if `loud`, and otherwise returns false.
  bool bind(std::span<const DLTensor> tensors, bool loud);

  [[nodiscard]] bool is_bound() const { return is_bound_; }
  // Changes whenever an address does.
  [[nodiscard]] uint64_t generation() const { return generation_; }
  [[nodiscard]] std::span<const uint64_t> addresses() const { return addresses_; }

  // The index of a tensor that shares memory with these bytes, where one of the two is written.
  [[nodiscard]] std::optional<size_t> clash(uint64_t address, int64_t bytes, bool written) const;

 private:
  // In a list that is sorted by `start`.
  struct Stretch {
    uint64_t start = 0;
    uint64_t end = 0;  // the highest of this tensor and those before it
    size_t index = 0;  // of the tensor that has that end
  };

  // How the tensor differs from what the op expects, or null if it does not.
  [[nodiscard]] const char* fault(size_t index, const DLTensor& tensor) const;
  bool sort_by_address(bool loud);

  const Binding& binding_;
  const std::vector<Held>& declared_;
  DLDevice device_;
  bool is_bound_;
  uint64_t generation_ = 0;
  std::vector<uint64_t> addresses_;
  std::vector<Stretch> all_;
  std::vector<Stretch> written_;
};

}  // namespace kernship::core
