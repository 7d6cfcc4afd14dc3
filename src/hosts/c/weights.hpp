// An export's weights and state in device memory.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "hosts/c/weight_file.hpp"
#include "runtime/context.hpp"
#include "runtime/device_memory.hpp"

namespace kernship::core {

// Lays an op's held tensors out in two blocks, and fills the one that a device's contexts share.
//
//   shared by the contexts:  | first values of state | weights                  |
//   of each context:         | state                 | state that starts at zero |
//
// So a reset is one copy and one fill, and an empty KV cache has no second copy on the device.
class Weights {
 public:
  Weights(const OpData& op, std::unique_ptr<const WeightFile> file);

  // Copies the file to the device, unless a context there still has it. Any thread may call this.
  std::shared_ptr<const DeviceMemory> on(const Device& device);

  // Of a weight in the shared block, and of state in a context's.
  [[nodiscard]] size_t offset(size_t held) const { return offsets_[held]; }
  [[nodiscard]] size_t copied_bytes() const { return copied_bytes_; }
  [[nodiscard]] size_t state_bytes() const { return state_bytes_; }

 private:
  void upload(const Device& device, CUdeviceptr block) const;

  std::unique_ptr<const WeightFile> file_;
  std::vector<size_t> offsets_;
  std::vector<size_t> uploaded_;  // the held tensors whose values are in the shared block
  size_t copied_bytes_ = 0;       // the first part of both blocks
  size_t shared_bytes_ = 0;
  size_t state_bytes_ = 0;
  std::mutex mutex_;
  std::map<CUcontext, std::weak_ptr<const DeviceMemory>> blocks_;
};

// The memory behind one context's held tensors: its share of the weights, and its own state.
class ContextMemory {
 public:
  // Binds the context's tensors. The state has its first values when this returns.
  ContextMemory(Weights& weights, Context& context);

  // Enqueues what gives the state its first values again.
  void reset_state(CUstream stream) const;

 private:
  void bind(Context& context) const;

  const Weights& weights_;
  const Device& device_;
  std::shared_ptr<const DeviceMemory> shared_;
  DeviceMemory state_;
};

}  // namespace kernship::core
