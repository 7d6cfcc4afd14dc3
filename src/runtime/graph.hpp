// A CUDA graph whose nodes run one after another, and whose arguments change between launches.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "runtime/driver.hpp"

namespace kernship::core {

// Work that only a library can describe, by putting it on a stream.
using Enqueue = std::function<void(CUstream)>;

// Add the nodes, instantiate, and then launch and update. Whatever the driver declines throws, and
// the graph is of no use afterwards. The device's context must be current.
//
// Only libraries' calls are captured from a stream. While any stream is capturing, another thread
// that waits for the whole device gets an error.
class Graph {
 public:
  explicit Graph(const Driver& driver);
  ~Graph();
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;

  [[nodiscard]] size_t size() const { return nodes_.size(); }

  // `attributes` are those of a kernel's launch.
  void add(CUgraphNodeParams& node, std::span<const CUlaunchAttribute> attributes = {});
  void add_captured(const Enqueue& enqueue);
  void instantiate();

  // Launches that are already enqueued keep their arguments. A node keeps its attributes.
  void update(size_t index, CUgraphNodeParams& node);
  // For the nodes that one `add_captured` made. The library must launch the same kernels again.
  void update_captured(size_t first, size_t count, const Enqueue& enqueue);

  [[nodiscard]] CUresult launch(CUstream stream) { return driver_.cuGraphLaunch(ready_, stream); }

 private:
  void capture(CUstream stream, const Enqueue& enqueue);
  void replace_by_kernel(size_t fill);
  [[nodiscard]] CUstream capture_stream();
  [[nodiscard]] CUgraphNodeParams describe(CUgraphNode node) const;

  const Driver& driver_;
  CUgraph graph_ = nullptr;  // updates name its nodes, so it lives as long as `ready_`
  CUgraphExec ready_ = nullptr;
  CUstream stream_ = nullptr;  // for captures; nothing runs on it
  std::vector<CUgraphNode> nodes_;
  std::vector<size_t> fills_;  // libraries' memsets, which `instantiate` replaces by `FillNode`s
  bool ends_in_kernel_ = false;
};

// False if KERNSHIP_GRAPHS is 0.
bool graphs_wanted();

}  // namespace kernship::core
