// A variant's steps with every expression resolved, so that only addresses remain to fill in.
#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "op/binding.hpp"
#include "runtime/driver.hpp"
#include "runtime/graph.hpp"
#include "runtime/modules.hpp"

namespace kernship::core {

// Every alternative gets its own parameter block when the plan is constructed, so a new size only
// rewrites the words that depend on a symbol, and nothing is allocated again.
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

  void hold(std::span<const uint64_t> held) {
    std::ranges::copy(held, &addresses_[first_held(binding_.op())]);
  }

  void enqueue(CUdeviceptr workspace, CUdeviceptr random_state, CUstream stream);

  // Launches of one graph wait for each other, whatever their streams. So graphs serve only the
  // first stream that they ran on, and this is false for any other, which gets plain launches.
  [[nodiscard]] bool suits(CUstream stream) const {
    return graph_stream_.value_or(stream) == stream;
  }

 private:
  struct Place {
    uint32_t buffer = 0;
    int64_t offset = 0;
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

  struct Command {
    const Step* step = nullptr;
    std::vector<Launch> launches;  // the alternatives that are for this device
    Launch* chosen = nullptr;      // null for a fill, a copy or an empty grid
    size_t bytes = 0;              // of a fill or a copy
    Place target;
    Place source;
    std::unique_ptr<Graph> graph;  // of this command and the next ones
    bool node_outdated = true;     // its node in a graph holds other arguments
  };

  [[nodiscard]] Launch prepare(const Alternative& alternative, const Function& function) const;
  [[nodiscard]] bool fits_a_graph(const Command& command) const;
  void build_graphs(std::span<Command> commands) const;
  void rebuild();
  void lay_out_temporaries(const Variant& variant);
  void resolve_transfer(Command& command) const;
  void resolve_launch(Command& command) const;
  [[nodiscard]] Launch& choose(Command& command) const;
  [[noreturn, gnu::cold]] void refuse_choice(const Command& command, const Launch* too_large) const;
  void resolve_block(const Step& step, Launch& launch) const;
  void resolve_param(const Step& step, Launch& launch, Slot slot) const;
  void resolve_map(MapParam& param) const;
  // True if the descriptor has changed.
  bool encode(const Step& step, MapParam& param) const;
  [[nodiscard]] bool launch_graph(std::span<Command> commands, CUstream stream);
  [[nodiscard]] CUresult transfer(const Command& command, CUstream stream) const;

  [[nodiscard]] Place place(const Pointer& pointer) const {
    return {pointer.buffer(), binding_.integer(pointer.offset())};
  }
  [[nodiscard]] CUdeviceptr address(Place place) const {
    return addresses_[place.buffer] + place.offset;
  }

  const Binding& binding_;
  const Device& device_;
  uint32_t arch_;
  uint64_t generation_ = 0;
  size_t workspace_bytes_ = 0;
  std::vector<std::vector<Command>> variants_;
  std::span<Command> commands_;  // of the variant that runs
  std::vector<Place> temporaries_;
  std::vector<int64_t> temporary_bytes_;
  std::vector<CUdeviceptr> addresses_;  // of each buffer, and last of the random state
  std::optional<CUstream> graph_stream_;
};

}  // namespace kernship::core
