#include "hosts/python/workspaces.hpp"

#include <algorithm>
#include <bit>
#include <optional>

#include "op/error.hpp"

namespace kernship::core {

struct SteadyWorkspaces::Block {
  const Driver* driver = nullptr;
  int device = 0;
  void* stream = nullptr;
  std::optional<DeviceMemory> memory;
  size_t bytes = 0;
  bool is_leased = false;
};

void* SteadyWorkspaces::Lease::address() const {
  return std::bit_cast<void*>(block_->memory ? block_->memory->address() : 0);
}

void SteadyWorkspaces::Lease::GiveBack::operator()(Block* block) const { block->is_leased = false; }

SteadyWorkspaces::Block& SteadyWorkspaces::block_for(const Device& device, void* stream) {
  const auto is_it = [&](const std::shared_ptr<Block>& block) {
    return block && block->stream == stream && block->device == device.ordinal &&
           block->driver == device.driver;
  };
  if (const auto found = std::ranges::find_if(blocks_, is_it); found != blocks_.end()) {
    return **found;
  }
  static auto& all = *new std::vector<std::weak_ptr<Block>>;
  std::erase_if(all, [](const std::weak_ptr<Block>& block) { return block.expired(); });
  const auto found = std::ranges::find_if(all, is_it, &std::weak_ptr<Block>::lock);
  if (found != all.end()) return *blocks_.emplace_back(found->lock());
  auto block = std::make_shared<Block>();
  block->driver = device.driver;
  block->device = device.ordinal;
  block->stream = stream;
  all.emplace_back(block);
  return *blocks_.emplace_back(std::move(block));
}

SteadyWorkspaces::Lease SteadyWorkspaces::lease(const Device& device, void* stream, size_t bytes) {
  Lease lease;
  if (bytes > kMostBytes) return lease;
  Block& block = block_for(device, stream);
  if (block.is_leased) return lease;
  if (block.bytes < bytes) {
    // Freeing waits for the GPU, and every graph must be built again, so it grows in large steps.
    const size_t room = std::min(std::max(bytes, block.bytes + block.bytes / 2), kMostBytes);
    block.bytes = 0;
    try {
      block.memory.emplace(device, room, "allocating a workspace");
    } catch (const Failure&) {
      return lease;  // PyTorch's cache may hold all the memory that is left
    }
    block.bytes = room;
  }
  block.is_leased = true;
  lease.block_.reset(&block);
  return lease;
}

}  // namespace kernship::core
