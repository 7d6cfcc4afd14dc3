#pragma once

#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "op/binding.hpp"
#include "runtime/driver.hpp"
#include "runtime/held.hpp"
#include "runtime/modules.hpp"
#include "runtime/plan.hpp"
#include "runtime/random.hpp"

namespace kernship::core {

// An op prepared for one device. One thread uses it at a time. A run allocates only to build a
// graph, or for a product of a new size.
class Context {
 public:
  Context(std::shared_ptr<const Op> op, int device);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;

  // Binds the op's weights and state for later calls. It is cheap if they are where they were.
  void hold(std::span<const DLTensor> tensors) { bind_held(tensors, true); }
  // The same, but gives false where `hold` would throw. Nothing is bound then.
  [[nodiscard]] bool try_hold(std::span<const DLTensor> tensors) {
    return bind_held(tensors, false);
  }

  // Accepts or refuses the arguments, and returns the workspace that a run with them needs.
  size_t bind(const Arguments& arguments);

  // As `bind`, and also refuses inputs that overlap where they must not.
  void check(const Arguments& arguments);
  // As `check`, but gives nothing where the signature, the guards or an overlap would refuse.
  std::optional<size_t> try_bind(const Arguments& arguments);

  void run(const Arguments& arguments, std::span<const DLTensor> outputs, void* workspace,
           size_t workspace_bytes, void* stream);

  // As `run`, without checking again the inputs that were just bound. It takes one tensor per
  // output.
  void run_bound(std::span<const DLTensor> inputs, std::span<const DLTensor> outputs,
                 void* workspace, size_t workspace_bytes, void* stream);

  [[nodiscard]] const Binding& binding() const { return binding_; }
  [[nodiscard]] const Device& device() const { return device_; }
  // Any stream gives right results. On one that does not suit, several launches cost more.
  [[nodiscard]] bool suits(void* stream) const {
    return plan_.replays().suits(static_cast<CUstream>(stream));
  }
  // For the bound arguments: whether a run costs much more if its workspace has moved.
  [[nodiscard]] bool wants_steady_workspace(void* stream) const {
    if (!plan_.is_long()) return false;
    const ContextScope scope(device_);
    return plan_.replays().may_use(static_cast<CUstream>(stream));
  }
  [[nodiscard]] DLDevice tensor_device() const { return tensor_device_; }

  // For the host to remember what it has bound. The runtime does not read it.
  std::vector<std::byte> host_notes;

 private:
  using Pair = std::pair<uint32_t, uint32_t>;

  void launch(std::span<const DLTensor> inputs, std::span<const DLTensor> outputs, void* workspace,
              size_t workspace_bytes, void* stream);
  void take_address(size_t buffer, const DLTensor& tensor);
  [[noreturn, gnu::cold]] void refuse_address(size_t buffer, const DLTensor& tensor) const;
  void check_workspace(CUdeviceptr workspace, size_t bytes);
  // Among the first `buffers`. A fault throws if `loud`, and otherwise gives false.
  bool check_overlaps(size_t buffers, bool loud);
  bool check_input_overlaps(std::span<const DLTensor> inputs, bool loud);
  bool bind_held(std::span<const DLTensor> tensors, bool loud);
  bool check_against_held(size_t buffers, bool loud);
  void poison(void* workspace);

  Binding binding_;
  Device device_;
  Modules modules_;
  Plan plan_;
  RandomSource random_;
  DLDevice tensor_device_;
  HeldTensors held_;
  bool holds_tensors_;
  size_t num_outputs_;
  std::vector<uint32_t> accessed_;  // inputs and outputs that steps can reach
  std::vector<Pair> disjoint_;      // pairs of them that must not overlap
  std::vector<Pair> twins_;         // pairs that must be one tensor
};

}  // namespace kernship::core
