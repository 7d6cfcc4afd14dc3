// Keeps CUDA graphs of a plan's recurring calls, and brings one up to date for each such call.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "runtime/command.hpp"
#include "runtime/graph.hpp"

namespace kernship::core {

// Adds a value to a hash.
inline uint64_t mixed(uint64_t hash, uint64_t value) {
  const uint64_t product = (hash ^ value) * 0x9e3779b97f4a7c15U;
  return (product ^ (product >> 32U)) + 1;
}

// The steps of one variant, and which of them use each buffer.
struct Sequence {
  // Above this, updating every node costs too much to do on each call.
  static constexpr size_t kMostShortSteps = 16;

  struct Use {
    uint32_t buffer = 0;
    uint32_t command = 0;
    auto operator<=>(const Use&) const = default;
  };

  explicit Sequence(std::vector<Command> steps);

  [[nodiscard]] std::span<const Use> uses_of(size_t buffer) const;

  std::vector<Command> commands;
  std::vector<Use> uses;  // sorted
  // A short sequence has one graph, which follows all sizes and addresses. A long one has a graph
  // for each recurring size, and wants its workspace to stay where it is.
  bool is_long = false;
};

// A host can wrap every stream capture, to keep its other threads from waiting for the device.
// It returns false if it could not, and has captured nothing. The call is then launched plainly.
using CaptureWrapper = bool (*)(const std::function<void()>& capture);
void wrap_captures(CaptureWrapper wrapper);

// Hashes decide only which graph serves a call. Its nodes are updated from the values themselves.
class Replays {
 public:
  static constexpr size_t kMostGraphs = 32;

  Replays(const Binding& binding, const Device& device);

  // Launches of one graph wait for each other, whatever their streams. So graphs serve only the
  // first stream that they ran on.
  [[nodiscard]] bool suits(CUstream stream) const { return stream_.value_or(stream) == stream; }
  // Whether a call on this stream may be replayed. The device's context must be current.
  [[nodiscard]] bool may_use(CUstream stream) const;

  // Call this whenever the commands have been resolved anew.
  void follow(Sequence& sequence);

  // False, with nothing enqueued, where the commands have to be launched one by one. `site` stands
  // for the addresses of the workspace and the held tensors.
  bool launch(std::span<const CUdeviceptr> addresses, uint64_t site, CUstream stream);

 private:
  struct Recording {
    explicit Recording(const Driver& driver) : graph(driver) {}
    Graph graph;
    uint64_t family = 0;  // equal for the calls that it can be updated for at a fair cost
    uint64_t key = 0;     // equal for the calls that need no costly update
    uint64_t last_used = 0;
    uint64_t generation = 0;  // of the binding
    const Sequence* sequence = nullptr;
    std::vector<uint32_t> forms;
    std::vector<int64_t> symbols;
    std::vector<CUdeviceptr> addresses;
    std::vector<size_t> first_nodes;  // of each command, and then the number of nodes
  };

  // A call that was not replayed, or only after a costly update.
  struct Sighting {
    uint64_t key = 0;
    uint64_t first = 0;  // the time
    uint32_t count = 0;
  };

  void find_costly_buffers();
  [[nodiscard]] bool has_earned_a_graph(uint64_t key, uint32_t sightings);
  // These two give null and false if they may not capture now.
  Recording* record(std::span<const CUdeviceptr> addresses);
  bool update(Recording& recording, std::span<const CUdeviceptr> addresses);
  void note_state(Recording& recording, std::span<const CUdeviceptr> addresses);

  const Binding& binding_;
  const Device& device_;
  int failures_left_;  // a driver that keeps declining would cost each call an attempt
  std::optional<CUstream> stream_;
  uint64_t time_ = 0;  // counts calls
  std::vector<std::unique_ptr<Recording>> recordings_;
  std::array<Sighting, 32> sightings_{};
  size_t next_sighting_ = 0;

  // Of the latest sizes:
  Sequence* sequence_ = nullptr;  // null if they cannot be a graph
  uint64_t shape_ = 0;            // a hash of the sequence, and of `symbols_` or else `forms_`
  std::vector<uint32_t> forms_;
  std::vector<int64_t> symbols_;
  std::vector<uint32_t> by_library_;  // the inputs and outputs that a library's call uses
  std::vector<uint32_t> costly_;      // those, and the ones that many commands use

  // Only `update` uses these.
  std::vector<uint32_t> outdated_;  // commands
  std::vector<bool> is_outdated_;
};

}  // namespace kernship::core
