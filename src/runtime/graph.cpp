#include "runtime/graph.hpp"

#include <algorithm>
#include <cstdlib>
#include <exception>
#include <string_view>
#include <utility>

#include "op/error.hpp"
#include "runtime/fill_kernel.hpp"

namespace kernship::core {
namespace {

constexpr const char* kBuilding = "building a graph";
constexpr const char* kUpdating = "updating a graph";

bool is_programmatic(const CUlaunchAttribute& attribute) {
  return attribute.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
}

bool run_the_same(const CUgraphNodeParams& a, const CUgraphNodeParams& b) {
  return a.type == b.type && (a.type != CU_GRAPH_NODE_TYPE_KERNEL ||
                              (a.kernel.func == b.kernel.func && a.kernel.kern == b.kernel.kern));
}

}  // namespace

Graph::Graph(const Driver& driver) : driver_(driver) {
  driver_.check(driver_.cuGraphCreate(&graph_, 0), kBuilding);
}

Graph::~Graph() {
  // A garbage collector may drop an op in the middle of someone's stream capture.
  const RelaxedCapture relaxed(driver_);
  if (ready_ != nullptr) driver_.cuGraphExecDestroy(ready_);
  if (graph_ != nullptr) driver_.cuGraphDestroy(graph_);
  if (stream_ != nullptr) driver_.cuStreamDestroy(stream_);
}

void Graph::add(CUgraphNodeParams& node, std::span<const CUlaunchAttribute> attributes) {
  // Such an edge can only join two kernels. An ordinary one is right too, and merely slower.
  CUgraphEdgeData edge{};
  if (ends_in_kernel_ && std::ranges::any_of(attributes, is_programmatic)) {
    edge.from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC;
    edge.type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC;
  }
  const bool is_first = nodes_.empty();
  CUgraphNode added = nullptr;
  driver_.check(driver_.cuGraphAddNode(&added, graph_, is_first ? nullptr : &nodes_.back(),
                                       is_first ? nullptr : &edge, is_first ? 0 : 1, &node),
                kBuilding);
  nodes_.push_back(added);
  ends_in_kernel_ = node.type == CU_GRAPH_NODE_TYPE_KERNEL;
  for (const CUlaunchAttribute& attribute : attributes) {
    if (is_programmatic(attribute)) continue;
    driver_.check(driver_.cuGraphKernelNodeSetAttribute(added, attribute.id, &attribute.value),
                  kBuilding);
  }
}

CUstream Graph::capture_stream() {
  if (stream_ == nullptr) {
    driver_.check(driver_.cuStreamCreate(&stream_, CU_STREAM_NON_BLOCKING), kBuilding);
  }
  return stream_;
}

void Graph::add_captured(const Enqueue& enqueue) {
  const size_t first = nodes_.size();
  capture(capture_stream(), enqueue);
  for (size_t index = first; index + 1 < nodes_.size(); ++index) {
    if (FillNode::can_replace(driver_, describe(nodes_[index]))) fills_.push_back(index);
  }
}

void Graph::capture(CUstream stream, const Enqueue& enqueue) {
  const size_t before = nodes_.size();
  driver_.check(driver_.cuStreamBeginCaptureToGraph(
                    stream, graph_, before == 0 ? nullptr : &nodes_.back(), nullptr,
                    before == 0 ? 0 : 1, CU_STREAM_CAPTURE_MODE_RELAXED),
                kBuilding);
  CUgraphNode last = nullptr;
  std::exception_ptr failure;
  try {
    enqueue(stream);
    CUstreamCaptureStatus status{};
    const CUgraphNode* ends = nullptr;
    const CUgraphEdgeData* edges = nullptr;
    size_t count = 0;
    driver_.check(
        driver_.cuStreamGetCaptureInfo(stream, &status, nullptr, nullptr, &ends, &edges, &count),
        kBuilding);
    if (status == CU_STREAM_CAPTURE_STATUS_ACTIVE && count == 1) last = ends[0];
  } catch (...) {
    failure = std::current_exception();
  }
  // The driver disposes of a graph whose capture was broken off, and then returns none.
  const CUresult ended = driver_.cuStreamEndCapture(stream, &graph_);
  if (ended != CUDA_SUCCESS) graph_ = nullptr;
  if (failure) std::rethrow_exception(failure);
  driver_.check(ended, kBuilding);

  size_t count = 0;
  driver_.check(driver_.cuGraphGetNodes(graph_, nullptr, &count), kBuilding);
  std::vector<CUgraphNode> all(count);
  driver_.check(driver_.cuGraphGetNodes(graph_, all.data(), &count), kBuilding);
  // The driver lists nodes in the order of their making, but does not promise to.
  if (count <= before || all.back() != last ||
      !std::equal(nodes_.begin(), nodes_.end(), all.begin())) {
    fail(KS_DRIVER_ERROR, "a library's call is not a chain of nodes");
  }
  nodes_ = std::move(all);
  ends_in_kernel_ = describe(last).type == CU_GRAPH_NODE_TYPE_KERNEL;
}

// A memset has only ordinary edges, and a library's kernel follows it.
void Graph::replace_by_kernel(size_t fill) {
  FillNode kernel(driver_, describe(nodes_[fill]));
  CUgraphNode added = nullptr;
  driver_.check(driver_.cuGraphAddNode(&added, graph_, fill == 0 ? nullptr : &nodes_[fill - 1],
                                       nullptr, fill == 0 ? 0 : 1, &kernel.params()),
                kBuilding);
  driver_.check(driver_.cuGraphAddDependencies(graph_, &added, &nodes_[fill + 1], nullptr, 1),
                kBuilding);
  driver_.check(driver_.cuGraphDestroyNode(std::exchange(nodes_[fill], added)), kBuilding);
}

void Graph::instantiate() {
  for (const size_t fill : fills_) replace_by_kernel(fill);
  driver_.check(driver_.cuGraphInstantiateWithFlags(&ready_, graph_, 0), kBuilding);
}

void Graph::update(size_t index, CUgraphNodeParams& node) {
  driver_.check(driver_.cuGraphExecNodeSetParams(ready_, nodes_[index], &node), kUpdating);
}

// A kernel's arguments stay in the node's own memory.
CUgraphNodeParams Graph::describe(CUgraphNode node) const {
  CUgraphNodeParams params{};
  driver_.check(driver_.cuGraphNodeGetType(node, &params.type), kUpdating);
  if (params.type == CU_GRAPH_NODE_TYPE_KERNEL) {
    CUDA_KERNEL_NODE_PARAMS k{};
    driver_.check(driver_.cuGraphKernelNodeGetParams(node, &k), kUpdating);
    params.kernel = {k.func,         k.gridDimX,  k.gridDimY,  k.gridDimZ,
                     k.blockDimX,    k.blockDimY, k.blockDimZ, k.sharedMemBytes,
                     k.kernelParams, k.extra,     k.kern,      k.ctx};
  } else if (params.type == CU_GRAPH_NODE_TYPE_MEMSET) {
    CUDA_MEMSET_NODE_PARAMS m{};
    driver_.check(driver_.cuGraphMemsetNodeGetParams(node, &m), kUpdating);
    params.memset = {m.dst, m.pitch, m.value, m.elementSize, m.width, m.height, nullptr};
    driver_.check(driver_.cuCtxGetCurrent(&params.memset.ctx), kUpdating);
  }
  return params;
}

// A library's arguments are its own secret, so its call is captured again and taken over whole.
void Graph::update_captured(size_t first, size_t count, const Enqueue& enqueue) {
  Graph fresh(driver_);
  fresh.capture(capture_stream(), enqueue);
  for (size_t i = 0; i < count; ++i) {
    CUgraphNodeParams node = describe(fresh.nodes_[std::min(i, fresh.size() - 1)]);
    const bool known =
        node.type == CU_GRAPH_NODE_TYPE_KERNEL || node.type == CU_GRAPH_NODE_TYPE_MEMSET;
    const bool is_fill = std::ranges::binary_search(fills_, first + i);
    const bool fits = is_fill ? FillNode::can_replace(driver_, node)
                              : known && run_the_same(node, describe(nodes_[first + i]));
    if (fresh.size() != count || !fits) {
      fail(KS_DRIVER_ERROR, "a library's call has changed its kernels");
    }
    update(first + i, is_fill ? FillNode(driver_, node).params() : node);
  }
}

bool graphs_wanted() {
  const char* setting = std::getenv("KERNSHIP_GRAPHS");
  return setting == nullptr || std::string_view(setting) != "0";
}

}  // namespace kernship::core
