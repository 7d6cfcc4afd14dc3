// Workspaces that stay at one address from call to call, so that a model's graph needs no update.
#pragma once

#include <memory>
#include <vector>

#include "runtime/device_memory.hpp"

namespace kernship::core {

// Work on a stream runs in order, so all ops on one stream share one block. It lives as long as any
// of them. It is not PyTorch's memory, which may be a private pool that its owner expects back.
//
// The GIL guards all of this.
class SteadyWorkspaces {
  struct Block;

 public:
  // A call that needs more keeps the GPU busy for longer than its launches take.
  static constexpr size_t kMostBytes = size_t{64} << 20;

  // The use of a block while one call is enqueued.
  class Lease {
   public:
    [[nodiscard]] explicit operator bool() const { return block_ != nullptr; }
    [[nodiscard]] void* address() const;

   private:
    friend SteadyWorkspaces;
    struct GiveBack {
      void operator()(Block* block) const;
    };
    std::unique_ptr<Block, GiveBack> block_;
  };

  // Empty if that is too much, or if another thread is enqueueing on the stream.
  [[nodiscard]] Lease lease(const Device& device, void* stream, size_t bytes);

 private:
  Block& block_for(const Device& device, void* stream);

  std::vector<std::shared_ptr<Block>> blocks_;
};

}  // namespace kernship::core
