// Runs an op's steps for the sizes of a call: picks the variant, and lays out its temporaries.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "runtime/command.hpp"
#include "runtime/replays.hpp"

namespace kernship::core {

class Plan {
 public:
  Plan(const Binding& binding, const Device& device, const Modules& modules);
  Plan(const Plan&) = delete;
  Plan& operator=(const Plan&) = delete;

  // Follows the binding's latest values. Anything that a step would be refused for is refused here.
  void update() {
    if (generation_ != binding_.generation()) rebuild();
  }

  [[nodiscard]] size_t workspace_bytes() const { return workspace_bytes_; }

  // The addresses of the inputs and outputs, for the caller to set before `enqueue`.
  [[nodiscard]] std::span<CUdeviceptr> addresses() { return addresses_; }
  void hold(std::span<const uint64_t> held);

  void enqueue(CUdeviceptr workspace, CUdeviceptr random_state, CUstream stream);

  [[nodiscard]] const Replays& replays() const { return replays_; }
  [[nodiscard]] bool is_long() const { return sequence_->is_long; }

 private:
  void rebuild();
  void lay_out_temporaries(const Variant& variant);

  const Binding& binding_;
  size_t first_temporary_;
  uint64_t generation_ = 0;
  size_t workspace_bytes_ = 0;
  std::unique_ptr<Products> products_;
  std::vector<Sequence> variants_;
  Sequence* sequence_ = nullptr;  // of the variant that runs
  std::vector<int64_t> offsets_;  // of its temporaries in the workspace
  std::vector<int64_t> buffer_bytes_;
  std::vector<CUdeviceptr> addresses_;  // of each buffer, and last of the random state
  uint64_t held_hash_ = 0;
  Replays replays_;
};

}  // namespace kernship::core
