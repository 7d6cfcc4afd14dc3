// One step of an op with every expression resolved, so that only addresses remain to fill in.
#pragma once

#include <array>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "op/binding.hpp"
#include "runtime/driver.hpp"
#include "runtime/graph.hpp"
#include "runtime/modules.hpp"
#include "runtime/product.hpp"

namespace kernship::core {

// Every alternative gets its own parameter block when the command is constructed, so a new size
// only rewrites the words that depend on a symbol, and nothing is allocated again.
//
// Spans of sizes and addresses have an entry for each buffer, and addresses one more, last, for the
// random state.
class Command {
 public:
  // What a plan's commands share. All of it outlives them.
  struct Setting {
    const Binding& binding;
    const Device& device;
    const Modules& modules;
    Products* products;     // null if no step is a product
    uint32_t random_state;  // its index among the addresses
  };

  static constexpr uint32_t kEmpty = 0;  // the form of a command that does nothing

  Command(const Step& step, const Setting& setting);

  // Follows the binding's values, and refuses whatever the sizes alone rule out.
  void resolve(std::span<const int64_t> buffer_bytes);
  // Takes the addresses, which can refuse too. Nothing is enqueued.
  void place(std::span<const CUdeviceptr> addresses);

  // These three take the addresses that were placed last.
  void enqueue(std::span<const CUdeviceptr> addresses, CUstream stream);
  void add_to(Graph& graph, std::span<const CUdeviceptr> addresses);
  void update(Graph& graph, size_t first_node, size_t nodes,
              std::span<const CUdeviceptr> addresses);

  [[nodiscard]] const Step& step() const { return *step_; }
  // All that it may use, whichever alternative runs.
  [[nodiscard]] std::vector<uint32_t> buffers() const;

  // What an update of its node cannot change: its kind, and a launch's attributes.
  [[nodiscard]] uint32_t form() const;
  // Host code adds parameters at each launch, which a graph would not repeat.
  [[nodiscard]] bool fits_a_graph() const {
    return chosen_ == nullptr || !chosen_->function.has_host_code;
  }
  [[nodiscard]] bool calls_library() const { return work_ == Work::Product; }

 private:
  enum class Work : uint8_t { None, Launch, Transfer, Product };

  struct Place {
    uint32_t buffer = 0;
    int64_t offset = 0;

    [[nodiscard]] CUdeviceptr in(std::span<const CUdeviceptr> addresses) const {
      return addresses[buffer] + offset;
    }
  };

  struct PointerParam {
    uint64_t* word = nullptr;
    Place place;
  };

  struct MapParam {
    alignas(128) CUtensorMap encoded{};
    const TensorMap* map = nullptr;
    Place base;
    std::array<cuuint64_t, 5> sizes{};
    std::array<cuuint64_t, 5> strides{};
    CUdeviceptr encoded_for = 0;
  };

  // Prepared like a parameter, and then copied into its struct.
  struct Member {
    const void* from = nullptr;
    std::byte* to = nullptr;
    size_t bytes = 0;
  };

  // A parameter, and its index among the launch's pointers, maps or words, as its kind says.
  struct Slot {
    const Param* param = nullptr;
    size_t index = 0;
  };

  // Its lists point into each other, so it may move but none of them may grow.
  struct Launch {
    const Alternative* alternative = nullptr;
    Function function;
    bool constants_resolved = false;
    bool block_varies = false;  // or the cluster
    CUlaunchConfig config{};
    std::array<int64_t, 3> cluster{1, 1, 1};
    std::vector<void*> params;
    std::vector<PointerParam> pointers;
    std::vector<MapParam> maps;
    std::vector<uint64_t> words;
    std::vector<std::vector<std::byte>> structs;
    std::vector<Member> members;
    std::vector<Slot> varying;
    std::vector<Slot> constant;
    std::array<CUlaunchAttribute, 4> attributes{};
  };

  [[nodiscard]] Launch prepare(const Alternative& alternative, const Function& function) const;
  void resolve_transfer(std::span<const int64_t> buffer_bytes);
  void resolve_launch(Launch& launch);
  [[nodiscard]] Launch& choose();
  [[noreturn, gnu::cold]] void refuse_choice(const Launch* too_large) const;
  void resolve_block(Launch& launch) const;
  void resolve_param(Launch& launch, Slot slot) const;
  void resolve_map(MapParam& param) const;
  void encode(MapParam& param, CUdeviceptr base) const;
  [[nodiscard]] CUresult transfer(std::span<const CUdeviceptr> addresses, CUstream stream) const;
  [[nodiscard]] CUgraphNodeParams node(std::span<const CUdeviceptr> addresses);

  [[nodiscard]] Place place_of(const Pointer& pointer) const {
    return {pointer.buffer(), binding_.integer(pointer.offset())};
  }

  const Step* step_;
  const Binding& binding_;
  const Device& device_;
  uint32_t arch_;
  uint32_t random_state_;
  std::vector<Launch> launches_;  // the alternatives that are for this device
  std::unique_ptr<Product> product_;
  Work work_ = Work::None;
  Launch* chosen_ = nullptr;  // null unless the work is a launch
  size_t bytes_ = 0;          // of a fill or a copy
  Place target_;
  Place source_;
};

}  // namespace kernship::core
